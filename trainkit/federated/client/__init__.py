"""The programs that call a coordinator: `trainkit volunteer` and `trainkit job`."""

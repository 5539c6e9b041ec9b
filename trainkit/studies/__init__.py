"""Several runs at once: sweeps, comparisons and reproductions."""

"""A sweep's trials: finding their runs, and training them on this machine or on a Ray cluster."""

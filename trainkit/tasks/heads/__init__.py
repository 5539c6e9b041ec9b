"""The kinds of output that a table, text or image model can have: one file for each `Head`."""

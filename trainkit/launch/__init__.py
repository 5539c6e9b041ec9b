"""Starting and resuming runs: what the commands and the notebook functions call."""

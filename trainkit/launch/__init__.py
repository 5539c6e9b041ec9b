"""Starting, resuming and opening runs: what the commands and the notebook functions call."""

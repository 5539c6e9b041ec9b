"""Speech recognition: its task, and what it needs for long recordings."""

"""A job's rounds on disk: checking updates, combining them into checkpoints, and auditing that. No network code."""

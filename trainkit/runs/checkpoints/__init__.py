"""A run's checkpoints: one of them, and the store of all."""

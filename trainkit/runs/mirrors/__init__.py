"""A run's copy in another place."""

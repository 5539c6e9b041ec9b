"""A model's layers over several machines: the head, its workers, and which of them holds what."""

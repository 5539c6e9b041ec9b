"""The tasks of a language model, and the trained model that they share."""

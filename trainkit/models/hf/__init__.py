"""Networks that the transformers library builds, each wrapped to take and return plain tensors."""

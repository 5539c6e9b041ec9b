"""Plain text: documents, tokenizers, token bins, and the inputs of a text encoder."""

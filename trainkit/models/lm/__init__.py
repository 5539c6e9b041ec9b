"""The built-in language models, and the layers and kernels that they are made of."""

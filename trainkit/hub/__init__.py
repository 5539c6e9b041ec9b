"""Downloading and reading pretrained models in Hugging Face's formats."""

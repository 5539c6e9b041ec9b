"""The run folder: manifest, metrics and the checkpoint store. Nothing here imports torch."""

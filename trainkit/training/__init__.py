"""Tasks, the training step, evaluation and the loop around them."""

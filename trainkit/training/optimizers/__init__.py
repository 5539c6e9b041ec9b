"""How gradients become updates: the optimizers, and the learning rate's schedules."""

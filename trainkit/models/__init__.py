"""The networks. They know nothing of how they are trained, stored or sampled from."""

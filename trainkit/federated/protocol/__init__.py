"""What a coordinator and its clients agree on: tickets, recipes, shards, and the encodings of weights."""

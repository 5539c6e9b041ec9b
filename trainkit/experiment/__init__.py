"""From a config, its data and its code to a task and a model; and finding, loading and evaluating a run."""

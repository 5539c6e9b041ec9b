"""The experiment's description: its schema, YAML files and overrides."""

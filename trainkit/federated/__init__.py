"""Federated training: volunteers or sites train a job's model, and a coordinator combines their updates in rounds."""

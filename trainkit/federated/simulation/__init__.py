"""Volunteers and sites in this process, for `trainkit run` on a federated config."""

"""The server that hosts jobs: `trainkit serve coordinator`."""

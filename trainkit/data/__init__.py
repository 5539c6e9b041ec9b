"""From a user's files to arrays that a task can draw batches from."""

"""From a user's files to arrays that a task can make batches from."""

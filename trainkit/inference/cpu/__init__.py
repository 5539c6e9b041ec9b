"""The built-in transformers on a CPU: a whole pass is one call of a function that numba compiles."""

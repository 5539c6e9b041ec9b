"""Writing a checkpoint for use elsewhere: one file for each format.

The package is not called `export`, because importing it would then replace the function `trainkit.export`.
"""

"""One module for each verb of `pilot`. A command's docstring is its help text."""

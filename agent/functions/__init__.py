"""Runs units that are Python functions, in worker processes."""

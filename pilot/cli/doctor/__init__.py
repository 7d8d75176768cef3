"""The checks of `pilot doctor --on`."""

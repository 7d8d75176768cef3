"""Turns descriptions and calls into the unit records that are submitted."""

"""Reuses the outcomes of earlier units."""

"""Pilots that are jobs of a batch system."""

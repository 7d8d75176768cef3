"""Runs units that are programs or shell lines."""

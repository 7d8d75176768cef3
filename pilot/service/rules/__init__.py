"""The service's decisions. Nothing here does I/O, and time is passed in."""

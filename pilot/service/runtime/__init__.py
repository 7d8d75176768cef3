"""The service's process: it runs the rules against a store, launches pilots and transfers files."""

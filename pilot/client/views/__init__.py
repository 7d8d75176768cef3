"""What the command line, the dashboard and notebooks show of a Session."""

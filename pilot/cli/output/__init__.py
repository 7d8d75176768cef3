"""What the commands print and export."""

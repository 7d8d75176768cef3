"""What this node has, and the limits on what runs there."""

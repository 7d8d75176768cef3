"""The agent's side of the store."""

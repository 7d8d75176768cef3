"""The agent's decisions: orders and events in, actions and reports out. Nothing here does I/O."""

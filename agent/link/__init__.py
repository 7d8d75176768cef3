"""The agent's connection to the store: its heartbeat, orders, fetching and reports."""

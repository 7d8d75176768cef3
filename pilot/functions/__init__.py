"""Python functions as units: `task`, `spawn`, `Executor`, and the blocks around them."""

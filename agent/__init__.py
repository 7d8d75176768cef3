"""The process on each node of a pilot that books slots and runs units."""

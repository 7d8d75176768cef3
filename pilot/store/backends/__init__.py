"""The databases that a store can use."""

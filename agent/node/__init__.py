"""Finds this node's cores, memory and GPUs, and its part in the pilot."""

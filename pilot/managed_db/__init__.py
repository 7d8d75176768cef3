"""The private MongoDB behind `Session("managed")` and `pilot db`."""

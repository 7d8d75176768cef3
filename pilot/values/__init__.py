"""Carries users' functions, arguments and results between interpreters."""

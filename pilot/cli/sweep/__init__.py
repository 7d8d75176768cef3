"""The input of `pilot run`: values, tables, and the placeholders that they fill."""

from .descriptions import Sweep, require_program

__all__ = ["Sweep", "require_program"]

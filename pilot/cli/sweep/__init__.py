"""The input of `pilot run`: values, tables, and the placeholders that they fill."""

from .descriptions import Sweep, in_this_folder, require_program

__all__ = ["Sweep", "in_this_folder", "require_program"]

"""The input of `pilot run`: values, tables, and the placeholders that they fill."""

from .descriptions import Sweep, in_this_folder, parse_variables, require_program, require_separate_words
from .packed import PART, Descriptions

__all__ = [
    "PART",
    "Descriptions",
    "Sweep",
    "in_this_folder",
    "parse_variables",
    "require_program",
    "require_separate_words",
]

"""The input of `pilot run`: values, tables, and the placeholders that they fill."""

from .descriptions import Sweep, in_this_folder, parse_variables, require_program, require_separate_words

__all__ = ["Sweep", "in_this_folder", "parse_variables", "require_program", "require_separate_words"]

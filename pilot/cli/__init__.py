"""The `pilot` command, built on public names alone.

`pilot --help` must not load the client. Modules here therefore import only errors and states from `pilot` by name, and
reach the rest as attributes of `import pilot as library`, which loads them on first use.
"""

from .entry_point import main

__all__ = ["main"]

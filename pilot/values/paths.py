"""`Input` and `Output`: paths among a unit's arguments that say what it reads and writes.

Stored cache keys and pickles hold this module's path.
"""

import contextlib
import os
from pathlib import PosixPath
from typing import Any

from .scope import collecting, scope


def absolute_path(path: str | os.PathLike[str], folder: str) -> str:
    """`path` as seen from `folder`, with `~` expanded. Links stay, unless `..` follows them."""
    parts = PosixPath(folder, os.path.expanduser(path)).parts
    if ".." not in parts:
        return os.path.join(*parts)
    end = len(parts) - parts[::-1].index("..")
    return os.path.join(os.path.realpath(os.path.join(*parts[:end])), *parts[end:])


class DeclaredPath(PosixPath):
    """The base of `Input` and `Output`."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        if scope.paths is None:
            return type(self), (str(self),)
        scope.paths.append(self)
        return PosixPath, (absolute_path(self, os.getcwd()),)


def collecting_paths() -> contextlib.AbstractContextManager[list[DeclaredPath]]:
    """Gather the declared paths that are pickled in the block. They will be loaded as plain absolute paths."""
    return collecting("paths")


class Input(DeclaredPath):
    """A path that a unit reads. Among its arguments, it is added to `inputs` and arrives as an absolute path."""

    __slots__ = ()


class Output(DeclaredPath):
    """A path that a unit writes. Among its arguments, it is added to `outputs` and arrives as an absolute path."""

    __slots__ = ()

"""Folders as dicts of their files' contents."""

import os

ODD_NAMES = ["a b", "it's", 'q"q', "$(touch x)", "*", "-rf", "two\nlines", "é{0}", "b\\n", os.fsdecode(b"\xff"), ".dot"]


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def tree(folder):
    """Drafts that were left behind show too, even empty ones."""
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {
        name: path.is_file() and path.read_text() for name, path in found.items() if path.is_file() or ".part" in name
    }

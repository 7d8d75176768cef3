"""Random identifiers."""

import os


def new_uid() -> str:
    return os.urandom(6).hex()

"""Keeps secrets that a module has read from the environment out of the store. A worker reads them from its own."""

import io
import os
import pickle
import re
from typing import IO, Any

from .picklers import VariablePickler

_SECRET_NAME = re.compile(rb"TOKEN|SECRET|PASSW|CREDENTIAL|(KEY|_PASS|_PWD|AUTH)$", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(rb"://[^/:@]*:.+@")
_LEAST_LENGTH = 6  # A shorter text would be found by chance in other values.

Secrets = dict[bytes, bytes]  # The keys are the names of environment variables.


class MissingSecret(Exception):
    """The argument names an environment variable that this process lacks."""


def secrets_in_environment() -> Secrets:
    """The variables that look like secrets by their name or value. The path of a file that holds one is no secret."""
    return {
        name: value
        for name, value in os.environb.items()
        if len(value) >= _LEAST_LENGTH
        and not value.startswith(b"/")
        and (_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))
    }


class ConcealingPickler(VariablePickler):
    """Writes a text that holds a secret as the secret's name and the text's other parts."""

    def __init__(self, file: IO[bytes], secrets: Secrets) -> None:
        super().__init__(file, 5)
        self._secrets = secrets

    def persistent_id(self, value: Any) -> object:
        if type(value) in (str, bytes):
            for name, secret in self._secrets.items():
                if len(parts := value.split(os.fsdecode(secret) if type(value) is str else secret)) > 1:
                    return list(name), parts  # The name is not written as text, since it may hold the secret.
        return None


class _RevealingUnpickler(pickle.Unpickler):
    def persistent_load(self, written: Any) -> Any:
        name, parts = bytes(written[0]), written[1]
        if (secret := os.environb.get(name)) is None:
            raise MissingSecret(os.fsdecode(name))
        return (os.fsdecode(secret) if isinstance(parts[0], str) else secret).join(parts)


def load_with_secrets(pickled: bytes) -> Any:
    return _RevealingUnpickler(io.BytesIO(pickled)).load()

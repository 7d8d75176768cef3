"""What a command line or another front end needs besides the names in `pilot`. Importing it loads no client."""

from .model.errors import suggest
from .model.phrases import Phrase, Topic, Wording, reword
from .model.states import SIZE_FIELDS, UNIT_STATES
from .store.catalog import other_sessions
from .system.exposure import find_exposure
from .system.mounts import network_file_system
from .system.state_folder import home as state_folder
from .system.text import decode_text

__all__ = [
    "SIZE_FIELDS",
    "UNIT_STATES",
    "Phrase",
    "Topic",
    "Wording",
    "decode_text",
    "find_exposure",
    "network_file_system",
    "other_sessions",
    "reword",
    "state_folder",
    "suggest",
]

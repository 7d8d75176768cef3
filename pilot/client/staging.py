"""Files that the client itself moves to or from a pilot's side."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pilot.model.errors import DoesNotExist

if TYPE_CHECKING:
    from .handles import ComputePilot, ComputeUnit


def stage_in(pilot: "ComputePilot", directives: Any) -> None:
    raise NotImplementedError


def read_output(unit: "ComputeUnit") -> bytes:
    """All of a unit's stdout."""
    try:
        return Path(unit.output_path() or "").read_bytes()
    except OSError as error:
        raise DoesNotExist(f"The whole output of {unit.uid} cannot be read ({error}). `stdout` has its end.") from None

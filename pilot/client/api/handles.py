"""The handles that users hold."""

from typing import TypeAlias

from pilot.client.connection.connection import Connection

from .pilot_handle import ComputePilot
from .unit_handle import ComputeUnit

__all__ = ["ComputePilot", "ComputeUnit", "SessionConnection"]

SessionConnection: TypeAlias = Connection[ComputeUnit, ComputePilot]
"""A Session's connection, which tracks units and pilots as handles."""

"""The handles that users hold."""

from .base_handle import Handle
from .pilot_handle import ComputePilot
from .unit_handle import ComputeUnit

__all__ = ["ComputePilot", "ComputeUnit", "Handle"]

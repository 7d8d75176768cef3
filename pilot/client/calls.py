"""Functions, their arguments and their results, on their way to and from workers."""

import asyncio
from typing import TYPE_CHECKING, Any, NoReturn

from pilot.model.errors import BadParameter
from pilot.model.work import Work

if TYPE_CHECKING:
    from .handles import ComputeUnit


async def awaited(unit: "ComputeUnit") -> Any:
    return await asyncio.to_thread(unit.result)


def reduce_unit(unit: "ComputeUnit") -> tuple[Any, ...]:
    raise BadParameter("A unit cannot be pickled. Pass its uid.")


def call_fields(unit: "ComputeUnit", work: Work) -> dict[str, Any]:
    """The `function`, `args` and `kwargs` of a unit's description."""
    return {}


def load_result(unit: "ComputeUnit", data: bytes) -> Any:
    raise NotImplementedError


def raise_error(unit: "ComputeUnit", data: bytes) -> NoReturn:
    raise NotImplementedError

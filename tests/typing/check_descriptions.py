"""Descriptions, as a user's type checker sees them. A `type: ignore` marks a line that must be an error."""

import json
import signal
from datetime import timedelta
from pathlib import Path
from typing import Any, assert_type

from pilot import (
    COPY,
    ComputePilot,
    ComputePilotDescription,
    ComputeUnit,
    ComputeUnitDescription,
    PilotFields,
    TaskSpace,
    UnitFields,
)


def documented_forms(unit: ComputeUnit, units: list[ComputeUnit], pilot: ComputePilot, words: list[str]) -> None:
    ComputeUnitDescription(memory="4G", arguments=[1], timeout="5m")
    ComputeUnitDescription(executable=Path("a"), arguments=["-n", 1, 0.5, Path("b")], memory=4e9, cores=0.5)
    ComputeUnitDescription(arguments=words, pre_exec="cd /", environment={"N": 1, "P": Path("a")}, cwd=None)
    ComputeUnitDescription(timeout=timedelta(hours=1), estimate=5, checkpoint_signal=signal.SIGUSR1)
    ComputeUnitDescription(function=pow, args=[2, unit], kwargs={"mod": 5}, cache="key", metadata=[1])
    ComputeUnitDescription(depends_on=unit, after_any=units, after_failure=[unit, "uid"], pilot=pilot)
    ComputeUnitDescription(depends_on=TaskSpace()[0:2], after_start=(each for each in units))
    ComputeUnitDescription(input_staging=["a > b", Path("c"), unit.file("d"), {"source": "e", "action": COPY}])
    ComputePilotDescription(resource="slurm", runtime="2h", gpus=[0, 1], batch_options={"exclusive": True})
    ComputePilotDescription(gpus=2, memory="64G", tags="big", batch_options="--qos=long", sandbox=Path("a"))


def dicts(untyped: dict[str, Any]) -> None:
    ComputeUnitDescription({"memory": "4G", "arguments": [1], "timeout": "5m"}, cores=2)
    ComputeUnitDescription(untyped, **untyped)
    ComputeUnitDescription(ComputeUnitDescription().as_dict())
    ComputePilotDescription(json.loads("{}"))
    unit: UnitFields = {"command": "true", "retries": None}
    ComputeUnitDescription(unit, **unit)
    pilot: PilotFields = {"cores": 2, "runtime": 30}
    ComputePilotDescription(pilot)


def attributes(unit: ComputeUnit) -> None:
    description = ComputeUnitDescription()
    description.memory = "4G"
    description.arguments = [1]
    description.timeout = "5m"
    description.depends_on = unit
    description.cleanup = None
    assert_type(description.memory, int)
    assert_type(description.arguments, list[str])
    assert_type(description.timeout, float | None)
    assert_type(description.depends_on, list[str])
    assert_type(description.cleanup, bool)
    description.arguments += ["-v"]
    pilot = ComputePilotDescription()
    pilot.runtime = "2h"
    assert_type(pilot.runtime, float | None)


def mistakes(description: ComputeUnitDescription, pilot: ComputePilotDescription) -> None:
    ComputeUnitDescription(memroy="4G")  # type: ignore[call-arg]
    ComputePilotDescription(corse=2)  # type: ignore[call-arg]
    ComputeUnitDescription({"memroy": "4G"})  # type: ignore[dict-item]
    ComputePilotDescription({"cores": 2, "quue": "debug"})  # type: ignore[dict-item]
    _unit: UnitFields = {"memroy": "4G"}  # type: ignore[typeddict-unknown-key]
    description.memroy = "4G"  # type: ignore[attr-defined]
    print(pilot.corse)  # type: ignore[attr-defined]
    description.memory = ["4G"]  # type: ignore[assignment]
    ComputeUnitDescription(retries=0.5)  # type: ignore[arg-type]
    ComputePilotDescription(access_schema="telnet")  # type: ignore[arg-type]

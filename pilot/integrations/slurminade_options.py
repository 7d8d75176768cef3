"""Turns Slurm's options for a job into the fields of its units. The formats are those of `man sbatch`."""

import copy
import getpass
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from simple_slurm.core import Namespace, Slurm

from pilot import BadParameter

T = TypeVar("T")
Options = dict[str, str]
_DEPENDENCIES = {
    "afterany": "after_any",
    "afterok": "depends_on",
    "afternotok": "after_failure",
    "after": "after_start",
}
# Ignoring one of these would run something else, or at another time.
_REFUSED = ("begin", "container", "hold", "test_only", "wrap")
_PARSER = Slurm()  # It takes milliseconds to make.


def parse(options: Mapping[str, Any]) -> Options:
    """The options under their long names and as text, as slurminade would give them to Slurm."""
    slurm = copy.copy(_PARSER)
    slurm.namespace = Namespace()
    for name, value in options.items():
        try:
            if value is not None:
                slurm.add_arguments(name, value)
        except SystemExit:  # argparse has printed the options that there are.
            raise BadParameter(f"sbatch has no option {name}={value!r}. Check its spelling.") from None
    found = {name: value for name, value in vars(slurm.namespace).items() if value is not None}
    refused = [name for name in _REFUSED if name in found] + ["nodes"] * (_read(found, "nodes", _least, 1) > 1)
    if refused:
        raise BadParameter(
            f"A unit has nothing like the Slurm option {refused[0]}={found[refused[0]]!r}. Drop that option, or send "
            "this job through slurminade's SlurmDispatcher."
        )
    return found


def tasks_of(options: Options) -> int:
    return _read(options, "ntasks", int, 0) or _read(options, "ntasks_per_node", int, 1)


def needs(options: Options) -> dict[str, Any]:
    """The unit fields for cores, memory, GPUs, time and priority."""
    tasks = tasks_of(options)
    gpus = _read(options, "gpus_per_task", _count, 0) * tasks or _read(options, "gres", _gpus_in_gres, 0)
    gpus = _read(options, "gpus", _count, 0) or _read(options, "gpus_per_node", _count, 0) or gpus
    cores = _read(options, "cpus_per_task", int, 0) * tasks or _read(options, "cpus_per_gpu", int, 0) * gpus or tasks
    cores = max(cores, _read(options, "mincpus", int, 1))
    memory = _read(options, "mem_per_cpu", _size, 0) * cores or _read(options, "mem_per_gpu", _size, 0) * gpus
    return {
        "cores": cores,
        "memory": _read(options, "mem", _size, 0) or memory,
        "gpus": gpus,
        "timeout": _read(options, "time", _seconds, 0) or None,
        "priority": -_read(options, "nice", lambda text: int(text or 100), 0),
        "restartable": "no_requeue" not in options,
    }


def dependencies(options: Options) -> list[tuple[str, str]]:
    """Each dependency as a unit field, or "singleton", and a job id."""
    found = []
    for part in filter(None, options.get("dependency", "").split(",")):
        method, *jobs = part.split(":")
        if method == "singleton":
            found.append((method, ""))
        elif method in _DEPENDENCIES and jobs and all(map(str.isdigit, jobs)):
            found += [(_DEPENDENCIES[method], job) for job in jobs]
        else:
            raise BadParameter(
                f"Pilot has no dependency {part!r:.80}. Use singleton, or {', '.join(_DEPENDENCIES)} with job ids."
            )
    return found


def array_indices(options: Options) -> Sequence[int | None]:
    """The indices of a job array. A plain job has the one index None."""
    return _read(options, "array", _indices, []) if "array" in options else [None]


def files(options: Options, job: int, name: str, index: int | None) -> dict[str, Any]:
    """The unit fields for the folder and the streams. As in Slurm, errors go to the output's file by default."""
    values = {"%": "%", "j": job, "J": job, "A": job, "a": index or 0, "x": name, "n": 0, "t": 0}

    def fill(match: re.Match[str]) -> str:
        value = getpass.getuser() if match[2] == "u" else values.get(match[2], match[0])
        if match[2] in "jJ" and index is not None:  # In Slurm, each element of an array has an id of its own.
            return f"{job}_{index}"
        return str(value).zfill(int(match[1] or 0) if isinstance(value, int) else 0)

    paths = {"stdin": options.get("input"), "stdout": options.get("output")}
    paths["stderr"] = options.get("error", paths["stdout"])
    found = {field: re.sub(r"%(\d*)(.)", fill, path) for field, path in paths.items() if path}
    return found | ({"cwd": os.path.abspath(options["chdir"])} if "chdir" in options else {})


def _read(options: Options, name: str, convert: Callable[[str], T], default: T) -> T:
    try:
        return convert(options[name]) if name in options else default
    except ValueError:
        raise BadParameter(
            f"The Slurm option {name}={options[name]!r:.80} is not in a form that sbatch takes."
        ) from None


def _matched(pattern: str, text: str) -> tuple[str, ...]:
    if (match := re.fullmatch(pattern, text, re.IGNORECASE)) is None:
        raise ValueError(text)
    return match.groups("")


def _least(text: str) -> int:
    return int(text.partition("-")[0])


def _count(text: str) -> int:
    """GPUs may be listed by type, as in "a100:2,v100:1"."""
    return sum(int(each.rpartition(":")[2]) for each in text.split(","))


def _gpus_in_gres(text: str) -> int:
    gpus = [each.split(":") for each in text.split(",") if each.partition(":")[0] == "gpu"]
    return sum(int(each[-1]) if each[-1].isdigit() else 1 for each in gpus)


def _size(text: str) -> int:
    number, unit = _matched(r"(\d+)(?:([KMGT])B?)?", text)
    size = int(number) << 10 * " KMGT".index(unit.upper() or "M")
    return size and max(size, 1 << 20)


def _seconds(text: str) -> int:
    """Without days, one or two numbers start with minutes. Otherwise they start with hours."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return 0
    days, clock = _matched(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    parts = [int(each) for each in clock.split(":")]
    sizes = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(part * size for part, size in zip(parts, sizes, strict=False))
    return -(-seconds // 60) * 60  # Slurm rounds up to whole minutes.


def _indices(text: str) -> list[int]:
    found: list[int] = []
    for part in text.partition("%")[0].split(","):
        first, last, step = _matched(r"(\d+)(?:-(\d+)(?::(\d+))?)?", part)
        found += range(int(first), int(last or first) + 1, int(step or 1))
    if not found:
        raise ValueError(text)
    return list(dict.fromkeys(found))

"""Finds this node's GPUs, through NVML and the inherited mask. Their ids are opaque text."""

import contextlib
import json
import logging
import os
import select
import signal
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pilot.model.errors import PilotException

log = logging.getLogger(__name__)
NVIDIA = "CUDA_VISIBLE_DEVICES"
MASKS = (NVIDIA, "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_NVML_TIMEOUT = 10.0


class Device(NamedTuple):
    uuid: str
    memory: int


class Gpus(NamedTuple):
    ids: tuple[str, ...] = ()
    memory: tuple[int, ...] = ()  # 0 where unknown
    variable: str = NVIDIA  # the one that shows a unit its devices
    numbered_by_nvml: bool = False


def ask_nvml(timeout: float = _NVML_TIMEOUT) -> list[Device]:
    """Asked in a child process, since a broken driver hangs or crashes its caller. Call it before any thread starts."""
    answer, sink = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(sink, json.dumps(_query_nvml()).encode())
        finally:
            os._exit(0)
    os.close(sink)
    if select.select([answer], [], [], timeout)[0]:
        found = json.loads(os.read(answer, 1 << 16) or '"it crashed"')
    else:
        found = f"it did not answer within {timeout:g} s"
    os.close(answer)
    os.kill(child, signal.SIGKILL)  # the agent's loop reaps it: one that is stuck in the driver cannot be waited for
    if isinstance(found, str):
        log.info("NVML reports no GPUs: %s", found)
        return []
    return [Device(*device) for device in found]


def _query_nvml() -> list[Device] | str:
    try:
        import pynvml

        pynvml.nvmlInit()
        devices = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle, memory = pynvml.nvmlDeviceGetHandleByIndex(index), 0
            with contextlib.suppress(pynvml.NVMLError):  # not offered for unified memory, or under MIG
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            devices.append(Device(pynvml.nvmlDeviceGetUUID(handle), memory))
    except Exception as error:
        return str(error)
    return devices


def find_gpus(
    wanted: int | tuple[str, ...] | None,
    memory: int | None,
    environment: Mapping[str, str],
    ask: Callable[[], list[Device]] = ask_nvml,
) -> Gpus:
    """A count must be there. A list of ids, and the inherited mask, are taken on trust."""
    # Slurm sets every vendor's variable, so the driver decides where there is one.
    order = MASKS[1:3] + MASKS[:1] if os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl") else MASKS[:3]
    variable = next((name for name in order if name in environment), order[0])
    ids = wanted if isinstance(wanted, tuple) else () if wanted == 0 else _parse_mask(environment.get(variable))
    devices = ask() if variable == NVIDIA and (ids is None or (ids and memory is None)) else []
    by_nvml = ids is None
    if ids is None:
        ids = tuple(str(index) for index in range(len(devices)))
    if isinstance(wanted, int):
        if wanted > len(ids):
            raise PilotException(
                f"gpus={wanted} was asked for, and {len(ids)} are visible. Ask for fewer, or list their ids in `gpus`."
            )
        ids = ids[:wanted]
    return Gpus(ids, tuple(memory or _memory_of(each, devices) for each in ids), variable, by_nvml and bool(ids))


def _parse_mask(mask: str | None) -> tuple[str, ...] | None:
    if mask is None:
        return None
    ids = []
    for entry in map(str.strip, mask.split(",")):
        if not entry or entry.startswith("-") or entry.lower() in ("nodevfiles", "none", "void"):
            break  # as in CUDA, an invalid entry hides itself and all that follow
        ids.append(entry)
    return tuple(dict.fromkeys(ids))


def _memory_of(name: str, devices: list[Device]) -> int:
    matching = (device for index, device in enumerate(devices) if name == str(index) or device.uuid.startswith(name))
    return next((device.memory for device in matching), 0)

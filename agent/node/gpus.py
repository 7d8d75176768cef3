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
HOLDER_VARIABLE = "PILOT_GPU_HOLDER"  # A unit with GPUs gets this, so that a pilot which it starts books inside them.
_NVML_TIMEOUT = 10.0


class Device(NamedTuple):
    uuid: str
    memory: int


class Gpus(NamedTuple):
    ids: tuple[str, ...] = ()
    memory: tuple[int, ...] = ()  # An unknown size is 0.
    variable: str = NVIDIA  # The environment variable that shows a unit its devices.
    numbered_by_nvml: bool = False
    uuids: tuple[str, ...] = ()  # An unknown one is empty.


def ask_nvml(timeout: float = _NVML_TIMEOUT) -> list[Device]:
    """Ask in a child process, since a broken driver hangs or crashes its caller. Call this before threads start."""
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
    os.kill(child, signal.SIGKILL)  # The loop reaps the child later, since it may be stuck in the driver.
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
            try:
                handle, memory = pynvml.nvmlDeviceGetHandleByIndex(index), 0
            except pynvml.NVMLError:  # CUDA too leaves out a device that is forbidden or lost, and numbers the rest.
                continue
            with contextlib.suppress(pynvml.NVMLError):  # NVML gives no size for unified memory or under MIG.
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
    """Raises if `wanted` is a count above what is visible. A list of ids and the inherited mask are not checked."""
    # Slurm sets every vendor's variable, so the driver decides where there is one.
    order = MASKS[1:3] + MASKS[:1] if os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl") else MASKS[:3]
    variable = next((name for name in order if name in environment), order[0])
    ids = wanted if isinstance(wanted, tuple) else () if wanted == 0 else _parse_mask(environment.get(variable))
    devices = ask() if variable == NVIDIA and ids != () else []
    by_nvml = ids is None
    if ids is None:
        ids = tuple(str(index) for index in range(len(devices)))
    if isinstance(wanted, int):
        if wanted > len(ids):
            raise PilotException(
                f"gpus={wanted} was asked for, and {len(ids)} are visible. Ask for fewer, or list their ids in `gpus`."
            )
        ids = ids[:wanted]
    found = [_device_named(each, devices) for each in ids]
    sizes, uuids = tuple(memory or each.memory for each in found), tuple(each.uuid for each in found)
    return Gpus(ids, sizes, variable, by_nvml and bool(ids), uuids)


def _parse_mask(mask: str | None) -> tuple[str, ...] | None:
    if mask is None:
        return None
    ids = []
    for entry in map(str.strip, mask.split(",")):
        if not entry or entry.startswith("-") or entry.lower() in ("nodevfiles", "none", "void"):
            break  # As in CUDA, an invalid entry hides itself and all that follow.
        ids.append(entry)
    return tuple(dict.fromkeys(ids))


def _device_named(name: str, devices: list[Device]) -> Device:
    matching = (device for index, device in enumerate(devices) if name == str(index) or device.uuid.startswith(name))
    return next(matching, Device("", 0))

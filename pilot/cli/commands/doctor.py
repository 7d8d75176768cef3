"""`pilot doctor`: checks what Pilot needs of this machine or of a resource, and names a remedy for each problem."""

import contextlib
import glob
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from typing import Annotated, Any

import pilot as library
from pilot import BadParameter, PilotException, State
from pilot.cli.doctor.findings import Finding
from pilot.cli.doctor.resource import examine
from pilot.cli.exit_status import Exit
from pilot.cli.options import Json, PilotOptions, option
from pilot.cli.output.formats import counted, duration, size
from pilot.cli.output.terminal import plain, print_json, styled
from pilot.cli.output.wording import for_command_line
from pilot.cli.store import Store
from pilot.frontend import find_exposure, network_file_system, state_folder

_TIMEOUT = 30.0
_OTHER_SYSTEMS = {"qconf": ("SGE", "sge"), "pbsdsh": ("PBS", "pbs"), "bsub": ("LSF", "lsf")}
_MIN_FREE_BYTES = 200 << 20


def doctor(
    place: PilotOptions,
    store: Store,
    timeout: Annotated[str, option("The pilot", "TIME", "How long to wait in the queue (default: 30m).")] = "30m",
    as_json: Json = False,
) -> None:
    """Check the store, cores, GPUs and Slurm, and say how to mend problems.

    With --on, run a small job there, and check its store, shared folder, Python, GPUs and MPI.
    """
    findings = []
    if place.max_pilots is not None:
        raise BadParameter("--max-pilots does not apply: the checks run on one pilot.")
    checks = examine(store, place.fields(), library.timeout_seconds(timeout)) if place.are_given else _examine(store)
    with contextlib.closing(checks):  # This cancels the job if printing fails or is interrupted.
        for finding in checks:
            findings.append(finding)
            if not as_json:
                _print(finding)
    if as_json:
        print_json([finding._asdict() for finding in findings])
    sys.exit(Exit.FAILED if any(finding.result == "problem" for finding in findings) else Exit.OK)


def _print(finding: Finding) -> None:
    detail = ("\n" + " " * 17).join(map(plain, finding.detail.split("\n")))
    print(f"{styled(finding.result.ljust(8))} {finding.check:7} {detail}", flush=True)
    if finding.mend:
        print(f"{'':17}{styled('Mend:', bold=True)} {plain(finding.mend)}", flush=True)


def _examine(store: Store) -> Generator[Finding, None, None]:
    yield _folder()
    try:
        yield from _trial(store)
    except (PilotException, OSError) as error:
        mend = "Check --db or $PILOT_DB_URL, and that the server runs. Without either, Pilot uses a local SQLite file."
        yield Finding("store", "problem", for_command_line(error), mend)
    yield _slurm()
    for program, (system, resource) in _OTHER_SYSTEMS.items():
        if shutil.which(program):
            yield Finding(system, "ok", f"its commands are on $PATH; `pilot doctor --on {resource}` tries a job")


def _folder() -> Finding:
    elsewhere = "set PILOT_HOME to a folder of your own"
    try:
        folder = state_folder()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return Finding("folder", "problem", str(error), f"To keep state elsewhere, {elsewhere}.")
    if not os.access(folder, os.W_OK):
        return Finding("folder", "problem", f"{folder} is not writable", f"Change its owner, or {elsewhere}.")
    if exposure := find_exposure(folder):
        return Finding("folder", "problem", f"{exposure.problem}, so others can run code as you", f"{exposure.remedy}.")
    if free < _MIN_FREE_BYTES:
        return Finding("folder", "problem", f"{folder} is nearly full", f"Use `pilot rm`, or {elsewhere}.")
    return Finding("folder", "ok", f"{folder}, {size(free)} free")


def _trial(store: Store) -> Iterator[Finding]:
    """Run one unit in a Session that is then deleted, so that the answers are those of a real pilot."""
    began = time.monotonic()
    session = library.Session(store.db, store.db_name, name=f"doctor-{secrets.token_hex(3)}")
    try:
        manager = library.UnitManager(session)
        yield _store(session.as_dict()["database_url"])
        manager.add_pilots(pilot := library.PilotManager(session).submit_pilots({}))
        unit = manager.submit_units({"executable": "bash", "arguments": ["-c", ""]})
        if unit.wait(timeout=_TIMEOUT) != State.DONE:
            detail = f"a trial unit is {unit.state}: {unit.reason}. {' '.join(pilot.log[-3:])}"
            mend = f"See that bash is on $PATH, and that `{sys.executable} -m pip check` finds nothing broken."
            yield Finding("pilot", "problem", detail, mend)
            return
        yield Finding("pilot", "ok", f"a local pilot started and ran a unit in {duration(time.monotonic() - began)}")
        yield _cores(pilot.resource_detail)
        yield _gpus(pilot.resource_detail["nodes"][0])
    finally:
        session.close(cleanup=True)


def _store(url: str) -> Finding:
    if url.startswith("sqlite:///") and (kind := network_file_system(url.removeprefix("sqlite:///"))):
        detail = f"{url} is on {kind}, where SQLite is safe only if one host alone uses it"
        return Finding("store", "problem", detail, "export PILOT_DB_URL=managed, or set PILOT_HOME to a local disk.")
    return Finding("store", "ok", url)


def _cores(detail: dict[str, Any]) -> Finding:
    found, present = f"{counted(detail['cores'], 'core')} and {size(detail['memory'])} of memory", os.cpu_count() or 0
    limited = f" (the machine has {present} cores; affinity or a cgroup sets the limit)" * (present > detail["cores"])
    return Finding("cores", "ok", found + limited)


def _gpus(node: dict[str, Any]) -> Finding:
    if node["gpus"]:
        devices = zip(node["gpus"], node["gpu_memory"], strict=True)
        return Finding(
            "GPUs", "ok", ", ".join(f"{name} ({size(memory) or 'memory unknown'})" for name, memory in devices)
        )
    if not (files := glob.glob("/dev/nvidia[0-9]*")):
        return Finding("GPUs", "absent", "none is visible")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return Finding("GPUs", "problem", "$CUDA_VISIBLE_DEVICES hides them all", "unset CUDA_VISIBLE_DEVICES")
    mend = "Run nvidia-smi to check the driver. If it works, name the devices: export CUDA_VISIBLE_DEVICES=0,1"
    return Finding("GPUs", "problem", f"{files[0]} exists, but the driver reports no GPU", mend)


def _slurm() -> Finding:
    missing = [name for name in ("sbatch", "squeue", "scancel", "sinfo") if shutil.which(name) is None]
    if "sbatch" in missing:
        return Finding("Slurm", "absent", "sbatch is not on $PATH; --on slurm+ssh://HOST reaches a cluster from here")
    if missing:
        return Finding("Slurm", "problem", f"{missing[0]} is not on $PATH", "Load your site's Slurm module.")
    mend = "Run `scontrol ping`, and check $SLURM_CONF. Only --on slurm needs it."
    try:
        asked = subprocess.run(
            ["sinfo", "--noheader", "--format=%P %a"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return Finding("Slurm", "problem", f"sinfo gave no answer in {_TIMEOUT:g} s", mend)
    if asked.returncode:
        return Finding("Slurm", "problem", asked.stderr.strip().rpartition("\n")[2] or "sinfo failed", mend)
    if not (up := dict.fromkeys(line.split()[0] for line in asked.stdout.splitlines() if line.split()[1:] == ["up"])):
        return Finding("Slurm", "problem", "no partition is up", "Ask the administrators; `sinfo -R` may say why.")
    return Finding("Slurm", "ok", f"partitions for --queue: {', '.join(up)}")

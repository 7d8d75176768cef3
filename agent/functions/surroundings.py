"""Starts a worker after its `pre_exec` lines, or in a container, and decides which Python it runs."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.model.work import Settings
from pilot.system.state_folder import home
from pilot.values.packed import python_version

from ..commands import container
from ..commands.command_line import pre_exec_script
from ..context import AgentContext
from .packages import Packages, linked_packages
from .protocol import PROGRESS_DESCRIPTOR, SOCKET_DESCRIPTOR

# Any Python 3 can parse this. Processes that multiprocessing spawns find Pilot through the variable.
_IN_OTHER_PYTHON = """
import os, sys
found = "%d.%d" % sys.version_info[:2]
if found != {version!r}:
    sys.exit("%s is Python %s, and the pilot has {version}. %s" % ({which!r}, found, {advice!r}))
sys.path[:] = [{first!r}] + [each for each in sys.path if each] + [{last!r}]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [{first!r}, os.environ.get("PYTHONPATH")]))
try:
    import msgspec
except ImportError as error:
    sys.exit("%s cannot load the pilot's compiled packages (%s). %s" % ({which!r}, error, {advice!r}))
"""
_PYTHON_OF_IMAGE = (
    'command -v python3 >/dev/null && exec python3 "$@"; echo "its container image has no python3. $0" >&2; exit 127'
)
_ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX")


class Surroundings(NamedTuple):
    """What a worker is started in. Only calls for which it is equal share one."""

    pre_exec: tuple[str, ...]
    image: str | None
    folder: str  # The lines run here.
    mounts: tuple[str, ...]


def surroundings_of(settings: Settings, context: AgentContext) -> Surroundings:
    """This blocks, and may raise OSError or StagingError."""
    ticket, folder = context.ticket, settings.cwd or settings.folder
    folder = folder if os.path.isdir(folder) else "/"
    if settings.container is None:
        return Surroundings(settings.pre_exec, None, folder, ())
    # A worker is a client too, and reads and writes large values beside the store.
    store = ticket.address.path and ticket.address.path.parent
    paths = [folder, os.path.dirname(context.ticket_path), str(home()), str(store or ""), context.scratch.folder()]
    paths += [*container.paths_of(settings, ticket.root), *linked_packages(context.scratch.folder()).targets]
    return Surroundings(settings.pre_exec, settings.container, folder, container.mount_points(paths))


def worker_command(
    around: Surroundings, context: AgentContext, argv: Sequence[str], variables: Mapping[str, str], has_gpus: bool
) -> tuple[list[str], dict[str, str]]:
    """The words and variables that take the place of a plain worker's. This blocks."""
    packages = linked_packages(context.scratch.folder())
    # A line may use these descriptors for itself, or start a process that would keep them open.
    lines = ["{ :", *pre_exec_script(around.pre_exec), f"}} {SOCKET_DESCRIPTOR}>&- {PROGRESS_DESCRIPTOR}>&-"]
    if around.image is None:
        advice = "Activate one with that version. For its programs alone, add its bin folder to PATH instead"
        arguments = _for_other_python(argv, packages, "the environment that pre_exec activates", advice)
        for name in _ENVIRONMENTS:
            is_new = f"${name} && ${name} != {shlex.quote(context.environment.get(name, ''))}"
            is_first = f'$(type -P python3) == "${name}/bin/python3"'
            lines.append(f"if [[ {is_new} && {is_first} ]]; then exec python3 {shlex.join(arguments)}; fi")
        return ["bash", "-c", "\n".join([*lines, f"exec {shlex.join(argv)}"])], dict(variables)
    advice = (
        f"A function needs an image with Python {python_version()} and glibc, such as python:{python_version()}-slim"
    )
    gpus = context.machine.gpus if has_gpus else None
    words = container.launcher(around.image, around.mounts, variables, gpus)
    # -s and `unset` keep the host's packages out, since Apptainer passes on the home folder and the variables.
    words += ["/bin/sh", "-c", _PYTHON_OF_IMAGE, advice, "-s"]
    words += _for_other_python(argv, packages, "the python3 of its container image", advice)
    lines += [f"unset {name}" for name in ("PYTHONPATH", "PYTHONHOME") if name not in variables]
    return ["bash", "-c", "\n".join([*lines, f"exec {shlex.join(words)}"])], container.on_host(variables)


def _for_other_python(argv: Sequence[str], packages: Packages, which: str, advice: str) -> list[str]:
    """The arguments of the agent's Python, changed for another. One before 3.11 would stop at -P, without the cause."""
    code = argv.index("-c") + 1
    prologue = _IN_OTHER_PYTHON.format(
        version=python_version(), first=packages.first, last=packages.last, which=which, advice=advice
    )
    return [*(flag for flag in argv[1:code] if flag != "-P"), prologue + argv[code], *argv[code + 1 :]]

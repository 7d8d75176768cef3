"""The words and variables that run a program in an Apptainer image."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from msgspec.structs import replace

from pilot.model.states import Action
from pilot.model.work import Settings
from pilot.staging.local import locate

from ..node.gpus import NVIDIA, Gpus

# The image has these folders of its own. Mounting the host's would hide the image's programs.
_SYSTEM = frozenset(("bin", "etc", "lib", "lib32", "lib64", "opt", "run", "sbin", "usr", "var"))
_KERNEL = frozenset(("dev", "proc", "sys"))
# A unit's values for these are meant for the image, and could stop the host's bash and Apptainer.
_ONLY_INSIDE = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
# Each rank has a user namespace of its own, and so cannot read another's memory or descriptors.
MPI_DEFAULTS = {
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
    "UCX_POSIX_USE_PROC_LINK": "n",
}
# This runs after `pre_exec` and on each rank's node, so it sees their variables and files. Its arguments are the image,
# the names of the variables that overrule the image's, the number of paths to mount, those paths, and Apptainer's own.
_ENTER = r"""
fail() { echo "$1" >&2; exit 127; }
type -P apptainer >/dev/null ||
    fail "there is no apptainer on the PATH of $HOSTNAME. Load it in the pilot's pre_bootstrap, or in pre_exec"
[[ -e $1 ]] || fail "its container image $1 does not exist on $HOSTNAME"
for _name in $2; do [[ -z ${!_name+set} ]] || export "APPTAINERENV_$_name=${!_name}"; done
_mounts=()
for _path in "${@:4:$3}" "$TMPDIR" "$PMIX_SERVER_TMPDIR"; do
    [[ $_path == /?* && -e $_path ]] || continue
    _path=${_path//\"/\"\"}
    _mounts+=(--mount "type=bind,\"src=$_path\",\"dst=$_path\"")
done
shift $(($3 + 3))
exec apptainer --silent --nocolor exec --no-eval --pwd "$PWD" "${_mounts[@]}" "$@"
"""
_BASH_OR_SH = 'if command -v bash >/dev/null; then exec bash -c "$1"; fi; exec /bin/sh -c "$1"'


def launcher(image: str, paths: Sequence[str], variables: Mapping[str, str], gpus: Gpus | None) -> list[str]:
    """The words before the program. `variables` are those that Pilot and the unit set; `gpus` is None without any."""
    image = os.path.expanduser(image)
    names = [name for name in variables if name.isascii() and name.isidentifier()]
    names = [name for name in names if name not in (*_ONLY_INSIDE, "HOME", "PWD")]
    options = []
    if "HOME" in variables:  # Apptainer takes it from no variable.
        options += ["--home", variables["HOME"]]
    if gpus is not None:
        options.append("--nv" if gpus.variable == NVIDIA else "--rocm")
    if os.geteuid() == 0:  # Root may lack capabilities that Apptainer asks for. For others, the site's set-up decides.
        options.append("--userns")
    return ["bash", "-c", _ENTER, "apptainer", image, " ".join(names), str(len(paths)), *paths, *options, image]


def on_host(variables: Mapping[str, str]) -> dict[str, str]:
    """A unit's variables, as the processes outside its container get them."""
    return {f"APPTAINERENV_{name}" if name in _ONLY_INSIDE else name: value for name, value in variables.items()}


def with_shell_inside(settings: Settings, trapped: int | None) -> Settings:
    """Turn a shell line into a program for the image, which need not have bash. That shell survives `trapped`."""
    if settings.command is None:
        return settings
    line = f"trap : {trapped}; {settings.command}" if trapped else settings.command
    return replace(
        settings, command=None, executable="/bin/sh", arguments=("-c", _BASH_OR_SH, "sh", line), expand=False
    )


def paths_of(settings: Settings, root: str) -> list[str]:
    """What a unit must see besides its working folder. Files bring their folders, so that calls can share a worker."""
    linked = [each.source for each in settings.input_staging if each.action is Action.LINK and each.unit is None]
    files = [*settings.inputs, *(os.path.expanduser(locate(each, settings.folder, root)) for each in linked)]
    files += [os.path.realpath(each) for each in files]
    paths = [root, settings.folder, *map(os.path.dirname, settings.outputs)]
    return paths + [each if _is_system(folder := os.path.dirname(each), math.inf) else folder for each in files]


def mount_points(paths: Iterable[str]) -> tuple[str, ...]:
    """The fewest paths whose mounting shows all of these, also by way of links. This blocks."""
    given = {os.path.normpath(path) for path in paths if path}
    real = {os.path.realpath(path) for path in given}
    wanted = {path for path in given | real if not _is_system(path, 2)}
    outermost = [path for path in wanted if not any(str(folder) in wanted for folder in PurePath(path).parents)]
    return tuple(sorted(outermost, key=lambda path: (path not in real, path)))


def _is_system(path: str, depth: float) -> bool:
    """Whether it is the root, the kernel's, or within the system's folders and fewer than `depth` names long."""
    names = PurePath(path).parts[1:]
    return not names or names[0] in _KERNEL or (names[0] in _SYSTEM and len(names) < depth)

"""Shows the agent's copy of Pilot, and of what Pilot needs, to another Python of the same version.

Links lead to just those packages. The agent's others stay out of sight, so none stands in for a missing one.
"""

import os
import re
import tempfile
from functools import cache
from typing import NamedTuple

import pilot

_DISTRIBUTION = "pilot-jobs"
# The messages and pickles depend on the versions of these. For the others, the other Python's own copy goes first.
_OVERRULING = (_DISTRIBUTION, "cloudpickle", "msgspec", "tblib")


class Packages(NamedTuple):
    """Two folders of links, for the front and the end of `sys.path`, and where the links lead."""

    first: str
    last: str
    targets: tuple[str, ...]


@cache
def linked_packages(parent: str) -> Packages:
    """Make the links, in a new folder in `parent`. This blocks."""
    folder = tempfile.mkdtemp(prefix=".python-", dir=parent)
    first, last = f"{folder}/first/site-packages", f"{folder}/last/site-packages"  # That name marks them as installed.
    links = {f"{first if name in _OVERRULING else last}/{os.path.basename(path)}": path for name, path in _installed()}
    links.pop(f"{first}/pilot", None)
    own, agent = os.path.dirname(pilot.__file__), os.path.dirname(os.path.dirname(__file__))
    # In a checkout, these two packages lie beside `pilot` and not in it.
    beside = {name: os.path.join(os.path.dirname(agent), name) for name in ("agent", "schedulers")}
    parts = {name: f"{own}/{name}" for name in os.listdir(own)} | beside
    for link, target in (links | {f"{first}/pilot/{name}": path for name, path in parts.items()}).items():
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(target, link)
    return Packages(first, last, (folder, own, *beside.values(), *links.values()))


def _installed() -> list[tuple[str, str]]:
    """Each file or folder in `site-packages` that Pilot or a dependency has installed, with its distribution's name."""
    from importlib import metadata  # It is slow to import, and most agents do without it.

    found, names = [], [_DISTRIBUTION]
    for name in names:
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # It is needed only on another system.
            continue
        needed = [
            re.split(r"[^\w.-]", each)[0].lower() for each in distribution.requires or () if "extra ==" not in each
        ]
        names += [each for each in dict.fromkeys(needed) if each not in names]
        # A system's package manager may leave out the list of files.
        tops = {file.parts[0] for file in distribution.files or ()} or {name.replace("-", "_")}
        found += [(name, str(distribution.locate_file(top))) for top in tops - {"..", "__pycache__"}]
    return [(name, path) for name, path in found if os.path.exists(path) and "__editable__" not in path]

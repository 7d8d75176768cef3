"""Installs Pilot on another host by copying the packages that are installed here. Neither host needs an index."""

import contextlib
import hashlib
import inspect
import json
import os
import secrets
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pilot.launchers.start_failure import run_pre_bootstrap
from pilot.model.errors import BadParameter, PilotException
from pilot.model.records import PilotSpec
from pilot.staging.local import Item, LocalStager
from pilot.staging.remote import LOCAL, FileSystem, copy_files

from .install_advice import INSTALLED, pip_advice
from .shell import Refused, Shell, ssh_prefix

_OWN = "pilot-jobs"
_OWN_PACKAGES = ("pilot", "pilot.agent", "pilot.schedulers")  # In a checkout these lie side by side.
_NOT_COPIED = ("direct_url.json", "RECORD")
_TIMEOUT = 600.0
# It loads each compiled library that Pilot uses, so a missing system library shows now and not in a job.
_TRIAL = "import apsw, msgspec, psutil, pydantic_core, pymongo, pilot.api, pilot.cli.app, pilot.agent.startup"
_COMMAND = """#!/bin/sh
exec "$(dirname "$(readlink -f "$0")")/python" -P -m pilot "$@"
"""


def describe_python():  # type: ignore[no-untyped-def]
    """The facts that decide which compiled packages an interpreter can load. Any version of Python can run this."""
    import platform
    import sys
    import sysconfig

    version = ".".join(platform.python_version_tuple()[:2]) + getattr(sys, "abiflags", "")
    libc = "musl" if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "") else "glibc"
    system = " ".join([platform.system(), platform.machine(), libc])
    return [sys.executable, " ".join([platform.python_implementation(), version]), system]


def install(spec: PilotSpec, packages: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the path of the new environment's Python. An earlier installation stays until the new one works."""
    files = dict(_files_of([_OWN, *packages]))
    ssh = ssh_prefix(spec)
    shell, set_up = Shell(environment, ssh), "\n".join(run_pre_bootstrap(spec.pre_bootstrap))
    base = _matching_python(shell, spec, set_up)
    digest = hashlib.blake2b(base.encode(), digest_size=6)
    for name, path in sorted(files.items()):
        digest.update(os.fsencode(name) + hashlib.blake2b(path.read_bytes()).digest())
    link = shell.run(f"echo {INSTALLED}").splitlines()[-1]
    versions = f"{os.path.dirname(link)}/versions"
    final = f"{versions}/{metadata.version(_OWN)}-{digest.hexdigest()}"
    draft, trial = f"{final}.{secrets.token_hex(3)}.part", f"-I -c {shlex.quote(_TRIAL)}"
    quoted = dict(zip(("link", "final", "draft", "base"), map(shlex.quote, (link, final, draft, base)), strict=True))
    names = f"{set_up}\nset -e; umask 022; {' '.join(f'{name}={value}' for name, value in quoted.items())}\n"
    try:
        if not shell.run(f'{names}if "$final/bin/python" {trial} 2>/dev/null; then echo works; fi').endswith("works"):
            # The host's own packages stay visible, since users' functions may need them. Debian's venv lacks pip.
            site = shell.run(f"""{names}"$base" -m venv --without-pip --system-site-packages "$draft"
                printf %s {shlex.quote(_COMMAND)} >"$draft/bin/pilot"; chmod +x "$draft/bin/pilot"
                "$draft/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'""").splitlines()[-1]
            _send(files, site, FileSystem(ssh[-1], (ssh[0], "-C", *ssh[1:]), environment))
            shell.run(f'{names}"$draft/bin/python" {trial}; rm -rf "$final"; mv -T "$draft" "$final"', _TIMEOUT)
        # Pilots that still run need the installation that they started with, so the last one is kept.
        shell.run(
            f"""{names}last=$(readlink "$link" || true); [ "$last" != "$final" ] || exit 0
            ln -s "$final" "$draft"; mv -T "$draft" "$link"
            for old in "${{final%/*}}"/*; do
              [[ $old = "$final" || $old = "$last" || $old = *.part ]] || rm -rf "$old"
            done""",
            _TIMEOUT,
        )
    except Refused as error:
        cause = str(error).splitlines()[-1]
        raise BadParameter(f"Pilot was not installed on {ssh[-1]}: {cause}\n{pip_advice(ssh, spec.python)}") from None
    finally:
        with contextlib.suppress(PilotException):
            shell.run(f"rm -rf {quoted['draft']}", _TIMEOUT)
    return f"{link}/bin/python"


def _matching_python(shell: Shell, spec: PilotSpec, set_up: str) -> str:
    """The host's interpreter that is like this one. Functions and compiled packages work only with such a one."""
    assert shell.ssh is not None
    own_path, own_python, own_system = describe_python()  # type: ignore[no-untyped-call]
    version = own_python.split()[1]
    candidates = [spec.python] if spec.python else ["python3", f"python{version}", os.path.realpath(own_path)]
    probe = f"{inspect.getsource(describe_python)}\nimport json\nprint(json.dumps(describe_python()))"
    words = " ".join("~/" * each.startswith("~/") + shlex.quote(each.removeprefix("~/")) for each in candidates)
    said = shell.run(f'{set_up}\nfor each in {words}; do "$each" -c {shlex.quote(probe)} 2>/dev/null || true; done')
    found = [json.loads(line) for line in said.splitlines() if line.startswith('["')]
    for path, python, system in found:
        if (python, system) == (own_python, own_system):
            return str(path)
    host = shell.ssh[-1]
    if other := next((system for _, _, system in found if system != own_system), None):
        raise BadParameter(
            f"{host} is {other}, and this machine's packages are compiled for {own_system}. Nothing was installed.\n"
            + pip_advice(shell.ssh, spec.python)
        )
    seen = ", ".join(dict.fromkeys(f"{path} is {python}" for path, python, _ in found))
    raise BadParameter(
        f"{host} needs {own_python}, as here, but {seen or f'{candidates[0]} does not run there'}. Nothing was "
        "installed. Name one with --python, or load its module in the login script or in `pre_bootstrap`."
    )


def _files_of(wanted: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """The files of these packages and of all that they require, by their paths in site-packages."""
    for package in _with_requirements(wanted):
        listed = [each for each in package.files or () if each.parts[0] != ".." and each.name not in _NOT_COPIED]
        if canonicalize_name(package.name) == _OWN:
            yield from _own_files()
            info = f"pilot_jobs-{package.version}.dist-info"
            for each in package.files or ():  # A checkout's .egg-info has other names.
                if each.name in ("METADATA", "PKG-INFO", "entry_points.txt"):
                    yield f"{info}/{each.name.replace('PKG-INFO', 'METADATA')}", Path(str(each.locate()))
        elif not listed or json.loads(package.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
            raise BadParameter(
                f"The package {package.name} cannot be copied, since it is editable or does not list its files. "
                "Install it with plain `pip install` in a virtual environment."
            )
        else:
            located = ((str(each), Path(str(each.locate()))) for each in listed if "__pycache__" not in each.parts)
            yield from ((name, path) for name, path in located if path.is_file())


def _own_files() -> Iterator[tuple[str, Path]]:
    for package in _OWN_PACKAGES:
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None
        for path in (folder := Path(spec.origin).parent).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield str(Path(*package.split("."), path.relative_to(folder))), path


def _with_requirements(wanted: Iterable[str]) -> list[metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    seen: set[tuple[str, str]] = set()
    try:
        left = list(map(Requirement, wanted))
    except InvalidRequirement as error:
        raise BadParameter(f"That is not the name of a package: {error}") from None
    while left:
        name = canonicalize_name((requirement := left.pop()).name)
        try:
            package = found[name] = found.get(name) or _installed(name)
        except metadata.PackageNotFoundError:
            raise BadParameter(f"The package {requirement.name} is not installed here to copy.") from None
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, package.requires or ())
                left += [each for each in needs if each.marker is None or each.marker.evaluate({"extra": extra})]
    return list(found.values())


def _installed(name: str) -> metadata.Distribution:
    """A checkout's .egg-info may come first on the path, but it need not list its own files."""
    installed = (each for each in metadata.distributions(name=name) if each.read_text("RECORD"))
    return next(installed, None) or metadata.distribution(name)


def _send(files: Mapping[str, Path], site: str, host: FileSystem) -> None:
    with tempfile.TemporaryDirectory() as tree:
        for name, path in files.items():
            (link := Path(tree, name)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())  # The copy follows links.
        copy_files([Item(tree, site)], LOCAL, host, LocalStager())

"""Turns a unit's description into the record that is submitted, and a record back into a description."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.msgpack import decode, encode

from pilot.client.describe.directives import UnitFile
from pilot.model.errors import BadParameter
from pilot.model.features import Feature
from pilot.model.records import Blob, Edge, Need, Profile, Unit
from pilot.model.states import Action
from pilot.model.work import Settings, Work, encode_settings
from pilot.store.blobs import inline_or_blob
from pilot.values.paths import DeclaredPath

from .declared import declared_files, with_absolute_paths

MOST_SETTINGS_BYTES = 4 << 20  # more than Linux passes to a program
MOST_PARENTS_BYTES = 12 << 20  # a unit's record is one MongoDB document, of 16 MiB at most
_FEW_PARENTS = 100
DEPENDENCIES = {
    "depends_on": Need.DONE,
    "after_any": Need.FINAL,
    "after_failure": Need.FAILED,
    "after_start": Need.STARTED,
}
_KINDS = ("executable", "command", "function", "kernel")
_PROFILE, _SETTINGS = frozenset(Profile.__struct_fields__), frozenset(Settings.__struct_fields__)
_STAGING = ("input_staging", "output_staging")
_DECLARED = ("inputs", "outputs")
_FEATURES = {"container": Feature.CONTAINERS, "scratch": Feature.SCRATCH}
_NOT_WITH_SCRATCH = {
    "cwd": "each names the folder to run in. Bring files there with input_staging",
    "checkpoint_signal": "the checkpoint would be removed with the scratch folder",
}
_ONLY_WITH = {
    "arguments": ("executable", "kernel"),
    "args": ("function",),
    "kwargs": ("function",),
    "isolate": ("function",),
    "ranks": ("mpi", "kernel"),
    "checkpoint_before": ("checkpoint_signal",),
    "gpu_optional": ("gpus", "gpu_slots", "gpu_memory"),
}


class Template:
    """Checked description fields, encoded once for any number of units."""

    def __init__(self, chosen: dict[str, Any], folder: str | None = None, paths: Sequence[DeclaredPath] = ()) -> None:
        """`paths` are those among the arguments of a call."""
        _check_together(chosen)
        self.folder = folder or os.getcwd()
        given, chosen = chosen, with_absolute_paths(chosen, self.folder, paths)
        self.declared: dict[str, list[str]] = {name: chosen[name] for name in _DECLARED if name in chosen}
        # The paths stay as they were given, so that these fields can make a template for another call or folder.
        self.chosen = given if chosen is given else given | {name: chosen[name] for name in chosen.keys() - _DECLARED}
        needs = {name: value for name, value in chosen.items() if name in _PROFILE}
        settings = {name: value for name, value in chosen.items() if name in _SETTINGS}
        parents = [(uid, need) for name, need in DEPENDENCIES.items() for uid in chosen.get(name, ())]
        if "tags" in needs:
            needs["tags"] = tuple(sorted(set(needs["tags"])))
        if "checkpoint_signal" in needs:
            needs["checkpoint_signal"] = int(needs["checkpoint_signal"])
        if "grace" in needs:
            needs["requires"] = (*needs.get("requires", ()), Feature.GRACE.value)
        if needs.get("memory_growth", 1) > 1:
            needs["requires"] = (*needs.get("requires", ()), Feature.MEMORY_GROWTH.value)
        if self.declared:
            needs["requires"] = (*needs.get("requires", ()), Feature.FILES.value)
        if "environment_file" in settings:
            needs["requires"] = (*needs.get("requires", ()), Feature.OWN_ENVIRONMENT.value)
        if "actor" in needs:
            needs["requires"] = (*needs.get("requires", ()), Feature.ACTORS.value)
        if features := _features_of_surroundings(chosen):
            needs["requires"] = (*needs.get("requires", ()), *features)
        self.image: str | None = settings.get("container")
        if self.image is not None and not self.image.startswith("~"):  # The home folder is that of the pilot's host.
            settings["container"] = self.image = os.path.normpath(os.path.join(self.folder, self.image))
        if chosen.get("estimate"):
            needs["estimated"] = True
        for name, flag in zip(_STAGING, ("stages_in", "stages_out"), strict=True):
            if name in settings:
                needs[flag], settings[name] = True, [_stored(each) for each in settings[name]]
                parents += [(each["unit"], Need.FILE) for each in settings[name] if "unit" in each]
        if "cwd" in settings:
            settings["cwd"] = os.path.join(self.folder, os.path.expanduser(settings["cwd"]))
        if "function" in chosen or "stages_in" in needs or "stages_out" in needs or self.image:
            settings["folder"] = self.folder
        self.profile, self.settings = encode(Profile(**needs)), encode_settings(settings)
        if len(self.settings) > MOST_SETTINGS_BYTES:
            raise BadParameter(
                f"A unit's arguments, environment and directives take {len(self.settings) >> 20} MiB, above the limit "
                f"of {MOST_SETTINGS_BYTES >> 20}. Pass the data in a file."
            )
        self.parents: tuple[Edge, ...] = tuple(dict.fromkeys(parents))
        self.metadata = json.dumps(chosen["metadata"]).encode() if "metadata" in chosen else None

    def unit(self, uid: str, manager: str, work: Work, blobs: dict[Blob, bytes], inputs: Iterable[str] = ()) -> Unit:
        """Make one unit's record. `inputs` are the uids of the units whose results the call takes, in order."""
        chosen = self.chosen
        parents = (*self.parents, *((parent, Need.RESULT) for parent in inputs)) if inputs else self.parents
        if len(parents) > _FEW_PARENTS and len(encode(parents)) > MOST_PARENTS_BYTES:
            raise BadParameter(
                f"A unit depends on {len(parents):,} others, whose uids take more than the limit of "
                f"{MOST_PARENTS_BYTES >> 20} MiB. Gather them in two levels."
            )
        return Unit(
            uid,
            manager,
            self.profile,
            inline_or_blob(encode(work), blobs),
            parents=parents,
            name=chosen.get("name"),
            priority=chosen.get("priority", 0),
            estimate=chosen.get("estimate"),
            metadata=self.metadata,
            files=declared_files(self.declared) if self.declared else None,
        )


def chosen_fields(unit: Unit, work: Work) -> dict[str, Any]:
    """Return the description fields that made a record, except its function and that function's arguments."""
    derived = ("estimated", "stages_in", "stages_out", "held_by", "folder", "requires", "actor")
    chosen = {
        name: value for name, value in (json.loads(work.settings) | decode(unit.profile)).items() if name not in derived
    }
    for name in _STAGING:
        if name in chosen:
            chosen[name] = [_given(each) for each in chosen[name]]
    by_paths = set(unit.files.added if unit.files is not None else ())
    for name, wanted in DEPENDENCIES.items():
        if uids := [uid for uid, need in unit.parents if need is wanted and (uid, need) not in by_paths]:
            chosen[name] = uids
    own = {"name": unit.name, "priority": unit.priority or None, "estimate": unit.estimate}
    chosen |= {name: value for name, value in own.items() if value is not None}
    if unit.metadata is not None:
        chosen["metadata"] = json.loads(unit.metadata)
    return chosen


def _features_of_surroundings(chosen: dict[str, Any]) -> list[str]:
    features = [feature.value for name, feature in _FEATURES.items() if name in chosen]
    if "function" in chosen and "pre_exec" in chosen:
        features.append(Feature.WORKER_PRE_EXEC.value)
    # Brackets alone are common in real names, which an earlier version can stage.
    if "output_staging" in chosen and any({"*", "?"} & set(each["source"]) for each in chosen["output_staging"]):
        features.append(Feature.WILDCARDS.value)
    return features


def _stored(directive: dict[str, Any]) -> dict[str, Any]:
    source = directive["source"]
    return directive | {"source": source.name, "unit": source.unit} if isinstance(source, UnitFile) else directive


def _given(stored: dict[str, Any]) -> dict[str, Any]:
    source = UnitFile(stored["unit"], stored["source"]) if "unit" in stored else stored["source"]
    return {"source": source, "target": stored["target"], "action": Action(stored["action"])}


def _check_together(chosen: dict[str, Any]) -> None:
    kinds = [kind for kind in _KINDS if kind in chosen]
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none"
        raise BadParameter(f"A unit needs exactly one of executable, command, function and kernel; this has {found}.")
    for name in chosen.keys() & _ONLY_WITH:
        if not any(other in chosen for other in _ONLY_WITH[name]):
            raise BadParameter(
                f"A unit's {name} has no meaning without {' or '.join(_ONLY_WITH[name])}. Set that too, or drop it."
            )
    if "scratch" in chosen and (wrong := [name for name in _NOT_WITH_SCRATCH if name in chosen]):
        raise BadParameter(f"A unit takes scratch or {wrong[0]}, not both: {_NOT_WITH_SCRATCH[wrong[0]]}.")
    if "gpus" in chosen and "gpu_slots" in chosen:
        raise BadParameter("A unit takes gpus or gpu_slots, not both.")
    if (gpus := chosen.get("gpus", 0)) > 1 and gpus != int(gpus):
        raise BadParameter(f"gpus={gpus} is neither whole devices nor a fraction of one. Round it up.")
    if any(isinstance(each["source"], UnitFile) for each in chosen.get("output_staging", ())):
        raise BadParameter("unit.file() is a source for input_staging; output_staging takes the unit's own files.")
    if "function" in chosen and (wrong := [name for name in ("mpi", "post_exec") if name in chosen]):
        raise BadParameter(
            f"A function runs in a worker, without a shell or launcher, so it takes no {wrong[0]}. Use an executable."
        )

"""Sets a worker up for a nipype workflow, and runs its nodes there. Stored units name these functions."""

import contextlib
import copyreg
import fcntl
import hashlib
import io
import os
import pickle
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from nipype import config, logging
from traits.constants import TraitKind
from traits.ctrait import CTrait

Settings = dict[str, dict[str, str]]


def worker_arguments(nodes: Iterable[Any]) -> tuple[Settings, list[object]]:
    """The arguments of `set_up`, which are what MultiProc's processes would inherit from the script."""
    settings = {name: dict(section) for name, section in config._sections.items()}  # noqa: SLF001
    settings["monitoring"]["enabled"] = str(config.resource_monitor)
    finder = _DefinitionFinder()
    for node in nodes:
        with contextlib.suppress(Exception):  # Such a node fails alone, when it is submitted.
            finder.dump((node.interface, node.inputs))
    return settings, finder.found


class _DefinitionFinder(pickle.Pickler):
    """Notes the script's own classes and functions in what it pickles."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.found.append(value)
        return NotImplemented


def _reduce_trait(trait: Any) -> Any:
    """A class of the script travels with its traits.

    traits 7.3 crashes the interpreter when it pickles a property that has a validator, such as `OutputMultiObject`.
    """
    metadata = vars(trait)  # This makes the dict. A trait that is pickled without one is unusable when it is loaded.
    if (functions := trait.property_fields) is None or functions[2] is None:
        return trait.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return property_trait, (functions, trait.default_value(), trait.handler, metadata)


def property_trait(functions: tuple[Any, ...], default: tuple[Any, ...], handler: Any, metadata: dict[str, Any]) -> Any:
    """Make such a property again."""
    trait: Any = CTrait(TraitKind.property)  # type: ignore[call-arg]
    trait.property_fields, trait.handler, trait.__dict__ = functions, handler, metadata
    trait.set_default_value(*default)
    return trait


copyreg.pickle(CTrait, _reduce_trait)


def set_up(settings: Settings, definitions: list[object]) -> None:
    """Take on nipype's global configuration.

    A node reads its parents' result files, which name the script's `definitions`. As arguments, those arrive here too.
    """
    config.update_config(settings)
    for name, value in settings["monitoring"].items():
        config.set("monitoring", name, value)
    config.resource_monitor = settings["monitoring"]["enabled"]
    logging.disable_file_logging()
    if config.getboolean("logging", "log_to_file"):
        logging.enable_file_logging()


def run_node(node: Any, updatehash: bool, lock_file: str | None) -> None:
    """The node's result stays in its folder, where nipype looks for it."""
    if getattr(node.interface, "terminal_output", "") == "stream":  # MultiProc does the same.
        node.interface.terminal_output = "allatonce"
    with _folder_lock(node.output_dir(), lock_file):
        node.run(updatehash=updatehash)


@contextlib.contextmanager
def _folder_lock(folder: str, lock_file: str | None) -> Iterator[None]:
    """Units outlive a killed script, and nipype empties a node's folder to run it. So the next run's unit waits.

    Each folder has one byte of the lock file, since a file in the folder itself would be removed.
    """
    with contextlib.ExitStack() as stack:
        if lock_file is not None:
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                os.makedirs(os.path.dirname(lock_file), exist_ok=True)
                file = stack.enter_context(open(lock_file, "ab"))
                fcntl.lockf(file, fcntl.LOCK_EX, 1, int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:7]))
        yield

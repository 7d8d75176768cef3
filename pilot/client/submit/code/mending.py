"""Gives a stored function the user's modules as their files are now, for a retry that the user asks for."""

import ast
import contextlib
import io
import os
import pickle
from collections.abc import Callable
from typing import NoReturn

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.model.records import Blob, Value
from pilot.store.blobs import content_blob
from pilot.values.packed import Variable, read_packed
from pilot.values.snapshot import Snapshot, read_snapshot

from .sources import read_again


def with_present_code(function: Value, read: Callable[[Value], bytes], blobs: dict[Blob, bytes]) -> Value:
    """The same function if no module has changed. Otherwise a new one, whose blobs are added to `blobs`."""
    if (packed := read_packed(read(function))).snapshot is None:
        return function
    old = read_snapshot(read(packed.snapshot))
    assert packed.settings is not None and packed.lineage is not None
    before, after = (list(map(os.fsdecode, each)) for each in (packed.settings.path_before, packed.settings.path_after))
    new = read_again(old, before, after)
    if new is None or old.modules.items() <= read_snapshot(new[1]).modules.items():
        return function
    # The other variables came from the old source, and would undo the edit.
    variables = [each for each in packed.variables if _was_set_by_script(each, each[0][0] in packed.assigned, old)]
    lineage = replace(packed.lineage, script=f"{packed.lineage.script.partition('.')[0]}.{new[0].key}")
    if (dedication := packed.dedication) is not None and dedication.initializer is not None:
        dedication = replace(dedication, initializer=with_present_code(dedication.initializer, read, blobs))
    data = encode(replace(packed, lineage=lineage, variables=variables, snapshot=new[0], dedication=dedication))
    blobs.update([new, (blob := content_blob(data), data)])
    return blob


def _was_set_by_script(variable: Variable, assigned: bool, snapshot: Snapshot) -> bool:
    """A literal in the module's source tells for certain. Otherwise the script's own source is the evidence."""
    module, name, *deeper = variable[0][0]
    if deeper or (source := snapshot.modules.get(str(module))) is None:
        return assigned
    try:
        statements = ast.parse(source.text).body
    except (SyntaxError, ValueError):
        return assigned
    naming = [each for each in statements if _names(each, str(name))]
    if len(naming) == 1 and isinstance(only := naming[0], ast.Assign | ast.AnnAssign) and only.value is not None:
        if not all(isinstance(each, ast.Name) for each in getattr(only, "targets", ())):
            return assigned
        with contextlib.suppress(ValueError, TypeError):
            literal = ast.literal_eval(only.value)
            try:
                return bool(_PlainUnpickler(io.BytesIO(variable[1])).load() != literal)
            except pickle.UnpicklingError:
                # The module's own import may have filled a registry.
                return assigned or not isinstance(literal, dict | list | set)
    return assigned or (not naming and not any(_names(each, "*") for each in statements))


def _names(statement: ast.stmt, name: str) -> bool:
    """Whether a statement at the top of a module binds or uses the variable as the module is imported."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return statement.name == name
    for node in ast.walk(statement):
        if isinstance(node, ast.alias) and (node.asname or node.name).partition(".")[0] == name:
            return True
        if getattr(node, "name", None) == name:
            return True
        changed = node.value if isinstance(node, ast.Attribute | ast.Subscript) else node
        if getattr(changed, "id", None) == name and (isinstance(node, ast.Attribute) or _stores(node)):
            return True
    return False


def _stores(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


class _PlainUnpickler(pickle.Unpickler):
    """Loads only built-in values, so that a retry from the command line imports none of the user's code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(name)

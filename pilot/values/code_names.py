"""What a function's bytecode mentions."""

import contextlib
import dis
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FunctionType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")
_OPERANDS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
# With these methods, pandas takes a variable of the calling function from text, as in "size > @LIMIT".
_TAKE_EXPRESSIONS, _IN_EXPRESSION = frozenset({"query", "eval"}), re.compile(r"@(\w+(?:\.\w+)*)")


class Names(NamedTuple):
    """What a function's code, with the code nested in it, mentions."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]  # Relative names begin with dots. `from a import b` gives "a" and "a.b".
    whole: tuple[str, ...]  # These names are used other than to take an attribute.


@lru_cache(maxsize=1 << 14)
def names_in(code: CodeType) -> Names:
    found: tuple[set[str], ...] = set(), set(code.co_names), set(), set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in _LOADS and instructions[index + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            found[3].add(instruction.argval)
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            found[0].add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            module = "." * level + instruction.argval
            found[2].update([module], (f"{module}{'.' * bool(instruction.argval)}{each}" for each in members or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for names, more in zip(found, names_in(constant), strict=True):
                names.update(more)
        elif isinstance(constant, str) and not _TAKE_EXPRESSIONS.isdisjoint(code.co_names):
            for dotted in _IN_EXPRESSION.findall(constant):
                found[0].add(dotted.partition(".")[0])
                found[1].update(dotted.split("."))
                found[3].add(dotted.rpartition(".")[2])
    return Names(*(tuple(sorted(names)) for names in found))


@lru_cache(maxsize=1 << 14)
def used_whole(code: CodeType) -> frozenset[str]:
    """The variables and attributes that are used in any other way than `d[key]`, `d.get(...)` or `key in d`."""
    found: set[str] = set()
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if "LOAD_" in step.opname and step.opname not in ("LOAD_CONST", "LOAD_CLOSURE"):
            first, second = steps[index + 1], steps[min(index + 2, len(steps) - 1)]
            indexed = first.opname in _OPERANDS and second.opname == "BINARY_SUBSCR"
            asked = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval == "get"
            several = isinstance(step.argval, tuple)  # Later versions of Python load two variables at once.
            if several or not (indexed or asked or first.opname == "CONTAINS_OP"):
                found.update(step.argval if several else [step.argval])
    return frozenset(found.union(*(used_whole(each) for each in code.co_consts if isinstance(each, CodeType))))


def absolute_names(imports: Iterable[str], package: str | None) -> Iterator[str]:
    for name in imports:
        with contextlib.suppress(ImportError):  # A relative name may lead out of its package.
            yield resolve_name(name, package)


def imports_of(function: FunctionType) -> Iterator[str]:
    """The modules that a function imports when it runs, and the packages above them."""
    for name in absolute_names(names_in(function.__code__).imports, function.__globals__.get("__package__")):
        while name:
            yield name
            name = name.rpartition(".")[0]

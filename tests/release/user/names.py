"""Run by the release: prints its modules, its entry points, and a pickle of each name that users' pickles can hold."""

import inspect
import json
import pickle
import pkgutil
import sys
import typing
from importlib import import_module
from importlib.metadata import distribution

import pilot

# No annotation leads to these. Units and tasks are pickled as calls of them, or hold them.
UNANNOTATED = [
    "pilot.client.calls:_Unavailable",
    "pilot.client.calls:unit_named",
    "pilot.functions.spaces:TaskName",
    "pilot.functions.spaces:TaskNames",
    "pilot.functions.tasks:_run_shell",
    "pilot.functions.tasks:_Shell",
    "pilot.pickling:result",
]


def is_ours(value):
    return isinstance(value, type) and value.__module__.startswith("pilot.")


def classes_in(annotation):
    yield from filter(is_ours, [typing.get_origin(annotation) or annotation])
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def given_out(value):
    """The classes that a function or a class's public members return, and the subclasses of an exception."""
    if inspect.isfunction(value):
        yield from classes_in(value.__annotations__.get("return"))
    elif is_ours(value):
        for name, member in inspect.getmembers_static(value):
            if not name.startswith("_"):
                yield from given_out(getattr(member, "fget", member))
        yield from value.__subclasses__() if issubclass(value, Exception) else ()


def reachable():
    public = [getattr(pilot, name) for name in pilot.__all__]
    public += [each for each in vars(pilot.radical).values() if getattr(each, "__module__", "") == "pilot.radical"]
    public.append(pilot.dashboard.serve)
    pending = [each if is_ours(each) or inspect.isfunction(each) else type(each) for each in public]
    found = {*map(pkgutil.resolve_name, UNANNOTATED), *map(vars(pilot.launchers).get, pilot.launchers.__all__)}
    while pending:
        if (value := pending.pop()) not in found and value.__module__.startswith("pilot."):
            found.add(value)
            pending += given_out(value)
    return found


if __name__ == "__main__":
    modules = [each.name for each in pkgutil.walk_packages(pilot.__path__, "pilot.") if "__main__" not in each.name]
    for module in modules:
        import_module(module)
    pickles = {f"{each.__module__}:{each.__qualname__}": pickle.dumps(each, 5).hex() for each in reachable()}
    entry_points = [each.value for each in distribution("pilot-jobs").entry_points]
    json.dump({"modules": modules, "entry_points": entry_points, "pickles": pickles}, sys.stdout)

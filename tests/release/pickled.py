"""The classes and functions of Pilot that stored pickles can name."""

import ast
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import pilot

# These reach a pickle as a unit's function or as an argument, so no reducer names them.
OTHERS = [
    "pilot.client.api.session:actor_named",
    "pilot.functions.putting:connection_named",
    "pilot.functions.spaces:TaskNames",
    "pilot.integrations.joblib_arrays:_protected",
    "pilot.integrations.joblib_worker:run_batch",
    "pilot.integrations.nipype_worker:run_node",
    "pilot.integrations.nipype_worker:set_up",
    "pilot.integrations.slurminade:run_calls",
    "pilot.values.actor_calls:call_method",
    "pilot.values.large:load",
    "pilot.values.sentinels:sentinel_at",
    "pilot.values.shared_objects:SharedObject",
]


def pickled_names():
    modules = _modules_that_pickle()
    found = [*map(pkgutil.resolve_name, OTHERS), *(getattr(pilot, name) for name in pilot.__all__)]
    found += [vars(module).get(name) for module in modules for name in _named_by_reducers(module)]
    members = [each for each in found if inspect.isclass(each) or inspect.isfunction(each)]
    members += _with_subclasses(pilot.PilotException)
    return {f"{each.__module__}:{each.__qualname__}" for each in members if each.__module__.startswith("pilot.")}


def _modules_that_pickle():
    packages = map(import_module, ("pilot.client", "pilot.functions", "pilot.integrations", "pilot.values"))
    names = (each.name for top in packages for each in pkgutil.walk_packages(top.__path__, f"{top.__name__}."))
    return [import_module(name) for name in names if "snakemake" not in name]


def _named_by_reducers(module):
    """A reducer returns a tuple that starts with a callable, and may end with one that sets the state."""
    for function in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(function, ast.FunctionDef) and "reduce" in function.name:
            for node in ast.walk(function):
                if isinstance(node, ast.Tuple) and node.elts:
                    yield from (each.id for each in (node.elts[0], node.elts[-1]) if isinstance(each, ast.Name))


def _with_subclasses(kind):
    """Only those of the modules that pickle count, since what else has been imported varies."""
    own = kind.__module__.startswith(("pilot.client", "pilot.functions", "pilot.model", "pilot.values"))
    return [kind] * own + [each for child in kind.__subclasses__() for each in _with_subclasses(child)]

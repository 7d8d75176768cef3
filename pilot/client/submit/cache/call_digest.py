"""The digest of a function and its arguments, with what they use that a walk over their values cannot see."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from pilot.client.connection.connection import Connected
from pilot.client.connection.mirror import Tracked, record_of
from pilot.client.submit.code.module_state import BY_COMPUTED_IMPORT, ModuleState
from pilot.client.submit.code.packer import PackedFunction
from pilot.client.submit.code.script_function import script_names
from pilot.client.submit.code.sources import may_be_unloaded_own
from pilot.model.records import Unit
from pilot.staging.digests import combine
from pilot.values import pickling, script_settings
from pilot.values.code_names import used_whole
from pilot.values.own_modules import is_own, members
from pilot.values.packed import python_version
from pilot.values.picklers import ANY_LOADED_MODULE, SCRIPT

from .fingerprint import WIDENING, AnyOrder, Walk, any_order, sees_keyword_order
from .modules import Sources

_SEES_ARGV = frozenset({"argv", "parse_args", "parse_known_args"})
_SET_FOR_WORKERS = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class CallDigest:
    """For the calls of one function, as `packed` holds it. `environment` names the variables that their units set.

    `self_contained` says that the calls so far need neither the user's modules nor the script's settings.
    """

    def __init__(
        self, function: Any, packed: PackedFunction, key_of: Callable[[str], str], environment: Iterable[str]
    ) -> None:
        self.packed, self.self_contained = packed, True
        self._function, self._key_of, self._sources = function, key_of, Sources(packed.snapshot)
        code, self._mentioned = self._digest((python_version(), function), frozenset(), sharing=False)
        self._code, self._widened_code = code, {self._mentioned: code}
        if beside := [*self._computed_by_worker(environment), *script_settings.affecting_results().items()]:
            self._code = combine("beside", [self._code, self._digest(beside, frozenset(), sharing=False)[0]])
            self.self_contained = False

    def of(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
        function, keywords = self._function, dict(kwargs)
        if isinstance(function, FunctionType) and (kwargs or not pickling.SCALARS.issuperset(map(type, args))):
            code = function.__code__
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            looked_up = set(names) - used_whole(code)
            given = zip(names[: code.co_argcount], args, strict=False)
            args = (
                *(any_order(each) if name in looked_up else each for name, each in given),
                *args[code.co_argcount :],
            )
            keywords |= {
                name: any_order(keywords[name])
                for name in looked_up.intersection(names[code.co_posonlyargcount :], keywords)
            }
        call = args, keywords if sees_keyword_order(function) else AnyOrder(keywords)
        digest, mentioned = self._digest(call, self._mentioned, sharing=True)
        # Code among the arguments may see more of what the function uses.
        if mentioned not in (widened := self._widened_code):
            widened[mentioned] = self._digest((python_version(), function), mentioned, sharing=False)[0]
        return self._code + digest + (widened[mentioned] if widened[mentioned] != widened[self._mentioned] else b"")

    def _digest(self, value: object, widened: frozenset[str], sharing: bool) -> tuple[bytes, frozenset[str]]:
        """The digest, and the names that have made more things count."""
        while True:
            walk = Walk(self._key_of, self._sources, widened, sharing)
            walk.mentioned |= widened
            digest, more = walk.digest(value), self._unseen(walk)
            if (mentioned := frozenset(walk.mentioned & (WIDENING | {"__subclasses__"}))) == widened:
                break
            widened = mentioned
        settings: dict[str, object] = (
            {name: os.environ[name] for name in sorted(walk.texts & set(os.environ)) if not name.startswith("PILOT_")}
            if walk.texts
            else {}
        )
        if walk.mentioned & _SEES_ARGV and sys.argv[1:]:
            settings[""] = sys.argv[1:]
        self.self_contained &= not (walk.uses_modules or walk.counted or settings)
        more += [walk.digest(settings)] if settings else []
        if walk.unpickles and (loaded := self._sources.loaded()):
            more.append(walk.source_digest(loaded))
        more += self._sources.effects(walk.modules - walk.counted)
        return combine("more", [digest, *more]) if more else digest, widened

    def _unseen(self, walk: Walk) -> list[bytes]:
        """Digests of what the code can reach by a computed name or a later import. Each may lead to more."""
        digests: list[bytes] = []
        done: set[object] = set()
        while found := [(name, value) for name, value in self._reachable(walk).items() if name not in done]:
            done.update(name for name, _ in found)
            digests += map(walk.digest, found)
        return digests

    def _reachable(self, walk: Walk) -> dict[object, object]:
        found: dict[object, object] = {}
        references = walk.unseen
        if "__subclasses__" in walk.mentioned:
            pairs: Iterable[tuple[int, list[type]]] = enumerate(type.__subclasses__(kind) for kind in walk.classes)
            found.update((position, subclasses) for position, subclasses in pairs if subclasses)
        any_module = references & {*BY_COMPUTED_IMPORT, ANY_LOADED_MODULE}
        if any_module or any(is_own(module) or may_be_unloaded_own(module) for module, name in references if not name):
            state = ModuleState(references)
            references = state.references
            walk.uses_modules |= bool(state.reached or any_module)
            walk.mentioned.update(name for module, name in references if not module)
            if references & BY_COMPUTED_IMPORT:
                found["any module"] = walk.source_digest(self._sources.names())
            for module, name in sorted(state.reached):
                if name in (variables := members(module)):
                    if not self._sources.is_as_written(module, name, variables[name]):
                        found[module, name] = variables[name]
                    else:
                        if module not in walk.counted:  # the variable counts by its module's source
                            found[module] = walk.source_digest([module])
                        walk.note_texts(_constants(variables[name]))
        if (SCRIPT, "") in references:
            script = members(SCRIPT)
            names = sorted(script_names({(SCRIPT, "")}, script) - {"__file__", "__package__"})
            found.update(((SCRIPT, name), script[name]) for name in names if not _is_handle(script[name]))
        return found

    def _computed_by_worker(self, environment: Iterable[str]) -> list[bytes]:
        """Where a worker keeps what its own import gives, the script's value says too little, so the source counts."""
        state = self.packed.state
        data = [(module, name) for module, name in state.reached if _is_data(members(module).get(name, len))]
        own = self._sources.machine_variables([*_SET_FOR_WORKERS, *environment]) if data else frozenset()
        modules = state.left_behind | {module for module, name in data if (module, name) in own}
        return sorted(self._sources.digests(modules).values())


def _constants(value: object) -> list[object]:
    """The scalars in a literal, or in a function's code and defaults."""
    found: list[object] = [value]
    for each in found:
        if isinstance(each, FunctionType):
            found += each.__code__, each.__defaults__
        elif isinstance(each, dict | list | tuple | frozenset):
            found += [*each, *(each.values() if isinstance(each, dict) else ())]
        else:
            found += getattr(each, "co_consts", ())
    return found


def _is_data(value: object) -> bool:
    return not callable(value) and not isinstance(value, ModuleType)


def _is_handle(value: object) -> bool:
    """A Session, manager or pilot is new in every run, and says where work runs rather than what it gives."""
    is_unit = isinstance(value, Tracked) and isinstance(record_of(value), Unit)
    return isinstance(value, Connected | Tracked) and not is_unit

"""Builds small programs at random: a few modules, and a script that compares Pilot's answers with plain calls'."""

import random

MODULES = ("config", "lib", "shapes", "late")

_SOURCES = {
    "config.py": """
RATE = {n}
SCALE = abs({n}) + 1
WEIGHTS = {weights}

class Options:
    def __init__(self):
        self.shift = {n}

OPTIONS = Options()
""",
    "shapes/__init__.py": "from .solid import Solid\n",
    "shapes/solid.py": """
import config

class Solid:
    density = {n}

    def __init__(self, size):
        self.size = size

    @property
    def mass(self):
        return self.size {op} self.density {op} config.RATE

    @staticmethod
    def unit():
        return {n}
""",
    "late.py": "def value(x):\n    return x {op} {n}\n",
    "lib.py": """
import functools, importlib, random, sys
import config
from config import WEIGHTS
from shapes import Solid

_MISSING = object()
HANDLERS = {{}}

class Refused(Exception):
    def __init__(self, value, why):
        super().__init__(f"{{value}} is {{why}}")
        self.value = value

def offset(amount):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args) {op} amount
        return wrapper
    return decorate

def handler(function):
    HANDLERS[function.__name__] = function
    return function

@handler
def first(x):
    return x {op} {n}

@handler
def second(x):
    return x {op} config.SCALE

@offset({n})
def decorated(x):
    return x {op} config.RATE

def defaulted(x, given=_MISSING):
    return x {op} ({n} if given is _MISSING else given)

def ordered(x):
    return functools.reduce(lambda total, weight: total * 3 + weight, WEIGHTS.values(), x)

def dispatched(x):
    return sum(each(x) for each in HANDLERS.values())

def named(x):
    return globals()["first"](x)

def drawn(x):
    random.seed(x {op} {n})
    return random.randrange(1000)

def massive(x):
    return Solid(x).mass {op} Solid.unit() {op} config.OPTIONS.shift

def lazy(x):
    import late
    return late.value(x)

def picky(x):
    if x % 3 == {n} % 3:
        raise Refused(x, "not wanted")
    return x

def multiplier(factor):
    return lambda x: x * factor {op} config.RATE

def evaluated(x):
    return eval("second(x)")

def fetched(x):
    return x {op} getattr(config, "RA" + "TE")

def loaded(x):
    return x {op} sys.modules["config"].SCALE

def plugged(x):
    return importlib.import_module("la" + "te").value(x)

def imported(x):
    from config import RATE
    return x {op} RATE

class Step:
    pass

class Shift(Step):
    amount = {n}

def stepped(x):
    return x {op} sum(each.amount for each in Step.__subclasses__())

@functools.singledispatch
def typed(x):
    return 0

@typed.register
def _(x: int):
    return x {op} config.RATE

@functools.cache
def remembered(x):
    return x {op} {n}

remembered.factor = {n}

def tagged(x):
    return remembered(x) {op} remembered.factor

class Lazy:
    @functools.cached_property
    def value(self):
        return config.SCALE {op} {n}

def delayed(x):
    return x {op} Lazy().value

halved = functools.partial(lambda by, x: x // by {op} config.RATE, {n})
""",
}

_PRELUDE = """
import dataclasses, functools, json, os, pathlib, sys, types
from random import randrange, seed
import config, lib, pilot, shapes

BASE = {n}
TABLE = {weights}

@dataclasses.dataclass
class Point:
    x: int
    bias = {n}

    def norm(self):
        return self.x {op} BASE {op} self.bias

@functools.cache
def triangle(x):
    return 0 if x <= 0 else x + triangle(x - 1)

def seeded(x):
    seed(x)
    return randrange(1000)

def weighed(x):
    return x {op} weighed.factor

weighed.factor = {n}

def outcome(call):
    try:
        return repr(call())
    except Exception as error:
        return f"{{type(error).__name__}}: {{error}} {{vars(error)}}"

def check(function, *args):
    for cache in (False, True):
        unit = manager.submit_units({{"function": function, "args": args, "cache": cache}})
        checks.append((sys._getframe(1).f_lineno, outcome(lambda: function(*args)), unit))

checks = []
session = pilot.Session()
manager = pilot.UnitManager(session)
"""

_ENDING = """
for path, text in json.loads(pathlib.Path("edits.json").read_text()).items():
    pathlib.Path(path).write_text(text)
manager.add_pilots(pilot.PilotManager(session).submit_pilots({"cores": 2}))
found = [(line, plain, outcome(unit.result), unit.cached) for line, plain, unit in checks]
print(json.dumps(found))
session.close()
"""

_TERMS = [
    *(f"lib.{name}(x)" for name in ("decorated", "defaulted", "ordered", "dispatched", "named", "drawn", "massive")),
    *(f"lib.{name}(x)" for name in ("evaluated", "fetched", "loaded", "plugged", "imported", "stepped", "typed")),
    *("lib.tagged(x)", "lib.delayed(x)", "lib.halved(x)", "eval('BASE')", "TABLE['a']"),
    *("int(os.environ.get('OFFSET', 0))", "len(sys.argv)"),
    *("lib.lazy(x)", "lib.picky(x)", "Point(x).norm()", "triangle(x % 9)", "seeded(x)", "weighed(x)", "config.RATE"),
    *("BASE", "list(TABLE.values())[0]", "shapes.Solid(x).mass"),
]
_CHANGES = [
    "BASE = {n}",
    "TABLE = {weights}",
    "Point.bias = {n}",
    "weighed.factor = {n}",
    "config.RATE = {n}",
    "config.SCALE = {n}",
    "config.OPTIONS.shift = {n}",
    "config.WEIGHTS['b'] = {n}",
    "config.WEIGHTS['a'] = config.WEIGHTS.pop('a')",
    "shapes.Solid.density = {n}",
    "lib.HANDLERS['third'] = lambda x: x {op} BASE",
    "lib.Shift.amount = {n}",
    "lib.remembered.factor = {n}",
    "lib.typed.register(int, lambda x: x {op} {n})",
    "os.environ['OFFSET'] = '{n}'",
    "sys.argv.append('{n}')",
    "lib.defaulted = lib.multiplier({n})",
]
_CALLS = [
    "check(lambda x: {expression}, {n})",
    "check(lambda x: Point({expression}), {n})",
    "check((lambda extra: lambda x: {expression} {op} extra)({n}), {n})",
    "check(lib.{function}, {n})",
    "check(lib.multiplier({n}), {n})",
    "check(Point({n}).norm)",
    "check(lambda solid: solid.mass, shapes.Solid({n}))",
    "check(lambda table: list(table), {weights})",
    "check(lambda table: table['b'], {weights})",
    "check(lambda settings: list(vars(settings)), types.SimpleNamespace(**{weights}))",
    "check(functools.partial(lambda **given: list(given), **{weights}))",
    "check(lambda module: module.RATE, config)",
    "check(lambda function: function({n}), lib.{function})",
]


class _Parts(dict):
    """Fills each placeholder of a template with a new random part."""

    def __init__(self, dice):
        self.dice = dice

    def __missing__(self, name):
        dice = self.dice
        if name == "expression":
            return f" {self['op']} ".join(dice.sample(_TERMS, 3))
        if name == "weights":
            return {key: "abc".index(key) + 1 for key in dice.sample("abc", 3)}
        if name == "function":
            return dice.choice([term[4:-3] for term in _TERMS if term.startswith("lib.")])
        return dice.choice("+-*") if name == "op" else dice.randrange(1, 9)


def modules(seed):
    """The modules' sources by path. Each seed gives the same names other numbers and operators."""
    parts = _Parts(random.Random(seed))
    return {path: text.format_map(parts) for path, text in _SOURCES.items()}


def script(seed, steps=30):
    """It makes calls, changes variables between them, applies `edits.json`, and only then lets the calls run."""
    dice = random.Random(seed)
    lines = [_PRELUDE, *(dice.choice(_CHANGES if dice.random() < 0.4 else _CALLS) for _ in range(steps))]
    return "\n".join(line.format_map(_Parts(dice)) for line in lines) + _ENDING

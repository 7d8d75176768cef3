"""Cache keys that were right in the release stay the same, so that stored outcomes are still found."""

import subprocess
import sys

MODULES = {
    "beside.py": """
import threading
L = threading.Lock()
TABLE = {"a": 1, "b": 2}
def inner(): return 1
def outer(): return L, inner()
import functools
@functools.singledispatch
def show(x): return 0
@show.register
def _(x: int): return 1
""",
    "simple.py": """
import math
from math import pi
RATE = 2
def scale(x, k=1): return x * RATE * pi
""",
    "late.py": "VALUE = 1",
    "keys.py": """
import abc, collections, contextlib, dataclasses, datetime, decimal, enum, fractions, functools, json, logging, math
import operator, pathlib, re, typing
import pilot, beside, simple
from beside import outer
class Colour(enum.Enum):
    RED = 1
    BLUE = 2
@dataclasses.dataclass
class Point:
    x: int
    y: float = 2.0
    tags: list = dataclasses.field(default_factory=list)
    def norm(self): return self.x + self.y
class Base(abc.ABC):
    @abc.abstractmethod
    def run(self): ...
class Model(Base):
    RATE = 2
    def __init__(self): super().__init__(); self.a, self.b = 1, [2]
    def run(self): return Model.RATE
    @property
    def p(self): return 1
    @staticmethod
    def s(): return 1
    @classmethod
    def c(cls): return 1
class Slots:
    __slots__ = "a", "b"
    def __init__(self): self.a = self.b = 1
class Pair(typing.NamedTuple):
    a: int = 1
    b: int = 2
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@functools.cache
def memo(n): return n and memo(n - 1)
@pilot.task
def again(n): return n and again(n - 1)
def logged(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs): return f(*args, **kwargs)
    return wrapper
@logged
def decorated(x): return x
@contextlib.contextmanager
def ctx(): yield 1
CONFIG = {"rate": 1, "depth": 2}
log = logging.getLogger(__name__)
def options(x, rate=1, *, depth=2, width=3): return x
def lazy():
    import late
    return late.VALUE
def lazy_loaded():
    import simple
    return simple.scale(2)
def caught():
    try: return 1
    except Exception as error: return type(error).__name__
def same(x): return x
functions = dict(
    recursive=fib, memoized=memo, task=again, decorated=decorated, dispatching=beside.show, context=lambda: ctx(),
    lookup=lambda: CONFIG["rate"] + CONFIG.get("depth"), logging=lambda: log.info("x"), lazy=lazy, caught=caught,
    lazy_loaded=lazy_loaded, module=lambda: beside.outer(), imported=outer, installed=math.sqrt, method=Model().run,
    library=lambda x: json.loads(x), partial=functools.partial(options, rate=2, depth=3), calls_task=lambda: again(1),
    closure=(lambda k: lambda: k)(3), handed_on=lambda: getattr(simple, "scale"), constructor=Point,
    getter=operator.itemgetter(1), module_table=lambda: beside.TABLE["a"],
)
values = dict(
    scalars=(1, 1.0, True, "a", b"b", None, 1j), nested=[[1], (2, [3])], one_key={"a": 1}, texts={"a", "b"},
    numbers={3, 1, 2}, enum=Colour.RED, dataclass=Point(1), object=Model(), slots=Slots(), namedtuple=Pair(),
    path=pathlib.Path("a"), date=datetime.datetime(2020, 1, 1), decimal=decimal.Decimal("1.5"), range=range(3),
    fraction=fractions.Fraction(1, 3), pattern=re.compile("a"), ordered=collections.OrderedDict(a=1, b=2),
    default=collections.defaultdict(list, a=[1], b=[2]), deque=collections.deque([1]), function=fib,
)
calls = {name: [each] for name, each in functions.items()} | {name: [same, each] for name, each in values.items()}
with pilot.Session() as session:
    manager = pilot.UnitManager(session)
    units = {name: {"function": f, "args": args} for name, (f, *args) in calls.items()}
    units["keywords"] = {"function": options, "args": [1], "kwargs": {"rate": 2, "depth": 3}}
    units["settings"] = {"function": lambda given: given["rate"], "args": [CONFIG]}
    units["order"] = {"function": lambda given: list(given), "args": [CONFIG]}
    units["command"] = {"command": "true", "environment": {"A": "1", "B": "2"}}
    for name, fields in units.items():
        print(name, manager.submit_units(fields | {"cache": True})._record.cache_key)
    session.close()
""",
}


def test_keys_are_the_releases_unless_that_overlooked_something(released_python, tmp_path):
    for path, text in MODULES.items():
        (tmp_path / path).write_text(text)

    def keys(python):
        printed = subprocess.check_output([python, "keys.py"], cwd=tmp_path, text=True, timeout=120)
        return dict(map(str.split, printed.splitlines()))

    released, present = keys(released_python), keys(sys.executable)
    assert len(set(released.values())) > 40
    # An outcome under the release's key for this call may be that of any order of the dict.
    assert [name for name in released if released[name] != present[name]] == ["order"]

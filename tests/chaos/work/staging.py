"""A pipeline for each wave, whose four steps hand files on in every way that Pilot has."""

from pilot import COPY, LINK, Input, Output, shell
from tests.chaos.lab import DAEMON, PAUSE, derive, logged_command
from tests.chaos.plan import Expected

SOURCES = {"sent": 1_000_000, "folder/inner": 100, "copied": 50_000, "linked": 50_000}
STEPS = ("join", "upper", "reverse", "double")


def sources(plan, wave):
    return {name: derive(plan.seed, f"{wave}/{name}", size=size).hex().encode() for name, size in SOURCES.items()}


def submit(plan, wave, lab):
    given, made = plan.folder / f"given/{wave}", plan.folder / f"made/{wave}"
    (given / "folder").mkdir(parents=True, exist_ok=True)
    for name, content in sources(plan, wave).items():
        (given / name).write_bytes(content)

    def command(step, lines, *arguments, **fields):
        task = shell.with_options(name=f"staging/{wave}/{step}", priority=1, grace=0.3, **fields)
        return task.distribute([*logged_command(plan.folder, lines), *arguments])

    joined = command(
        "join",
        f"{DAEMON}\n[ -L linked ]; [ ! -L copied ]; cat sent >joined; sleep {PAUSE}; "
        "cat folder/inner copied linked >>joined; mkdir -p parts; cp copied linked parts",
        input_staging=[
            str(given / "sent"),
            str(given / "folder"),
            {"source": given / "copied", "action": COPY},
            {"source": given / "linked", "action": LINK},
        ],
        output_staging=[
            {"source": "parts", "target": f"{made}/"},
            {"source": "joined", "target": made / "joined", "action": COPY},
        ],
    )
    upper = command(
        "upper",
        f"tr a-f A-F <joined >upper; sleep {PAUSE}",
        input_staging=joined.file("joined"),
        output_staging={"source": "upper", "target": made / "upper"},
    )
    reverse = lab.reverse_file.with_options(name=f"staging/{wave}/reverse", priority=1, depends_on=upper)
    turned = reverse.distribute(Input(made / "upper"), Output(made / "reversed"))
    # Only its declared input makes this step wait for the one before.
    lines = f'cat "$1" >"$2"; sleep {PAUSE}; cat "$1" >>"$2"'
    doubled = command("double", lines, Input(made / "reversed"), Output(made / "doubled"), cache=True)
    return [joined, upper, turned, doubled]


def expected(plan, wave):
    join, upper, reverse, double = (f"staging/{wave}/{step}" for step in STEPS)
    return {
        join: Expected(),
        upper: Expected(parents=(join,)),
        reverse: Expected(None, (upper,)),
        double: Expected(parents=(reverse,)),
    }


def expected_files(plan, wave):
    """The right contents of each file, by its path in the run's folder. The sources must stay as they were."""
    given = sources(plan, wave)
    joined = b"".join(given.values())
    made = {
        "parts/copied": given["copied"],
        "parts/linked": given["linked"],
        "joined": joined,
        "upper": joined.upper(),
        "reversed": joined.upper()[::-1],
        "doubled": joined.upper()[::-1] * 2,
    }
    return {f"given/{wave}/{name}": content for name, content in given.items()} | {
        f"made/{wave}/{name}": content for name, content in made.items()
    }

"""The cache is never wrong about the files that a unit stages, runs or prints to."""

import os
import uuid
from pathlib import Path

import pytest

from pilot import COPY, LINK, MOVE, TRANSFER, Session, task
from pilot.staging.digests import path_digest
from tests.support import manager_with

pytestmark = pytest.mark.usefixtures("here")


def ran(manager, **fields):
    unit = manager.submit_units({"cache": True, **fields})
    return unit.result(), unit.cached


@pytest.mark.parametrize(
    ("fields", "made"),
    [
        ({"output_staging": {"source": "d/o", "target": "o", "action": each}}, "o")
        for each in (TRANSFER, COPY, LINK, MOVE)
    ]
    + [({"output_staging": "d"}, "d/o"), ({"output_staging": "STDOUT > o"}, "o"), ({"stdout": "o", "cwd": "."}, "o")],
)
def test_an_output_that_was_replaced_is_a_miss(manager, fields, made):
    for word, cached in (("a", False), ("b", False), ("a", False), ("a", True)):
        assert ran(manager, command=f"mkdir -p d; echo {word} | tee d/o", **fields)[1] == cached
        assert Path(made).read_text() == f"{word}\n"


def test_units_that_share_a_target_folder_are_hits(manager):
    for cached in (False, True):
        for word in "ab":
            assert ran(manager, command=f"mkdir d; echo {word} >d/{word}", output_staging="d")[1] == cached


def test_waiting_twins_do_not_share_an_output_that_is_replaced_between_them(url, session):
    manager, salt = session._unit_manager(session, output_transfer_workers=1), uuid.uuid4().hex
    fields = [{"command": f"echo {word} >o # {salt}", "output_staging": "o", "cache": True} for word in "aaba"]
    units = manager.submit_units(fields)
    manager.add_pilots(session._pilot_manager(session).submit_pilots({"cores": 1}))
    manager.wait_units()
    assert ([unit.cached for unit in units], Path("o").read_text()) == ([False, True, False, False], "a\n")


@pytest.mark.parametrize(
    "fields",
    [{"command": "cat in", "input_staging": {"source": "in", "action": each}} for each in (TRANSFER, COPY, LINK, MOVE)]
    + [{"command": "cat", "stdin": "in", "cwd": "."}, {"executable": "./in", "cwd": "."}],
)
def test_an_input_that_is_edited_while_its_unit_waits_is_not_cached(session, fields):
    def write(word):
        Path("in").write_text(f"#!/bin/sh\necho {word}")
        os.chmod("in", 0o755)

    manager, echo = session._unit_manager(session), task(lambda text: text, cache=True)
    write("A")
    child = echo.distribute(manager.submit_units(fields | {"cache": True}))
    write("B")
    manager.add_pilots(session._pilot_manager(session).submit_pilots({"cores": 1}))
    assert child.result().split()[-1] == "B"
    for cached in (False, True):
        write("A")
        child = echo.distribute(manager.submit_units(fields | {"cache": True}))
        assert (child.result().split()[-1], child.cached) == ("A", cached)


def test_files_that_only_the_pilots_host_sees_count_by_their_contents(far_host, mongo_url):
    def there(command):
        return manager.submit_units({"command": command, "cwd": far_host.hidden}).result()

    program = {"executable": far_host.hidden / "program", "stdout": far_host.hidden / "log"}
    declared = {"command": "cat program | tee copy", "cwd": far_host.hidden, "inputs": "program", "outputs": "copy"}
    with Session(mongo_url) as session:
        pilot = {"resource": "ssh://testhost", "cores": 1, "sandbox": far_host.hidden / "sandboxes"}
        manager = manager_with(session, pilot)
        for word, change, cached in (
            ("a", ":", False),
            ("a", ":", True),
            ("b", ":", False),
            ("b", "rm log copy", False),
        ):
            there(f"printf '#!/bin/sh\\necho {word}' >program; chmod +x program; {change}")
            assert ran(manager, **program) == (f"{word}\n", cached)
            assert ran(manager, **declared) == (f"#!/bin/sh\necho {word}", cached)
        for word, cached in (("a", False), ("b", False), ("a", False), ("a", True)):
            assert ran(manager, command=f"echo {word} >o", output_staging="o")[1] == cached
        clash = {"command": "mkdir a b; echo 1 >a/f; echo 2 >b/f", "output_staging": ["a > out", "b > out"]}
        unit = manager.submit_units(clash)
        assert unit.wait() == "Failed" and "out/f" in unit.reason


def test_links_that_form_loops_have_a_digest_that_follows_the_contents():
    for number in range(12):
        os.makedirs(f"d/{number}")
        for other in range(12):
            os.symlink(f"../{other}", f"d/{number}/{other}")
    digests = []
    for word in "aba":
        Path("d/5/file").write_text(word)
        digests.append(path_digest("d"))
    assert digests[0] == digests[2] != digests[1]

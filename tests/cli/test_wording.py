"""The command line names options and commands where the library names Python fields and calls."""

import pickle

import pytest

from pilot import BadParameter, ComputeUnitDescription, Overview, Session, UnitManager
from pilot.frontend import Topic, reword
from tests.support import run_script

# What the released service stores when it refuses a unit.
RELEASED_REFUSAL = (
    "Unit 1 of 1 fits no pilot: it is too small. Nothing was submitted. Ask for less, add a pilot that fits, or let "
    "such units wait with UnitManager(raise_insufficient=False)."
)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--memory-limit", "4", "true"], "pilot: --memory-limit cannot be '4'"),
        (["run", "--pilot-memory", "4", "true"], "pilot: --pilot-memory cannot be '4'"),
        (["run", "--on", " ", "true"], "pilot: --on cannot be ' '"),
        (["run", "--runtime", "soon", "true"], "--runtime cannot be 'soon': expected a duration: minutes, or text"),
        (["wait", "any", "--timeout", "soon"], "pilot: --timeout 'soon': expected a duration: seconds, or text"),
        (["sessions", "--db", "nonsense"], "pilot: --db 'nonsense' is not understood"),
        (["sessions", "--db", "mongodb://127.0.0.1:1", "--db-name", "a.b"], "pilot: --db-name 'a.b' must have"),
        (["run", "--cores", 2, "-j", 1, "true"], "Nothing was submitted. Ask for less, or for a larger pilot.\n"),
        (["run", "--memory", "database_url", "true"], "cannot be 'database_url'"),
    ],
)
def test_errors_name_options_and_leave_the_users_text_alone(cli, arguments, message):
    assert message in cli(*arguments, status=2).stderr


def test_a_warning_names_the_option(cli):
    assert "warning: --pilot-cores 9999 is more than" in cli("run", "-j", 9999, "true").stderr


def test_a_reason_is_reworded_for_people_only(cli):
    session = Session()
    manager = UnitManager(session)
    unit = manager.submit_units({"executable": "true"})
    in_python = f"{manager.uid} has no live pilot. Add one with add_pilots()"
    assert (unit.reason, type(unit.reason)) == (in_python, str)
    session.detach()
    with Overview() as overview:
        assert overview.unit(session.uid, unit.uid)["reason"] == in_python
    assert cli.json("units", session.uid)[0]["reason"] == in_python
    for arguments in (["status"], ["units", session.uid], ["show", session.uid, unit.uid]):
        assert "no pilot is running. Start one with `pilot add`" in cli(*arguments).stdout


def test_the_remedy_in_a_released_services_refusal_is_known():
    worded = reword(BadParameter(RELEASED_REFUSAL), lambda phrase: f"<{phrase.topic}>")
    assert worded.endswith(f"Nothing was submitted. <{Topic.ASK_FOR_LESS}>")


def test_an_error_is_pickled_as_plain_text():
    with pytest.raises(BadParameter, match=r"^ComputeUnitDescription\.memory cannot be 4") as raised:
        ComputeUnitDescription(memory=4)
    (message,) = pickle.loads(pickle.dumps(raised.value)).args
    assert (message, type(message)) == (str(raised.value), str)


def test_help_loads_no_client(tmp_path):
    source = """
        import contextlib, io, sys
        from pilot.cli.app import app
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            app(["--help"])
        assert "Usage" in shown.getvalue()
        print([name for name in ("pilot.client", "pydantic", "pymongo") if name in sys.modules])
    """
    assert run_script(tmp_path, source).strip() == "[]"

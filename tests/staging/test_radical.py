"""Scripts in the style of RADICAL-Pilot 0.34."""

import pytest

import pilot
import pilot.radical as rp
from tests.support import run_script, start_script

from .trees import make

SET_UP = """
    import os, sys
    import pilot.radical as rp

    seen = []

    def on_pilot(pilot, state):
        if state == rp.states.FAILED:
            sys.exit(1)

    def on_unit(unit, state):
        seen.append("%s on %s: %s" % (unit.uid, unit.pilot_id, state))
        if state == rp.FAILED:
            print("failed: %s" % unit.log[-1])
            sys.exit(1)

    def on_queue(umgr, size):
        assert umgr.get_pilots()[0].state not in (rp.NEW, rp.FAILED)

    session = rp.Session(name="classic")
    session.add_context(rp.Context("ssh"))
    pmgr = rp.PilotManager(session=session, pilot_launcher_workers=1)
    pmgr.register_callback(on_pilot)
    pdesc = rp.ComputePilotDescription()
    pdesc.resource = "local.localhost"
    pdesc.runtime = 5
    pdesc.cores = 8
    pdesc.memory = 512
    pdesc.cleanup = True
    pdesc.queue = None
    pdesc.project = ""
    pilot = pmgr.submit_pilots(pdesc)
    umgr = rp.UnitManager(session, rp.SCHED_DIRECT_SUBMISSION, output_transfer_workers=4)
    umgr.register_callback(on_unit, rp.UNIT_STATE)
    umgr.register_callback(on_queue, rp.WAIT_QUEUE_SIZE)
    umgr.add_pilots(pilot)
"""


def test_a_classic_script_with_staging(here, mongo_url, monkeypatch, name):
    monkeypatch.setenv("RADICAL_PILOT_DBURL", mongo_url)
    make(here, {"greeting": "Hello ", "who-0": "north\n", "who-1": "south\n"})
    script = """
    pilot.stage_in({"source": "file://%s/greeting" % os.getcwd(), "target": "staging:///hi", "action": rp.TRANSFER})
    cuds = []
    for number in range(2):
        cud = rp.ComputeUnitDescription()
        cud.executable = "/bin/bash"
        cud.environment = {"WHO": "who-%d" % number, "NUMBER": number}
        cud.arguments = ["-c", "cat hi $WHO > line"]
        cud.input_staging = [{"source": "staging:///hi", "action": rp.LINK, "flags": [rp.CREATE_PARENTS]}]
        cud.input_staging.append("who-%d" % number)
        cud.output_staging = {"source": "line", "target": "staging:///line-%d" % number, "action": rp.COPY}
        cuds.append(cud)
    umgr.submit_units(cuds)
    umgr.wait_units()

    cud = rp.ComputeUnitDescription()
    cud.executable = "sort -r"
    cud.arguments = ["-o", "result", "a", "b"]
    cud.input_staging = {"source": ["staging:///line-0", "staging:///line-1"], "target": ["a", "b"], "action": rp.LINK}
    cud.output_staging = "result"
    cud.post_exec = ["echo sorted"]
    unit = umgr.submit_units(cud)
    unit.wait()
    assert unit.stop_time >= unit.start_time and unit.execution_locations
    assert os.path.isdir(rp.Url(unit.working_directory).path)
    print(unit.state, unit.exit_code, unit.stdout.strip(), unit.description.output_staging[0]["target"])
    print(rp.ALLOCATING in [entry.state for entry in unit.state_history], seen[-1].endswith("Done"))
    pmgr.cancel_pilots()
    print(pmgr.wait_pilots(state=[rp.DONE, rp.FAILED, rp.CANCELED]), session.uid in rp.list_sessions())
    session.close(cleanup=True, terminate=True)
    print(session.uid in rp.list_sessions(), unit.stdout.strip(), session.as_dict()["database_name"])
    """
    assert run_script(here, SET_UP.replace("classic", name) + script).splitlines() == [
        "Done 0 sorted result",
        "True True",
        "['Canceled'] True",
        "False sorted tests",
    ]
    assert (here / "result").read_text() == "Hello south\nHello north\n"


def test_exit_in_a_callback_ends_the_script_and_it_can_run_again(here):
    script = """
    try:
        assert umgr.list_units() == []
        umgr.submit_units([{"executable": "/bin/sleep", "arguments": [600]}, {"executable": "/bin/false"}])
        umgr.wait_units()
    except (KeyboardInterrupt, SystemExit) as error:
        print("exit %s" % error)
    finally:
        session.close()
    """
    for _ in range(2):
        process = start_script(here, SET_UP + script)
        stdout, stderr = process.communicate(timeout=120)
        assert process.returncode == 0, stderr
        assert stdout.startswith("failed: ") and stdout.endswith("exit 1\n")


def test_the_classic_defaults(name):
    session = rp.Session(name=name)
    manager = rp.UnitManager(session=session)
    manager.add_pilots(rp.PilotManager(session).submit_pilots({"cores": 1}))
    echo = {"executable": "echo", "arguments": ['"$A b"'], "environment": {"A": "a"}}
    forms = [echo, rp.ComputeUnitDescription(echo), echo | {"expand": False}, pilot.ComputeUnitDescription(echo)]
    units = manager.submit_units(forms)
    units.append(manager.submit_units(units[0].description))
    assert [unit.result(timeout=60) for unit in units] == ["a b\n", "a b\n", '"$A b"\n', '"$A b"\n', "a b\n"]
    assert manager.scheduler == rp.SCHED_ROUND_ROBIN
    with pytest.raises(rp.exceptions.BadParameter, match="exists already"):
        rp.Session(name=name)
    other = rp.Session(uid=name)
    assert isinstance(other.get_unit_managers(manager.uid), rp.UnitManager)
    assert isinstance(other.get_pilot_managers()[0], rp.PilotManager)
    other.close(delete=False)
    assert not session.closed
    session.close()
    assert rp.list_sessions() == [name]


def test_every_public_name_is_there():
    from pilot.radical.states import DONE

    assert DONE is pilot.DONE and rp.version == pilot.__version__
    assert [name for name in pilot.__all__ if not hasattr(rp, name)] == []
    errors = ("Timeout", "NoSuccess", "IncorrectURL", "PermissionDenied", "AuthorizationFailed", "AuthenticationFailed")
    assert all(issubclass(getattr(rp.exceptions, name), rp.PilotException) for name in errors)
    error = rp.BadParameter("wrong")
    assert (error.message, error.get_message(), error.get_object()) == ("wrong", "wrong", None)
    description = rp.ComputeUnitDescription()
    description.set_attribute("cores", 3)
    assert description.get_attribute("cores") == 3 and "executable" in description.list_attributes()


def test_a_script_with_its_own_resource_config(here):
    session = rp.Session()
    login = rp.Context("ssh")
    login.user_id = "someone"
    session.add_context(login)
    config = rp.ResourceConfig("mylocalhost")
    config.job_manager_endpoint = "fork://localhost"
    config.filesystem_endpoint = "file://localhost/"
    config.task_launch_method = "LOCAL"
    config.pre_bootstrap = ["export SITE=mine", "echo set up"]
    session.add_resource_config(config)
    assert rp.ResourceConfig("copy", session.get_resource_config("mylocalhost")).task_launch_method == "LOCAL"

    pilots, manager = rp.PilotManager(session), rp.UnitManager(session, rp.SCHED_DEFAULT)
    place = pilots.submit_pilots({"resource": "mylocalhost", "cores": 1})
    assert place.wait([rp.NEW, rp.ACTIVE]) == rp.ACTIVE and place.pilot_manager is pilots
    manager.add_pilots(place)
    unit, seen = manager.submit_units({"executable": "echo", "arguments": ["$SITE"]}), []
    unit.register_callback(callback_func=lambda unit, state: seen.append(state))
    assert manager.wait_units(state=[rp.NEW, rp.DONE, rp.CANCELING]) == [rp.DONE] == seen[-1:]
    assert unit.stdout == "mine\n" and unit.execution_details["exit_code"] == 0
    assert unit.log[0].as_dict() == {"message": unit.log[0], "timestamp": unit.attempts[0].stop_time}
    assert "set up" in [entry.message for entry in place.log] and "set up" in place.logfile
    assert manager.scheduler == rp.SCHED_ROUND_ROBIN

    with rp.Session(uid=session.uid) as again:
        assert again.list_contexts() == [login]
    place.cancel()
    assert place.wait(rp.CANCELING) == rp.CANCELED
    session.close(cleanup=True)


def test_classic_endpoints_name_resources():
    def table(**keys):
        return rp._translated(rp.ResourceConfig("site", keys))

    for endpoint, resource in {
        "fork://localhost/": "localhost",
        "slurm://localhost": "slurm",
        "ssh://me@host:2222/": "ssh://me@host:2222",
        "ssh+pbs://host": "pbs+ssh://host",
        "torque+ssh://host/": "pbs+ssh://host",
    }.items():
        assert table(job_manager_endpoint=endpoint) == {"resource": resource}
    by_schema = table(schemas=["ssh"], ssh={"job_manager_endpoint": "slurm+ssh://host/"}, default_queue="normal")
    assert by_schema == {"resource": "slurm+ssh://host", "queue": "normal"}
    for endpoint in ("pbs+gsissh://host", "fork://elsewhere", "host"):
        with pytest.raises(rp.BadParameter, match="job_manager_endpoint cannot be"):
            table(job_manager_endpoint=endpoint)
    with pytest.warns(UserWarning, match="Did you mean 'default_queue'"):
        table(default_quue="normal")

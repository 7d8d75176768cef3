"""Successive Slurm allocations, with no script attached."""

from tests.support import eventually

# It needs 14 steps of half a second, which is more than one pilot lives.
_COUNTER = """
trap 'echo $step >saved; exit' USR1
step=$(cat saved 2>/dev/null || echo 0)
echo "$SLURM_JOB_ID from $step" >>"$0"
while ((step < 14)); do sleep 0.5; ((step++)); done
"""


def test_work_outlives_its_script_several_allocations_and_a_scancel(cluster, on_login, tmp_path):
    started, counted = tmp_path / "started", tmp_path / "counted"
    on_login(f"""
        manager = UnitManager(Session("managed", name="campaign"))
        manager.autoscale({{"resource": "slurm", "nodes": 1, "runtime": "8s", "idle_timeout": 1}}, max_pilots=1)
        manager.submit_units({{
            "executable": "bash", "arguments": ["-c", {_COUNTER!r}, "{counted}"], "name": "counter",
            "checkpoint_signal": "USR1", "checkpoint_before": 2,
        }})
        manager.submit_units([{{"command": "echo $SLURM_JOB_ID >>{started}; sleep 2", "estimate": 2}}] * 12)
    """)
    first = eventually(lambda: started.exists() and counted.exists() and started.read_text().split())[0]
    cluster.run("login", "scancel", first)

    def counted_on():
        return any(not line.endswith(" from 0") for line in counted.read_text().splitlines())

    eventually(counted_on, 100)
    on_login("""
        manager = Session("managed", uid="campaign").get_unit_managers()[0]
        assert manager.wait_units() == [DONE] * 13
        assert len({unit.pilot_id for unit in manager.get_units()}) >= 2
        assert len({attempt.pilot_id for attempt in manager.get_units()[0].attempts}) >= 3
        eventually(lambda: all(pilot.state == DONE for pilot in manager.get_pilots()))
        assert not queued()
    """)


def test_ten_preempted_pilots_in_a_row_are_replaced(on_login):
    on_login("""
        with Session("managed") as session:
            manager = UnitManager(session)
            manager.autoscale({"resource": "slurm", "cores": 1}, max_pilots=1)
            unit = manager.submit_units({"command": "((PILOT_ATTEMPT > 10)) || { scancel $SLURM_JOB_ID; sleep 60; }"})
            assert unit.wait() == DONE, unit.reason
            assert len({attempt.pilot_id for attempt in unit.attempts}) == 11
    """)

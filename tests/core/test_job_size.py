import pytest

from pilot.hosts import sized

GIB = 1 << 30


@pytest.mark.parametrize(
    ("units", "gibibytes"),
    [
        ([{"memory": "4G"}] * 100, 256),
        ([{"memory": "4G", "cores": 8}] * 100, 32),
        ([{"memory": "4G"}] * 3, 12),
        ([{"memory": "1G"}] * 100 + [{"memory": "100G"}], 100),
    ],
)
def test_a_job_gets_the_memory_to_use_the_cores_that_were_asked_for(session, units, gibibytes):
    assert sized(session, {"resource": "slurm", "cores": 64}, units, grow=False)["memory"] == gibibytes * GIB

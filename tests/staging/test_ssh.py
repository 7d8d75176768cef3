"""Staging to a real ssh host whose sandboxes the client cannot see."""

import os
import sys

from pilot import DONE, FAILED, LINK, PENDING_ACTIVE, PENDING_EXECUTION, Context, Session
from tests.servers import require, slurm, sshd
from tests.support import manager_with

from .trees import ODD_NAMES, make, tree


def test_a_pipeline_crosses_between_a_local_and_an_ssh_pilot(here, far_host, mongo_url):
    odd = {name: str(number) for number, name in enumerate(ODD_NAMES)}
    make(here, {"words": "b\na\nc\n", "header": "letters\n", **{f"odd/{name}": text for name, text in odd.items()}})
    with Session(mongo_url) as session:
        session.add_context(Context("ssh", user_key=far_host.folder / "user_key"))
        remote = {"resource": "ssh://testhost", "cores": 2, "sandbox": far_host.hidden / "my boxes"}
        manager = manager_with(session, {"cores": 1}, remote)
        near, far = manager.get_pilots()
        far.stage_in("header")

        first = manager.submit_units({"command": "sort words >sorted", "input_staging": "words", "pilot": near})
        second = manager.submit_units(
            {
                "command": "mkdir out; cat header sorted | tr a-z A-Z >out/upper",
                "input_staging": [first.file("sorted"), {"source": "staging:///header", "action": LINK}],
                "pilot": far,
            }
        )
        third = manager.submit_units(
            {
                "command": "tac out/upper >final",
                "input_staging": second.file("out"),
                "output_staging": "final",
                "pilot": near,
            }
        )
        neighbour, missing = manager.submit_units(
            [
                {
                    "command": "mv upper odd; seq 30000",
                    "input_staging": ["odd", second.file("out/upper")],
                    "output_staging": "odd > back",
                    "pilot": far,
                },
                {"command": "true", "output_staging": "unwritten", "pilot": far},
            ]
        )
        tidy = manager.submit_units({"command": "touch t", "output_staging": "t", "cleanup": True, "pilot": far})

        units = [first, second, third, neighbour, tidy, missing]
        assert manager.wait_units(units, timeout=150) == [*[DONE] * 5, FAILED], [unit.reason for unit in units]
        assert (here / "final").read_text() == "C\nB\nA\nLETTERS\n"
        assert second.sandbox.startswith(str(far_host.hidden)) and os.listdir(far_host.hidden) == []
        assert tree(here / "back") == odd | {"upper": "LETTERS\nA\nB\nC\n"}
        assert neighbour.result() == "".join(f"{number}\n" for number in range(1, 30001))
        assert f"'{missing.sandbox}/unwritten' on testhost does not exist" in missing.reason
        left = far_host.run(f"find '{far_host.hidden}' -name '*.part' -o -name t -o -name sorted")
        assert left == f"{second.sandbox}/sorted\n"


def test_files_reach_a_slurm_pilot_that_is_still_queued(here, tmp_path, monkeypatch):
    require(slurm.missing() or sshd.missing())
    make(here, {"shared": "1", "own": "2"})
    with slurm.Slurm() as cluster, sshd.Sshd(tmp_path / "sshd", cluster=cluster) as login:
        monkeypatch.setenv("PATH", f"{login.bin}{os.pathsep}{os.environ['PATH']}")
        with Session("managed") as session:
            held = {"resource": "slurm+ssh://testhost", "cores": 1, "python": sys.executable, "batch_options": "--hold"}
            manager = manager_with(session, held, scheduler="round_robin")
            [queued] = manager.get_pilots()
            queued.stage_in("shared")
            inputs = ["own", {"source": "staging:///shared", "action": LINK}]
            unit = manager.submit_units(
                {"command": "cat shared own >both", "input_staging": inputs, "output_staging": "both"}
            )
            assert (unit.wait(PENDING_EXECUTION, timeout=60), queued.state) == (PENDING_EXECUTION, PENDING_ACTIVE)
            cluster.run("login", "scontrol", "release", *cluster.jobs())
            assert unit.wait(timeout=90) == DONE, unit.reason
    assert (here / "both").read_text() == "12"

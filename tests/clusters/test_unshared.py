"""A pilot's `sandbox` that the host which stages does not share with the node."""

import sys

from pilot import FAILED, Session
from tests.support import manager_with


def test_an_unshared_sandbox_is_named_as_the_cause(tmp_path, serve_ssh, mongo_url):
    serve_ssh()
    (tmp_path / "in").touch()
    (boxes := tmp_path / "boxes").mkdir()
    # The agent gets a disk of its own at that path, which the transfers, in other logins, do not see.
    python = tmp_path / "python"
    python.write_text(
        f"""#!/bin/sh\nexec unshare -rm sh -c 'mount -t tmpfs own {boxes} && exec "$@"' sh {sys.executable} "$@"\n"""
    )
    python.chmod(0o755)
    with Session(mongo_url) as session:
        manager = manager_with(session, {"resource": "ssh://testhost", "cores": 2, "sandbox": boxes, "python": python})
        units = manager.submit_units(
            [
                {"command": "cat in", "input_staging": tmp_path / "in"},
                {"command": "touch out", "output_staging": f"out > {tmp_path}/out"},
            ]
        )
        manager.wait_units()
        for unit in units:
            assert unit.state == FAILED and f"`sandbox` folder {boxes}/" in unit.reason and "not shared" in unit.reason

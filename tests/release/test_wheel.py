"""The wheel works away from the checkout, in a folder where a user has modules named like two of ours."""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

from tests.test_examples import ROOT, blocks, output_of

from .installing import install

OWN_MODULES = """
import agent, pilot, schedulers
print(pilot.task(agent.answer).distribute_and_wait(), schedulers.NAME, pilot.__file__)
"""


def test_the_wheel_runs_the_main_job_the_command_and_the_dashboard(tmp_path, todays_wheel):
    site = install(todays_wheel, environment := tmp_path / "environment")
    installed = {path.name for path in site.iterdir() if path.suffix not in (".dist-info", ".pth")}
    assert installed == {"pilot", "snakemake_executor_plugin_pilot"}
    assert (site / "pilot/py.typed").exists()
    (tmp_path / "work").mkdir()
    check_installation(environment, tmp_path / "work")

    (tmp_path / "Snakefile").write_text('rule one:\n  output: "one"\n  shell: "echo $PILOT_ATTEMPT > {output}"\n')
    output_of([environment / "bin/python", "-m", "snakemake", "--executor", "pilot", "--jobs", "1"], tmp_path)
    assert (tmp_path / "one").read_text() == "1\n"


def check_installation(environment, folder):
    python, command = environment / "bin/python", environment / "bin/pilot"
    (folder / "agent.py").write_text("def answer():\n    return 42\n")
    (folder / "schedulers.py").write_text("NAME = 'mine'\n")
    (folder / "main.py").write_text(blocks("README.md", "python")[0] + OWN_MODULES)
    *job, own = output_of([python, "main.py"], folder).splitlines()
    assert job == ["hello", " 332833500", "{'Done': 1001}"]
    assert own.startswith(f"42 mine {environment}")

    assert output_of([command, "run", "--name", "cli", "--range", "91-91", "factor", "{}"], folder) == "91: 7 13\n"
    assert json.loads(output_of([command, "status", "--json", "cli"], folder))["units"] == {"Done": 1}

    plain = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "BROWSER"}
    with subprocess.Popen([command, "dashboard", "--port", "0"], cwd=folder, env=plain, stdout=-1, text=True) as server:
        try:
            base, token = re.search(r"(http://\S+)/\?token=(\S+)", server.stdout.readline()).groups()

            def get(path):
                request = urllib.request.Request(base + path, headers={"Authorization": f"Bearer {token}"})
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
                    return reply.read()

            assert b'"cli"' in get("/api/sessions")
            static = Path(ROOT, "pilot/dashboard/static")
            for path in filter(Path.is_file, static.rglob("*")):
                assert get(f"/static/{path.relative_to(static)}") == path.read_bytes()
        finally:
            server.terminate()

"""The wheel works away from the checkout, in a folder where a user has modules named like two of ours."""

import json
import os
import re
import shutil
import subprocess
import urllib.request
import zipfile
from pathlib import Path

from tests.test_examples import ROOT, blocks, output_of

from .installing import OFFLINE, PIP, copy_checkout, install

OWN_MODULES = """
import agent, pilot, schedulers
print(pilot.task(agent.answer).distribute_and_wait(), schedulers.NAME, pilot.__file__)
"""


def test_the_wheel_runs_the_main_job_the_command_the_dashboard_and_the_integrations(tmp_path, todays_wheel):
    site = install(todays_wheel, environment := tmp_path / "environment")
    installed = {path.name for path in site.iterdir() if path.suffix not in (".dist-info", ".pth")}
    assert installed == {"pilot", "snakemake_executor_plugin_pilot"}
    assert (site / "pilot/py.typed").exists()
    (tmp_path / "work").mkdir()
    check_installation(environment, tmp_path / "work")
    check_integrations(environment, tmp_path)


def test_an_install_from_git_has_the_files_of_the_wheel(tmp_path, todays_wheel):
    copy_checkout(repository := tmp_path / "repository")
    for name in (".gitignore", "setup.py"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
        output_of([*git, *words], repository)
    output_of([*PIP, "wheel", *OFFLINE, "--no-build-isolation", f"git+file://{repository}"], tmp_path)
    assert contents(*tmp_path.glob("*.whl")) == contents(todays_wheel)


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {each.filename: each.CRC for each in archive.infolist()}


def check_integrations(environment, folder):
    for tool in ("joblib", "nipype", "slurminade", "snakemake"):
        (work := folder / tool).mkdir()
        script = shutil.copy(ROOT / f"benchmarks/steps/{tool}_steps.py", work)
        assert output_of([environment / "bin/python", script, "Pilot", "3"], work).splitlines()[-1] == "[0, 1, 4]"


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

"""Runs each example at a small size, and the code of the README and the tutorial."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pilot import DoesNotExist, Session
from tests.support import eventually, run_script

ROOT = Path(__file__).parent.parent


def example(name, *arguments):
    return [sys.executable, str(ROOT / "examples" / f"{name}.py"), *map(str, arguments)]


def output_of(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_demo(tmp_path):
    assert re.search(r"Best: (xz|bzip2) -\d", output_of(example("demo", 30), tmp_path))


def test_detach(tmp_path):
    uid = output_of(example("detach"), tmp_path).strip()
    lines = output_of(example("detach", uid), tmp_path).splitlines()
    assert len(lines) == 20
    assert f"{2**41 - 1}: 13367 164511353" in lines


def test_own_scheduler_keeps_each_data_set_on_one_pilot(tmp_path):
    lines = output_of(example("own_scheduler"), tmp_path).splitlines()
    assert [line.split()[0] for line in lines] == ["fly", "mouse", "rat"]


def test_subjects(tmp_path):
    found = int(output_of(example("subjects", 4), tmp_path).split()[0])
    assert found == pytest.approx(16**3, rel=0.35)


def test_files(tmp_path):
    assert output_of(example("files"), tmp_path).strip() == "'to' occurs 4 times; 7 of 7 units ran"
    (tmp_path / "texts/stein.txt").write_text("rose\n" * 5)
    assert output_of(example("files"), tmp_path).strip() == "'rose' occurs 5 times; 3 of 7 units ran"


def test_sweep_resumes_after_a_kill(tmp_path):
    def done():
        try:
            with Session(uid="digits-3") as session:
                return session.status()["units"].get("Done")
        except DoesNotExist:
            return None

    with subprocess.Popen(example("sweep", 3), cwd=tmp_path, stderr=subprocess.DEVNULL) as first:
        eventually(done, 120)
        first.send_signal(signal.SIGKILL)
    output = output_of(example("sweep", 3), tmp_path)
    assert re.search(r"^[1-9] of 9 results came from an earlier run", output, re.MULTILINE)
    assert re.search(r"0\.9[67]\d", output)


def test_replica_exchange(tmp_path):
    check_rounds(output_of(example("replica_exchange", "localhost", 2), tmp_path))


def check_rounds(output):
    rounds = output.splitlines()
    assert len(rounds) == 2
    assert all(re.match(r"round \d: kJ/mol \[(-\d+, ){3}-\d+\]", line) for line in rounds)


def test_readme(tmp_path, monkeypatch):
    (script,) = blocks("README.md", "python")
    assert "332833500\n{'Done': 1001}" in run_script(tmp_path, script)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (lines,) = [block for block in blocks("README.md", "sh") if block.startswith("pilot ")]
    assert "91: 7 13" in output_of(["bash", "-ec", lines], tmp_path)


def test_tutorial_can_be_run_twice(tmp_path):
    for _ in range(2):
        assert "'no-such-program' cannot be started" in run_script(
            tmp_path, "\n".join(blocks("docs/tutorial.md", "python"))
        )


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
            assert (path := page.parent / target if target else page).exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in anchors_of(path), f"{page.name} links to {target}#{anchor}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`((?:pilot|agent|schedulers|tests)/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 50 and [path for path in paths if not (ROOT / path).exists()] == []


def test_serve_model_answers_every_call_across_the_loss_of_its_pilot(tmp_path):
    right, *rest = output_of(example("serve_model"), tmp_path).splitlines()
    assert int(re.fullmatch(r"(\d+) of 450 digits are right", right)[1]) > 440
    assert rest == ["served by 2 pilots", "loaded 2 times"]

import json
import subprocess
import sys

import pytest


class Cli:
    """Runs `pilot` as a process, in a folder of the test's own."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE} | options
        return subprocess.Popen([sys.executable, "-m", "pilot", *map(str, arguments)], cwd=self.folder, **options)

    def __call__(self, *arguments, status=0, stdin=b"", **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(stdin, timeout=150)
        texts = [each.decode(errors="surrogateescape") for each in (stdout, stderr)]
        assert process.returncode == status, texts
        assert "Traceback" not in texts[1]
        return subprocess.CompletedProcess(arguments, status, *texts)

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from selenium import webdriver

from tests.servers import require

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1400,1400"
)
_SERVE = "from pilot.dashboard import serve; serve(port={})"


def start_browser(folder):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(None if chromium and driver else "Put chromium and chromedriver on PATH (Debian: chromium-driver).")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # No name resolves, so the page works only if it needs nothing from the network.
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in (
        *_FLAGS.split(),
        offline,
        f"--user-data-dir={folder}",
        *(["--no-sandbox"] if not os.geteuid() else []),
    ):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("chromium")) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    chromium.get_log("browser")
    yield chromium
    chromium.get("about:blank")


class Dashboard:
    """`serve()` in a process of its own, on the default store."""

    def __init__(self, port=0, **environment):
        inherited = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "BROWSER"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _SERVE.format(port)], env=inherited | environment, **pipes
        )
        found = re.search(r"http://127\.0\.0\.1:(\d+)/\?token=(\S+)", self.process.stdout.readline())
        assert found, self.process.communicate()
        self.url, self.port, self.token = found[0], int(found[1]), found[2]

    def stop(self):
        """Its exit code and what it wrote to stderr."""
        self.process.send_signal(signal.SIGINT)
        stderr = self.process.communicate(timeout=60)[1]
        return self.process.returncode, stderr


@pytest.fixture
def dashboard():
    started = Dashboard()
    yield started
    if started.process.returncode is None:
        assert started.stop() == (0, "")

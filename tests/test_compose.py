"""docker-compose.yml as Compose reads it. No container is started."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.servers import require

ROOT = Path(__file__).parents[1]


def compose_config(**variables):
    folders = [ROOT / ".tools/compose/bin", *os.get_exec_path(), "/usr/libexec/docker/cli-plugins"]
    compose = shutil.which("docker-compose", path=os.pathsep.join(map(str, folders)))
    require(None if compose else "No docker-compose here: make .tools/compose")
    command = [compose, "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_the_server_has_a_password_a_health_check_and_a_volume_on_loopback():
    done = compose_config(PILOT_DB_PASSWORD="chosen", PILOT_DB_PORT="27100")
    assert (done.returncode, done.stderr) == (0, "")
    config = json.loads(done.stdout)
    [service] = config["services"].values()
    assert service["environment"] == {
        "MONGO_INITDB_ROOT_USERNAME": "pilot",
        "MONGO_INITDB_ROOT_PASSWORD": "chosen",
        "GLIBC_TUNABLES": "glibc.pthread.rseq=1",
    }
    assert [(p["host_ip"], p["published"], p["target"]) for p in service["ports"]] == [("127.0.0.1", "27100", 27017)]
    [volume] = service["volumes"]
    assert volume["target"] == "/data/db" and volume["source"] in config["volumes"]
    check = " ".join(service["healthcheck"]["test"])
    assert "ping" in check and "chosen" not in check


def test_there_is_no_default_password():
    done = compose_config()
    assert done.returncode != 0
    assert "PILOT_DB_PASSWORD" in done.stderr

import os

import pytest

from pilot import BadParameter, ComputePilotDescription, Context, DoesNotExist
from pilot.client.describe.resources import Resources
from pilot.model.records import Kernel
from pilot.store.address import Address
from tests.support import manager_with

MONGO, SQLITE = Address("mongodb://localhost", "unused"), Address("sqlite:////unused")
SITE = """\
[hpc]
resource = "slurm+ssh://login"
project = "café"
cores = 64
runtime = 01:30:00
memory = "4G"
cleanup = true
sandbox = "~/scratch"
mpi_launch = "mpirun -np {ranks} --tag 'a b'"

[hpc.kernels.md]
executable = "gmx_mpi"
mpi = true
pre_exec = "module load gromacs"
environment = { BACKUPS = -1 }

[hpc.gpu]
gpus = 4
batch_options = { constraint = "a100" }
"""


@pytest.fixture
def resources():
    return Resources()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_gives_defaults_that_a_description_overrules(resources, tmp_path, encoding, newline):
    (tmp_path / "site.toml").write_text(SITE, encoding, newline=newline)
    resources.add_config(tmp_path / "site.toml")
    spec = resources.spec({"resource": "hpc", "cores": 8, "queue": None}, MONGO)
    assert (spec.resource, spec.project, spec.cores, spec.gpus) == ("slurm+ssh://login", "café", 8, None)
    assert (spec.seconds, spec.memory, spec.idle_timeout, spec.sandbox) == (5400, 4 << 30, 300, "~/scratch")
    assert spec.mpi_launch == ("mpirun", "-np", "{ranks}", "--tag", "a b")
    assert spec.kernels == {"md": Kernel("gmx_mpi", {"BACKUPS": "-1"}, ("module load gromacs",), True)}
    gpu = resources.spec(ComputePilotDescription(resource="hpc.gpu", cleanup=False), MONGO)
    assert (gpu.cores, gpu.gpus, gpu.batch_options, gpu.kernels) == (64, 4, ("--constraint=a100",), spec.kernels)
    assert (spec.cleanup, gpu.cleanup) == (True, False)


def test_the_users_own_file_is_found_and_added_configs_go_first(resources, pilot_home, here):
    (pilot_home / "config/pilot").mkdir(parents=True)
    (pilot_home / "config/pilot/resources.toml").write_text("[local.localhost]\ncores = 1\n[slurm]\nqueue = 'a'\n")
    assert resources.spec({}, SQLITE).cores == resources.spec({"resource": "local.localhost"}, SQLITE).cores == 1
    assert resources.spec({"resource": "slurm"}, MONGO).queue == "a"
    resources.add_config({"slurm": {"queue": "b", "sandbox": "boxes"}})
    resources.config("slurm")["queue"] = "changed in a copy"
    spec = resources.spec({"resource": "slurm"}, MONGO)
    assert (spec.resource, spec.queue, spec.sandbox) == ("slurm", "b", f"{here}/boxes")
    assert resources.config("slurm") == {"queue": "b", "sandbox": "boxes"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b"[a]\ncors = 2", r"label 'a': there is no key 'cors'. Did you mean 'cores'"),
        (b"[a]\nmemory = 4", r"label 'a': memory cannot be 4"),
        (b"[a.kernel.k]\nexecutable = 'x'", r"label 'a': .*Did you mean 'kernels'"),
        (b"[a.kernels.k]\nmpi = true", r"label 'a': kernel 'k': it needs an executable"),
        (b"[a.kernels.k]\nexecutable = 'x'\npre_exe = []", r"kernel 'k': .*Did you mean 'pre_exec'"),
        (b"[a.kernels]\nexecutable = 'x'", r"must be a table"),
        (b'[a]\nmpi_launch = "run \'x"', r"label 'a': mpi_launch cannot be"),
        (b"[a]\nqueue = normal", r"not valid TOML.*line 4"),
        ("[a]\nqueue = \u201cx\u201d".encode(), r"curly quotes"),
        (b"[a]\nqueue = '\xe9'", r"line 4, is not UTF-8"),
    ],
)
def test_a_bad_file_says_where_and_adds_nothing(resources, tmp_path, text, said):
    (tmp_path / "bad.toml").write_bytes(b"[good]\ncores = 1\n" + text)
    with pytest.raises(BadParameter, match=rf"bad\.toml.*{said}"):
        resources.add_config(str(tmp_path / "bad.toml"))
    with pytest.raises(DoesNotExist):
        resources.config("good")


def test_other_slips(resources):
    resources.add_config({"cluster": {"resource": "slurn"}})
    for call, said in [
        (lambda: resources.add_config({"cores": 2}), "'cores' outside a label"),
        (lambda: resources.add_config("absent.toml"), "'absent.toml' cannot be read"),
        (lambda: resources.spec({"resource": "clustre"}, MONGO), "Did you mean 'cluster'"),
        (lambda: resources.spec({"resource": "cluster"}, MONGO), "label 'cluster'.*Did you mean 'slurm'"),
        (lambda: resources.spec({"resource": "ssh"}, MONGO), "names no host"),
        (lambda: resources.spec({"resource": "slurm", "access_schema": "ssh"}, MONGO), "names no host"),
        (lambda: resources.spec({"resource": "ssh://host"}, SQLITE), '"managed"'),
        (lambda: resources.add_context("ssh"), "takes a Context"),
        (lambda: resources.add_context(Context("x509", user_id="me")), "must be empty"),
        (lambda: resources.add_context(Context("ssh", user_key="absent")), "not the path of a file"),
    ]:
        with pytest.raises(BadParameter, match=said):
            call()
    with pytest.raises(BadParameter) as refusal:
        resources.spec({"resource": "ssh://me:hunter2@host"}, SQLITE)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("resource", "schema", "reached"),
    [
        ("slurm+ssh://login", "local", "slurm"),
        ("ssh://box", "local", "localhost"),
        ("ssh://box", "ssh", "ssh://box"),
        ("local.localhost", "local", "localhost"),
        ("local.localhost", "ssh", "ssh://localhost"),
    ],
)
def test_access_schema(resources, resource, schema, reached):
    assert resources.spec({"resource": resource, "access_schema": schema}, MONGO).resource == reached


def test_contexts_name_the_login(resources, here):
    (here / "key").touch()
    context = Context("ssh", user_id="me")
    for each in (context, Context("x509"), Context("ssh")):
        resources.add_context(each)
    context.user_key = "key"
    specs = [resources.spec({"resource": each}, MONGO) for each in ("ssh://host", "ssh://you@host", "localhost")]
    key = os.path.abspath("key")
    assert [(spec.user_id, spec.user_key) for spec in specs] == [("me", key), (None, key), (None, None)]


def test_each_pilot_expands_a_kernel_its_own_way(session):
    def site(word):
        kernel = {"executable": "sh", "environment": {"SITE": word, "MODE": "site's"}, "pre_exec": "export LOADED=yes"}
        return {"cores": 1, "kernels": {"report": kernel}}

    session.add_resource_config({"north": site("N"), "south": site("S")})
    manager = manager_with(session, {"cores": 1}, {"resource": "north"}, {"resource": "south"})
    plain, north, south = manager.get_pilots()
    unit = {"kernel": "report", "arguments": ["-c", "echo $SITE $MODE $LOADED"], "environment": {"MODE": "own"}}
    units = manager.submit_units([unit | {"pilot": north}, unit | {"pilot": south}, *[unit] * 6])
    assert [each.result(timeout=60) for each in units[:2]] == ["N own yes\n", "S own yes\n"]
    assert manager.wait_units(timeout=60) == ["Done"] * 8 and plain.uid not in {each.pilot_id for each in units}
    assert (north.resource, session.get_resource_config("north")["cores"]) == ("north", 1)
    with pytest.raises(BadParameter, match="no kernel 'unknown'"):
        manager.submit_units({"kernel": "unknown"})

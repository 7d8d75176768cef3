"""The file moving itself. Copies within a host and streams between hosts must behave alike."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pilot import COPY, LINK, MOVE, TRANSFER
from pilot.client.describe.directives import parse_directives
from pilot.staging import remote
from pilot.staging.local import Item, LocalStager, StagingError
from pilot.staging.remote import LOCAL, FileSystem, apply_on, copy_files

from .trees import ODD_NAMES, make, tree

# Like ssh, it hands one line to a shell, whose start-up files chatter.
FAR = FileSystem("far", ("sh", "-c", 'printf "Welcome\\nto far"; eval "$0"'))
WAYS = {"local": (LOCAL, LOCAL), "up": (LOCAL, FAR), "down": (FAR, LOCAL), "within": (FAR, FAR)}


@pytest.fixture(params=WAYS)
def send(request, tmp_path):
    def send(*pairs):
        items = [Item(f"{tmp_path}/from/{source}", f"{tmp_path}/to/{target}") for source, target in pairs]
        copy_files(items, *WAYS[request.param], LocalStager())

    return send


def test_odd_names_stay_text(send, tmp_path):
    files = {name: f"no. {number}" for number, name in enumerate(ODD_NAMES)}
    make(tmp_path / "from/$x y", files)
    send(*((f"$x y/{name}", name) for name in files), ("$x y", "new/'folder'"))
    assert tree(tmp_path / "to") == files | {f"new/'folder'/{name}": text for name, text in files.items()}


def test_folders_are_merged_and_files_go_into_them(send, tmp_path):
    make(tmp_path / "from", {"out/a": "new", "out/sub/b": "b", "one": "1"})
    make(tmp_path / "to", {"out/a": "old", "out/sub/mine": "kept", "box/other": "kept"})
    send(("out", "out"), ("one", "box"), ("one", "made/"), ("out/sub", "made/"), ("one", "."), ("out/sub", "."))
    assert tree(tmp_path / "to") == {
        "out/a": "new",
        "out/sub/b": "b",
        "out/sub/mine": "kept",
        "box/other": "kept",
        "box/one": "1",
        "made/one": "1",
        "made/sub/b": "b",
        "one": "1",
        "b": "b",
    }


def test_modes_and_times_travel_and_links_are_followed(send, tmp_path):
    folder = make(tmp_path / "from/d", {"run": "#!", "../outside": "data"})
    (folder / "run").chmod(0o755)
    os.utime(folder / "run", (10**9, 10**9))
    (folder / "link").symlink_to("../outside")
    (folder / "dangling").symlink_to("nowhere")
    (folder / "empty").mkdir()
    os.mkfifo(folder / "fifo")
    send(("d", "d"))
    copy = tmp_path / "to/d"
    assert sorted(os.listdir(copy)) == ["empty", "link", "run"]
    assert not (copy / "link").is_symlink() and (copy / "link").read_text() == "data"
    assert ((copy / "run").stat().st_mode & 0o777, (copy / "run").stat().st_mtime) == (0o755, 10**9)


@pytest.mark.parametrize(
    ("source", "target", "said"),
    [
        ("absent", "x", "from/absent'.* does not exist"),
        ("fifo", "x", "neither a file nor a folder"),
        ("loop", "x", "loop/again"),
        ("folder", "file", "from/folder"),
    ],
)
def test_what_cannot_be_sent_is_named_and_changes_nothing(send, tmp_path, source, target, said):
    make(tmp_path, {"from/loop/a": "a", "from/folder/a": "a", "to/file": "mine"})
    os.mkfifo(tmp_path / "from/fifo")
    (tmp_path / "from/loop/again").symlink_to(".")
    with pytest.raises(StagingError, match=said):
        send((source, target))
    assert tree(tmp_path / "to") == {"file": "mine"}


def test_a_write_that_fails_half_way_leaves_the_old_file(send, tmp_path):
    make(tmp_path, {"from/d/small": "new", "from/d/large": "x" * 3_000_000, "to/large": "old"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        for pair in (("d/large", "large"), ("d", "d")):
            with pytest.raises(StagingError):
                send(pair)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "to") == ["large"] and (tmp_path / "to/large").read_text() == "old"


@pytest.mark.parametrize("size", [512, 1536, 2000])  # the first two end between members, which tar does not mind
def test_a_cut_stream_publishes_nothing(tmp_path, size):
    make(tmp_path, {"from/d/a": "a", "from/d/b": "b"})
    size += len("pilot-data-follows\n")
    cut = FileSystem("far", ("sh", "-c", f'eval "$0" | head -c {size}'))
    with pytest.raises(StagingError):
        copy_files([Item(f"{tmp_path}/from/d", f"{tmp_path}/to/d")], cut, LOCAL, LocalStager())
    assert os.listdir(tmp_path / "to") == []


def test_a_broken_connection_is_tried_again_and_then_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_DELAYS", (0, 0))
    make(tmp_path, {"a": "a"})
    flaky = FileSystem("far", ("sh", "-c", f'mkdir {tmp_path}/once 2>&- && exit 255; eval "$0"'))
    copy_files([Item(f"{tmp_path}/a", f"{tmp_path}/b")], LOCAL, flaky, LocalStager())
    assert (tmp_path / "b").read_text() == "a"
    down = FileSystem("far", ("sh", "-c", "echo No route to host >&2; exit 255"))
    with pytest.raises(StagingError, match=r"/a' to .* on far: .*No route to host"):
        copy_files([Item(f"{tmp_path}/a", f"{tmp_path}/c")], LOCAL, down, LocalStager())


def test_the_draft_of_a_killed_copy_is_cleared_by_the_next(tmp_path):
    make(tmp_path, {"from/a": "a", "from/b": "b"})
    item = Item(f"{tmp_path}/from", f"{tmp_path}/to/d")
    script = f"""
import os
from pilot.staging.local import *
os.fsync = lambda _: os.kill(os.getpid(), 9)
LocalStager("unit", 1, durable=True).apply(Action.COPY, {item!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path / "to") == [".pilot-unit-1.part"]
    LocalStager("unit", 2).apply(COPY, item)
    assert tree(tmp_path / "to") == {"d/a": "a", "d/b": "b"}


@pytest.mark.parametrize("side", [LOCAL, FAR])
def test_link_and_move_never_destroy_their_source(tmp_path, side):
    make(tmp_path, {"d/a": "a", "f": "f"})
    for action in (COPY, LINK, MOVE):
        for source, target in (("f", "f"), ("f", "."), ("d", "d"), ("d", "")):
            apply_on(side, action, Item(f"{tmp_path}/{source}", f"{tmp_path}/{target}"))
            assert tree(tmp_path) == {"d/a": "a", "f": "f"} and not (tmp_path / source).is_symlink()
    for _ in range(2):
        apply_on(side, LINK, Item(f"{tmp_path}/d", f"{tmp_path}/new/link"))
    assert os.readlink(tmp_path / "new/link") == f"{tmp_path}/d" and os.listdir(tmp_path / "d") == ["a"]
    apply_on(side, MOVE, Item(f"{tmp_path}/f", f"{tmp_path}/d"))
    assert tree(tmp_path / "d") == {"a": "a", "f": "f"} and not (tmp_path / "f").exists()


def test_a_folder_can_be_copied_into_itself(tmp_path):
    make(tmp_path, {"a": "a"})
    LocalStager().apply(COPY, Item(str(tmp_path), f"{tmp_path}/copy"))
    assert tree(tmp_path) == {"a": "a", "copy/a": "a"}


@pytest.fixture
def other_disk(tmp_path):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("There is no second file system here")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_a_move_crosses_file_systems(tmp_path, other_disk):
    make(tmp_path, {"d/sub/a": "a"})
    LocalStager().apply(MOVE, Item(f"{tmp_path}/d", f"{other_disk}/d"))
    assert (os.listdir(tmp_path), tree(other_disk)) == ([], {"d/sub/a": "a"})


def test_a_merge_follows_a_link_to_another_file_system(send, tmp_path, other_disk):
    make(tmp_path, {"from/out/big/a": "new", "from/out/big/sub/b": "b", "to/out/mine": "kept"})
    (tmp_path / "to/out/big").symlink_to(make(other_disk, {"a": "old"}))
    with open(other_disk / "a") as reader:
        send(("out", "out"))
        assert reader.read() == "old"
    assert tree(other_disk) == {"a": "new", "sub/b": "b"} and (tmp_path / "to/out/big").is_symlink()


@pytest.mark.parametrize(
    ("given", "pairs"),
    [
        ("data/in.txt", [("data/in.txt", "in.txt")]),
        (["a > b c", "d<e", "folder/"], [("a", "b c"), ("e", "d"), ("folder/", "folder")]),
        ("file:///tmp/a%20b > staging:///c", [("/tmp/a b", "staging:///c")]),
        ({"source": ["x/a", "b"], "flags": [], "priority": 0}, [("x/a", "a"), ("b", "b")]),
        ({"source": ["a", "b"], "target": ["c", "d"], "action": "transfer"}, [("a", "c"), ("b", "d")]),
        ((name for name in "ab"), [("a", "a"), ("b", "b")]),
        ("", []),
    ],
)
def test_ways_to_write_a_directive(given, pairs):
    assert parse_directives(given) == [{"source": a, "target": b, "action": TRANSFER} for a, b in pairs]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("a >> b", "several arrows"),
        ("a >", "target must be a path"),
        ("..", "needs a target"),
        ("sftp://host/a", "is not a path"),
        ({"source": "a", "taget": "b"}, "Did you mean 'target'"),
        ({"source": "a", "action": "zip"}, "no action 'zip'"),
        ({"source": ["a", "b"], "target": "c"}, "as many targets"),
    ],
)
def test_bad_directives(given, said):
    with pytest.raises(ValueError, match=said):
        parse_directives(given)

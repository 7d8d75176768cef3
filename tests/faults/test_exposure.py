"""A state folder or store that another user could change gets one warning."""

import grp
import os
import pwd
import subprocess
import sys
import warnings

import pytest

from pilot import Session, list_sessions
from pilot.system.exposure import find_exposure
from tests.servers import require

OTHER = 54321


@pytest.mark.parametrize(
    ("parent_mode", "mode", "culprit"),
    [
        (0o755, 0o755, None),
        (0o755, 0o777, "folder"),
        (0o777, 0o700, "parent"),
        (0o1777, 0o700, None),
        (0o755, 0o1777, "folder"),
    ],
)
def test_write_permission_counts_on_the_folder_and_on_its_parents(tmp_path, parent_mode, mode, culprit):
    (folder := tmp_path / "parent" / "folder").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(folder)
    folder.parent.chmod(parent_mode)
    folder.chmod(mode)
    for path in (folder, link):
        found = find_exposure(path)
        assert (found and found.culprit.name) == culprit


@pytest.mark.parametrize("name", ["parent", "parent/folder", "link"])
def test_another_owner_counts_anywhere_on_the_way(tmp_path, name):
    require(os.geteuid() and "Giving a file away needs root")
    (folder := tmp_path / "parent" / "folder").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(folder)
    os.lchown(tmp_path / name, OTHER, -1)
    assert find_exposure(link).problem == f"{tmp_path / name} belongs to the user {OTHER}"


@pytest.mark.parametrize(
    ("listed", "others_group", "exposed"), [([], OTHER, False), (["other"], OTHER, True), ([], os.getegid(), True)]
)
def test_a_group_counts_only_if_it_has_another_member(tmp_path, monkeypatch, listed, others_group, exposed):
    other = pwd.struct_passwd(("other", "", OTHER, others_group, "", "", ""))
    monkeypatch.setattr(pwd, "getpwall", lambda: [pwd.getpwuid(os.geteuid()), other])
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group(("lab", "", gid, listed)))
    tmp_path.chmod(0o770)
    found = find_exposure(tmp_path)
    assert (found and found.problem) == (f"the group lab can write to {tmp_path}" if exposed else None)


def test_a_script_and_a_command_are_warned_once(pilot_home, tmp_path):
    pilot_home.chmod(0o777)
    tmp_path.chmod(0o1777)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for url in (None, f"sqlite:///{tmp_path}/store.db") * 2:
            Session(url).close()
            list_sessions(url)
    of_home, of_store = (str(each.message) for each in caught)
    assert f"state folder {pilot_home} is not private: every user can write" in of_home
    assert f"run code as you. Run `chmod go-w {pilot_home}`" in of_home
    assert f"store's folder {tmp_path} is not private" in of_store
    words = [sys.executable, "-c", "import pilot.cli; pilot.cli.main()", "sessions"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stderr.split() == f"pilot: warning: {of_home}".split()

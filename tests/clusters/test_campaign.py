"""The commands of docs/campaign.md, from its second step on, as a user who is not root."""

import re
from pathlib import Path

from tests.servers import apptainer

PAGE = Path(__file__).parents[2] / "docs/campaign.md"


def test_the_page_leads_to_results(cluster, user_folder, images):
    site = f"""
        export HOME=$PWD WORK=$PWD TMPDIR=$PWD/disk; unset PILOT_BOOKINGS; mkdir disk data
        module() {{ [ "$*" = "load apptainer" ] && PATH=$PATH:{apptainer.BIN}; }}; export -f module
        ln -s {images}/busybox tools.sif
        for name in one "two words"; do printf 'b\\n%s\\na\\n' "$name" >"data/$name.txt"; done
    """
    steps = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)[1:]
    cluster.run("login", "bash", "-ec", "\n".join([site, *steps]), user=True, cwd=user_folder, timeout=170)
    results = {path.name: path.read_text() for path in (user_folder / "results").iterdir()}
    assert results == {"one.sorted": "a\nb\none\n", "two words.sorted": "a\nb\ntwo words\n"}
    assert (user_folder / "first.csv").read_text().count(",Done,") == 2
    assert not list(user_folder.glob("pilot/sessions/first/sandboxes/*/unit*"))

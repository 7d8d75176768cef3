"""The study that Snakemake's tests run, and what they read of it."""

import shutil
import sys
from pathlib import Path

SNAKEMAKE = [sys.executable, "-m", "snakemake"]
CONFIG = ["--config", "title=main"]
# Snakemake's own runner leaves these with two cores, as test_snakemake.py checks.
OUTPUTS = {
    "north.count": "1275\n",
    "south east.count": "5050\n",
    "logs/north.log": "hello 2 2\n",
    "logs/south east.log": "hello 2 2\n",
    "report.txt": "of the module\n1275\n5050\n",
    "total.txt": "6325 main\n",
}


def copy_study(folder):
    return shutil.copytree(Path(__file__).with_name("snakemake_study"), folder)


def outputs(folder):
    files = filter(Path.is_file, (folder / "out").rglob("*"))
    return {str(path.relative_to(folder / "out")): path.read_text() for path in files}

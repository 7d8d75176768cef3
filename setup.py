"""Lets Snakemake find its plug-in in an editable install. All other settings are in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PLUGIN = "snakemake_executor_plugin_pilot"


class BuildPy(build_py):
    """Snakemake lists the folders on `sys.path`, so it misses a package that only an import hook provides."""

    def run(self):
        super().run()
        if self.editable_mode:
            target = Path(self.get_finalized_command("install").install_lib, PLUGIN)
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(self.get_package_dir(PLUGIN), "__init__.py"), target)


setup(cmdclass={"build_py": BuildPy})

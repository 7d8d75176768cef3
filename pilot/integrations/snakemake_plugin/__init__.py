"""This folder is installed as `snakemake_executor_plugin_pilot`, since Snakemake finds a plug-in by that name alone."""

from pilot.integrations.snakemake import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

"""The library's messages name Python calls. On the command line they name commands and options."""

import re

_SUBSTITUTES = {
    r"ComputePilotDescription\.(cores|memory|gpus)\b": r"--pilot-\1",
    r"Compute(?:Unit|Pilot)Description\.(\w+)": lambda match: "--" + match[1].replace("_", "-"),
    r"^cores=(\d+)": r"--pilot-cores \1",
    r"^timeout=": "--timeout ",
    r", a timedelta,": ",",
    r"\bumgr\.\w+ has no live pilot": "no pilot is running",
    r"Add one with add_pilots\(\)": "Start one with `pilot add`",
    r'Use Session\("managed"\), or a MongoDB URL': "Add --db managed, or --db with a MongoDB URL",
    r"Ask for less, add a pilot that fits, or let .*": "Ask for less, or for a larger pilot.",
    r"list_sessions\(\)": "`pilot sessions`",
    r"\bdatabase_url\b": "--db",
    r"\bdatabase_name\b": "--db-name",
}


def for_command_line(message: str) -> str:
    for pattern, substitute in _SUBSTITUTES.items():
        message = re.sub(pattern, substitute, message)  # type: ignore[call-overload]
    return message

"""Which of gzip, bzip2 and xz, at which level, best packs Python's standard library?

python demo.py [MOST_FILES]
"""

import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

from pilot import ComputePilotDescription, ComputeUnitDescription, PilotManager, Session, UnitManager

PACK = """
import importlib, pathlib, sys
module, level, *files = sys.argv[1:]
data = b"".join(pathlib.Path(file).read_bytes() for file in files)
option = "preset" if module == "lzma" else "compresslevel"
print(len(importlib.import_module(module).compress(data, **{option: int(level)})))
"""
TOOLS = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}

library = Path(sysconfig.get_path("stdlib"))
files = sorted(
    path for path in library.rglob("*.py") if not {"site-packages", "test"} & set(path.relative_to(library).parts)
)
files = files[: int(sys.argv[1])] if len(sys.argv) > 1 else files
parts = [files[len(files) * n // 6 : len(files) * (n + 1) // 6] for n in range(6)]
descriptions = [
    ComputeUnitDescription(
        executable=sys.executable,
        arguments=["-c", PACK, module, level, *part],
        metadata={"tool": tool, "level": level},
    )
    for tool, module in TOOLS.items()
    for level in (1, 3, 6, 9)
    for part in parts
]

with Session() as session:
    manager = UnitManager(session)
    manager.add_pilots(PilotManager(session).submit_pilots(ComputePilotDescription(resource="localhost")))
    manager.submit_units(descriptions)
    manager.wait_units(progress=True)
    rows = manager.records(results=True)

packed, seconds = defaultdict(int), defaultdict(float)
for row in rows:
    packed[row["tool"], row["level"]] += int(row["result"])
    seconds[row["tool"], row["level"]] += row["cpu_time"]
size = sum(path.stat().st_size for path in files)
print(f"{len(files)} files, {size / 1e6:.1f} MB, in {len(rows)} units\n\n{'':10}{'packed to':>10}{'CPU s':>8}")
for tool, level in sorted(packed, key=packed.get):
    print(f"{f'{tool} -{level}':10}{packed[tool, level] / size:10.1%}{seconds[tool, level]:8.1f}")
print("\nBest: {} -{}".format(*min(packed, key=packed.get)))
print(f"The records stay in the store: pilot status {session.uid}")

"""The user's script, which is simply run again whenever it has been killed."""

import contextlib
import importlib
import pickle
import shutil
import sys
from pathlib import Path

from pilot import DatabaseError, Session, UnitManager, batch
from tests.chaos.plan import CORES, JOB, SESSION
from tests.chaos.work import blocked, commands, graphs, nested, staging


def import_lab(plan):
    code = plan.folder / "code"
    code.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("lab.py"), code)
    sys.path.insert(0, str(code))
    lab = importlib.import_module("lab")
    lab.FOLDER, lab.SEED = str(plan.folder), plan.seed
    return lab


def main(plan):
    lab, session = import_lab(plan), None
    while session is None:
        with contextlib.suppress(DatabaseError):  # Only an open Session waits for an absent store.
            session = Session(name=SESSION, resume=True)
    manager = UnitManager(session)
    if not manager.scheduler_details["autoscale"]:
        manager.autoscale(JOB if plan.cluster else {"cores": CORES}, plan.pilots, 0 if plan.cluster else plan.pilots)
    uids = {unit.name: unit.uid for unit in manager.get_units()}

    def acknowledge(units):
        uids.update({unit.name: unit.uid for unit in units})
        with open(plan.folder / "acknowledged", "a") as file:
            print(units[-1].uid, file=file)

    def cancel_abandoned(before):
        manager.cancel_units([uids[f"abandoned/{wave}"] for wave in range(before)])

    for wave in plan.waves:
        if f"command/{wave * plan.wave}" in uids:
            continue
        manager.wait_units([uids[f"command/{number}"] for number in commands.numbers(plan, wave - 2)])
        cancel_abandoned(wave - 1)
        if f"abandoned/{wave}" not in uids:
            with batch():
                units = [unit for kind in (graphs, nested, staging, blocked) for unit in kind.submit(plan, wave, lab)]
            acknowledge(units)
            Path(lab.__file__).write_text("raise ImportError('This file was read in place of the snapshot.')\n")
        acknowledge(manager.submit_units(commands.descriptions(plan, wave, uids)))
    manager.wait_units([uid for name, uid in uids.items() if name.startswith("command/")])
    cancel_abandoned(len(plan.waves))
    manager.wait_units()


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))

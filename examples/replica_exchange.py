"""Replica exchange with OpenMM. After each round, neighbouring temperatures may swap their configurations' files.

python replica_exchange.py                                # on this machine
PILOT_DB_URL=managed python replica_exchange.py slurm     # on a cluster
"""

import math
import random
import sys
from pathlib import Path

from pilot import ComputeUnitDescription, PilotManager, Session, UnitManager

resource = sys.argv[1] if len(sys.argv) > 1 else "localhost"
rounds = int(sys.argv[2]) if len(sys.argv) > 2 else 10
KELVINS, BOLTZMANN = [100, 110, 121, 133], 0.0083145


def segment(kelvin, earlier):
    return ComputeUnitDescription(
        executable=sys.executable,
        arguments=[Path(__file__).with_name("md_segment.py").absolute(), kelvin, 500],
        input_staging={"source": earlier.file("out.xml"), "target": "in.xml"} if earlier else None,
        name=f"{kelvin} K",
        retries=1,
    )


with Session() as session:
    manager = UnitManager(session)
    manager.add_pilots(PilotManager(session).submit_pilots({"resource": resource, "cores": 2, "runtime": 30}))
    replicas = [None] * len(KELVINS)
    for turn in range(rounds):
        replicas = manager.submit_units(map(segment, KELVINS, replicas))
        energies = [float(unit.result()) for unit in replicas]
        swaps = []
        for i in range(turn % 2, len(KELVINS) - 1, 2):
            gain = (1 / KELVINS[i] - 1 / KELVINS[i + 1]) / BOLTZMANN * (energies[i] - energies[i + 1])
            if random.random() < math.exp(min(0, gain)):
                replicas[i], replicas[i + 1] = replicas[i + 1], replicas[i]
                swaps.append((KELVINS[i], KELVINS[i + 1]))
        print(f"round {turn + 1}: kJ/mol {[round(energy) for energy in energies]}, swapped {swaps}")

"""A pipeline per subject, with CPU and GPU steps under memory bookings, and a group step over all subjects.

python subjects.py [SUBJECTS]

The steps use NumPy so that this runs anywhere, and the pilot is given a device id on trust. On a real GPU, drop `gpus`
from the pilot and use CuPy or PyTorch in `smooth`: it sees only the device that it has a slot on.
"""

import os
import sys

import numpy as np

from pilot import PilotFields, PilotManager, Session, UnitManager, task


@task(memory="300M", memory_limit="1G", keep_result=False)
def acquire(subject):
    scan = np.random.default_rng(subject).normal(size=(64, 64, 64))
    scan[24:40, 24:40, 24:40] += 0.5  # the signal, well below the noise
    return scan


@task(gpu_slots=1, memory="400M", retries=1, keep_result=False)
def smooth(scan):
    print("on device", os.environ["CUDA_VISIBLE_DEVICES"])
    squares = np.fft.fftfreq(64) ** 2
    kernel = np.exp(-200 * (squares[:, None, None] + squares[:, None] + squares))
    return np.fft.ifftn(np.fft.fftn(scan) * kernel).real


@task(memory="600M")
def group(scans):
    return int((np.mean(scans, axis=0) > 0.25).sum())


count = int(sys.argv[1]) if len(sys.argv) > 1 else 40
with Session() as session:
    description: PilotFields = {"resource": "localhost", "memory": "1G", "gpus": ["0"], "slots_per_gpu": 2}
    UnitManager(session).add_pilots(PilotManager(session).submit_pilots(description))
    scans = [smooth.distribute(acquire.with_options(name=f"sub-{n:02d}").distribute(n)) for n in range(count)]
    print(f"{group.distribute(scans).result()} active voxels over {count} subjects (the signal has {16**3})")

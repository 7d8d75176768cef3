"""A scikit-learn sweep that survives being killed: run it again, and only what is missing runs.

python sweep.py [POINTS_PER_AXIS]
"""

import sys

import numpy as np
import pandas as pd

from pilot import PilotManager, Session, UnitManager, task


@task(cache=True)
def accuracy(c, gamma):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    return cross_val_score(SVC(C=c, gamma=gamma), *load_digits(return_X_y=True), cv=3).mean()


points = int(sys.argv[1]) if len(sys.argv) > 1 else 8
with Session(name=f"digits-{points}", resume=True) as session:
    manager = UnitManager(session)
    manager.add_pilots(PilotManager(session).submit_pilots({"resource": "localhost"}))
    for c in np.logspace(-1, 2, points).round(2):
        for gamma in np.logspace(-4, -2, points).round(5):
            accuracy.with_options(metadata={"C": c, "gamma": gamma}).distribute(c, gamma)
    manager.wait_units(progress=True)
    table = pd.DataFrame(manager.records(results=True))

print(table.pivot(index="C", columns="gamma", values="result").round(3))
print(f"{table.cached.sum()} of {len(table)} results came from an earlier run.")

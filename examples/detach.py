"""Submit and walk away. `python detach.py` prints a uid; `python detach.py UID`, any time later, gets the results."""

import sys

from pilot import PilotManager, Session, UnitManager

if len(sys.argv) == 1:
    session = Session()
    manager = UnitManager(session)
    manager.add_pilots(PilotManager(session).submit_pilots({"resource": "localhost"}))
    manager.submit_units({"executable": "factor", "arguments": [2**n - 1]} for n in range(40, 60))
    print(manager.uid)  # the script ends here, and the work goes on
else:
    manager = UnitManager.reconnect(sys.argv[1])
    for unit in manager.as_completed():
        print(unit.result(), end="")
    manager.session.close()

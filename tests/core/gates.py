"""Units that run until the test lets them end."""

from pilot import EXECUTING


class Gate:
    def __init__(self, folder, name="gate"):
        self.path = folder / name

    def unit(self, then="true", **fields):
        return {"command": f"until [ -e '{self.path}' ]; do sleep 0.02; done; {then}", **fields}

    def running(self, manager, **fields):
        unit = manager.submit_units(self.unit(**fields))
        assert unit.wait(EXECUTING) == EXECUTING
        return unit

    def open(self):
        self.path.touch()

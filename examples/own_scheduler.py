"""A scheduler plug-in: all the units of one data set go to the same pilot, where that data is warm."""

from zlib import crc32

from pilot import PilotManager, Scheduler, Session, UnitManager


class ByDataSet(Scheduler):
    def schedule(self, units, pilots):
        for unit in units:
            if fitting := [pilot for pilot in pilots if pilot.fits(unit)]:
                yield unit, fitting[crc32(unit.metadata["data"].encode()) % len(fitting)]


with Session() as session:
    manager = UnitManager(session, scheduler=ByDataSet)
    manager.add_pilots(PilotManager(session).submit_pilots([{"cores": 1}, {"cores": 1}]))
    manager.submit_units({"executable": "true", "metadata": {"data": data}} for data in ["mouse", "rat", "fly"] * 5)
    manager.wait_units()
    print(*sorted({f"{row['data']} ran on {row['pilot_id']}" for row in manager.records()}), sep="\n")

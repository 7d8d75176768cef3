"""What the simulated user asks for."""

from pilot.model import messages as m
from pilot.model.records import ActorPart, Manager, Need, Pilot, PilotSpec, ScalingRule, Unit
from pilot.model.states import FINAL

from .machine import new_unit

GIB = 1 << 30
_SHAPES = (
    {"cores": 2},
    {"cores": 4, "gpus": 2, "slots_per_gpu": 2},
    {"cores": 4, "nodes": 2},
    {"cores": 6, "nodes": 2, "gpus": 2, "memory": 8 * GIB},
)
_FITS_ALL = PilotSpec(cores=12, nodes=2, gpus=4, slots_per_gpu=2, idle_timeout=1e6)  # also beside the actors
_KINDS = (
    *[{}] * 4,
    {"cores": 2},
    {"cores": 0.5},
    {"memory": 3 * GIB},
    {"gpus": 1},
    {"gpus": 0.5},
    {"gpu_slots": 1, "gpu_optional": True},
    {"gpu_memory": 5 * GIB},
    {"cores": 4, "mpi": True},
    {"cores": 5, "mpi": True},
    {"restartable": False},
    {"restartable": False, "retries": 1},
    {"retries": 2},
    {"retries": 2, "memory": GIB, "memory_growth": 3},
    {"stages_in": True, "retries": 1},
    {"stages_out": True, "retries": 1},
    {"checkpoint_signal": 10, "checkpoint_before": 2},
    {"keep_result": False},
    {"lends": True},
    {"timeout": 1, "retries": 1},
    {"stages_in": True, "stages_out": True, "copies": True},
)
_CHANGES = ({"priority": 3}, {"priority": -1, "cores": 2}, {"cores": 0.5}, {"gpus": 1, "gpu_slots": 0})
_CALLS = (
    *[{}] * 20,
    {"seconds": 2},
    {"seconds": 0.5, "lends": True},
    {"seconds": 2, "timeout": 0.5},
    {"failures": 1},
    {"failures": 1, "retries": 1},
    {"crashes": 1},
    {"crashes": 9},
)
_LINKS = (*[{}] * 20, {"seconds": 0.3}, {"seconds": 2}, {"failures": 1}, {"unstored": 1}, {"unstored": 1})
_NEEDS = (Need.DONE, Need.RESULT, Need.RESULT, Need.FILE, Need.FINAL, Need.FAILED, Need.STARTED)


class User:
    def __init__(self, world):
        self._world, self._random, self._oracle = world, world.random, world.oracle
        self._schedulers = {"a": "backfilling", "b": self._random.choice(["backfilling", "round_robin", "moody"])}
        self.agenda = []  # requests that go before any whim
        self.whims = 0
        self._actors = []  # Each has its manager and its ActorPart.

    def next_request(self):
        if self.agenda:
            return self.agenda.pop(0)
        if not self.whims or self._random.random() > 0.2:
            return None
        for uid, scheduler in self._schedulers.items():
            if uid not in self._oracle.managers:
                return m.PutManager(Manager(uid, scheduler, raise_insufficient=self._random.random() < 0.2))
        self.whims -= 1
        live = [pilot for pilot in self._oracle.pilots.values() if pilot.live]
        if len(live) < 2 and self._random.random() < 0.7:
            return m.SubmitPilots([Pilot(self._world.new_uid("pilot"), None, self._spec(), serves=("a", "b"))])
        whims = {self._submit: 8, self._burst: 1, self._cancel: 1, self._retry: 2, self._pilots: 3, self._autoscale: 1}
        whims[self._submit_nested] = 4
        whims[self._use_actor] = 5
        whims[self._chain] = 2
        whims |= {self._pause: 2, self._update: 3}
        whim = self._random.choices(list(whims), list(whims.values()))[0]
        return whim(self._random.choice("ab"))

    def make_room(self):
        """Ask for a pilot on which everything that is left can run."""
        self.whims = 0
        managers = [Manager(uid, scheduler) for uid, scheduler in self._schedulers.items()]
        pilot = Pilot(self._world.new_uid("pilot"), None, _FITS_ALL)
        self.agenda += [*map(m.PutManager, managers), m.SubmitPilots([pilot])]
        self.agenda += [m.AddPilots(manager.uid, [pilot.uid]) for manager in managers]
        self.agenda += [m.PauseUnits(manager.uid, False) for manager in managers]

    def _spec(self):
        shape, seconds = self._random.choice(_SHAPES), self._random.choice([None, None, 8, 20])
        return PilotSpec(**shape, seconds=seconds, idle_timeout=5, local=False, description=repr(shape).encode())

    def _some(self, items, most):
        items = list(items)
        return self._random.sample(items, min(len(items), self._random.randint(1, most)))

    def _submit(self, manager):
        choice, chance = self._random.choice, self._random.random
        units, known = [], self._possible_parents()
        for _ in range(self._random.randint(1, 6)):
            fields = {"seconds": choice([0.05, 0.5, 2, 6]), "failures": choice([0, 0, 0, 1, 2]), **choice(_KINDS)}
            if chance() < 0.4:
                fields["estimate"] = fields["seconds"] * choice([0.5, 1, 1.5])
            if chance() < 0.2:
                fields["cache_key"] = choice("xy")
            elif chance() < 0.5:
                fields["parents"] = tuple((uid, choice(_NEEDS)) for uid in self._some(known, 2))
            units.append(new_unit(self._world.new_uid("unit"), manager, priority=choice([0, 0, 1]), **fields))
            known.append(units[-1].uid)
        if background := chance() < 0.3:
            self._random.shuffle(units)  # children may come before their parents
        return m.SubmitUnits(units, background)

    def _submit_nested(self, manager):
        """Units from a try that runs, or from one that has just ended."""
        tries = [process for each in self._oracle.processes.values() for process in each]
        tries = [each for each in tries if each.stopped is None or each.stopped > self._world.now - 0.5]
        request = self._call_actor() if self._actors and self._random.random() < 0.3 else self._submit(manager)
        if tries:
            process = self._random.choice(tries)
            request.spawner = process.order.uid
            request.spawner_try = m.RunningTry(request.spawner, process.order.number, process.pilot)
        return request

    def _possible_parents(self):
        return [uid for uid, unit in self._oracle.units.items() if not unit.needs.is_replica][-12:]

    def _use_actor(self, manager):
        choice, chance = self._random.choice, self._random.random
        if self._actors and chance() < 0.07:
            return m.StopActor(choice(self._actors)[1].uid, cancel=chance() < 0.5)
        if len(self._actors) == 2 or (self._actors and chance() < 0.8):  # More would leave some units no room.
            return self._call_actor()
        part = ActorPart(self._world.new_uid("actor"), choice([1, 1, 2]))
        self._actors.append((manager, part))
        fields = choice([{}, {}, {"gpus": 0.25}, {"restartable": False}, {"crashes": 1}, {"failures": 1}])
        return m.SubmitUnits(
            [new_unit(uid, manager, 0.1, cores=0.25, actor=part, **fields) for uid in part.replica_uids]
        )

    def _call_actor(self):
        manager, actor = self._random.choice(self._actors)
        part, calls = ActorPart(actor.uid, actor.replicas, "method"), []
        for _ in range(self._random.randint(1, 12)):
            fields = {"seconds": 0.001} | self._random.choice(_CALLS)
            if self._random.random() < 0.1:
                fields["parents"] = tuple((uid, Need.RESULT) for uid in self._some(self._possible_parents(), 1))
            calls.append(new_unit(self._world.new_uid("call"), manager, cores=0, actor=part, **fields))
        return m.SubmitUnits(calls, background=True)

    def _burst(self, manager):
        """Enough brief units for agents to be given a queue."""
        call = self._random.random() < 0.5
        step = self._random.choice([0, 0, GIB // 2])  # Some differ in memory, and the largest fit few pilots.
        uids = [self._world.new_uid("unit") for _ in range(16)]
        sizes = self._random.sample(range(16), 16)
        return m.SubmitUnits(
            [new_unit(uid, manager, 0.001, call=call, memory=step * at) for uid, at in zip(uids, sizes, strict=True)]
        )

    def _chain(self, manager):
        """Brief calls on the results of those just before them, which agents get ahead of their parents."""
        units, retries = [], self._random.choice([0, 2, 2])
        for _ in range(24):
            parents = tuple((unit.uid, Need.RESULT) for unit in units[-self._random.choice([1, 1, 2]) :])
            fields = {"seconds": 0.001, "retries": retries, "call": True} | self._random.choice(_LINKS)
            units.append(new_unit(self._world.new_uid("unit"), manager, parents=parents, **fields))
        return m.SubmitUnits(units)

    def _cancel(self, manager):
        unfinished = [uid for uid, unit in self._oracle.units.items() if unit.state not in FINAL]
        return m.CancelUnits(manager, self._some(unfinished, 4) if self._random.random() < 0.9 else None)

    def _pause(self, manager):
        paused = [uid for uid, each in self._oracle.managers.items() if each.paused]
        return m.PauseUnits(paused[0] if paused else manager, not paused)

    def _update(self, manager):
        """Units that have been ordered are the hard case, so they are preferred."""
        unfinished = [unit for unit in self._oracle.units.values() if unit.state not in FINAL]
        ordered = [unit for unit in unfinished if unit.assignment is not None and unit.is_waiting]
        changes = self._random.choice(_CHANGES)
        chosen = [
            unit
            for unit in self._some(ordered, 4) + self._some(unfinished, 4)
            if not (unit.needs.mpi or unit.needs.actor)
        ]
        return m.UpdateUnits([new_unit(unit.uid, unit.manager, **changes) for unit in chosen], tuple(changes))

    def _retry(self, manager):
        ended = self._some((unit for unit in self._oracle.units.values() if unit.state in FINAL), 3)
        fresh = [
            Unit(each.uid, each.manager, each.profile, each.work, parents=each.parents, cache_key=each.cache_key)
            for each in ended
        ]
        return m.RetryUnits(fresh)

    def _pilots(self, manager):
        uids = self._some((uid for uid, pilot in self._oracle.pilots.items() if pilot.live), 1)
        removals = [m.RemovePilots(manager, uids, drain) for drain in (True, False)]
        return self._random.choice([m.AddPilots(manager, uids), m.CancelPilots(uids), *removals])

    def _autoscale(self, manager):
        rule = ScalingRule(self._world.new_uid("rule"), self._spec(), 2, self._random.choice([0, 0, 1]), 4)
        return m.Autoscale(manager, rule)

"""Actors under a type checker. A `type: ignore` marks a line that must be an error."""

from typing import Any, assert_type

from pilot import ActorHandle, ActorMethod, ComputeUnit, UnitManager, actor


@actor(gpus=0.5, name="model")
class Model:
    def __init__(self, path: str) -> None:
        self.path = path

    def predict(self, batch: list[float]) -> int:
        return len(batch)


class Plain:
    def __init__(self, size: int) -> None: ...


def use(manager: UnitManager) -> None:
    assert_type(Model("weights.pt").predict([1.0]), int)
    with Model.start("weights.pt", replicas=2) as model:  # type: ignore[attr-defined]
        model.predict.distribute([1.0])

    served = actor(Plain, cores=2)
    assert_type(served(3), Plain)
    with served.with_options(cores=1).start(3) as handle:
        assert_type(handle, ActorHandle[Plain])
        assert_type(handle.run, ActorMethod)
        assert_type(handle.run.with_options(timeout="1m").map([1, 2]), list[ComputeUnit[Any]])
    assert_type(manager.get_actor("model"), ActorHandle[Any])

    actor(corse=2)  # type: ignore[call-overload]
    served.start(3, replicas="2")  # type: ignore[arg-type]
    handle.run.with_options(timeuot=1)  # type: ignore[call-arg]

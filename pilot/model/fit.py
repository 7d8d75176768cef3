"""Whether a pilot could ever run a unit, and if not, why."""

from collections.abc import Iterable, Sequence

from .booking import FreeResources, demand_of, ranks_of
from .features import missing_features
from .records import Node, Pilot, PilotSpec, Profile, ScalingRule, Unit
from .states import State

_UNKNOWN = 1 << 62
_UNKNOWN_DEVICES = 64


def spans_nodes(profile: Profile, spec: PilotSpec) -> bool:
    """Whether the unit's ranks may be spread over several nodes."""
    kernel = spec.kernels.get(profile.kernel or "")
    return (profile.mpi or (kernel is not None and kernel.mpi)) and not profile.gpu_slots


def spread(profile: Profile, slots_per_gpu: int, free: Sequence[FreeResources]) -> list[tuple[int, int]] | None:
    """(node, ranks) pairs that hold all of an MPI unit's ranks, on the freest nodes first."""
    left, shares, demanded = ranks_of(profile), [], demand_of(profile, slots_per_gpu).cores
    for node in sorted(range(len(free)), key=lambda node: -free[node].cores):
        low, high = 0, left
        if demanded:
            high = min(high, ((max(0, free[node].cores) + 1) * ranks_of(profile) - 1) // demanded)
        middle = high  # Cores are the usual limit.
        while low < high:
            if free[node].find(demand_of(profile, slots_per_gpu, middle)) is None:
                high = middle - 1
            else:
                low = middle
            middle = (low + high + 1) // 2
        if low:
            shares.append((node, low))
            left -= low
        if not left:
            return sorted(shares)
    return None


def expected_nodes(spec: PilotSpec) -> tuple[Node, ...]:
    """The largest nodes that a pilot may turn out to have, for use until its agents have reported."""
    count = spec.nodes or 1
    if isinstance(spec.gpus, tuple):
        devices = len(spec.gpus)
    else:
        devices = _UNKNOWN_DEVICES if spec.gpus is None else -(-spec.gpus // count)
    cores, memory = (-(-(total or _UNKNOWN) // count) for total in (spec.cores, spec.memory))
    gpus, gpu_memory = ("",) * devices, (spec.gpu_memory or _UNKNOWN,) * devices
    return tuple(Node(index, "", 0, cores, memory, gpus, gpu_memory) for index in range(count))


def nodes_of(pilot: Pilot) -> tuple[Node, ...]:
    """The usable nodes of an Active pilot, or else the expected ones."""
    if pilot.state is not State.ACTIVE:
        return expected_nodes(pilot.spec)
    return tuple(node for node in pilot.nodes if node.usable)


def node_sizes(pilots: Iterable[Pilot], rules: Iterable[ScalingRule]) -> list[dict[str, int | None]]:
    """The distinct sizes of the nodes that live pilots have and that rules may start. None is not known yet."""
    offers = [(pilot.spec, nodes_of(pilot)) for pilot in pilots if pilot.live]
    offers += [(rule.spec, rule.nodes or expected_nodes(rule.spec)) for rule in rules if rule.can_launch]
    sizes = {}
    for spec, nodes in offers:
        for node in nodes:
            size = {"cores": node.cores, "memory": node.memory, "gpus": len(node.gpus)}
            unknown = {} if node.host else {name: None for name in size if getattr(spec, name) is None}
            found = size | unknown | {"slots_per_gpu": spec.slots_per_gpu}
            sizes[tuple(found.values())] = found
    return list(sizes.values())


def misfit(profile: Profile, uid: str | None, spec: PilotSpec, nodes: Sequence[Node]) -> str | None:
    """Why such a pilot could not run such a unit even when idle, as a phrase about the pilot.

    `uid` is None for a pilot that an autoscaler has yet to launch.
    """
    if profile.pilot is not None and profile.pilot not in (uid, spec.name):
        return f"is not the pilot {profile.pilot!r} that the unit is pinned to"
    if not nodes:
        return "has only nodes that were lost or set aside"
    # Until a pilot's own agents have reported, they are presumed to have every feature.
    for node in nodes if profile.requires and uid is not None else ():
        if node.agent and (missing := missing_features(profile.requires, node.features)):
            return (
                f"runs an earlier version of Pilot, which lacks {', '.join(missing)} "
                f"(start a new pilot, with a current Pilot installed on {node.host})"
            )
    if missing := [tag for tag in profile.tags if tag not in spec.tags]:
        return f"lacks the tags {missing}"
    if profile.kernel is not None and profile.kernel not in spec.kernels:
        return f"has no kernel {profile.kernel!r} in its resource config"
    if profile.gpu_slots > spec.slots_per_gpu and not profile.gpu_optional:
        return f"has slots_per_gpu={spec.slots_per_gpu}, and the unit needs gpu_slots={profile.gpu_slots}"
    demand = demand_of(profile, spec.slots_per_gpu)
    if profile.gpu_optional:
        demand = demand.without_gpu()
    if any(FreeResources.empty(node).find(demand) is not None for node in nodes):
        return None
    spanning = len(nodes) > 1 and spans_nodes(profile, spec)
    if spanning and spread(profile, spec.slots_per_gpu, [*map(FreeResources.empty, nodes)]):
        return None
    total, where = (sum, "") if spanning or len(nodes) == 1 else (max, " on one node")
    for field, needed, present in (
        ("cores", profile.cores, total(node.cores for node in nodes)),
        ("memory", profile.memory, total(node.memory for node in nodes)),
        ("gpus", demand.devices, total(len(node.gpus) for node in nodes)),
        ("gpu_memory", demand.device_memory, max(max(node.gpu_memory, default=0) for node in nodes)),
    ):
        if needed > present:
            show = format_size if field.endswith("memory") else "{:g}".format
            return f"has {field}={show(present)}{where}, and the unit needs {field}={show(needed)}"  # type: ignore[arg-type]
    return "has no nodes among which the unit's cores, memory and GPUs can be divided"


def fits_beside(profile: Profile, pilot: Pilot, running: Iterable[Unit]) -> bool:
    """Whether such a unit could start on an Active pilot that has only these units."""
    free, slots = [FreeResources.empty(node) for node in pilot.nodes], pilot.spec.slots_per_gpu
    for unit in running:
        assert unit.assignment is not None
        for place in unit.assignment.places:
            demand = demand_of(unit.needs, slots, place.ranks)
            free[place.node].take(demand._replace(cores=0) if unit.assignment.lending else demand, place.devices)
    demand, free = demand_of(profile, slots), [free[node.index] for node in pilot.nodes if node.usable]
    demand = demand.without_gpu() if profile.gpu_optional else demand
    if any(resources.find(demand) is not None for resources in free):
        return True
    if any(FreeResources.empty(node).find(demand) is not None for node in pilot.nodes if node.usable):
        return False  # Ranks that fit one node are never spread.
    return spans_nodes(profile, pilot.spec) and spread(profile, slots, free) is not None


def working_time(seconds: float) -> float:
    """How much of a wall time is for units. The rest is for stopping them and reporting."""
    return seconds - min(30.0, max(seconds / 30, min(1.0, seconds / 4)))


def checkpoint_notice(profile: Profile, working_seconds: float) -> float:
    """How long before its pilot stops working a unit is told to checkpoint."""
    return profile.checkpoint_before if profile.checkpoint_before is not None else min(60.0, working_seconds / 4)


def time_needed(unit: Unit, working_seconds: float) -> float:
    """The time that a pilot must have left for the unit to start there; `working_seconds` is its whole working time."""
    profile = unit.needs
    if profile.checkpoint_signal is not None:
        return checkpoint_notice(profile, working_seconds) + min(1.0, working_seconds / 10)
    return unit.estimate or 0.0


def format_size(size: int) -> str:
    """A number of bytes as a user would write it, such as "1.5G"."""
    for power, suffix in ((40, "T"), (30, "G"), (20, "M"), (10, "K")):
        if size >= 1 << power:
            return f"{size / (1 << power):.4g}{suffix}"
    return str(size)

"""The most that a pipeline rank holds during a step."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megalite.config.job import Config
from megalite.config.parallel import Pipeline
from megalite.core.pipeline.schedules import ActionType, B, F, W, rank_schedule
from megalite.core.units import Objective
from megalite.planner.probe import Cost, Profile
from megalite.planner.ranks import Placed, Rank


class Memory(NamedTuple):
    """Bytes on the device at the step's peak, and on the host."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # saved for backward
    deferred: int  # kept from a backward pass for the weights' pass
    gathered: int  # whole weights and gradients of the units at work, under ZeRO 2 and 3
    transient: int  # the running pass's temporaries, messages and the step's tokens
    host: int

    @property
    def total(self) -> int:
        return sum(self) - self.host


class _Moment(NamedTuple):
    """What changes within a step."""

    activations: int
    deferred: int
    gathered: int
    transient: int


class _Carried(NamedTuple):
    """Whole gradients that a rank holds from one pass to another."""

    reducing: int
    head: int
    head_writers: tuple[Cost, ...]


def peak_memory(config: Config, profile: Profile, rank: Rank, index: int) -> Memory:
    pipeline, stages = config.pipeline_shape, list(rank.stages.values())
    defers = pipeline.schedule.startswith("zb")
    entries = [profile.shared + profile.message * (number > 0) for number in rank.stages]
    saved = [entry + sum(_kept(stage, profile)) for entry, stage in zip(entries, stages, strict=True)]
    owed = [sum(unit.cost.deferred for unit in stage) for stage in stages]
    ways, chunks = (F, B, W) if defers else (F, B), list(zip(entries, stages, strict=True))
    # A whole gradient stays until the next unit's is complete, which after a stage's first unit is in a later pass.
    reducing = max(next(filter(None, map(_unreduced, stage)), 0) for stage in stages)
    # The head writes its own in forward, and it is reduced only after the last unit that shares it.
    first, head = stages[0][0], stages[-1][-1]
    tied_here = first is not head and not set(first.cost.specs).isdisjoint(head.cost.specs)
    waits = isinstance(head.cost.unit, Objective) and (defers or tied_here)
    carried = _Carried(reducing, _unreduced(head) * waits, (head.cost, first.cost) if tied_here else (head.cost,))
    alike = {
        (entry, stage): {way: max(_moments(stage, way, entry, profile, config, carried), key=sum) for way in ways}
        for entry, stage in set(chunks)
    }
    rises = [alike[chunk] for chunk in chunks]

    def moment(way: ActionType, chunk: int, open_counts: tuple[int, ...], owed_counts: tuple[int, ...]) -> _Moment:
        rise = rises[chunk][way]
        held, deferred = sum(map(int.__mul__, open_counts, saved)), sum(map(int.__mul__, owed_counts, owed))
        return _Moment(held + rise.activations, deferred + rise.deferred, rise.gathered, rise.transient)

    peak = max(itertools.starmap(moment, _states(pipeline, index, config.microbatches)), key=sum)
    neighbours = 2 if pipeline.schedule == "interleaved" else (index > 0) + (index < pipeline.ranks - 1)
    always = 2 * neighbours * profile.message + config.microbatches * profile.batch  # one sent to each, one on its way
    kinds = ("weights", "gradients", "optimizer", "host", "gathered")
    weights, gradients, optimizer, host, gathered = (sum(getattr(x, kind) for x in rank.buckets) for kind in kinds)
    gathered = peak.gathered + gathered * config.parallel.keep_gathered_params
    return Memory(weights, gradients, optimizer, *peak[:2], gathered, peak.transient + always, host)


def _unreduced(unit: Placed) -> int:
    return sum(bucket.unreduced for bucket in unit.buckets)


def _kept(stage: Sequence[Placed], profile: Profile) -> list[int]:
    """Of a recomputed segment only the last output stays, as the next one's input."""
    following = [*(unit.rerun for unit in stage[1:]), 0]
    return [
        profile.message * (after <= 1) if unit.rerun else unit.cost.saved
        for unit, after in zip(stage, following, strict=True)
    ]


def _moments(
    stage: Sequence[Placed], way: ActionType, entry: int, profile: Profile, config: Config, carried: _Carried
) -> Iterator[_Moment]:
    """Each unit's fullest moment in a pass, counted from the pass's start."""
    kept, order = _kept(stage, profile), range(len(stage)) if way is F else range(len(stage) - 1, -1, -1)
    weights = [sum(bucket.gathered for bucket in unit.buckets) for unit in stage]
    ahead = [size for size in (weights[place] for place in order) if size]
    defers, reducing = config.pipeline_shape.schedule.startswith("zb"), carried.reducing
    writes = way is (W if defers else B)
    activations, deferred = entry * (way is F), 0
    for place in order:
        unit = stage[place]
        gradient = _unreduced(unit) - carried.head * (unit.cost in carried.head_writers)
        reading, gathered = unit.cost.passes[way], reducing + carried.head
        if way is not W and not config.parallel.keep_gathered_params:
            gathered += sum(ahead[: config.parallel.param_prefetch_depth + bool(weights[place])])
            ahead = [*ahead[1:], ahead[0]] if weights[place] else ahead
        if writes or isinstance(unit.cost.unit, Objective):
            gathered += gradient
        rerun = 0
        if way is B and unit.rerun:
            segment = range(place + 1 - unit.rerun, place + 1)
            rerun = sum(stage[other].cost.saved for other in segment)
            gathered += sum(weights[other] for other in segment[:-1])
        yield _Moment(activations, deferred, gathered, reading.peak + rerun + profile.message * (way is B))
        activations += kept[place] * ((way is F) - (way is B))
        deferred += unit.cost.deferred * ((way is B and defers) - (way is W))
        if writes and gradient:
            reducing = gradient


@functools.lru_cache(maxsize=4096)
def _states(pipeline: Pipeline, rank: int, count: int) -> set[tuple[ActionType, int, tuple[int, ...], tuple[int, ...]]]:
    """Each pass with its chunk, and the microbatches of each chunk that wait for B and for W when it starts."""
    group = pipeline.group or pipeline.ranks
    if (groups := count // group) > 3:  # later groups repeat the first ones, which take the spare microbatches
        count = 3 * group + -(-3 * (count % group) // groups)
    actions = rank_schedule(pipeline, rank, count)
    chunks, defers = sorted({action.stage for action in actions}), actions[-1].type is W
    waiting, owed, states = [0] * len(chunks), [0] * len(chunks), set()
    for way, stage, _ in actions:
        chunk = chunks.index(stage)
        states.add((way, chunk, tuple(waiting), tuple(owed)))
        waiting[chunk] += (way is F) - (way is B)
        owed[chunk] += (way is B and defers) - (way is W)
    fullest: dict[tuple[ActionType, int], int] = {}
    for way, chunk, counts, _ in states:
        fullest[way, chunk] = max(fullest.get((way, chunk), 0), sum(counts))
    # With two microbatches fewer in hand, an interleaved rank is filling or draining.
    return states if defers else {x for x in states if sum(x[2]) >= fullest[x[:2]] - 1}

"""When each action of a schedule would run, and what a rank would hold."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megalite.core.pipeline.schedules import Compute, Pass, Schedule


class Span(NamedTuple):
    start: float
    end: float


def predecessor(action: Compute, stages: int) -> Compute | None:
    """The action of a neighbouring stage whose result this one starts from."""
    stage = {Pass.FORWARD: action.stage - 1, Pass.BACKWARD: action.stage + 1}.get(action.direction, -1)
    return Compute(action.direction, stage, action.microbatch) if 0 <= stage < stages else None


def stage_ranks(schedule: Schedule) -> dict[int, int]:
    return {action.stage: rank for rank, actions in enumerate(schedule) for action in actions}


def equal_durations(schedule: Schedule) -> Callable[[Compute], float]:
    """1 for each of F, B and W, and so 2 for a backward that includes W."""
    splits = any(action.direction is Pass.WEIGHTS for action in schedule[0])
    return lambda action: 2 if action.direction is Pass.BACKWARD and not splits else 1


def simulate(schedule: Schedule, duration: Callable[[Compute], float], latency: float = 0) -> dict[Compute, Span]:
    """Each action starts as soon as its rank is free and its input is there. `latency` is that of a message."""
    rank_of, earlier_pass = stage_ranks(schedule), dict(zip(list(Pass)[1:], Pass, strict=False))
    queues, clocks = [deque(actions) for actions in schedule], [0.0] * len(schedule)
    spans: dict[Compute, Span] = {}
    blocked_on: dict[Compute, int] = {}
    runnable = list(range(len(schedule)))
    while runnable:
        queue = queues[rank := runnable.pop()]
        while queue:
            action, source = queue[0], predecessor(queue[0], len(rank_of))
            own = earlier_pass.get(action.direction)
            if own and Compute(own, action.stage, action.microbatch) not in spans:
                break
            if source and source not in spans:
                blocked_on[source] = rank
                break
            arrival = spans[source].end + latency * (rank_of[source.stage] != rank) if source else 0
            start = max(clocks[rank], arrival)
            clocks[rank] = start + duration(queue.popleft())
            spans[action] = Span(start, clocks[rank])
            if action in blocked_on:
                runnable.append(blocked_on.pop(action))
    if any(queues):
        raise ValueError(f"the schedule cannot go on from {[queue[0] for queue in queues if queue]}")
    return spans


def bubble(schedule: Schedule, spans: Mapping[Compute, Span]) -> float:
    """The time for which the busiest rank idles, over the time for which it works."""
    work = max(sum(spans[action].end - spans[action].start for action in actions) for actions in schedule)
    return max(span.end for span in spans.values()) / work - 1


def peak_held(actions: Sequence[Compute], saved: Callable[[int], float], deferred: Callable[[int], float]) -> float:
    """The most that a rank holds, if a microbatch leaves `saved(stage)` until B and `deferred(stage)` until W."""
    splits = any(action.direction is Pass.WEIGHTS for action in actions)

    def change(action: Compute) -> float:
        owed = deferred(action.stage) if splits else 0
        changes = {Pass.FORWARD: saved(action.stage), Pass.BACKWARD: owed - saved(action.stage), Pass.WEIGHTS: -owed}
        return changes[action.direction]

    return max(itertools.accumulate(map(change, actions)))


# Adds the messages to a schedule, in an order that cannot hang on NCCL.
#
# NCCL has no tags and runs a communicator's operations in order, so two ranks that each send and then receive can wait
# for each other for ever. Here the schedule is simulated once, and each message is written into both ranks' programs at
# the moment when its tensor is ready. The earliest unfinished message then always has both of its ends waiting for it.


@dataclass(frozen=True)
class Send:
    source: Compute  # whose result this is
    peer: int


@dataclass(frozen=True)
class Receive:
    source: Compute
    peer: int


Program = list[Compute | Send | Receive]


def lower(schedule: Schedule) -> list[Program]:
    """A program for each pipeline rank. A receive comes before the pass during which it is sent, and overlaps it."""
    spans = simulate(schedule, equal_durations(schedule))  # any durations give a safe order; true ones a fast one
    rank_of = stage_ranks(schedule)
    consumer_rank = {predecessor(action, len(rank_of)): rank_of[action.stage] for action in spans}
    programs: list[Program] = [[] for _ in schedule]
    for action in sorted(spans, key=lambda action: (spans[action].end, action.stage)):
        rank, peer = rank_of[action.stage], consumer_rank.get(action)
        programs[rank].append(action)
        if peer is not None and peer != rank:
            programs[rank].append(Send(action, peer))
            programs[peer].append(Receive(action, rank))
    return programs

"""Simulates a schedule, and adds the sends and receives to it in an order that cannot deadlock on NCCL.

NCCL has no tags and runs a communicator's operations in order, so two ranks that each send and then receive can wait
for each other for ever. Here each message is written into both ranks' programs at the simulated moment when its tensor
is ready. The earliest unfinished message then always has both of its ends waiting for it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from megalite.core.pipeline.schedules import Action, B, F, Schedule, W


@dataclass(frozen=True)
class Send:
    source: Action  # the action whose result is sent
    peer: int


@dataclass(frozen=True)
class Receive:
    source: Action
    peer: int


Program = list[Action | Send | Receive]


class Span(NamedTuple):
    start: float
    end: float


def add_communication(schedule: Schedule) -> list[Program]:
    """Return a program for each PP rank. A receive is posted before the action that it overlaps."""
    spans = simulate(schedule, equal_durations(schedule))  # any durations give a safe order; true ones a fast one
    rank_of = _rank_of_stage(schedule)
    consumer_rank = {producer_of(action, len(rank_of)): rank_of[action.stage] for action in spans}
    programs: list[Program] = [[] for _ in schedule]
    for action in sorted(spans, key=lambda action: (spans[action].end, action.stage)):
        rank = rank_of[action.stage]
        programs[rank].append(action)
        peer = consumer_rank.get(action)
        if peer is not None and peer != rank:
            programs[rank].append(Send(action, peer))
            programs[peer].append(Receive(action, rank))
    return programs


def producer_of(action: Action, num_stages: int) -> Action | None:
    """Return the neighbouring stage's action whose result is this action's input, if there is one."""
    if action.type is F and action.stage > 0:
        return Action(F, action.stage - 1, action.microbatch)
    if action.type is B and action.stage < num_stages - 1:
        return Action(B, action.stage + 1, action.microbatch)
    return None


def has_consumer(action: Action, num_stages: int) -> bool:
    """Whether a neighbouring stage takes this action's result."""
    if action.type is F:
        return action.stage < num_stages - 1
    return action.type is B and action.stage > 0


def equal_durations(schedule: Schedule) -> Callable[[Action], float]:
    """Give F, dgrad and wgrad a duration of 1 each."""
    splits_backward = any(action.type is W for action in schedule[0])
    return lambda action: 2 if action.type is B and not splits_backward else 1


def simulate(schedule: Schedule, duration: Callable[[Action], float], latency: float = 0) -> dict[Action, Span]:
    """Start each action as soon as its rank is free and its input has arrived. `latency` is that of a message."""
    rank_of = _rank_of_stage(schedule)
    comes_after = {B: F, W: B}
    queues = [deque(actions) for actions in schedule]
    clocks = [0.0] * len(schedule)
    spans: dict[Action, Span] = {}
    rank_waiting_for: dict[Action, int] = {}
    runnable_ranks = list(range(len(schedule)))
    while runnable_ranks:
        rank = runnable_ranks.pop()
        while queues[rank]:
            action = queues[rank][0]
            if action.type is not F and Action(comes_after[action.type], action.stage, action.microbatch) not in spans:
                break
            start = clocks[rank]
            producer = producer_of(action, len(rank_of))
            if producer is not None:
                if producer not in spans:
                    rank_waiting_for[producer] = rank
                    break
                delay = latency if rank_of[producer.stage] != rank else 0
                start = max(start, spans[producer].end + delay)
            queues[rank].popleft()
            clocks[rank] = start + duration(action)
            spans[action] = Span(start, clocks[rank])
            if action in rank_waiting_for:
                runnable_ranks.append(rank_waiting_for.pop(action))
    if any(queues):
        raise ValueError(f"the schedule cannot go on from {[queue[0] for queue in queues if queue]}")
    return spans


def _rank_of_stage(schedule: Schedule) -> dict[int, int]:
    return {action.stage: rank for rank, actions in enumerate(schedule) for action in actions}

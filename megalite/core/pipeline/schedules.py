"""Pipeline schedules as data: 1F1B, interleaved 1F1B, and the zero-bubble schedules ZB-H1 and ZB-V.

A schedule lists each PP rank's actions in order, and says nothing of communication.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from megalite.config.pipeline import Pipeline


class ActionType(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"  # dgrad and wgrad; in a zero-bubble schedule, dgrad alone
    WGRAD = "W"  # the delayed wgrad of a zero-bubble schedule


class Action(NamedTuple):
    type: ActionType
    stage: int  # among all virtual stages, in the model's order
    microbatch: int


Schedule = list[list[Action]]  # for each PP rank
F, B, W = ActionType


def training_schedule(pipeline: Pipeline, microbatches: int) -> Schedule:
    return [rank_schedule(pipeline, rank, microbatches) for rank in range(pipeline.ranks)]


def forward_schedule(pipeline: Pipeline, microbatches: int) -> Schedule:
    """Return the schedule of an evaluation."""
    schedule = training_schedule(pipeline, microbatches)
    return [[action for action in actions if action.type is F] for actions in schedule]


def rank_schedule(pipeline: Pipeline, rank: int, microbatches: int) -> list[Action]:
    generators = {"1f1b": _one_f_one_b, "interleaved": _interleaved, "zb-h1": _zb_h1, "zb-v": _zb_v}
    return list(generators[pipeline.schedule](pipeline, rank, microbatches))


def _one_f_one_b(pipeline: Pipeline, rank: int, microbatches: int) -> Iterator[Action]:
    """1F1B (Narayanan et al., arXiv 2006.09503). Rank r holds the activations of at most PP - r microbatches."""
    forwards = [Action(F, rank, microbatch) for microbatch in range(microbatches)]
    backwards = [Action(B, rank, microbatch) for microbatch in range(microbatches)]
    return _alternate(forwards, backwards, warmup=pipeline.ranks - 1 - rank)


def _interleaved(pipeline: Pipeline, rank: int, microbatches: int) -> Iterator[Action]:
    """Interleaved 1F1B (Narayanan et al., arXiv 2104.04473): a group of microbatches passes each virtual stage in turn.

    Microbatches that fill no group join the other groups, so any number works.
    """
    group_count = max(microbatches // (pipeline.group or pipeline.ranks), 1)
    bounds = [math.ceil(microbatches * index / group_count) for index in range(group_count + 1)]
    groups = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
    stages = range(rank, pipeline.ranks * pipeline.chunks, pipeline.ranks)
    forwards = [Action(F, stage, microbatch) for group in groups for stage in stages for microbatch in group]
    backwards = [Action(B, stage, microbatch) for group in groups for stage in stages[::-1] for microbatch in group]
    # Twice 1F1B's warm-up, which gives each message the time of an action to arrive.
    warmup = 2 * (pipeline.ranks - 1 - rank) + (len(stages) - 1) * len(groups[0])
    return _alternate(forwards, backwards, warmup)


def _zb_h1(pipeline: Pipeline, rank: int, microbatches: int) -> Iterator[Action]:
    """Zero-bubble ZB-H1 (Qi et al., arXiv 2401.10241): 1F1B in which rank r delays each W by r microbatches."""
    for action in _one_f_one_b(pipeline, rank, microbatches):
        yield action
        if action.type is B and action.microbatch >= rank:
            yield Action(W, rank, action.microbatch - rank)
    for microbatch in range(max(microbatches - rank, 0), microbatches):
        yield Action(W, rank, microbatch)


def _zb_v(pipeline: Pipeline, rank: int, microbatches: int) -> Iterator[Action]:
    """Zero-bubble ZB-V, from the same paper: a microbatch goes down the ranks and back up again."""
    down = [(action_type, rank) for action_type in (F, B, W)]
    up = [(action_type, 2 * pipeline.ranks - 1 - rank) for action_type in (F, B, W)]
    f_down, b_down, w_down = down
    f_up, b_up, w_up = up
    to_last = pipeline.ranks - rank  # ranks from this one to the last

    warmup = [f_down] * (2 * to_last - 1) + [f_up, f_down] * rank + up * to_last
    steady = (down + up) * (max(microbatches, 2 * pipeline.ranks - 1) - pipeline.ranks)
    cooldown = [b_down, b_up] * rank + [b_down, w_down] * to_last + [w_up] * rank + [w_down] * rank
    next_microbatch: Counter[tuple[ActionType, int]] = Counter()
    for action_type, stage in warmup + steady + cooldown:
        microbatch = next_microbatch[action_type, stage]
        if microbatch < microbatches:
            yield Action(action_type, stage, microbatch)
            next_microbatch[action_type, stage] += 1


def _alternate(forwards: Sequence[Action], backwards: Sequence[Action], warmup: int) -> Iterator[Action]:
    """Yield `warmup` forwards, then one forward and one backward in turn, then the remaining backwards."""
    yield from forwards[:warmup]
    for forward, backward in itertools.zip_longest(forwards[warmup:], backwards):
        if forward is not None:
            yield forward
        yield backward

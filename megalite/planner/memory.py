"""The peak memory of a PP rank during a step.

The peak comes within some action. It is what the microbatches in flight hold when that action starts, which follows
from the schedule, plus the most that the action adds, which follows from its stage's units.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from megalite.config.job import Config
from megalite.config.pipeline import Pipeline
from megalite.core.pipeline.schedules import ActionType, B, F, W, rank_schedule
from megalite.core.units import Objective
from megalite.planner.trace import ModelTrace, PipelineRank, StageUnit, UnitTrace


class Memory(NamedTuple):
    """Bytes on the device at the step's peak, and on the host. The names are printed."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # saved for backward
    deferred: int  # kept from B for the delayed wgrad
    gathered: int  # unsharded weights and gradients of the running units, under ZeRO-2 and 3
    transient: int  # the temporaries of the running action or of Muon, pipeline messages and the step's tokens
    host: int

    @property
    def total(self) -> int:
        return sum(self) - self.host


class _DynamicMemory(NamedTuple):
    """The parts of `Memory` that change within a step."""

    activations: int
    deferred: int
    gathered: int
    transient: int


class _InFlight(NamedTuple):
    """An action, and how many microbatches of each of the rank's stages are unfinished when it starts."""

    action_type: ActionType
    chunk: int  # which of the rank's stages it runs
    awaiting_backward: tuple[int, ...]
    awaiting_wgrad: tuple[int, ...]


def peak_memory(config: Config, model: ModelTrace, rank: PipelineRank, pp_rank: int) -> Memory:
    pipeline = config.pipeline_shape
    stage_memory = _StageMemory(config, model, rank)
    action_peaks = functools.cache(stage_memory.action_peaks)  # a rank's stages are often equal
    saved = []  # for each stage, the bytes of a microbatch
    peaks = []
    for chunk, stage in enumerate(rank.stages):
        input_bytes = model.context_bytes
        if pp_rank > 0 or chunk > 0:
            input_bytes += model.hidden_bytes
        saved.append(input_bytes + sum(stage_memory.saved_bytes(stage)))
        peaks.append(action_peaks(stage, input_bytes))
    saved_for_wgrad = [sum(unit.trace.wgrad_bytes for unit in stage) for stage in rank.stages]

    def memory_during(state: _InFlight) -> _DynamicMemory:
        added = peaks[state.chunk][state.action_type]
        activations = added.activations + sum(map(mul, state.awaiting_backward, saved))
        deferred = added.deferred + sum(map(mul, state.awaiting_wgrad, saved_for_wgrad))
        return _DynamicMemory(activations, deferred, added.gathered, added.transient)

    peak = max(map(memory_during, _in_flight_states(pipeline, pp_rank, config.microbatches)), key=sum)
    gathered = peak.gathered
    if config.parallel.keep_gathered_params:
        gathered += sum(bucket.unsharded_weights for bucket in rank.buckets)
    neighbours = len([other for other in (pp_rank - 1, pp_rank + 1) if 0 <= other < pipeline.ranks])
    if pipeline.schedule == "interleaved":
        neighbours = 2
    messages = 2 * neighbours * model.hidden_bytes  # one sent to each, and one on its way from each
    transient = peak.transient + messages
    if rank.matrix_update.peak_bytes > peak.activations + peak.deferred + gathered + transient:
        peak = _DynamicMemory(0, 0, 0, 0)  # then the peak comes in the optimizer's step
        gathered = 0
        transient = rank.matrix_update.peak_bytes
    return Memory(
        weights=sum(bucket.weights for bucket in rank.buckets),
        gradients=sum(bucket.gradients for bucket in rank.buckets),
        optimizer=sum(bucket.optimizer for bucket in rank.buckets),
        activations=peak.activations,
        deferred=peak.deferred,
        gathered=gathered,
        transient=transient + config.microbatches * model.batch_bytes,
        host=sum(bucket.host for bucket in rank.buckets),
    )


class _StageMemory:
    """Follows an action through a stage's units, as `Stage`, `ParamGatherer` and `GradReducer` run it."""

    def __init__(self, config: Config, model: ModelTrace, rank: PipelineRank) -> None:
        self._parallel = config.parallel
        self._splits_backward = config.pipeline_shape.splits_backward
        self._hidden_bytes = model.hidden_bytes
        # An unsharded gradient stays until the next unit's is complete. For a stage's first, that is in a later action.
        self._grad_in_reduction = max(next(filter(None, map(_unsharded_grads, stage)), 0) for stage in rank.stages)

        # The head writes its gradient in forward, and it is reduced only after the last unit that shares it.
        first = rank.stages[0][0]
        head = rank.stages[-1][-1]
        tied = first is not head and not set(first.trace.specs).isdisjoint(head.trace.specs)
        self._head_grad = 0
        self._head_grad_writers: Sequence[UnitTrace] = (head.trace, first.trace) if tied else (head.trace,)
        if isinstance(head.trace.unit, Objective) and (self._splits_backward or tied):
            self._head_grad = _unsharded_grads(head)

    def saved_bytes(self, stage: Sequence[StageUnit]) -> list[int]:
        """Return what each unit keeps from F until B."""
        saved: list[int] = []
        for unit in stage:
            if unit.recompute_depth > 1:
                saved[-1] = 0  # of a recomputed segment only the last output stays, as the next unit's input
            saved.append(self._hidden_bytes if unit.recompute_depth else unit.trace.saved_bytes)
        return saved

    def action_peaks(self, stage: Sequence[StageUnit], input_bytes: int) -> dict[ActionType, _DynamicMemory]:
        """Return the most that each action adds to what was alive at its start."""
        action_types = (F, B, W) if self._splits_backward else (F, B)
        return {each: max(self._unit_peaks(stage, each, input_bytes), key=sum) for each in action_types}

    def _unit_peaks(
        self, stage: Sequence[StageUnit], action_type: ActionType, input_bytes: int
    ) -> Iterator[_DynamicMemory]:
        order = range(len(stage)) if action_type is F else range(len(stage))[::-1]
        saved = self.saved_bytes(stage)
        weights = [sum(bucket.unsharded_weights for bucket in unit.buckets) for unit in stage]
        upcoming_weights = [weights[index] for index in order if weights[index]]
        all_gathers = action_type is not W and not self._parallel.keep_gathered_params
        writes_grads = action_type is (W if self._splits_backward else B)
        activations = input_bytes if action_type is F else 0
        deferred = 0
        grad_in_reduction = self._grad_in_reduction
        for index in order:
            trace, _, recompute_depth = stage[index]
            grads = _unsharded_grads(stage[index])
            if trace in self._head_grad_writers:
                grads -= self._head_grad
            gathered = grad_in_reduction + self._head_grad
            if writes_grads or isinstance(trace.unit, Objective):
                gathered += grads
            if all_gathers and weights[index]:  # the prefetch wraps around into the next action
                gathered += weights[index]
                gathered += sum(upcoming_weights[1 : 1 + self._parallel.param_prefetch_depth])
                upcoming_weights.append(upcoming_weights.pop(0))
            elif all_gathers:
                gathered += sum(upcoming_weights[: self._parallel.param_prefetch_depth])
            transient = trace.actions[action_type].peak_bytes
            if action_type is B:
                transient += self._hidden_bytes  # the output's gradient
            if action_type is B and recompute_depth:
                checkpoint = index + 1 - recompute_depth
                transient += sum(unit.trace.saved_bytes for unit in stage[checkpoint : index + 1])
                gathered += sum(weights[checkpoint:index])
            yield _DynamicMemory(activations, deferred, gathered, transient)

            if action_type is F:
                activations += saved[index]
            elif action_type is W:
                deferred -= trace.wgrad_bytes
            else:
                activations -= saved[index]
                deferred += trace.wgrad_bytes if self._splits_backward else 0
            if writes_grads and grads:
                grad_in_reduction = grads


def _unsharded_grads(unit: StageUnit) -> int:
    return sum(bucket.unsharded_grads for bucket in unit.buckets)


@functools.lru_cache(maxsize=4096)
def _in_flight_states(pipeline: Pipeline, pp_rank: int, microbatches: int) -> list[_InFlight]:
    """Return the distinct states in a rank's schedule at which the peak can come."""
    group_size = pipeline.group or pipeline.ranks
    groups, spare = divmod(microbatches, group_size)
    if groups > 3:  # later groups repeat the first ones, which take the spare microbatches
        microbatches = 3 * group_size + math.ceil(3 * spare / groups)
    actions = rank_schedule(pipeline, pp_rank, microbatches)
    stages = sorted({action.stage for action in actions})
    awaiting_backward = [0] * len(stages)
    awaiting_wgrad = [0] * len(stages)
    states = {}
    for action_type, stage, _ in actions:
        chunk = stages.index(stage)
        states[action_type, chunk, tuple(awaiting_backward), tuple(awaiting_wgrad)] = sum(awaiting_backward)
        if action_type is F:
            awaiting_backward[chunk] += 1
        elif action_type is W:
            awaiting_wgrad[chunk] -= 1
        else:
            awaiting_backward[chunk] -= 1
            awaiting_wgrad[chunk] += 1 if pipeline.splits_backward else 0
    if pipeline.splits_backward:
        return [_InFlight(*state) for state in states]
    # With two microbatches fewer in flight than the same action has at most, a rank is in warm-up or cool-down.
    most = {state[:2]: states[state] for state in sorted(states, key=states.__getitem__)}
    return [_InFlight(*state) for state, count in states.items() if count >= most[state[:2]] - 1]

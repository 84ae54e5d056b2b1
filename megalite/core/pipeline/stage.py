"""A pipeline stage: forward and backward of its units, with activation checkpointing and delayed wgrad.

The hidden state is detached between units, and autograd is called once for each. So the stage knows when ZeRO-3 must
all-gather a unit's weights and when its gradients are complete, with no hooks. PP = 1 uses this too.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.config.parallel import ComputeConfig
from megalite.core.kernels.pointwise import ResidualAdd, bias_dropout_add
from megalite.core.pipeline.schedules import ActionType, B, F
from megalite.core.pipeline.unit_runner import Grads, UnitRunner
from megalite.core.replay import Passes, changes_autograd
from megalite.core.units import AuxOutput, Context, Hidden, Unit, accumulation_dtype, tensors_of
from megalite.core.zero.buckets import sum_of_squares
from megalite.core.zero.grad_reduce import GradReducer
from megalite.core.zero.store import ParameterStore


class UnitLosses(NamedTuple):
    """What a unit's forward pass gave besides its hidden state."""

    unit: Unit
    losses: Mapping[str, Tensor]
    aux_outputs: Sequence[AuxOutput]


class NanProbe(NamedTuple):
    """The sum of a tensor that a unit put out. It is read only after a step that was not finite."""

    microbatch: int
    action_type: ActionType
    unit: Unit
    total: Tensor


class Segment(NamedTuple):
    units: Sequence[Unit]
    recomputed: bool  # then only its input is kept for backward


class _RunSegment(NamedTuple):
    runners: Sequence[UnitRunner]
    recomputed: bool


class Stage:
    """With `delay_wgrad`, as in zero-bubble schedules, `backward` leaves the wgrads for `wgrad`.

    The first `forward_only` units lie before the model's first trained parameter, and have no backward.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        store: ParameterStore,
        config: ComputeConfig,
        *,
        delay_wgrad: bool = False,
        forward_only: int = 0,
    ) -> None:
        self._gatherer = store.param_gatherer
        self._reducer = store.grad_reducer
        self.delay_wgrad = delay_wgrad
        self._replay = not config.no_block_replay
        self._forward_only = [
            UnitRunner(unit, None, self._reducer, delay_wgrad=False, forward_only=True) for unit in units[:forward_only]
        ]
        segments = _segments(units[forward_only:], config)
        self._segments = [
            _RunSegment(_runners(segment, following, self._reducer, delay_wgrad), segment.recomputed)
            for segment, following in itertools.zip_longest(segments, segments[1:])
        ]
        self._runners = [runner for segment in self._segments for runner in segment.runners]
        self._zero_input_grads: list[Tensor] = []  # what a stage that begins with such units sends back
        # By microbatch: each segment's passes or input from F until B, and each unit's passes from B until W.
        self._saved: dict[int, tuple[Context, list[Passes | Hidden]]] = {}
        self._delayed: dict[int, list[tuple[Unit, Passes]]] = {}
        self.nan_probes: list[NanProbe] = []

    @property
    def unfinished(self) -> bool:
        return bool(self._saved or self._delayed)

    @property
    def unused_parameters(self) -> list[Tensor]:
        return [parameter for runner in self._runners for parameter in runner.unused_parameters or ()]

    def begin(self, *, training: bool) -> None:
        self.nan_probes = []
        replay = self._replay and not changes_autograd()
        for runner in (*self._forward_only, *self._runners):
            runner.begin_step(training=training, replay=replay)

    def weight_uses(self, action_type: ActionType) -> Iterator[Unit]:
        """Yield the units in the order in which an action all-gathers their weights. W needs none."""
        if action_type is F:
            yield from (runner.unit for runner in self._forward_only)
        segments = {F: self._segments, B: self._segments[::-1]}.get(action_type, [])
        for segment in segments:
            yield from (runner.unit for runner in segment.runners)

    @torch.no_grad()
    def forward(self, microbatch: int, hidden: Hidden, context: Context) -> tuple[Hidden, list[UnitLosses]]:
        """In training, a backward must follow."""
        saved: list[Passes | Hidden] = []
        results: list[UnitLosses] = []
        if self._forward_only:
            self._zero_input_grads = [x.new_zeros(()).expand_as(x) for x in tensors_of(hidden)]
        for runner in self._forward_only:
            hidden = self._forward_unit(runner, microbatch, hidden, context, results)[0]
        for segment in self._segments:
            if segment.recomputed and context.training:
                saved.append(hidden)
            for runner in segment.runners:
                # A graph is built even if it is dropped, so that recomputation takes the same kernels to the same bits.
                hidden, passes = self._forward_unit(runner, microbatch, hidden, context, results)
                if context.training and not segment.recomputed:
                    saved.append(passes)
                del passes
        if context.training:
            self._saved[microbatch] = context, saved
        return hidden, results

    def _forward_unit(
        self, runner: UnitRunner, microbatch: int, hidden: Hidden, context: Context, results: list[UnitLosses]
    ) -> tuple[Hidden, Passes]:
        """Append the unit's losses to `results`."""
        unit = runner.unit
        self._gatherer.all_gather(unit)
        (hidden, losses, aux_outputs), passes = runner.start(hidden, context)
        self._gatherer.reshard(unit)
        if context.training:
            self._probe(microbatch, F, runner, _probed_outputs(hidden, dict(losses), aux_outputs))
        if context.measurements and context.measurements.activations is not None and hidden is not None:
            output = bias_dropout_add(hidden) if isinstance(hidden, ResidualAdd) else tensors_of(hidden)[-1]
            context.measurements.activations.append((unit, sum_of_squares(output.contiguous()), output.numel()))
        if losses or aux_outputs:
            results.append(UnitLosses(unit, dict(losses), aux_outputs))
        return hidden, passes

    @torch.no_grad()
    def backward(self, microbatch: int, grads: Grads, *, last_microbatch: bool) -> Grads:
        """Return the gradients of the stage's input. `last_microbatch` marks the stage's final action of the step."""
        context, saved = self._saved.pop(microbatch)
        earlier_units = [runner.unit for runner in self._runners]
        for segment in reversed(self._segments):
            segment_passes = self._gather_and_recompute(segment, saved.pop(), context)
            for runner in reversed(segment.runners):
                unit = earlier_units.pop()
                passes = segment_passes.pop()
                with torch.autograd.set_multithreading_enabled(False):  # the GPU's own thread would only cost time
                    grads = runner.backward(passes, grads)
                self._reducer.finish_previous_unit()  # if no collective has done so
                self._gatherer.reshard(unit)
                if self.delay_wgrad:
                    self._delayed.setdefault(microbatch, []).append((unit, passes))
                elif earlier_units and earlier_units[-1].starts_backward_with_collective:
                    self._reducer.postpone_unit(partial(self._finish, unit, passes, last_microbatch))
                else:
                    self._finish(unit, passes, last_microbatch)
                self._probe(microbatch, B, runner, grads[:1] if runner.took_deferred_add else grads)
        return self._zero_input_grads if self._forward_only else grads

    @torch.no_grad()
    def wgrad(self, microbatch: int, *, last_microbatch: bool) -> None:
        """Run the wgrads that `backward` delayed."""
        for unit, passes in self._delayed.pop(microbatch, ()):
            self._finish(unit, passes, last_microbatch)

    def _finish(self, unit: Unit, passes: Passes, last_microbatch: bool) -> None:
        next(passes, None)  # the wgrads that backward has left
        self._reducer.unit_done(unit, last_microbatch=last_microbatch)

    def _gather_and_recompute(self, segment: _RunSegment, saved: Any, context: Context) -> list[Passes]:
        """Return a segment's passes. Its weights are all-gathered once, for the recomputation and the backward."""
        if not segment.recomputed:
            self._gatherer.all_gather(segment.runners[0].unit)
            return [saved]
        segment_passes = []
        hidden = saved
        for runner in segment.runners:
            self._gatherer.all_gather(runner.unit)
            (hidden, _, _), passes = runner.start(hidden, context)
            segment_passes.append(passes)
        return segment_passes

    def _probe(self, microbatch: int, action_type: ActionType, runner: UnitRunner, tensors: Grads) -> None:
        for x in tensors:
            if x is not None:
                total = _probe_sum(x, of_stock_block=runner.replays and runner.unit.is_layer)
                self.nan_probes.append(NanProbe(microbatch, action_type, runner.unit, total))


def _probe_sum(x: Tensor, *, of_stock_block: bool) -> Tensor:
    """A block ends in a GEMM or a norm, which spreads a NaN over a row or a column. So one element of each suffices.

    In fp16, single elements may overflow.
    """
    if not x.dim():
        return x
    if of_stock_block and x.dtype != torch.float16 and len(x) >= x.shape[1] > 1:
        x = x.flatten()[:: x.shape[1] - 1]
    return x.sum(dtype=accumulation_dtype(x.dtype))


def _probed_outputs(hidden: Hidden, losses: Mapping[str, Tensor], aux_outputs: Sequence[AuxOutput]) -> Grads:
    # A block's last addend is computed from its residual stream, and so shows a NaN in either.
    outputs = [hidden.x] if isinstance(hidden, ResidualAdd) else tensors_of(hidden)
    return [*outputs, *losses.values(), *(aux.loss for aux in aux_outputs)]


def _runners(segment: Segment, following: Segment | None, reducer: GradReducer, delay_wgrad: bool) -> list[UnitRunner]:
    """An add is not deferred where the hidden state is sent, or is saved for recomputation."""
    successors: list[Unit | None] = [*segment.units[1:], None]
    if following is not None and not (segment.recomputed or following.recomputed):
        successors[-1] = following.units[0]
    pairs = zip(segment.units, successors, strict=True)
    return [UnitRunner(unit, successor, reducer, delay_wgrad=delay_wgrad) for unit, successor in pairs]


def _segments(units: Sequence[Unit], config: ComputeConfig) -> list[Segment]:
    """Group a stage's units for full activation checkpointing. A unit that is not recomputed is a segment alone."""
    depths = recompute_depths([is_recomputable(unit) for unit in units], config)
    segments: list[Segment] = []
    for unit, depth in zip(units, depths, strict=True):
        if depth > 1:
            segments[-1] = Segment([*segments[-1].units, unit], True)
        else:
            segments.append(Segment([unit], depth == 1))
    return segments


def is_recomputable(unit: Unit) -> bool:
    return unit.is_layer or unit.is_mtp_layer


def recompute_depths(recomputable: Sequence[bool], config: ComputeConfig) -> list[int]:
    """Return each unit's place in its recomputed segment, counted from 1, or 0 if it is not recomputed."""
    recomputed = [index for index, can in enumerate(recomputable) if can and config.recompute_granularity == "full"]
    max_length = config.recompute_num_layers
    if config.recompute_method == "block":
        recomputed = recomputed[: config.recompute_num_layers]
        max_length = 1
    depths = [0] * len(recomputable)
    for index in recomputed:
        previous = depths[index - 1] if index else 0
        depths[index] = previous % max_length + 1
    return depths

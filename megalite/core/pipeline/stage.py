"""Runs the units of one stage, forward and backward, with one autograd call for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.config.parallel import ComputeConfig
from megalite.core.pipeline.schedules import ActionType
from megalite.core.units import Context, Tallied, Unit, accumulation_dtype
from megalite.core.zero.grad_reduce import DelayedWgrads
from megalite.core.zero.store import ParameterStore
from megalite.errors import UserError


class Probe(NamedTuple):
    """The sum of what a unit put out. It is read only after a step that was not finite, to find where that began."""

    microbatch: int
    direction: ActionType
    unit: Unit
    total: Tensor


class Outcome(NamedTuple):
    """Of one unit's forward pass."""

    unit: Unit
    loss: Tensor | None
    tally: Tensor | None


@dataclass(frozen=True)
class Segment:
    units: Sequence[Unit]
    recomputed: bool  # then only its input is kept for backward


@dataclass(frozen=True)
class _Graph:
    """One unit's forward pass."""

    unit: Unit
    input: Tensor | None
    output: Tensor | None
    loss: Tensor | None
    tally: Tensor | None = None


class Stage:
    def __init__(self, units: Sequence[Unit], store: ParameterStore, config: ComputeConfig) -> None:
        self._gatherer, self._reducer = store.param_gatherer, store.grad_reducer
        self._segments = segments_of(units, config)
        self._parameters = {unit: list(unit.parameters()) for unit in units}
        # By microbatch: each segment's graph or input until backward, and then each unit's deferred work.
        self._kept: dict[int, tuple[Context, list[_Graph | Tensor | None]]] = {}
        self._owed: dict[int, list[tuple[Unit, DelayedWgrads]]] = {}
        self._unchecked = set(units)
        self.probes: list[Probe] = []

    @property
    def unfinished(self) -> bool:
        return bool(self._kept or self._owed)

    def begin(self, *, training: bool) -> None:
        self.probes = []
        for unit in self._parameters:
            if unit.training != training:
                unit.train(training)

    def uses(self, direction: ActionType) -> Iterator[Unit]:
        """The order in which a pass acquires units. Their weights' gradients need no weights."""
        segments = {
            ActionType.FORWARD: self._segments,
            ActionType.BACKWARD: self._segments[::-1],
            ActionType.WGRAD: [],
        }[direction]
        return (unit for segment in segments for unit in segment.units)

    def forward(self, microbatch: int, hidden: Tensor | None, context: Context) -> tuple[Tensor | None, list[Outcome]]:
        """In training, a backward must follow."""
        kept: list[_Graph | Tensor | None] = []
        outcomes = []
        for segment in self._segments:
            if segment.recomputed and context.training:
                kept.append(hidden)
            for unit in segment.units:
                self._gatherer.all_gather(unit)
                # A graph is built even if it is dropped, so that the rerun takes the same kernels to the same bits.
                graph = self._run(unit, hidden, context)
                self._gatherer.reshard(unit)
                hidden = None if graph.output is None else graph.output.detach()
                if graph.loss is not None or graph.tally is not None:
                    outcomes.append(Outcome(unit, None if graph.loss is None else graph.loss.detach(), graph.tally))
                if context.training:
                    self._probe(microbatch, ActionType.FORWARD, unit, hidden, graph.loss)
                    if not segment.recomputed:
                        kept.append(graph)
                del graph
        if context.training:
            self._kept[microbatch] = context, kept
        return hidden, outcomes

    def backward(self, microbatch: int, grad: Tensor | None, *, defer: bool, last: bool) -> Tensor | None:
        """Return the gradient of the stage's input. `last` marks the stage's final pass of the step."""
        context, kept = self._kept.pop(microbatch)
        for segment in reversed(self._segments):
            graphs = self._graphs(segment, kept.pop(), context)
            for unit in reversed(segment.units):
                work: DelayedWgrads = []
                with self._reducer.delaying_wgrads(work if defer else None):
                    grad = self._differentiate(graphs.pop(), grad, context)
                self._gatherer.reshard(unit)
                if defer:
                    self._owed.setdefault(microbatch, []).append((unit, work))
                else:
                    self._reducer.unit_done(unit, last_microbatch=last)
                self._probe(microbatch, ActionType.BACKWARD, unit, grad)
        return grad

    @torch.no_grad()
    def weight_gradients(self, microbatch: int, *, last: bool) -> None:
        """What a backward with `defer` left out."""
        for unit, work in self._owed.pop(microbatch):
            while work:
                self._reducer.accumulate_wgrad(*work.pop(0))
            self._reducer.unit_done(unit, last_microbatch=last)

    def _run(self, unit: Unit, hidden: Tensor | None, context: Context) -> _Graph:
        if hidden is not None:
            hidden = hidden.detach().requires_grad_(context.training)
        with torch.set_grad_enabled(context.training):
            result = unit(hidden, context)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UserError(f"{type(unit).__name__}.forward must return (hidden, loss), with None for no loss")
        output, loss = result
        if isinstance(loss, Tensor) and (loss.dim() or not unit.loss_name):
            raise UserError(f"{type(unit).__name__} returns a loss, which must be a scalar and needs a loss_name")
        graph = _Graph(unit, hidden, output, *(loss if isinstance(loss, Tallied) else [loss]))
        if context.training and unit in self._unchecked:
            self._unchecked.remove(unit)
            _check_is_closed(graph)
        return graph

    def _graphs(self, segment: Segment, kept: _Graph | Tensor | None, context: Context) -> list[_Graph]:
        """Acquire a segment's units, once for both the rerun and the backward."""
        graphs: list[_Graph] = []
        for unit in segment.units:
            self._gatherer.all_gather(unit)
            if isinstance(kept, _Graph):
                return [kept]
            graphs.append(self._run(unit, graphs[-1].output if graphs else kept, context))
        return graphs

    def _differentiate(self, graph: _Graph, grad: Tensor | None, context: Context) -> Tensor | None:
        roots = [] if graph.output is None or grad is None else [(graph.output, grad)]
        if graph.loss is not None:
            roots.append((graph.loss, torch.full_like(graph.loss, context.loss_gradient)))
        parameters = self._parameters[graph.unit]
        leaves = parameters if graph.input is None else [*parameters, graph.input]
        if not leaves:
            return None
        if not roots or not all(root.requires_grad for root, _ in roots):
            raise UserError(f"no gradient flows through {type(graph.unit).__name__}, or through the unit after it")
        outputs, output_grads = zip(*roots, strict=True)
        grads = torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True)  # None where the sink took it
        self._reducer.accumulate_grads(parameters, grads[: len(parameters)])
        return None if graph.input is None else grads[-1]

    def _probe(self, microbatch: int, direction: ActionType, unit: Unit, *results: Tensor | None) -> None:
        for x in results:
            if x is not None:
                self.probes.append(
                    Probe(microbatch, direction, unit, x.detach().sum(dtype=accumulation_dtype(x.dtype)))
                )


def _check_is_closed(graph: _Graph) -> None:
    """Autograd is asked only for a unit's own leaves, so a gradient for any other would be lost without a sign."""
    own = {id(leaf) for leaf in (graph.input, *graph.unit.parameters())}
    nodes = [root.grad_fn for root in (graph.output, graph.loss) if root is not None]
    seen = set(nodes)
    while nodes:
        if (node := nodes.pop()) is not None:
            if hasattr(node, "variable") and id(node.variable) not in own:
                raise UserError(
                    f"{type(graph.unit).__name__} uses a tensor of shape {tuple(node.variable.shape)} that needs a "
                    "gradient and is neither its input nor its parameter. To share a weight, assign it to an attribute "
                    "of the unit; only the hidden state may pass between units"
                )
            new = {earlier for earlier, _ in node.next_functions} - seen
            seen |= new
            nodes += new


def segments_of(units: Sequence[Unit], config: ComputeConfig) -> list[Segment]:
    layers = [unit for unit in units if unit.is_layer] if config.recompute_granularity == "full" else []
    length = config.recompute_num_layers
    if config.recompute_method == "block":
        layers, length = layers[:length], 1
    segments: list[Segment] = []
    for unit in units:
        recomputed = unit in layers
        if recomputed and segments and segments[-1].recomputed and len(segments[-1].units) < length:
            segments[-1] = Segment([*segments[-1].units, unit], True)
        else:
            segments.append(Segment([unit], recomputed))
    return segments

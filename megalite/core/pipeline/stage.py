"""A pipeline stage: forward and backward of its units, with activation checkpointing and delayed wgrad.

The hidden state is detached between units, and autograd is called once for each. So the stage knows when ZeRO-3 must
all-gather a unit's weights and when its gradients are complete, with no hooks. PP = 1 uses this too.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.config.parallel import ComputeConfig
from megalite.core.pipeline.schedules import ActionType, B, F
from megalite.core.units import AuxOutput, Context, Hidden, Unit, accumulation_dtype, detached, loss_names, tensors_of
from megalite.core.zero.grad_reduce import DelayedWgrads
from megalite.core.zero.store import ParameterStore
from megalite.errors import UserError

Grads = Sequence[Tensor | None]  # one for each tensor of a hidden state


class UnitLosses(NamedTuple):
    """What a unit's forward pass gave besides its hidden state."""

    unit: Unit
    losses: Mapping[str, Tensor]
    aux_outputs: Sequence[AuxOutput]  # without their losses


class NanProbe(NamedTuple):
    """The sum of a tensor that a unit put out. It is read only after a step that was not finite."""

    microbatch: int
    action_type: ActionType
    unit: Unit
    total: Tensor


class Segment(NamedTuple):
    units: Sequence[Unit]
    recomputed: bool  # then only its input is kept for backward


class _Graph(NamedTuple):
    """One unit's forward pass."""

    unit: Unit
    input: Hidden
    output: Hidden
    losses: Mapping[str, Tensor]
    aux_outputs: Sequence[AuxOutput]

    @property
    def all_losses(self) -> list[Tensor]:
        return [*self.losses.values(), *(aux.loss for aux in self.aux_outputs if aux.loss is not None)]


class Stage:
    def __init__(self, units: Sequence[Unit], store: ParameterStore, config: ComputeConfig) -> None:
        self._gatherer = store.param_gatherer
        self._reducer = store.grad_reducer
        self._segments = recompute_segments(units, config)
        self._parameters = {unit: list(unit.parameters()) for unit in units}
        self._unchecked = set(units)
        # By microbatch: each segment's graph or input from F until B, and each unit's wgrads from B until W.
        self._saved: dict[int, tuple[Context, list[_Graph | Hidden]]] = {}
        self._delayed: dict[int, list[tuple[Unit, DelayedWgrads]]] = {}
        self.nan_probes: list[NanProbe] = []
        self.unused_parameters: list[Tensor] = []  # by each unit's first forward pass

    @property
    def unfinished(self) -> bool:
        return bool(self._saved or self._delayed)

    def begin(self, *, training: bool) -> None:
        self.nan_probes = []
        for unit in self._parameters:
            if unit.training != training:
                unit.train(training)

    def weight_uses(self, action_type: ActionType) -> Iterator[Unit]:
        """Yield the units in the order in which an action all-gathers their weights. W needs none."""
        segments = {F: self._segments, B: self._segments[::-1]}.get(action_type, [])
        for segment in segments:
            yield from segment.units

    def forward(self, microbatch: int, hidden: Hidden, context: Context) -> tuple[Hidden, list[UnitLosses]]:
        """In training, a backward must follow."""
        saved: list[_Graph | Hidden] = []
        results = []
        for segment in self._segments:
            if segment.recomputed and context.training:
                saved.append(hidden)
            for unit in segment.units:
                self._gatherer.all_gather(unit)
                # A graph is built even if it is dropped, so that recomputation takes the same kernels to the same bits.
                graph = self._run_unit(unit, hidden, context)
                self._gatherer.reshard(unit)
                hidden = detached(graph.output)
                if graph.losses or graph.aux_outputs:
                    losses = {name: loss.detach() for name, loss in graph.losses.items()}
                    results.append(UnitLosses(unit, losses, [aux._replace(loss=None) for aux in graph.aux_outputs]))
                if context.training:
                    self._probe(microbatch, F, unit, [*tensors_of(hidden), *graph.all_losses])
                    if not segment.recomputed:
                        saved.append(graph)
                del graph
        if context.training:
            self._saved[microbatch] = context, saved
        return hidden, results

    def backward(self, microbatch: int, grads: Grads, *, delay_wgrad: bool, last_microbatch: bool) -> Grads:
        """Return the gradients of the stage's input. `last_microbatch` marks the stage's final action of the step."""
        context, saved = self._saved.pop(microbatch)
        for segment in reversed(self._segments):
            graphs = self._gather_and_recompute(segment, saved.pop(), context)
            for unit in reversed(segment.units):
                wgrads: DelayedWgrads = []
                with self._reducer.delaying_wgrads(wgrads if delay_wgrad else None):
                    grads = self._backward_unit(graphs.pop(), grads, context)
                self._gatherer.reshard(unit)
                if delay_wgrad:
                    self._delayed.setdefault(microbatch, []).append((unit, wgrads))
                else:
                    self._reducer.unit_done(unit, last_microbatch=last_microbatch)
                self._probe(microbatch, B, unit, grads)
        return grads

    @torch.no_grad()
    def wgrad(self, microbatch: int, *, last_microbatch: bool) -> None:
        """Run the wgrads that `backward` delayed."""
        for unit, wgrads in self._delayed.pop(microbatch):
            while wgrads:  # each frees its activations as it goes
                self._reducer.accumulate_wgrad(*wgrads.pop(0))
            self._reducer.unit_done(unit, last_microbatch=last_microbatch)

    def _run_unit(self, unit: Unit, hidden: Hidden, context: Context) -> _Graph:
        hidden = detached(hidden, requires_grad=context.training)
        with torch.set_grad_enabled(context.training):
            result = unit(hidden, context)
        graph = _Graph(unit, hidden, *_checked_output(unit, result), aux_outputs=list(context.aux_outputs))
        context.aux_outputs.clear()
        if context.training and unit in self._unchecked:
            self._unchecked.remove(unit)
            used = _used_leaves(graph)
            self.unused_parameters += [parameter for parameter in self._parameters[unit] if id(parameter) not in used]
        return graph

    def _gather_and_recompute(self, segment: Segment, saved: Any, context: Context) -> list[_Graph]:
        """Return a segment's graphs. Its weights are all-gathered once, for both the recomputation and the backward."""
        if not segment.recomputed:
            self._gatherer.all_gather(saved.unit)
            return [saved]
        graphs = []
        hidden = saved
        for unit in segment.units:
            self._gatherer.all_gather(unit)
            graphs.append(self._run_unit(unit, hidden, context))
            hidden = graphs[-1].output
        return graphs

    def _backward_unit(self, graph: _Graph, output_grads: Grads, context: Context) -> Grads:
        parameters = self._parameters[graph.unit]
        leaves = [*parameters, *tensors_of(graph.input)]
        if not leaves:
            return ()
        pairs = zip(tensors_of(graph.output), output_grads, strict=False)  # the last unit's output has no gradients
        roots = [(output, grad) for output, grad in pairs if grad is not None]
        roots += [(loss, torch.full_like(loss, context.loss_gradient)) for loss in graph.all_losses]
        if not roots or not all(root.requires_grad for root, _ in roots):
            raise UserError(
                f"no gradient flows through {type(graph.unit).__name__}, one of its losses, or the unit after it"
            )
        outputs, root_grads = zip(*roots, strict=True)
        grads = torch.autograd.grad(outputs, leaves, root_grads, allow_unused=True)  # None where the sink took it
        context.aux_outputs.clear()  # a selective recomputation added its own, which would keep their graph alive
        self._reducer.accumulate_grads(parameters, grads[: len(parameters)])
        return grads[len(parameters) :]

    def _probe(self, microbatch: int, action_type: ActionType, unit: Unit, tensors: Grads) -> None:
        for x in tensors:
            if x is not None:
                total = x.detach().sum(dtype=accumulation_dtype(x.dtype))
                self.nan_probes.append(NanProbe(microbatch, action_type, unit, total))


def _checked_output(unit: Unit, result: object) -> tuple[Hidden, dict[str, Tensor]]:
    """Check what a unit returned, and name its losses."""
    kind = type(unit).__name__
    if not isinstance(result, tuple) or len(result) != 2:
        raise UserError(f"{kind}.forward must return (hidden, loss), with None for no loss")
    output, loss = result
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors_of(output)):
        raise UserError(f"{kind} must pass on a floating-point tensor, or a tuple of them")
    if loss is None:
        return output, {}

    losses: dict[Any, Any] = dict(loss) if isinstance(loss, Mapping) else {unit.loss_name: loss}
    for name, value in losses.items():
        if not isinstance(value, Tensor) or value.dim() or name not in loss_names(unit):
            raise UserError(
                f"{kind} returns a loss, which must be a scalar and needs a loss_name; "
                "for a dict of losses, loss_name is the tuple of its keys"
            )
    return output, losses


def _used_leaves(graph: _Graph) -> set[int]:
    """Return their ids. A leaf that is not the unit's own is refused, since its gradient would be lost."""
    used = set()
    own_leaves = {id(leaf) for leaf in (*tensors_of(graph.input), *graph.unit.parameters())}
    nodes = [root.grad_fn for root in (*tensors_of(graph.output), *graph.all_losses)]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node is None:
            continue
        if hasattr(node, "variable") and id(node.variable) not in own_leaves:
            raise UserError(
                f"{type(graph.unit).__name__} uses a tensor of shape {tuple(node.variable.shape)} that needs a "
                "gradient and is neither its input nor its parameter. To share a weight, assign it to an attribute "
                "of the unit; only the hidden state may pass between units"
            )
        if hasattr(node, "variable"):
            used.add(id(node.variable))
        unseen = {earlier for earlier, _ in node.next_functions} - seen
        seen |= unseen
        nodes += unseen
    return used


def recompute_segments(units: Sequence[Unit], config: ComputeConfig) -> list[Segment]:
    """Group a stage's units for full activation checkpointing. A unit that is not recomputed is a segment alone."""
    recomputed = [unit for unit in units if unit.is_layer] if config.recompute_granularity == "full" else []
    max_length = config.recompute_num_layers
    if config.recompute_method == "block":
        recomputed = recomputed[: config.recompute_num_layers]
        max_length = 1
    segments: list[Segment] = []
    for unit in units:
        has_room = segments and segments[-1].recomputed and len(segments[-1].units) < max_length
        if unit in recomputed and has_room:
            segments[-1] = Segment([*segments[-1].units, unit], True)
        else:
            segments.append(Segment([unit], unit in recomputed))
    return segments

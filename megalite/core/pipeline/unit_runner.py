"""The three passes of one unit over one microbatch: forward, backward, and the wgrads that backward has left."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.kernels.pointwise import ResidualAdd
from megalite.core.replay import Passes, Replayed, host_call
from megalite.core.units import AuxOutput, Context, Hidden, Unit, detached, loss_names, tensors_of
from megalite.core.zero.grad_reduce import GradReducer
from megalite.errors import UserError

Grads = Sequence[Tensor | None]  # one for each tensor of a hidden state

_MAX_CAPTURES = 4  # of a unit. Inputs of further shapes run as written


class UnitResult(NamedTuple):
    """What a forward pass gave, detached."""

    hidden: Hidden
    losses: Sequence[tuple[str, Tensor]]  # by name
    aux_outputs: Sequence[AuxOutput]


class UnitRunner:
    """Runs a unit at one place of a stage. `successor` is the unit after it, if that may take a deferred add.

    With `forward_only`, it builds no graph even in training. It is then never replayed: a capture needs all passes.
    """

    def __init__(
        self, unit: Unit, successor: Unit | None, reducer: GradReducer, *, delay_wgrad: bool, forward_only: bool = False
    ) -> None:
        self.forward_only = forward_only
        self.unit = unit
        self._successor = successor
        self._reducer = reducer
        self._delay_wgrad = delay_wgrad
        self._parameters = list(unit.parameters())
        self._trained = [parameter for parameter in self._parameters if not reducer.is_frozen(parameter)]
        self._defer_add = False
        self.replays = False
        self.took_deferred_add = False
        self._captures: dict[Hashable, Replayed] = {}
        self.unused_parameters: list[Tensor] | None = None  # by the first forward pass in training

    def begin_step(self, *, training: bool, replay: bool) -> None:
        """A script may have hooked or replaced a module since the last step."""
        unit = self.unit
        if unit.training != training:
            unit.train(training)
        self._defer_add = self._successor is not None and unit.can_defer_add() and self._successor.takes_deferred_add()
        self.replays = replay and training and not self.forward_only and unit.can_replay()

    def start(self, hidden: Hidden, context: Context) -> tuple[UnitResult, Passes]:
        """Run forward, and return the suspended passes too, which hold the saved activations."""
        run: Any = self._passes
        if self.replays:
            signature = (
                self.unit.replay_signature(context),
                self._defer_add,
                *[(x.shape, x.stride(), x.dtype) for x in tensors_of(hidden)],
            )
            if signature not in self._captures and len(self._captures) < _MAX_CAPTURES:
                self._captures[signature] = Replayed(self._passes, self._parameters, str(self.unit.name))
            run = self._captures.get(signature, run)
        passes = run(hidden, context)
        result = next(passes)
        self.took_deferred_add = isinstance(hidden, ResidualAdd)
        # Two graphs may hold this addend. No backward reads it, since the norm's is given the rounded sum.
        if isinstance(hidden, ResidualAdd):
            hidden.x.untyped_storage().resize_(0)
        return result, passes

    def backward(self, passes: Passes, output_grads: Grads) -> Grads:
        """Return the gradients of the input."""
        if self.replays:  # a capture holds for one memory layout
            output_grads = [grad if grad is None else grad.contiguous() for grad in output_grads]
        return passes.send(output_grads)

    def _passes(self, hidden: Hidden, context: Context) -> Passes:
        has_backward = context.training and not self.forward_only
        hidden = detached(hidden, requires_grad=has_backward)
        with torch.set_grad_enabled(has_backward):
            result = self.unit(hidden, context, defer_add=True) if self._defer_add else self.unit(hidden, context)
        output, losses = _checked_output(self.unit, result)
        aux_outputs = list(context.aux_outputs)
        context.aux_outputs.clear()
        all_losses = [*losses.values(), *(aux.loss for aux in aux_outputs if aux.loss is not None)]
        if has_backward and self.unused_parameters is None:
            used = _used_leaves(self.unit, hidden, [*tensors_of(output), *all_losses])
            self.unused_parameters = [parameter for parameter in self._trained if id(parameter) not in used]

        output_grads = yield UnitResult(
            detached(output),
            [(name, loss.detach()) for name, loss in losses.items()],
            [aux._replace(loss=None if aux.loss is None else aux.loss.detach()) for aux in aux_outputs],
        )
        pairs = zip(tensors_of(output), output_grads, strict=False)  # the last unit's output has no gradients
        roots = [(x, grad) for x, grad in pairs if grad is not None]
        roots += [(loss, _loss_gradient(loss, context)) for loss in all_losses]
        with self._reducer.backward_of_unit(delay_wgrad=self._delay_wgrad) as wgrads:
            input_grads = [self._backward(roots, tensors_of(hidden))]
        context.aux_outputs.clear()  # a selective recomputation added its own, which would keep their graph alive
        del hidden, result, output, output_grads, pairs, roots, losses, all_losses, aux_outputs

        yield input_grads.pop()
        while wgrads:  # each frees its activations as it goes
            self._reducer.accumulate_wgrad(*wgrads.pop(0))

    def _backward(self, roots: list[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> Grads:
        leaves = [*self._trained, *inputs]
        if not leaves:
            return ()
        if not roots or not all(root.requires_grad for root, _ in roots):
            raise UserError(
                f"no gradient flows through {type(self.unit).__name__}, one of its losses, or the unit after it"
            )
        outputs, output_grads = zip(*roots, strict=True)
        grads = torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True)  # None where the sink took it
        self._reducer.accumulate_grads(self._trained, grads[: len(self._trained)])
        return grads[len(self._trained) :]


@host_call
def _loss_gradient(loss: Tensor, context: Context) -> Tensor:
    return context.cached(("loss gradient", loss.dtype), lambda: torch.full_like(loss, context.loss_gradient))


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


def _used_leaves(unit: Unit, hidden: Hidden, roots: Sequence[Tensor]) -> set[int]:
    """Return their ids. A leaf that is not the unit's own is refused, since its gradient would be lost."""
    used = {id(root) for root in roots}  # a deferred add passes its bias on
    own_leaves = {id(leaf) for leaf in (*tensors_of(hidden), *unit.parameters())}
    nodes = [root.grad_fn for root in roots]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node is None:
            continue
        if hasattr(node, "variable") and id(node.variable) not in own_leaves:
            raise UserError(
                f"{type(unit).__name__} uses a tensor of shape {tuple(node.variable.shape)} that needs a "
                "gradient and is neither its input nor its parameter. To share a weight, assign it to an attribute "
                "of the unit; only the hidden state may pass between units"
            )
        if hasattr(node, "variable"):
            used.add(id(node.variable))
        unseen = {earlier for earlier, _ in node.next_functions} - seen
        seen |= unseen
        nodes += unseen
    return used

"""An MoE's routed experts: grouped GEMMs between the token dispatcher's all-to-alls.

Backward is written out, in two autograd functions, so that there is work beside the all-to-alls in both directions:

    forward    _Dispatch: start to send the tokens      the shared expert   _Combine: the experts, and combine
    backward   _Combine: start to send the gradients    the shared expert   _Dispatch: dgrads, wgrads, and combine

The number of rows depends on the routing, so all code that sees them is in a `host_call`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megalite.config.layer_spec import MLPSpec, MoESpec
from megalite.core.expert_parallel import Choice, Chunk, Dispatch, TokenDispatcher, features, routing_weights
from megalite.core.kernels import pointwise
from megalite.core.kernels.gemm import Gemm
from megalite.core.mpu import MPU
from megalite.core.replay import host_call
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.units import GradientSink, weight_gradient
from megalite.errors import UserError
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import can_fuse


class GroupedLinear(ShardedModule):
    """A weight of shape (*outputs, inputs) for each expert. ETP shards its inputs if `row_parallel`, or its outputs."""

    def __init__(
        self, experts: int, shape: tuple[int, ...], mpu: MPU, gemm: Gemm, *, row_parallel: bool, bias: bool, std: float
    ) -> None:
        super().__init__(mpu)
        self.gemm = gemm
        shape = (experts, *shape)
        sharding = {"ep": 0, "etp": len(shape) - (1 if row_parallel else 2)}
        self.weight = self.declare("weight", ParamSpec(shape=shape, kind="matrix", sharding=sharding, std=std))
        bias_spec = ParamSpec(shape=shape[:-1], kind="vector", sharding={"ep": 0} if row_parallel else sharding)
        self.bias = self.declare("bias", bias_spec) if bias else None

    def biases(self, chunk: Chunk) -> Tensor | None:
        return None if self.bias is None else self.bias.detach()[chunk.experts].flatten(1)

    def forward(self, rows: Tensor, chunk: Chunk) -> Tensor:
        return self.gemm.grouped_forward(rows, _matrices(self.weight, chunk), chunk.tokens_per_expert, chunk.offsets)

    def dgrad(self, grad: Tensor, chunk: Chunk) -> Tensor:
        return self.gemm.grouped_dgrad(grad, _matrices(self.weight, chunk), chunk.tokens_per_expert, chunk.offsets)

    def gradients(
        self, chunks: Sequence[Chunk], parts: Sequence["_LinearGrads"], sink: GradientSink | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the weight's and the bias's for autograd, from the part of each chunk."""

        def wgrad(main_grad: Tensor) -> None:
            for chunk, part in zip(chunks, parts, strict=True):
                self._accumulate_wgrad(main_grad, part.grad, part.x, chunk)

        bias_grads = [part.bias_grad for part in parts if part.bias_grad is not None]
        bias_grad = None if self.bias is None else torch.cat(bias_grads).view(self.bias.shape)
        return weight_gradient(self.weight, wgrad, sink), bias_grad

    @host_call
    def _accumulate_wgrad(self, main_grad: Tensor, grad: Tensor, x: Tensor, chunk: Chunk) -> None:
        self.gemm.grouped_wgrad(_matrices(main_grad, chunk), grad, x, chunk.tokens_per_expert, chunk.offsets)


def _call_unchanged(linear: GroupedLinear, rows: Tensor, chunk: Chunk) -> Tensor:
    """A script may watch this call. Backward would miss a change to its result."""
    out = linear(rows, chunk)
    if not can_fuse(linear, GroupedLinear):
        stock = GroupedLinear.forward(linear, rows, chunk)
        if not torch.allclose(out, stock, rtol=0, atol=0, equal_nan=True):
            raise UserError("a hook may not change the result of an MoE's experts.up or experts.down; wrap its mlp")
    return out


def _matrices(weight: Tensor, chunk: Chunk) -> Tensor:
    return weight.detach()[chunk.experts].flatten(1, -2)


class _LinearGrads(NamedTuple):
    """A chunk's two factors of a wgrad, and its bias gradient."""

    grad: Tensor
    x: Tensor
    bias_grad: Tensor | None


class _ActivationGrads(NamedTuple):
    x: Tensor
    routing_weights: Tensor
    biases: Tensor | None = None


class _Saved(NamedTuple):
    """A chunk's activations."""

    rows: Tensor
    up: Tensor
    activated: Tensor


@dataclass(kw_only=True)
class _Call:
    """What the two autograd functions share."""

    experts: "Experts"
    sink: GradientSink | None
    dispatch: Dispatch = field(init=False)
    chunks: list[Chunk] = field(init=False)
    saved: list[_Saved] = field(init=False)  # only in backward, so that activation checkpointing can free them


class DispatchedTokens(NamedTuple):
    link: Tensor  # empty: it ties the two autograd functions together
    call: _Call


class Experts(nn.Module):
    """This rank's routed experts. `experts(experts.dispatch(...))` is each token's weighted sum of their outputs."""

    def __init__(self, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__()
        mlp = spec.expert
        hidden_size = setup.model_config.hidden_size
        kernels = setup.kernels
        linear = partial(GroupedLinear, spec.num_experts, mpu=setup.mpu, gemm=kernels.gemm, bias=mlp.bias)
        up_shape = (mlp.input_matrices, mlp.width, hidden_size)
        self.up = linear(up_shape, row_parallel=False, std=setup.hidden_std)
        self.down = linear((hidden_size, mlp.width), row_parallel=True, std=setup.output_std)
        self.dispatcher = TokenDispatcher(spec.num_experts, setup.mpu, kernels)
        self._mlp = mlp
        self._etp = setup.mpu.layout.etp
        self._activation = kernels.compile(_weighted_activation, dynamic_rows=True)
        self._activation_backward = kernels.compile(_weighted_activation_backward, dynamic_rows=True)
        self._add_biases = kernels.compile(_add_weighted_biases, dynamic_rows=True)
        self._add_biases_backward = kernels.compile(_add_weighted_biases_backward, dynamic_rows=True)

    def dispatch(self, x: Tensor, probs: Tensor, choice: Choice, sink: GradientSink | None) -> DispatchedTokens:
        call = _Call(experts=self, sink=sink)
        parameters = self.up.weight, self.up.bias, self.down.weight, self.down.bias
        return DispatchedTokens(_Dispatch.apply(call, choice, x, probs, *parameters), call)

    def forward(self, tokens: DispatchedTokens) -> Tensor:
        return _Combine.apply(tokens.link, tokens.call)

    @host_call
    def forward_chunk(self, dispatch: Dispatch, chunk: Chunk) -> _Saved:
        rows = self.dispatcher.receive(chunk)
        up = _call_unchanged(self.up, features(rows), chunk)
        activated = self._activation((up, rows, chunk.expert_of_row), self.up.biases(chunk), self._mlp)
        out = _call_unchanged(self.down, activated, chunk)
        if (biases := self.down.biases(chunk)) is not None:
            out = self._add_biases((out, rows, chunk.expert_of_row), biases, self._etp)
        self.dispatcher.send_back(out, None, dispatch, chunk)
        return _Saved(rows, up, activated)

    @host_call
    def backward_chunk(self, dispatch: Dispatch, chunk: Chunk, saved: _Saved) -> tuple[_LinearGrads, _LinearGrads]:
        """Run the dgrads, and return what is left to do for `up` and for `down`."""
        grad = self.dispatcher.receive(chunk)
        routed = saved.rows, chunk.expert_of_row
        grads = self._activation_backward(
            (self.down.dgrad(grad, chunk), saved.up, *routed), self.up.biases(chunk), self._mlp
        )
        up_grad, weight_grads, up_bias_grad = _ActivationGrads(*grads)
        down_bias_grad = None
        if (biases := self.down.biases(chunk)) is not None:
            weight_grads, down_bias_grad = self._add_biases_backward((grad, weight_grads, *routed), biases, self._etp)
        self.dispatcher.send_back(self.up.dgrad(up_grad, chunk), weight_grads, dispatch, chunk)
        up_grads = _LinearGrads(up_grad, features(saved.rows), up_bias_grad)
        return up_grads, _LinearGrads(grad, saved.activated, down_bias_grad)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, choice: Choice, x: Tensor, probs: Tensor, *parameters: Any) -> Tensor:
        call.dispatch, call.chunks = call.experts.dispatcher.dispatch(x, probs, choice)
        ctx.call = call
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        experts = call.experts
        parts = [experts.backward_chunk(call.dispatch, chunk, call.saved.pop(0)) for chunk in call.chunks]
        up_grads = experts.up.gradients(call.chunks, [up for up, _ in parts], call.sink)
        down_grads = experts.down.gradients(call.chunks, [down for _, down in parts], call.sink)
        del parts
        return None, None, *experts.dispatcher.combine_grads(call.dispatch, call.chunks), *up_grads, *down_grads


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, call: _Call) -> Tensor:
        saved = [call.experts.forward_chunk(call.dispatch, chunk) for chunk in call.chunks]
        ctx.save_for_backward(*(x for activations in saved for x in activations))
        ctx.call = call
        return call.experts.dispatcher.combine(call.dispatch, call.chunks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        call: _Call = ctx.call
        tensors = ctx.saved_tensors
        size = len(_Saved._fields)
        call.saved = [_Saved(*tensors[start : start + size]) for start in range(0, len(tensors), size)]
        call.experts.dispatcher.dispatch_grad(grad.contiguous(), call.dispatch, call.chunks)
        if call.sink is not None:
            call.sink.run_postponed()
        return grad.new_empty(0), None


# In each of these, `per_row` has the tensors with a row for each dispatched token, and `biases` is [experts, features].


def _weighted_activation(per_row: tuple[Tensor, ...], biases: Tensor | None, mlp: MLPSpec) -> Tensor:
    """The routing weight goes in before the second GEMM, whose wide result then need not be saved."""
    x, rows, experts = per_row
    weights = routing_weights(rows)
    biased = x if biases is None else x + biases.to(weights.dtype)[experts]
    return (pointwise.bias_activation(biased, None, mlp) * weights).to(x.dtype)


def _weighted_activation_backward(
    per_row: tuple[Tensor, ...], biases: Tensor | None, mlp: MLPSpec
) -> tuple[Tensor, ...]:
    """Return the fields of `_ActivationGrads`."""
    grad, x, rows, experts = per_row
    weights = routing_weights(rows)
    biased = x if biases is None else x + biases.to(weights.dtype)[experts]
    with torch.enable_grad():
        biased = biased.detach().requires_grad_()
        activated = pointwise.bias_activation(biased, None, mlp)
    [x_grad] = torch.autograd.grad(activated, biased, (grad * weights).to(activated.dtype))
    weight_grads = (grad.to(weights.dtype) * activated.detach()).sum(1, keepdim=True)
    if biases is None:
        return x_grad, weight_grads
    return x_grad.to(x.dtype), weight_grads, _sum_by_expert(x_grad, experts, len(biases))


def _add_weighted_biases(per_row: tuple[Tensor, ...], biases: Tensor, etp: int) -> Tensor:
    """Each ETP shard of an expert adds its part."""
    x, rows, experts = per_row
    return (x + biases[experts] * (routing_weights(rows) / etp)).to(x.dtype)


def _add_weighted_biases_backward(per_row: tuple[Tensor, ...], biases: Tensor, etp: int) -> tuple[Tensor, Tensor]:
    """Return `weight_grads` with this function's added, and the biases' gradient."""
    grad, weight_grads, rows, experts = per_row
    grad = grad.to(weight_grads.dtype) / etp
    weight_grads = weight_grads + (grad * biases[experts]).sum(1, keepdim=True)
    return weight_grads, _sum_by_expert(grad * routing_weights(rows), experts, len(biases))


def _sum_by_expert(x: Tensor, experts: Tensor, count: int) -> Tensor:
    return x.new_zeros(count, x.shape[1]).index_add_(0, experts, x)

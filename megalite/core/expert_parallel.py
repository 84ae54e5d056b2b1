"""Experts that are shared out over "ep" and cut over "etp", and the way of the tokens to them and back.

An MLP that is cut along its width is the sum of its slices. So a token simply goes to every slice of its experts, and
one all-to-all serves both axes. No token is dropped, and every rank makes the same calls whatever it is sent.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.kernels.gemm import Gemm
from megalite.core.mappings import all_to_all
from megalite.core.mpu import MPU
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.units import GradientSink, weight_gradient


class _Order(NamedTuple):
    """Each row, `copies` times over, sorted stably by a key for each copy."""

    order: Tensor
    inverse: Tensor
    copies: int

    @staticmethod
    def by(keys: Tensor) -> "_Order":
        """`keys` is [rows, copies]."""
        order = keys.flatten().argsort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return _Order(order, inverse, keys.shape[1])


class _Sort(torch.autograd.Function):
    """Sorts, or with `back` undoes that and sums the copies. Both gather, so neither needs atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, by: _Order, back: bool) -> Tensor:
        ctx.adjoint = by, not back
        if not back:
            return x.index_select(0, by.order // by.copies)
        x = x.index_select(0, by.inverse)
        return x if by.copies == 1 else x.unflatten(0, (-1, by.copies)).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sort.apply(grad, *ctx.adjoint), None, None


class Dispatch:
    """For one choice of [tokens, k] experts. On arrival, the rows of each of this rank's experts are together."""

    def __init__(self, chosen: Tensor, experts: int, mpu: MPU) -> None:
        self._group, self._slices, own = mpu.group("ep", "etp"), mpu.layout.etp, experts // mpu.layout.ep
        ranks = (chosen // own * self._slices).unsqueeze(-1) + torch.arange(self._slices, device=chosen.device)
        targets = (ranks * own + (chosen % own).unsqueeze(-1)).flatten(1)
        self._leaving, size = _Order.by(targets), self._group.size
        sent = count_values(targets, size * own).view(size, own)
        received = self._group.all_to_all(sent, [1] * size, [1] * size).wait()
        if chosen.is_meta:  # there are no values to read, so the planner assumes an even load
            rows = targets.numel()
            sent_rows = received_rows = [
                [(rows + expert * size + rank) // (size * own) for expert in range(own)] for rank in range(size)
            ]
        else:
            sent_rows, received_rows = torch.stack([sent, received]).tolist()  # the layer's one read from the device
        self._sent, self._received = list(map(sum, sent_rows)), list(map(sum, received_rows))

        self.sizes = [sum(column) for column in zip(*received_rows, strict=True)]
        self.ends = received.sum(0).cumsum(0, dtype=torch.int32)
        numbers = torch.arange(own, device=chosen.device).repeat(size)
        self.experts = numbers.repeat_interleave(received.flatten(), output_size=sum(self.sizes))  # of each row
        self._arriving = _Order.by(self.experts[:, None]) if size > 1 and own > 1 else None
        if self._arriving:
            self.experts = self.experts[self._arriving.order]

    def send(self, x: Tensor) -> Tensor:
        """From a row for each token."""
        return self._travel(_Sort.apply(x, self._leaving, False))

    def send_weights(self, weights: Tensor) -> Tensor:
        """From [tokens, k]."""
        each = weights.unsqueeze(-1).expand(-1, -1, self._slices).flatten()
        return self._travel(_Sort.apply(each, self._leaving._replace(copies=1), False))

    def bring_back(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""
        if self._arriving:
            rows = _Sort.apply(rows, self._arriving, True)
        return _Sort.apply(all_to_all(rows, self._group, self._received, self._sent), self._leaving, True)

    def _travel(self, rows: Tensor) -> Tensor:
        rows = all_to_all(rows, self._group, self._sent, self._received)
        return _Sort.apply(rows, self._arriving, False) if self._arriving else rows


def count_values(values: Tensor, bins: int) -> Tensor:
    """`bincount`, which would wait for the device."""
    values = values.flatten()
    return values.new_zeros(bins).index_add_(0, values, torch.ones_like(values))


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, dispatch: Dispatch, matmuls: Gemm, sink: GradientSink | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.rest = weight, dispatch.sizes, dispatch.ends, matmuls, sink
        return matmuls.grouped(x, weight.flatten(1, -2).mT, dispatch.sizes, dispatch.ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, sizes, ends, matmuls, sink) = ctx.saved_tensors, ctx.rest

        def accumulate(total: Tensor) -> None:  # expert by expert, because no grouped kernel adds into fp32
            for part, grads, inputs in zip(total.flatten(1, -2), grad.split(sizes), x.split(sizes), strict=True):
                if len(inputs):
                    matmuls.add_product(part, grads.t(), inputs)

        input_grad = matmuls.grouped(grad.contiguous(), weight.flatten(1, -2), sizes, ends)
        return input_grad, weight_gradient(weight, accumulate, sink), None, None, None


class ExpertLinear(ShardedModule):
    """A matrix of shape (*outputs, inputs) for each expert. "etp" cuts dimension `cut`: -2, or -1 for inputs."""

    def __init__(
        self, experts: int, shape: tuple[int, ...], cut: int, mpu: MPU, matmuls: Gemm, *, bias: bool, std: float
    ) -> None:
        super().__init__(mpu)
        self._matmuls = matmuls
        shape, splits = (experts, *shape), {"ep": 0, "etp": len(shape) + 1 + cut}
        self.weight = self.declare("weight", ParamSpec(shape=shape, sharding=splits, std=std, kind="matrix"))
        bias_spec = ParamSpec(kind="vector", shape=shape[:-1], sharding={"ep": 0} if cut == -1 else splits)
        self.bias = self.declare("bias", bias_spec) if bias else None

    def forward(self, rows: Tensor, dispatch: Dispatch, sink: GradientSink | None) -> Tensor:
        """Without the bias."""
        return _GroupedProduct.apply(rows, self.weight, dispatch, self._matmuls, sink)

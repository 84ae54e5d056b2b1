"""Attention sinks on a fused kernel that has none: exp(sink) joins each head's softmax denominator.

With the kernel's log-sum-exp, the output is out x sigmoid(lse - sink). A flash kernel's backward recomputes the
probabilities from its saved lse, and their row sums from its saved output. So both are corrected in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """`out` is [..., tokens, heads, d], `lse` is [..., heads, tokens] in fp32, and `sinks` is [heads]."""
    sinks = sinks.to(lse.dtype)[:, None]
    out.copy_(out * torch.sigmoid(lse - sinks).mT[..., None])
    lse.copy_(torch.logaddexp(lse, sinks))


def _sink_grads(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    row_sums = (grad.to(lse.dtype) * out).sum(-1)
    sink_probs = (sinks.to(lse.dtype) - lse.mT).exp()
    return -(sink_probs * row_sums).flatten(0, -2).sum(0).to(sinks.dtype)


class FusedSinks:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __call__(self, kernel: Callable[[], tuple[Tensor, Any]], sinks: Tensor) -> Tensor:
        """`kernel` returns the very output and lse that it saves."""
        # A script's hooks might save copies, which the correction would miss.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            out, lse = kernel()
        return _Sinks.apply(out, lse.detach(), sinks, self._kernels)


class _Sinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, sinks: Tensor, kernels: Kernels) -> Tensor:
        kernels.compile(_add_sinks)(out.data, lse.data, sinks.detach())  # through `data`, autograd sees no change
        ctx.save_for_backward(out, lse, sinks)
        ctx.kernels = kernels
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, sinks = (x.detach() for x in ctx.saved_tensors)
        sink_grads = ctx.kernels.compile(_sink_grads)(grad, out, lse, sinks) if ctx.needs_input_grad[2] else None
        return grad, None, sink_grads, None

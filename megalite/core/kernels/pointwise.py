"""Norms, activations, dropout and rotary embeddings. Under `Kernels.compile`, each is about one pass over memory."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.core.rng import DropoutMask

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A


class NormWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None makes it RMSNorm
    epsilon: float
    zero_centered: bool = False  # whether `weight` is stored minus 1

    @property
    def scale(self) -> Tensor:
        return self.weight + 1 if self.zero_centered else self.weight


def normalize(x: Tensor, weights: NormWeights) -> Tensor:
    if weights.bias is None:
        return F.rms_norm(x, x.shape[-1:], weights.scale, weights.epsilon)
    return F.layer_norm(x, x.shape[-1:], weights.scale, weights.bias, weights.epsilon)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.flatten()


def dropout(x: Tensor, mask: DropoutMask | None, scale: float) -> Tensor:
    return x if mask is None else torch.where(mask.kept(), x * scale, 0)


def bias_dropout_add(
    residual: Tensor, x: Tensor, bias: Tensor | None, mask: DropoutMask | None, scale: float
) -> Tensor:
    return residual + dropout(add_bias(x, bias), mask, scale)


def bias_dropout_add_norm(
    residual: Tensor, x: Tensor, bias: Tensor | None, mask: DropoutMask | None, scale: float, norm: NormWeights
) -> tuple[Tensor, Tensor]:
    residual = bias_dropout_add(residual, x, bias, mask, scale)
    return residual, normalize(residual, norm)


class _GeluBySigmoid(torch.autograd.Function):
    """The tanh form of GELU, as x sigmoid(x (a + b x^2)): an exponential costs a fraction of a tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x * (_A + _B * x * x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(x * (_A + _B * x * x))
        return grad * gate * (1 + x * (1 - gate) * (_A + 3 * _B * x * x))


def bias_activation(x: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    x = add_bias(x, bias)
    if kind == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up
    if kind == "squared_relu":
        return F.relu(x).square()
    if kind == "gelu_tanh" and torch.compiler.is_compiling():
        return _GeluBySigmoid.apply(x)
    return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading 2n channels of `x`, in pairs of i and i + n or of neighbours. `cos` and `sin` are [..., n].

    The result always has the first order. Scores do not depend on it, since queries and keys are treated alike.
    """
    n = cos.shape[-1]
    if interleaved:
        first = x[..., 0 : 2 * n : 2]
        second = x[..., 1 : 2 * n : 2]
    else:
        first = x[..., :n]
        second = x[..., n : 2 * n]
    parts = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
    if 2 * n < x.shape[-1]:
        parts.append(x[..., 2 * n :])
    return torch.cat(parts, dim=-1)

"""Functions for `Kernels.region`. Compiled, each is about one pass over memory, with fp32 intermediates."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.core.rng import DropoutMask

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A


class NormWeights(NamedTuple):
    gain: Tensor
    bias: Tensor | None  # None makes it RMSNorm
    epsilon: float
    zero_centered: bool = False  # whether `gain` is stored minus 1

    @property
    def whole_gain(self) -> Tensor:
        return self.gain + 1 if self.zero_centered else self.gain


def normalize(x: Tensor, weights: NormWeights) -> Tensor:
    if weights.bias is None:
        return F.rms_norm(x, x.shape[-1:], weights.whole_gain, weights.epsilon)
    return F.layer_norm(x, x.shape[-1:], weights.whole_gain, weights.bias, weights.epsilon)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.flatten()


def dropout(x: Tensor, mask: DropoutMask | None, scale: float) -> Tensor:
    return x if mask is None else torch.where(mask.kept(), x * scale, 0)


def add_branch(residual: Tensor, branch: Tensor, bias: Tensor | None, mask: DropoutMask | None, scale: float) -> Tensor:
    return residual + dropout(add_bias(branch, bias), mask, scale)


def add_branch_and_normalize(
    residual: Tensor, branch: Tensor, bias: Tensor | None, mask: DropoutMask | None, scale: float, norm: NormWeights
) -> tuple[Tensor, Tensor]:
    residual = add_branch(residual, branch, bias, mask, scale)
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


def activate(x: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    x = add_bias(x, bias)
    if kind == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up
    if kind == "squared_relu":
        return F.relu(x).square()
    if kind == "gelu_tanh" and torch.compiler.is_compiling():
        return _GeluBySigmoid.apply(x)
    return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn the leading 2n channels of `x`, in pairs of i and i + n or of neighbours. `cos` and `sin` are [..., n].

    The result always has the first order. Scores do not depend on it, since queries and keys are treated alike.
    """
    n = cos.shape[-1]
    first, second = (x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2]) if interleaved else (x[..., :n], x[..., n : 2 * n])
    parts = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
    return torch.cat(parts if 2 * n == x.shape[-1] else [*parts, x[..., 2 * n :]], dim=-1)

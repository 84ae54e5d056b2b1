"""Norms, activations, dropout and rotary embeddings. Under `Kernels.compile`, each is about one pass over memory."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from megalite.config.layer_spec import GATED_ACTIVATIONS, MLPSpec
from megalite.core.rng import DropoutMask

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_QUICK_GELU_SLOPE = 1.702
_BIAS_GRAD_ROWS = 128  # that one thread block sums


class NormWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None makes it RMSNorm
    epsilon: float
    zero_centered: bool = False  # whether `weight` is stored minus 1
    narrows: bool = False  # whether an fp32 input gives a result in the weight's dtype

    @property
    def scale(self) -> Tensor:
        return self.weight + 1 if self.zero_centered else self.weight


def normalize(x: Tensor, weights: NormWeights) -> Tensor:
    if weights.narrows:
        bias = None if weights.bias is None else _widened(weights.bias)
        wide = weights._replace(weight=_widened(weights.weight), bias=bias, narrows=False)
        return normalize(x.to(wide.weight.dtype), wide).to(weights.weight.dtype)
    if weights.bias is None:
        return F.rms_norm(x, x.shape[-1:], weights.scale, weights.epsilon)
    return F.layer_norm(x, x.shape[-1:], weights.scale, weights.bias, weights.epsilon)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.flatten()


def dropout(x: Tensor, mask: DropoutMask | None, scale: float) -> Tensor:
    return x if mask is None else torch.where(mask.kept(), x * scale, 0)


class ResidualAdd(NamedTuple):
    """residual + dropout(multiplier x norm(x + bias)), not yet computed, so that the next norm's kernel can do it."""

    residual: Tensor
    x: Tensor
    bias: Tensor | None
    mask: DropoutMask | None
    scale: float  # of the dropout
    multiplier: float = 1
    norm: NormWeights | None = None


def bias_dropout_add(add: ResidualAdd) -> Tensor:
    wide_bias = _widened(add.bias) if add.bias is not None and _is_compiling(add.x) else None
    x = add_bias(add.x, add.bias) if wide_bias is None else add.x + wide_bias
    if add.norm is not None:
        x = normalize(x.to(add.x.dtype), add.norm)
    if add.multiplier != 1:
        x = x * add.multiplier
    total = add.residual + dropout(x, add.mask, add.scale)
    return total if wide_bias is None else total.to(torch.promote_types(add.residual.dtype, add.x.dtype))


def add_and_normalize(hidden: Tensor | ResidualAdd, norm: NormWeights) -> tuple[Tensor, Tensor]:
    """Return the residual stream and its norm. One kernel then sums the gradients of both, even with nothing to add."""
    if isinstance(hidden, ResidualAdd):
        hidden = bias_dropout_add(hidden)
    return hidden, normalize(hidden, norm)


def _is_compiling(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or isinstance(x, FakeTensor)


def _widened(bias: Tensor) -> Tensor:
    """In a compiled function, this keeps the bias's gradient in fp32 at no cost."""
    return bias.flatten().to(torch.promote_types(bias.dtype, torch.float32))


def _row_blocks(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return x as [blocks, rows, features], and its bias as [blocks, 1, features] in at least fp32.

    A GPU then sums each block's part of the bias gradient in the kernel that writes the gradient of x.
    """
    blocks = len(x) // _BIAS_GRAD_ROWS if x.is_cuda and len(x) % _BIAS_GRAD_ROWS == 0 else 1
    return x.view(blocks, -1, x.shape[-1]), _widened(bias).expand(blocks, 1, -1)


class _AlreadyAdded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.bias_dtype = bias.dtype
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.sum(1, keepdim=True, dtype=ctx.bias_dtype)


def attach_bias_grad(x: Tensor, bias: Tensor) -> Tensor:
    """Return x, as [blocks, rows, features], with the gradient of a bias that its GEMM has already added."""
    return _AlreadyAdded.apply(*_row_blocks(x, bias))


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


def bias_activation(x: Tensor, bias: Tensor | None, mlp: MLPSpec) -> Tensor:
    if bias is None or not _is_compiling(x):
        return _activation(add_bias(x, bias), mlp)
    blocks, block_bias = _row_blocks(x, bias)
    return _activation(blocks + block_bias, mlp).to(x.dtype).view(*x.shape[:-1], -1)


def _activation(x: Tensor, mlp: MLPSpec) -> Tensor:
    if mlp.activation not in GATED_ACTIVATIONS:
        return _nonlinearity(x, mlp.activation)
    gate, up = x.chunk(2, dim=-1)
    if mlp.clamp is not None:
        gate = gate.clamp(max=mlp.clamp)
        up = up.clamp(-mlp.clamp, mlp.clamp)
    if mlp.linear_offset:
        up = up + mlp.linear_offset
    return _nonlinearity(gate, "gelu_tanh" if mlp.activation == "geglu" else mlp.activation) * up


def _nonlinearity(x: Tensor, kind: str) -> Tensor:
    if kind == "swiglu":
        return F.silu(x)
    if kind == "quick_geglu":
        return x * torch.sigmoid(_QUICK_GELU_SLOPE * x)
    if kind == "squared_relu":
        return F.relu(x).square()
    if kind == "gelu_tanh" and _is_compiling(x):
        return _GeluBySigmoid.apply(x)
    return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading 2n channels of `x`, in pairs of i and i + n or of neighbours. `cos` and `sin` are [..., n].

    The result always has the first order. Scores do not depend on it, since queries and keys are treated alike.
    """
    n = cos.shape[-1]
    rotary, *rest = x.split(2 * n, dim=-1)  # the backward of a split is one kernel, and that of slices is not
    first, second = rotary.unflatten(-1, (n, 2)).unbind(-1) if interleaved else rotary.chunk(2, dim=-1)
    rotated = (first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)
    return torch.cat([*rotated, *rest], dim=-1)

"""The protocol of a block's two sublayers: the sequence mixer (attention) and the feed-forward (an MLP or an MoE).

Kernels are fused across modules, which skips their `forward`. That is done only while a script has left them alone.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megalite.core.units import Context


class Sublayer(Protocol):
    """An `nn.Module` that maps the normalized [tokens, hidden] residual stream to what is added to it.

    A mixer keeps what it needs of earlier tokens in `context.kv_cache[self]`, if there is a cache.
    """

    cuts_sequences: bool  # whether it supports context parallelism; taken as False if it is missing

    def __call__(self, x: Tensor, context: Context) -> Tensor: ...


class Unbiased(NamedTuple):
    """A result whose bias is left for the next kernel to add, as by Megatron's `skip_bias_add`."""

    output: Tensor
    bias: Tensor | None


def can_fuse(module: nn.Module, *types: type) -> bool:
    """Whether a module is of exactly one of these types, with no hook and no patched `forward`."""
    if type(module) not in types or "forward" in vars(module):
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def call_linear(layer: Any, x: Tensor, context: Context) -> Unbiased:
    if can_fuse(layer, ColumnParallelLinear, RowParallelLinear):
        return Unbiased(layer.without_bias(x, context.sink), layer.bias)
    return Unbiased(layer(x, context.sink), None)

"""The protocol of a block's two sublayers: the sequence mixer (attention) and the feed-forward (an MLP or an MoE).

Kernels are fused across modules, which skips their `forward`. That is done only while a script has left them alone.
"""

import functools
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from megalite.core.kernels import pointwise
from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.pointwise import ResidualAdd
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megalite.core.tensor_parallel.norm import Norm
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
    if type(module) not in types or is_patched(module, "forward") or nn.modules.module._has_any_global_hook():
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_patched(module: nn.Module, method: str) -> bool:
    """Whether a script has replaced a method, on the instance or in its class."""
    return method in vars(module) or not _is_ours(getattr(type(module), method))


def _is_ours(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("megalite.")


@functools.cache
def _method_names(cls: type) -> tuple[str, ...]:
    """Return those that megalite's classes define."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("megalite.")]
    return tuple({name for base in ours for name in vars(base) if callable(getattr(base, name))})


def is_stock(unit: nn.Module, *types: type) -> bool:
    """Whether `can_fuse` holds for all modules of a unit, with no patched method and no gradient hook either."""
    for module in unit.modules():
        cls: type = type(module)
        if not can_fuse(module, *types) or any(is_patched(module, name) for name in _method_names(cls)):
            return False
    return not any(parameter._backward_hooks for parameter in unit.parameters())


def call_linear(layer: Any, x: Tensor, context: Context) -> Unbiased:
    if can_fuse(layer, ColumnParallelLinear, RowParallelLinear):
        return Unbiased(layer.without_bias(x, context.sink), layer.bias)
    return Unbiased(layer(x, context.sink), None)


class ResidualKernels:
    """Adds a sublayer's output to the residual stream."""

    def __init__(self, kernels: Kernels) -> None:
        self._dtype = kernels.dtype
        # The norm must see the rounded sum, or the bits would depend on where a stage or a recomputation ends.
        self.add = kernels.compile(pointwise.bias_dropout_add, round_as_eager=True)
        self._add_and_normalize = kernels.compile(pointwise.add_and_normalize, round_as_eager=True)

    def add_and_normalize(self, hidden: Tensor | ResidualAdd, norm: Any) -> tuple[Tensor, Tensor]:
        """Return the residual stream and its norm, from one kernel if the norm allows that. `norm` may be None."""
        if can_fuse(norm, Norm) and norm.fusable:
            return self._add_and_normalize(hidden, norm.weights())
        if isinstance(hidden, ResidualAdd):
            hidden = self.add(hidden)
        return hidden, hidden.to(self._dtype) if norm is None else norm(hidden)

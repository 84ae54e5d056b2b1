"""The protocol of a block's two sublayers: the sequence mixer (attention) and the feed-forward (an MLP or an MoE)."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from megalite.core.units import Context, WithStats


class SublayerOutput(NamedTuple):
    output: Tensor  # sharded like the residual stream
    bias: Tensor | None = None  # left for the block to fuse with the dropout and the residual add
    loss: Tensor | Mapping[str, Tensor] | WithStats | None = None  # a feed-forward's, which its block returns


class Sublayer(Protocol):
    """An `nn.Module` that maps the normalized [tokens, hidden] residual stream to what is added to it.

    A mixer keeps what it needs of earlier tokens in `context.kv_cache[self]`, if there is a cache. A feed-forward that
    returns `WithStats` has a unit's `stats_size`, `stats_to_metrics` and `update_from_stats`.
    """

    cuts_sequences: bool  # whether it supports context parallelism; taken as False if it is missing

    def __call__(self, x: Tensor, context: Context) -> Tensor | SublayerOutput: ...

"""The device mesh as arithmetic: which rank has which coordinates. It needs no torch."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from megalite.config.job import Config

# Outermost first, which is Megatron's rank order. "dp" stands for "dp_replicate" and "dp_shard" together, as in HSDP:
# ZeRO shards over the second and replicates over the first. "row" is the second axis of 2D tensor parallelism.
AXES = ("pp", "dp_replicate", "dp_shard", "cp", "row", "tp")
# Expert layers fold the same ranks into expert data parallelism, expert parallelism and expert tensor parallelism.
EXPERT_AXES = ("pp", "dp_replicate", "edp", "ep", "etp")


def expand_axes(axes: Collection[str]) -> frozenset[str]:
    """Replace "dp" by the two axes that it stands for."""
    if "dp" in axes:
        return frozenset(axes) - {"dp"} | {"dp_replicate", "dp_shard"}
    return frozenset(axes)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The number of ranks along each axis."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    row: int = 1
    tp: int = 1
    dp_replicate: int = 1
    ep: int = 1
    etp: int = 1
    # Between layers, activations are replicated over "tp" (plain TP), sharded by tokens (SP), or by features (2D).
    activation_sharding: Literal["replicated", "sequence", "hidden"] = "replicated"
    tp_overlap: bool = False  # --tp-comm-overlap
    embedding_ranks: tuple[int, ...] = ()  # the PP ranks that may share a weight, if they are not the two ends

    @property
    def dp_shard(self) -> int:
        return self.dp // self.dp_replicate

    @property
    def edp(self) -> int:
        return self.dp_shard * self.cp * self.row * self.tp // (self.ep * self.etp)

    @property
    def tied_pp_ranks(self) -> tuple[int, ...]:
        return self.embedding_ranks if self.embedding_ranks and self.pp > 1 else tuple(sorted({0, self.pp - 1}))

    def size(self, axes: Collection[str] = AXES) -> int:
        return math.prod(getattr(self, axis) for axis in expand_axes(axes))

    def stride(self, axis: str) -> int:
        """Return the distance between ranks that are neighbours along an axis."""
        order = AXES if axis in AXES else EXPERT_AXES
        inner_axes = order[order.index(axis) + 1 :]
        return self.size(inner_axes)

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // self.stride(axis) % getattr(self, axis) for axis in (*AXES, *EXPERT_AXES)}

    def index(self, rank: int, axes: Collection[str]) -> int:
        """Return the place of a rank among its `peers`."""
        index = 0
        for axis in sorted(expand_axes(axes), key=self.stride, reverse=True):
            size = getattr(self, axis)
            index = index * size + rank // self.stride(axis) % size
        return index

    def peers(self, rank: int, axes: Collection[str]) -> tuple[int, ...]:
        """Return the sorted ranks that differ from `rank` only along `axes`."""
        coordinates = self.coordinates(rank)
        ranks = [rank]
        for axis in expand_axes(axes):
            offsets = [(index - coordinates[axis]) * self.stride(axis) for index in range(getattr(self, axis))]
            ranks = [other + offset for other in ranks for offset in offsets]
        return tuple(sorted(ranks))

    def __str__(self) -> str:
        tensor = {
            "replicated": f"TP {self.tp}",
            "sequence": f"TP {self.tp} with SP",
            "hidden": f"2D TP {self.row} x {self.tp}",
        }
        parts = [tensor[self.activation_sharding]]
        if self.cp > 1:
            parts.append(f"CP {self.cp}")
        parts += [f"PP {self.pp}", f"DP {self.dp}"]
        if self.ep > 1:
            parts.append(f"EP {self.ep}")
        if self.etp > 1:
            parts.append(f"expert TP {self.etp}")
        return ", ".join(parts)


def layout_of(config: Config) -> Layout:
    parallel = config.parallel
    rows, columns = parallel.tp_grid
    ep, etp = config.expert_grid
    return Layout(
        pp=parallel.pipeline_model_parallel_size,
        dp=config.data_parallel_size,
        cp=parallel.context_parallel_size,
        row=rows,
        tp=columns,
        dp_replicate=parallel.dp_replicate_size,
        ep=ep,
        etp=etp,
        activation_sharding=parallel.activation_sharding,
        tp_overlap=parallel.tp_comm_overlap and parallel.activation_sharding == "sequence",
        embedding_ranks=config.embedding_ranks,
    )

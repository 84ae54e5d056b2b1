"""Which rank sits where. Pure arithmetic."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from megalite.config.job import Config

# Outermost first, which is Megatron's rank order. "dp" stands for "instance" and "shard" together: optimizer state is
# sharded within an instance and replicated across instances. "row" is the second axis of a 2D tensor grid.
AXES = ("pp", "instance", "shard", "cp", "row", "tp")
# Experts divide the same ranks in another way: "ep" shares them out, "etp" cuts each one, and "edp" is what is left.
EXPERT_AXES = ("pp", "instance", "edp", "ep", "etp")


def expand(axes: Collection[str]) -> frozenset[str]:
    return frozenset(part for axis in axes for part in (("instance", "shard") if axis == "dp" else (axis,)))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The number of ranks along each axis, and what "tp" cuts of the residual stream."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    row: int = 1
    tp: int = 1
    instance: int = 1
    ep: int = 1
    etp: int = 1
    stream: Literal["nothing", "tokens", "features"] = "nothing"
    tp_overlap: bool = False  # whether a stream of tokens travels in pieces, beside the matmuls

    @property
    def shard(self) -> int:
        return self.dp // self.instance

    @property
    def edp(self) -> int:
        return self.shard * self.cp * self.row * self.tp // (self.ep * self.etp)

    def size(self, axes: Collection[str] = AXES) -> int:
        return math.prod(getattr(self, axis) for axis in expand(axes))

    def stride(self, axis: str) -> int:
        """The distance between ranks that are neighbours along an axis."""
        order = AXES if axis in AXES else EXPERT_AXES
        return self.size(order[order.index(axis) + 1 :])

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // self.stride(axis) % getattr(self, axis) for axis in (*AXES, *EXPERT_AXES)}

    def peers(self, rank: int, axes: Collection[str]) -> tuple[int, ...]:
        """In order, the ranks that differ from this one only along `axes`."""
        ranks, place = [rank], self.coordinates(rank)
        for axis in expand(axes):
            steps = [(index - place[axis]) * self.stride(axis) for index in range(getattr(self, axis))]
            ranks = [other + step for other in ranks for step in steps]
        return tuple(sorted(ranks))

    def __str__(self) -> str:
        tensor = f"2D TP {self.row} x {self.tp}" if self.stream == "features" else f"TP {self.tp}"
        tensor += " with SP" * (self.stream == "tokens") + f", CP {self.cp}" * (self.cp > 1)
        experts = f", EP {self.ep}" * (self.ep > 1) + f", expert TP {self.etp}" * (self.etp > 1)
        return f"{tensor}, PP {self.pp}, DP {self.dp}{experts}"


def layout_of(config: Config) -> Layout:
    parallel = config.parallel
    (rows, columns), (ep, etp) = parallel.grid, config.expert_grid
    return Layout(
        pp=parallel.pipeline_model_parallel_size,
        dp=config.data_parallel_size,
        cp=parallel.context_parallel_size,
        row=rows,
        tp=columns,
        instance=parallel.instances,
        ep=ep,
        etp=etp,
        stream=parallel.stream_cut,
        tp_overlap=parallel.tp_comm_overlap and parallel.stream_cut == "tokens",
    )

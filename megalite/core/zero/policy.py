"""Which buckets are sharded how far, and which live on the host. The choice is made once, at start-up."""

from collections.abc import Sequence
from typing import NamedTuple

from megalite.config.parallel import ParallelConfig


class Candidate(NamedTuple):
    size: int
    matrices: bool  # a stage's vectors are read by all of its units, so they stay whole and on the device
    tied: bool


class Placement(NamedTuple):
    stage: int  # shards nothing (0), the optimizer's state (1), gradients too (2), weights too (3)
    host_optimizer: bool
    host_weights: bool  # only with stage 3 and `host_optimizer`


def place(buckets: Sequence[Candidate], config: ParallelConfig) -> list[Placement]:
    stage, everything = config.sharding_stage, range(len(buckets))
    matrices = [index for index in everything if buckets[index].matrices]
    released = _choose(buckets, matrices, config.shard_param_fraction) if stage == 3 else []
    host_weights = _choose(buckets, released, config.param_offload_fraction)
    fraction = config.optimizer_offload_fraction if config.optimizer_cpu_offload else 0
    # Offloading 16-bit weights while their fp32 copies stayed on the device would save next to nothing.
    host_optimizer = _choose(buckets, everything, fraction, already=host_weights)
    return [
        Placement(
            3 if index in released else min(stage, 2 if index in matrices else 1),
            index in host_optimizer,
            index in host_weights,
        )
        for index in everything
    ]


def _choose(
    buckets: Sequence[Candidate], among: Sequence[int], fraction: float, already: Sequence[int] = ()
) -> list[int]:
    """About that fraction by size. A tied bucket goes by the fraction alone, so that its two stages agree."""
    chosen = [index for index in among if index in already or (buckets[index].tied and fraction >= 0.5)]
    left = fraction * sum(buckets[index].size for index in among) - sum(buckets[index].size for index in chosen)
    for index in among:
        if index not in chosen and not buckets[index].tied and buckets[index].size / 2 <= left:
            chosen.append(index)
            left -= buckets[index].size
    return chosen

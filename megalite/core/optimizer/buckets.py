"""A flat buffer of parameters that are reduced, updated and gathered together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megalite.core.layout import expand
from megalite.core.mpu import MPU
from megalite.core.optimizer.buffers import GradientBuffer, WeightBuffer
from megalite.core.optimizer.offload import HostLink
from megalite.core.optimizer.placement import Placement
from megalite.core.sharding import Box, ParamSpec, Piece, boxes_of_range, real_part

# In elements, for parameters and shards. Vector kernels then treat an element alike on every rank that holds it.
ALIGNMENT = 128


@dataclass(frozen=True)
class Slot:
    spec: ParamSpec
    box: Box  # this rank's part of the tensor
    offset: int

    @property
    def end(self) -> int:
        """Where the next slot may start."""
        return self.offset + _round_up(self.box.numel, ALIGNMENT)

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.box.numel].view(self.box.shape)


class Bucket:
    """Parameters with the same replicas and the same optimizer settings. Padding is zero and stays zero.

    A rank *updates* its shard, which `state` covers; with no sharding that is everything. Ranks that update the same
    shard each *own* a different part of it, which they count in norms and save.
    """

    def __init__(
        self,
        specs: Sequence[ParamSpec],
        mpu: MPU,
        dtypes: tuple[torch.dtype, torch.dtype],
        placement: Placement,
        link: HostLink,
        tied: bool,
    ) -> None:
        """`dtypes` are those of the weights and of the gradients."""
        self.decay, self.decoupled, self.placement = specs[0].decay, specs[0].decoupled, placement
        replica_axes = expand(specs[0].replica_axes)
        shard_axes = replica_axes - {"instance"} if placement.stage else frozenset()
        self.replicas, shards = mpu.group(*replica_axes), mpu.bucket_group(*shard_axes)
        self.copies = mpu.bucket_group(*replica_axes - shard_axes)  # the replicas that update the same shard
        self.tie = mpu.pipeline_ends if tied else mpu.group()  # the stages that hold this bucket, cut alike

        self.slots: list[Slot] = []
        for spec in specs:
            self.slots.append(Slot(spec, spec.local_box(mpu), self.slots[-1].end if self.slots else 0))
        size = _round_up(self.slots[-1].end, ALIGNMENT * self.replicas.size)
        self.updated = _part(range(size), shards.index, shards.size)
        owned = _part(self.updated, self.copies.index, self.copies.size)
        self.owned = owned if self.tie.index == 0 else range(owned.start, owned.start)

        self.weights = WeightBuffer(size, dtypes[0], shards, placement, link)
        self.parameters = {slot.spec: _parameter(slot.view(self.weights.whole)) for slot in self.slots}
        self.weights.release()
        self.grads = GradientBuffer(size, dtypes[1], shards, self.copies, placement, link)
        self.state = {"weight": self.weights.master}

    def owned_part(self, shard: Tensor) -> Tensor:
        return shard[self.owned.start - self.updated.start : self.owned.stop - self.updated.start]

    def pieces(self, shard: Tensor, *, owned_only: bool = False) -> Iterator[Piece]:
        """Name the contents of a tensor that covers the updated range. Padding is left out."""
        wanted = self.owned if owned_only else self.updated
        for slot in self.slots:
            begin, end = max(wanted.start - slot.offset, 0), min(wanted.stop - slot.offset, slot.box.numel)
            position = slot.offset + begin - self.updated.start
            for box in boxes_of_range(slot.box, begin, end):
                yield from real_part(slot.spec, box, shard[position : position + box.numel].view(box.shape))
                position += box.numel


def _round_up(size: int, multiple: int) -> int:
    return multiple * math.ceil(size / multiple)


def _part(whole: range, index: int, parts: int) -> range:
    length = len(whole) // parts
    return whole[index * length : (index + 1) * length]


def _parameter(view: Tensor) -> nn.Parameter:
    # `Parameter(view)` would share the bucket's version counter, and gathering into the bucket would break backward.
    parameter = nn.Parameter(view.new_empty(0))
    parameter.data = view
    return parameter

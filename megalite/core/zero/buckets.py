"""A flat buffer of parameters that are reduced, updated and gathered together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megalite.core.comm import AsyncHandle, Group
from megalite.core.comm_sanitizer import poison
from megalite.core.layout import expand_axes
from megalite.core.mpu import MPU
from megalite.core.sharding import Box, LocalShard, ParamSpec, boxes_of_range, strip_padding
from megalite.core.units import accumulation_dtype
from megalite.core.zero.offload import HostLink, Transfer
from megalite.core.zero.policy import Placement

# A bucket's weights and its gradients. The sharding stages differ only in what of these stays in memory.


class WeightBuffer:
    """`whole` is what units read. `master` is this rank's shard of it, in at least fp32, and is what gets updated."""

    def __init__(self, size: int, dtype: torch.dtype, shards: Group, placement: Placement, link: HostLink) -> None:
        self._shards, self._link = shards, link
        self.temporary = placement.stage == 3 and (shards.size > 1 or placement.host_weights)
        self.whole = torch.zeros(size, dtype=dtype, device=shards.device)
        self._own_part = shards.shard(self.whole)
        self._on_device = self._own_part.clone() if self.temporary and not placement.host_weights else self._own_part
        self._uploads_each_use = placement.host_weights
        self._beside_master = (
            link.host_zeros(size // shards.size, dtype) if placement.host_optimizer else self._on_device
        )
        self.master = self._beside_master.to(accumulation_dtype(dtype))  # in fp32 and fp64, the very same tensor
        self.current = True  # whether `whole` has the latest weights, or will after `wait`
        self._upload: Transfer = Transfer()
        self._gather: AsyncHandle | None = None

    def synchronize(self) -> None:
        """Wait until nothing in flight reads or writes the master's memory."""
        self.wait()
        self._upload.finish()

    def publish(self) -> None:
        """Take up a change of the master."""
        self.synchronize()
        self.release()
        if self._beside_master is not self.master:
            self._beside_master.copy_(self.master)
        if self._beside_master is not self._on_device and not self._uploads_each_use:
            self._upload = self._link.upload(self._beside_master, self._on_device)
        self.current = False

    def start_gather(self) -> None:
        if self.current:
            return
        if self.temporary:
            self.whole.untyped_storage().resize_(self.whole.nbytes)
        if self._uploads_each_use:
            self._upload = self._link.upload(self._beside_master, self._own_part)
        with self._upload.following():
            self._gather = self._shards.all_gather(self._on_device, out=self.whole)
        self.current = True

    def wait(self) -> None:
        if self._gather is not None:
            self._upload.wait()
            self._gather.wait()
            self._gather = None

    def release(self) -> None:
        """Free the storage itself: autograd still holds views of it, and finds them filled again in backward."""
        if self.temporary and self.current:
            self.wait()
            if self._shards.sanitizer is not None:
                poison(self.whole)
            else:
                self.whole.untyped_storage().resize_(0)
            self.current = False


class GradientBuffer:
    """Units add into `whole()`. After the reduction, `shard` is the gradient of the master."""

    def __init__(
        self, size: int, dtype: torch.dtype, shards: Group, copies: Group, placement: Placement, link: HostLink
    ) -> None:
        self._size, self._shards, self._copies, self._link = size, shards, copies, link
        self.temporary = placement.stage >= 2 and shards.size > 1  # then it is reduced after every microbatch
        self.resident = torch.zeros(size // shards.size if self.temporary else size, dtype=dtype, device=shards.device)
        self.shard = self.resident if self.temporary else shards.shard(self.resident)
        self._whole = None if self.temporary else self.resident
        self.on_host = link.host_zeros(len(self.shard), dtype) if placement.host_optimizer else None
        self._reduction: AsyncHandle | None = None

    def whole(self) -> Tensor:
        if self._whole is None:
            self._whole = self.shard.new_zeros(self._size)
        return self._whole

    def start_reduction(self) -> None:
        """Sum over the ranks that share the master between them or, if it is not sharded, over its copies."""
        whole = self.whole()
        if self.temporary:
            self._whole = None
        if self._shards.size == 1:
            self._reduction = self._copies.all_reduce(whole)
        else:
            self._reduction = self._shards.reduce_scatter(whole, out=self._shards.shard(whole))

    def finish_reduction(self) -> None:
        if self._reduction is not None:
            reduced, self._reduction = self._reduction.wait(), None
            if self.temporary:
                self.shard += reduced

    def start_sum_over_instances(self) -> AsyncHandle:
        """Once a step, after the reductions, so that only shards cross between nodes."""
        return self._copies.all_reduce(self.shard) if self._shards.size > 1 else AsyncHandle(self.shard)

    def start_download(self) -> Transfer:
        assert self.on_host is not None
        return self._link.download(self.shard, self.on_host)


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
        replica_axes = expand_axes(specs[0].replica_axes)
        shard_axes = replica_axes - {"dp_replicate"} if placement.stage else frozenset()
        self.replicas, shards = mpu.group(*replica_axes), mpu.zero_group(*shard_axes)
        self.copies = mpu.zero_group(*replica_axes - shard_axes)  # the replicas that update the same shard
        self.tie = mpu.embedding_group if tied else mpu.group()  # the stages that hold this bucket, cut alike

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

    def local_shards(self, shard: Tensor, *, owned_only: bool = False) -> Iterator[LocalShard]:
        """Name the contents of a tensor that covers the updated range. Padding is left out."""
        wanted = self.owned if owned_only else self.updated
        for slot in self.slots:
            begin, end = max(wanted.start - slot.offset, 0), min(wanted.stop - slot.offset, slot.box.numel)
            position = slot.offset + begin - self.updated.start
            for box in boxes_of_range(slot.box, begin, end):
                yield from strip_padding(slot.spec, box, shard[position : position + box.numel].view(box.shape))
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

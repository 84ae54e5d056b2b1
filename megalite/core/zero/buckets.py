"""A bucket: flat buffers for parameters that are reduced, updated and all-gathered together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megalite.core.comm import AsyncHandle, Group
from megalite.core.comm_sanitizer import poison
from megalite.core.layout import expand_axes
from megalite.core.mpu import MPU
from megalite.core.optimizer.bf16_state import chunk_size, join_main, round_main, split_main
from megalite.core.optimizer.update_rules import ParamGroup
from megalite.core.sharding import Box, LocalShard, ParamSpec, boxes_of_range, round_up, strip_padding
from megalite.core.units import accumulation_dtype
from megalite.core.zero.offload import CopyHandle, OffloadStreams

# Of parameters and shards, in elements. Vector kernels then round an element alike on every rank that holds it.
ALIGNMENT = 128
REMAINDER = "remainder"  # the key of `ParamBuffer.remainders` in `Bucket.state`


class BucketPolicy(NamedTuple):
    zero_stage: int = 0  # shards nothing (0), the optimizer state (1), gradients too (2), weights too (3)
    offload_optimizer: bool = False
    offload_params: bool = False  # only with ZeRO-3 and `offload_optimizer`


def zero_shard_axes(spec: ParamSpec, zero_stage: int) -> frozenset[str]:
    """Return the axes over which ZeRO shards a parameter: those of its replicas, but for HSDP's outer one."""
    return expand_axes(spec.replica_axes) - {"dp_replicate"} if zero_stage else frozenset()


class ParamBuffer:
    """`full` holds the model's weights. `main` is this rank's shard of them in at least fp32, which is updated.

    Between them lie `_model_shard` (cast from `main`) and `_device_shard` (the all-gather's input):

        main --cast--> _model_shard --upload--> _device_shard --all-gather--> full

    Each is the same memory as its neighbour unless a step is needed: the cast in 16 bits, the upload with offload.

    With `remainders`, which hold the master weights' low 16 bits, `main` is the bf16 `_model_shard` itself.
    """

    def __init__(
        self,
        size: int,
        dtype: torch.dtype,
        shard_group: Group,
        policy: BucketPolicy,
        streams: OffloadStreams,
        precision_aware: bool,
    ) -> None:
        self._shard_group = shard_group
        self._streams = streams
        self._offload_params = policy.offload_params
        self.reshard_after_use = policy.zero_stage == 3 and (shard_group.size > 1 or policy.offload_params)
        self.full = torch.zeros(size, dtype=dtype, device=shard_group.device)

        # The all-gather's input. It needs memory of its own if `full` is freed and there is no copy on the host.
        self._device_shard = shard_group.shard(self.full)
        if self.reshard_after_use and not policy.offload_params:
            self._device_shard = self._device_shard.clone()
        # The shard in the model's dtype, on the same device as `main`.
        self._model_shard = self._device_shard
        if policy.offload_optimizer:
            self._model_shard = streams.host_zeros(size // shard_group.size, dtype)
        self._precision_aware = precision_aware and dtype == torch.bfloat16
        self.remainders: Tensor | None = None
        if self._precision_aware and not policy.offload_optimizer:  # they would about double the time of a CPU's update
            self.main = self._model_shard
            self.remainders = torch.zeros_like(self.main, dtype=torch.int16)
        else:
            self.main = self._model_shard.to(accumulation_dtype(dtype))  # in fp32 and fp64, the very same tensor

        self._gather_started = True  # then `full` has the latest weights after `wait_all_gather`
        self._upload = CopyHandle()
        self._all_gather: AsyncHandle | None = None

    def synchronize(self) -> None:
        """Wait until nothing in flight reads or writes the memory of `main`."""
        self.wait_all_gather()
        self._upload.synchronize()

    def copy_main_to_model(self) -> None:
        """Take up a change of `main`. The other ranks see it after the next all-gather."""
        self.synchronize()
        self.reshard()
        if self._model_shard is not self.main:
            self._cast_main()
        if self._model_shard is not self._device_shard and not self._offload_params:
            self._upload = self._streams.upload(self._model_shard, self._device_shard)
        self._gather_started = False

    def _cast_main(self) -> None:
        if not self._precision_aware:
            self._model_shard.copy_(self.main)
            return
        # Offloaded weights are rounded like those with remainders, so that offload does not change them.
        size = chunk_size(self.main.device)
        for main, weight in zip(self.main.split(size), self._model_shard.split(size), strict=True):
            round_main(main, weight)

    def start_all_gather(self) -> None:
        if self._gather_started:
            return
        if self.reshard_after_use:
            self.full.untyped_storage().resize_(self.full.nbytes)
        if self._offload_params:
            self._upload = self._streams.upload(self._model_shard, self._device_shard)
        with self._upload.ordering_collectives():
            self._all_gather = self._shard_group.all_gather(self._device_shard, out=self.full)
        self._gather_started = True

    def wait_all_gather(self) -> None:
        if self._all_gather is not None:
            self._upload.wait()
            self._all_gather.wait()
            self._all_gather = None

    def reshard(self) -> None:
        """Under ZeRO-3, free the storage of `full`. Autograd keeps views of it, and finds them refilled in backward."""
        if not (self.reshard_after_use and self._gather_started):
            return
        self.wait_all_gather()
        if self._shard_group.sanitizer is not None:
            poison(self.full)
        else:
            self.full.untyped_storage().resize_(0)
        self._gather_started = False


class GradBuffer:
    """Layers accumulate into `main_grad()`. After the reduction, `shard` is the gradient of `ParamBuffer.main`."""

    def __init__(
        self,
        size: int,
        dtype: torch.dtype,
        shard_group: Group,
        shard_replicas: Group,
        policy: BucketPolicy,
        streams: OffloadStreams,
    ) -> None:
        self._size = size
        self._shard_group = shard_group
        self._shard_replicas = shard_replicas
        self._streams = streams
        # ZeRO-2 keeps only a shard. The full gradient exists for one microbatch, and is then reduce-scattered.
        self.reduce_each_microbatch = policy.zero_stage >= 2 and shard_group.size > 1
        self._main_grad: Tensor | None = None
        if self.reduce_each_microbatch:
            self.resident = torch.zeros(size // shard_group.size, dtype=dtype, device=shard_group.device)
            self.shard = self.resident
        else:
            self.resident = torch.zeros(size, dtype=dtype, device=shard_group.device)
            self.shard = shard_group.shard(self.resident)
            self._main_grad = self.resident
        self.host_shard = streams.host_zeros(len(self.shard), dtype) if policy.offload_optimizer else None
        self._reduction: AsyncHandle | None = None

    @property
    def for_update(self) -> Tensor:
        """`shard`, on the device of the master weights. With offload, that is the copy that `start_download` makes."""
        return self.shard if self.host_shard is None else self.host_shard

    def main_grad(self) -> Tensor:
        if self._main_grad is None:
            self._main_grad = self.shard.new_zeros(self._size)
        return self._main_grad

    def start_reduction(self) -> None:
        """Reduce-scatter the gradient, or all-reduce it if the bucket is not sharded."""
        main_grad = self.main_grad()
        if self.reduce_each_microbatch:
            self._main_grad = None
        if self._shard_group.size == 1:
            self._reduction = self._shard_replicas.all_reduce(main_grad)
        else:
            self._reduction = self._shard_group.reduce_scatter(main_grad, out=self._shard_group.shard(main_grad))

    def wait_reduction(self) -> None:
        if self._reduction is None:
            return
        reduced = self._reduction.wait()
        self._reduction = None
        if self.reduce_each_microbatch:
            self.shard += reduced

    def start_hsdp_all_reduce(self) -> AsyncHandle:
        """Sum the shard over "dp_replicate". This comes once a step, so that only shards cross between nodes."""
        if self._shard_group.size == 1:
            return AsyncHandle(self.shard)
        return self._shard_replicas.all_reduce(self.shard)

    def start_download(self) -> CopyHandle:
        assert self.host_shard is not None
        return self._streams.download(self.shard, self.host_shard)

    def start_upload(self) -> CopyHandle:
        assert self.host_shard is not None
        return self._streams.upload(self.host_shard, self.shard)


@dataclass(frozen=True)
class BucketEntry:
    """A parameter's range in a bucket."""

    spec: ParamSpec
    box: Box  # this rank's TP or EP shard of it
    offset: int
    unpadded_index: tuple[slice, ...] | None  # within that shard; None if it has no padding

    @property
    def end(self) -> int:
        """Where the next entry may start."""
        return self.offset + round_up(self.box.numel, ALIGNMENT)

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.box.numel].view(self.box.shape)


class Bucket:
    """Parameters of one kind, with the same replicas and the same parameter group. Padding is zero and stays zero.

    A rank *updates* its shard, which `state` covers; without ZeRO that is everything. Ranks that update the same shard
    each *own* a different part of it, which they count in norms and write to checkpoints.
    """

    def __init__(
        self,
        specs: Sequence[ParamSpec],
        mpu: MPU,
        *,
        param_dtype: torch.dtype,
        grad_dtype: torch.dtype,
        policy: BucketPolicy,
        param_group: ParamGroup,
        streams: OffloadStreams,
        tied: bool = False,  # whether the first and the last pipeline stage both hold it
    ) -> None:
        self.policy = policy
        self.param_group = param_group
        self.is_matrix = specs[0].is_matrix
        replica_axes = expand_axes(specs[0].replica_axes)
        shard_axes = zero_shard_axes(specs[0], policy.zero_stage)
        shard_group = mpu.zero_group(*shard_axes)
        self._layout = mpu.layout
        self._shard_axes = shard_axes
        self._shard_replica_axes = replica_axes - shard_axes
        self.replicas = mpu.group(*replica_axes)
        self.shard_replicas = mpu.zero_group(*self._shard_replica_axes)  # the replicas that update the same shard
        self.tied_group = mpu.embedding_group if tied else mpu.group()

        self.entries: list[BucketEntry] = []
        offset = 0
        for spec in specs:
            self.entries.append(BucketEntry(spec, spec.local_box(mpu), offset, spec.unpadded_index(mpu)))
            offset = self.entries[-1].end
        size = round_up(offset, ALIGNMENT * self.replicas.size)
        self._size = size
        self.shard_range = self._shard_range_of(mpu.rank)
        self.owned_range = self.owned_range_of(mpu.rank)
        if self.tied_group.index > 0:  # the first stage owns a tied weight
            self.owned_range = self.owned_range[:0]

        self.params = ParamBuffer(size, param_dtype, shard_group, policy, streams, param_group.precision_aware)
        self.parameters = {entry.spec: _as_parameter(entry.view(self.params.full)) for entry in self.entries}
        self.params.reshard()
        if param_group.frozen:
            self.grads = GradBuffer(0, grad_dtype, mpu.group(), mpu.group(), BucketPolicy(), streams)
        else:
            self.grads = GradBuffer(size, grad_dtype, shard_group, self.shard_replicas, policy, streams)
        self.state = {"weight": self.params.main}
        if self.params.remainders is not None:
            self.state[REMAINDER] = self.params.remainders
        for name in param_group.rule.states:
            dtype = torch.bfloat16 if name in param_group.bf16_states else accumulation_dtype(param_dtype)
            self.state[name] = torch.zeros_like(self.params.main, dtype=dtype)

    @property
    def name(self) -> str:
        """The same on every rank that holds the bucket."""
        return self.entries[0].spec.name

    @property
    def has_16_bit_state(self) -> bool:
        return any(flat.itemsize == 2 for flat in self.state.values())

    def owned_range_of(self, rank: int) -> range:
        """Return what a rank of this stage owns of its own bucket, if the weight is not tied to an earlier stage."""
        return self._part_of(self._shard_range_of(rank), rank, self._shard_replica_axes)

    def _shard_range_of(self, rank: int) -> range:
        return self._part_of(range(self._size), rank, self._shard_axes)

    def _part_of(self, full: range, rank: int, axes: frozenset[str]) -> range:
        length = len(full) // self._layout.size(axes)
        index = self._layout.index(rank, axes)
        return full[index * length : (index + 1) * length]

    def owned_part(self, shard: Tensor) -> Tensor:
        start = self.owned_range.start - self.shard_range.start
        return shard[start : start + len(self.owned_range)]

    def local_shards(self, shard: Tensor, *, owned_only: bool = False) -> Iterator[LocalShard]:
        """Split a flat tensor that covers `shard_range` into boxes of the parameters, without the padding."""
        wanted = self.owned_range if owned_only else self.shard_range
        for entry in self.entries:
            begin = max(wanted.start - entry.offset, 0)
            end = min(wanted.stop - entry.offset, entry.box.numel)
            position = entry.offset + begin - self.shard_range.start
            for box in boxes_of_range(entry.box, begin, end):
                yield from strip_padding(entry.spec, box, shard[position : position + box.numel].view(box.shape))
                position += box.numel

    def joined_weights(self, *, owned_only: bool) -> Iterator[LocalShard]:
        """Yield master weights that have remainders as small fp32 copies, and store those that the caller changed."""
        weights = self.local_shards(self.state["weight"], owned_only=owned_only)
        remainders = self.local_shards(self.state[REMAINDER], owned_only=owned_only)
        size = chunk_size(self.params.main.device)
        for weight, remainder in zip(weights, remainders, strict=True):
            for begin in range(0, weight.box.numel, size):
                for box in boxes_of_range(weight.box, begin, min(begin + size, weight.box.numel)):
                    index = box.within(weight.box)
                    main = join_main(weight.values[index], remainder.values[index])
                    version = main._version
                    yield LocalShard(weight.spec, box, main)
                    if main._version != version:
                        split_main(main, weight.values[index], remainder.values[index])


def sum_of_squares(x: Tensor) -> Tensor:
    """Return it in fp64. Short rows come first: a single fp32 sum of millions of terms loses digits on a CPU."""
    if x.dim() <= 1 and x.numel() % ALIGNMENT == 0:
        x = x.view(len(x) // ALIGNMENT, ALIGNMENT)
    return torch.linalg.vector_norm(x, dim=-1, dtype=accumulation_dtype(x.dtype)).double().square().sum()


def _as_parameter(view: Tensor) -> nn.Parameter:
    # `Parameter(view)` would share the bucket's version counter, and an all-gather into it would break backward.
    parameter = nn.Parameter(view.new_empty(0))
    parameter.data = view
    return parameter

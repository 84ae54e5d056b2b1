"""What a rank's weights, gradients and optimizer state take: the trainer's own buckets, built on meta tensors."""

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from megalite.config.job import Config
from megalite.core.optimizer.update_rules import NOT_TRAINED, param_group
from megalite.core.sharding import ParamSpec
from megalite.core.zero.buckets import Bucket, BucketPolicy
from megalite.core.zero.store import BucketInfo, bucket_contents, choose_policies, main_grad_dtype
from megalite.planner.cluster import HOST_MEMORY_RATE
from megalite.planner.probe import Cost
from megalite.planner.stand_ins import META, MeteredMPU


class Transfer(NamedTuple):
    seconds: float = 0
    sent: float = 0


class BucketCost(NamedTuple):
    """Bytes that stay, bytes that a unit holds for a while, and what moving them takes."""

    weights: int
    gradients: int
    optimizer: int
    host: int
    gathered: int  # if not 0, `gather` comes with each use, and otherwise once a step
    unreduced: int  # likewise for `reduction`, with each microbatch
    gather: Transfer
    reduction: Transfer
    across_instances: Transfer
    unreduced_seconds: float  # to zero the whole gradient, and to add its reduced part
    update: float
    tied_gradients: int  # summed with the other end of the pipeline


class Held(NamedTuple):
    """By one pipeline rank. A bucket that units share is in the list of each."""

    buckets: list[BucketCost]
    of_unit: list[tuple[BucketCost, ...]]


class Buckets:
    """For one layout of a stage's ranks. Each unit's vectors count as a bucket, though the trainer joins them."""

    def __init__(self, mpu: MeteredMPU, config: Config) -> None:
        self.mpu = mpu
        self._param_group_of = partial(param_group, config.optimizer)
        dtype = getattr(torch, config.compute.precision)
        self._dtypes = dtype, main_grad_dtype(dtype, config.parallel)
        self._contents: dict[Cost, list[tuple[list[ParamSpec], int]]] = {}
        self._costs: dict[object, BucketCost] = {}

    def held(self, units: Sequence[Cost], shared: Counter[ParamSpec], config: Config) -> Held:
        """`shared` has the parameters of several units, with the number of those."""
        users = Counter(spec for unit in units for spec in unit.specs if spec in shared)
        found: dict[object, tuple[list[ParamSpec], BucketInfo]] = {}
        keys: list[list[object]] = []
        for index, unit in enumerate(units):
            keys.append([])
            for specs, size in self._contents_of(unit, shared):
                keys[-1].append(key := specs[0] if specs[0] in shared else (index, specs[0]))
                found[key] = (
                    specs,
                    BucketInfo(size, specs[0].is_large, users.get(specs[0], 0) < shared.get(specs[0], 0)),
                )
        placements = choose_policies([candidate for _, candidate in found.values()], config.parallel)
        costs = {
            key: self._cost(specs, placement, candidate.tied)
            for (key, (specs, candidate)), placement in zip(found.items(), placements, strict=True)
        }
        return Held(list(costs.values()), [tuple(costs[key] for key in own) for own in keys])

    def _contents_of(self, unit: Cost, shared: Counter[ParamSpec]) -> list[tuple[list[ParamSpec], int]]:
        if unit not in self._contents:
            contents = bucket_contents({unit.unit: list(unit.specs)}, set(shared), self.mpu, self._param_group_of)
            self._contents[unit] = [(own, sum(spec.local_box(self.mpu).numel for spec in own)) for own in contents]
        return self._contents[unit]

    def _cost(self, specs: list[ParamSpec], placement: BucketPolicy, tied: bool) -> BucketCost:
        if (key := (specs[0].name, placement, tied)) not in self._costs:
            with self.mpu.meter:
                self._costs[key] = self._build(specs, placement, tied)
        return self._costs[key]

    def _build(self, specs: list[ParamSpec], placement: BucketPolicy, tied: bool) -> BucketCost:
        link, cluster = _Host(), self.mpu.meter.cluster
        bucket = Bucket(
            specs,
            self.mpu,
            param_dtype=self._dtypes[0],
            grad_dtype=self._dtypes[1],
            policy=placement,
            param_group=NOT_TRAINED,
            streams=cast(Any, link),
        )
        moments = len(self._param_group_of(specs[0]).rule.states)
        master, whole, shard = bucket.params.main, bucket.params.full, bucket.grads.shard
        weights, gradients = (_storages(buffer) for buffer in (bucket.params, bucket.grads))
        own_master = master.dtype != whole.dtype or placement.offload_optimizer
        state = (moments + own_master) * master.nbytes
        weights -= {master.untyped_storage()} if own_master else set()
        on_host = set(link.storages) - {master.untyped_storage()}
        shards = bucket.replicas.ranks[: whole.numel() // len(master)]  # instances are the outer axis

        def transfer(kind: str, ranks: Sequence[int], size: int) -> Transfer:
            return Transfer(*cluster.collective(kind, ranks, size)) if len(ranks) > 1 else Transfer()

        gather, gradient_bytes = transfer("all-gather", shards, whole.nbytes), whole.numel() * shard.itemsize
        over_copies = transfer("all-reduce", bucket.shard_replicas.ranks, shard.nbytes)
        # An update reads and writes the state, reads the gradient and writes the weight; the norm and zeroing add two.
        moved = 2 * (moments + 1) * master.nbytes + 3 * shard.nbytes + len(master) * whole.itemsize
        update = cluster.kernel(moved) + cluster.kernel(bucket.grads.resident.nbytes)
        if placement.offload_optimizer:
            update = max(moved * cluster.node / HOST_MEMORY_RATE, shard.nbytes / cluster.host_rate)
        if placement.offload_params:
            gather = Transfer(gather.seconds + len(master) * whole.itemsize / cluster.host_rate, gather.sent)
        return BucketCost(
            weights=sum(storage.nbytes() for storage in weights - on_host),
            gradients=sum(storage.nbytes() for storage in gradients - on_host),
            optimizer=0 if placement.offload_optimizer else state,
            host=sum(storage.nbytes() for storage in on_host) + state * placement.offload_optimizer,
            gathered=whole.nbytes * bucket.params.reshard_after_use,
            unreduced=gradient_bytes * bucket.grads.reduce_each_microbatch,
            gather=gather,
            reduction=transfer("reduce-scatter", shards, gradient_bytes) if len(shards) > 1 else over_copies,
            across_instances=over_copies if len(shards) > 1 else Transfer(),
            unreduced_seconds=cluster.kernel(gradient_bytes + 3 * shard.nbytes),
            update=update,
            tied_gradients=shard.nbytes * tied,
        )


class _Host:
    """In place of `OffloadStreams`."""

    def __init__(self) -> None:
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def host_zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        zeros = torch.empty(size, dtype=dtype, device=META)
        self.storages.add(zeros.untyped_storage())
        return zeros


def _storages(buffer: object) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in vars(buffer).values() if isinstance(x, Tensor)}

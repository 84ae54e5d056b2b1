"""Checks that weights are finite and that all replicas have the same bits, like Megatron's parameter hash check."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.rng import hash64
from megalite.core.zero.buckets import ALIGNMENT, Bucket

_ROWS_AT_ONCE = 2**16  # bounds the temporary int64 copy


def first_bad_weight(buckets: Sequence[Bucket], world: Group) -> str | None:
    """Describe the first weight that has drifted or is not finite. All ranks get the same answer."""
    for bucket in buckets:
        bucket.params.synchronize()
    in_order = sorted(buckets, key=lambda bucket: bucket.name)  # one order on both tied stages
    problems = [problem for bucket in in_order for problem in _problems(bucket, world)]
    first_of_each_rank = world.gather_json(problems[0] if problems else None)
    return next(filter(None, first_of_each_rank), None)


def _problems(bucket: Bucket, world: Group) -> Iterator[str]:
    for shard in bucket.local_shards(bucket.params.main):
        if not torch.stack(shard.values.aminmax()).isfinite().all():  # one pass, and no temporary
            yield f"{shard.spec.name} is not finite on rank {world.index}"
    for state, flat in bucket.state.items():
        yield from _differences(bucket, state, flat, bucket.shard_range.start, bucket.shard_replicas)
    if not bucket.params.reshard_after_use:
        bucket.params.start_all_gather()
        bucket.params.wait_all_gather()
        yield from _differences(bucket, "weight", bucket.params.full, 0, bucket.replicas)


def _differences(bucket: Bucket, state: str, flat: Tensor, start: int, replicas: Group) -> Iterator[str]:
    """`flat` holds the bucket's elements from `start` on."""
    groups = [group for group in (replicas, bucket.tied_group) if group.size > 1]
    if not groups:
        return
    parts = (flat[max(entry.offset - start, 0) : max(entry.end - start, 0)] for entry in bucket.entries)
    hashes = torch.stack([_hash(part) for part in parts]).to(replicas.device)
    for group in groups:
        all_hashes = group.all_gather(hashes[None]).wait()  # [ranks, entries]
        mismatches = (all_hashes != all_hashes[0]).nonzero().tolist()
        if mismatches:
            member, index = mismatches[0]
            name = bucket.entries[index].spec.name
            subject = name if state == "weight" else f"{name} ({state})"
            yield f"the copies of {subject} on ranks {group.ranks[0]} and {group.ranks[member]} differ"


def _hash(flat: Tensor) -> Tensor:
    """Sum each row's bit patterns, times an odd number that depends on the row. Any single change shows."""
    bits = flat.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[flat.dtype.itemsize])
    rows = bits.view(len(flat) // ALIGNMENT, ALIGNMENT)
    sums = torch.cat([part.sum(1) for part in rows.split(_ROWS_AT_ONCE)])
    return (sums * (hash64(0, torch.arange(len(sums), device=flat.device)) | 1)).sum()

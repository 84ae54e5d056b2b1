"""Finds each parameter in the distributed optimizer's flat buffers, whose order Megatron does not store."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.checkpoint.megatron.lazy import Lazy, unflattened
from megalite.checkpoint.megatron.parameters import Parameter
from megalite.core.sharding import Box

ALIGNMENT = 64
MASTER = "param"

Buffer = list[dict[str, Lazy]]  # its buckets, each by state
Shards = dict[str, dict[str, Lazy]]  # by name, then by state


@dataclass(frozen=True)
class Packing:
    """One way in which a chunk of the model may have been laid out."""

    parameters: list[Parameter]  # as registered; the buffer runs the other way
    alignment: int = ALIGNMENT
    # Where buckets are stored end to end, the alignment starts anew with each. One ends at this size, or after these.
    bucket_size: float = math.inf
    alone: tuple[str, ...] = ()


class _Place(NamedTuple):
    bucket: int
    start: int
    end: int


def decode(buffer: Buffer, weights: Mapping[str, Lazy], packings: Iterable[Packing]) -> Shards:
    """By the first packing that puts the end of every one of a rank's `weights` where its master's is."""
    for packing in packings:
        places = _places(buffer, packing)
        shards = _unpack(buffer, packing, places) if places else None
        if shards and all(rounds_to(_tail(shards[name][MASTER]), _tail(weights[name])) for name in shards):
            return shards
    raise ValueError("no known order of its flat buffers agrees with the weights")


def decode_by_sizes(
    buffer: Buffer, packings: Iterable[Packing], chunk_starts: Sequence[Collection[int]] = ()
) -> Shards:
    """For remainders, which agree with any weight. The packings that fill the buffer exactly must all be alike.

    `chunk_starts` has the offsets of the chunks in which `torch_dist` stores each bucket. Each parameter begins one.
    """
    fitting = {}
    for packing in packings:
        places = _places(buffer, packing)
        if places and _fills(buffer, places) and _begin_chunks(places, chunk_starts):
            names = [parameter.name for parameter in packing.parameters]
            fitting[*names, *places] = _unpack(buffer, packing, places)
    if len(fitting) != 1:
        raise ValueError(
            "with --use-precision-aware-optimizer only sizes can tell the order of its flat buffers, "
            f"and they fit {len(fitting)} known orders"
        )
    (shards,) = fitting.values()
    return shards


def rounds_to(master: Tensor, weight: Tensor) -> bool:
    return master.is_floating_point() and torch.equal(master.to(weight.dtype), weight)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def split_states(parameter: Parameter, states: Mapping[str, Lazy]) -> Shards:
    shards: Shards = {}
    for state, stored in states.items():
        for name, shard in parameter.split(stored).items():
            shards.setdefault(name, {})[state] = shard
    return shards


def _places(buffer: Buffer, packing: Packing) -> list[_Place] | None:
    """Of the parameters, last first. None if they need more buckets than there are, or fewer."""
    lengths = [bucket[MASTER].shape[0] for bucket in buffer]
    places = []
    bucket, origin, offset = 0, 0, 0
    for parameter in reversed(packing.parameters):
        size = math.prod(parameter.shape)
        offset = origin + aligned(offset - origin, packing.alignment)
        if offset + size > lengths[bucket]:
            bucket, origin, offset = bucket + 1, 0, 0
            if bucket == len(buffer) or size > lengths[bucket]:
                return None
        places.append(_Place(bucket, offset, offset + size))
        offset += size
        if parameter.name in packing.alone or offset - origin >= packing.bucket_size:
            origin = offset
    return places if bucket == len(buffer) - 1 else None


def _unpack(buffer: Buffer, packing: Packing, places: Sequence[_Place]) -> Shards:
    shards: Shards = {}
    for parameter, place in zip(reversed(packing.parameters), places, strict=True):
        bucket = buffer[place.bucket]
        states = {state: unflattened(flat, place.start, parameter.shape) for state, flat in bucket.items()}
        shards |= split_states(parameter, states)
    return shards


def _fills(buffer: Buffer, places: Sequence[_Place]) -> bool:
    """The bucket before a tied embedding's may end with padding. The last bucket never does."""
    ends = {place.bucket: place.end for place in places}
    slack = [bucket[MASTER].shape[0] - ends.get(number, 0) for number, bucket in enumerate(buffer)]
    return max(slack) < ALIGNMENT and slack[-1] == 0


def _begin_chunks(places: Sequence[_Place], chunk_starts: Sequence[Collection[int]]) -> bool:
    """A bucket that was stored as one chunk tells nothing."""
    chunked = {number: starts for number, starts in enumerate(chunk_starts) if len(starts) > 1}
    return all(place.start in chunked[place.bucket] for place in places if place.bucket in chunked)


def _tail(tensor: Lazy) -> Tensor:
    shape = (1,) * (len(tensor.shape) - 1) + (min(ALIGNMENT, tensor.shape[-1] // 2 or 1),)
    return tensor.read(Box(tuple(size - kept for size, kept in zip(tensor.shape, shape, strict=True)), shape))

"""Counter-based randomness for initial weights and dropout: value = hash(seed, name, global index).

No generator state exists, so every layout, a recomputation and a resumed run draw the same values.
Integer arithmetic wraps around. The constants are those of SplitMix64 and of MurmurHash3's finaliser.
"""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.core.sharding import Box, LocalShard, boxes_of_range

_CPU_INIT_CHUNK = 2**18  # elements drawn at a time, so that the temporaries stay in cache
_GPU_INIT_CHUNK = 2**24


def name_key(*parts: object) -> int:
    """Return a signed 64-bit key. Python's own `hash` differs from process to process."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _shift_right(x: Tensor, count: int) -> Tensor:
    """Shift logically; `>>` extends the sign."""
    return (x >> count) & ((1 << (8 * x.dtype.itemsize - count)) - 1)


def hash64(key: int, index: Tensor) -> Tensor:
    x = index * (0x9E3779B97F4A7C15 - 2**64) + key
    x = (x ^ _shift_right(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift_right(x, 31)


def mix32(x: Tensor) -> Tensor:
    """A bijection of int32. Dropout uses 32 bits, which GPUs and vector units multiply natively."""
    x = (x ^ _shift_right(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift_right(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift_right(x, 16)


def init_shard(shard: LocalShard, seed: int) -> None:
    """Fill a shard with its initial values, which are rounded to fp32 in every precision."""
    spec = shard.spec
    if spec.values is not None:
        shard.values.copy_(spec.values[shard.box.within(spec.box)])
        return
    if spec.std == 0:
        shard.values.fill_(spec.mean)
        return
    key = name_key(seed, spec.name)
    chunk = _CPU_INIT_CHUNK if shard.values.is_cpu else _GPU_INIT_CHUNK
    for begin in range(0, shard.box.numel, chunk):
        for box in boxes_of_range(shard.box, begin, min(begin + chunk, shard.box.numel)):
            bits = hash64(key, _flat_indices(box, spec.shape, shard.values.device))
            uniform = (_shift_right(bits, 12).double() + 0.5) / 2**52  # never 0 or 1
            normal = spec.mean + spec.std * torch.special.ndtri(uniform)
            shard.values[box.within(shard.box)] = normal.float()


def _flat_indices(box: Box, full_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the row-major index in the full tensor of each element of a box."""
    index = torch.zeros((), dtype=torch.int64, device=device)
    for start, size, full_size in zip(box.start, box.shape, full_shape, strict=True):
        index = index.unsqueeze(-1) * full_size + torch.arange(start, start + size, device=device)
    return index


def token_keys(seed: int, first_token: int, count: int, device: torch.device) -> Tensor:
    """Return an int32 key for each of `count` tokens, numbered through the whole run."""
    return _keys32(name_key(seed, "tokens"), torch.arange(first_token, first_token + count, device=device))


def _keys32(key: int, index: Tensor) -> Tensor:
    return (hash64(key, index) >> 32).int()


class DropoutMask(NamedTuple):
    """A dropout mask that a kernel evaluates as it goes. Its shape is that of the three int32 keys, broadcast."""

    tokens: Tensor
    heads: Tensor  # of the dropout layer's name and each head
    columns: Tensor
    threshold: int  # hashes below this are dropped

    def kept(self) -> Tensor:
        return mix32(mix32(self.tokens ^ self.heads) ^ self.columns) >= self.threshold


class DropoutMasks:
    """The masks of one dropout layer. For each token, this rank has these `columns` of these `heads`."""

    def __init__(
        self, name: str, probability: float, columns: range, device: torch.device, heads: range = range(1)
    ) -> None:
        self.name = name
        self.probability = probability
        self.heads = heads
        self.scale = 1 / (1 - probability)
        if probability:  # every rank builds every layer, so this is much of start-up
            self._head_keys = _keys32(name_key(name), torch.arange(heads.start, heads.stop, device=device))
            self._column_keys = mix32(torch.arange(columns.start, columns.stop, dtype=torch.int32, device=device))

    def mask(self, tokens: Tensor | None) -> DropoutMask | None:
        """Return the mask for these token keys, or None if nothing is dropped. Evaluation has no token keys."""
        if tokens is None or self.probability == 0:
            return None
        threshold = math.floor(self.probability * 2**32) - 2**31
        return DropoutMask(tokens.unsqueeze(-1), self._head_keys, self._column_keys, threshold)

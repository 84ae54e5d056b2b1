"""Randomness as a function of position: value = hash(seed, name, index in the whole tensor or run).

No generator state exists, so every layout, a recomputation and a resumed run draw the same values.
Integer arithmetic wraps around. The constants are those of SplitMix64 and of MurmurHash3's finaliser.
"""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.core.sharding import LocalShard, boxes_of_range

_INIT_CHUNK = 2**18  # elements drawn at a time on a CPU, so that the temporaries stay in cache
_GPU_INIT_CHUNK = 2**24


def name_key(*parts: object) -> int:
    """A signed 64-bit key. Python's own `hash` differs from process to process."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _shift_right(x: Tensor, count: int) -> Tensor:
    """A logical shift; `>>` extends the sign."""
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


def initialize(piece: LocalShard, seed: int) -> None:
    """Fill a piece with its initial values, which are rounded to fp32 in every precision."""
    spec, device = piece.spec, piece.values.device
    if spec.values is not None:
        piece.values.copy_(spec.values[piece.box.within(spec.box)])
        return
    if spec.std == 0:
        piece.values.fill_(spec.mean)
        return
    key = name_key(seed, spec.name)
    chunk = _INIT_CHUNK if device.type == "cpu" else _GPU_INIT_CHUNK
    for begin in range(0, piece.box.numel, chunk):
        for box in boxes_of_range(piece.box, begin, min(begin + chunk, piece.box.numel)):
            index = torch.zeros((), dtype=torch.int64, device=device)
            for start, size, whole in zip(box.start, box.shape, spec.shape, strict=True):
                index = index.unsqueeze(-1) * whole + torch.arange(start, start + size, device=device)
            uniform = (_shift_right(hash64(key, index), 12).double() + 0.5) / 2**52  # never 0 or 1
            piece.values[box.within(piece.box)] = (spec.mean + spec.std * torch.special.ndtri(uniform)).float()


def token_keys(seed: int, first_token: int, count: int, device: torch.device) -> Tensor:
    """An int32 key for each of `count` tokens, numbered through the whole run."""
    return _keys(name_key(seed, "tokens"), torch.arange(first_token, first_token + count, device=device))


def _keys(key: int, index: Tensor) -> Tensor:
    return (hash64(key, index) >> 32).int()


class DropoutMask(NamedTuple):
    """A mask in unevaluated form. Its shape is that of the three int32 keys, broadcast."""

    tokens: Tensor
    site: Tensor
    columns: Tensor
    threshold: int  # hashes below this are dropped

    def kept(self) -> Tensor:
        return mix32(mix32(self.tokens ^ self.site) ^ self.columns) >= self.threshold


class DropoutSite:
    """A place that drops activations. For each token, this rank has these `columns` of these `heads`."""

    def __init__(
        self, name: str, probability: float, columns: range, device: torch.device, heads: range = range(1)
    ) -> None:
        self.name, self.probability, self.heads = name, probability, heads
        self.scale = 1 / (1 - probability)
        if probability:  # every rank builds every layer, so this is much of start-up
            self._keys = _keys(name_key(name), torch.arange(heads.start, heads.stop, device=device))
            self._columns = mix32(torch.arange(columns.start, columns.stop, dtype=torch.int32, device=device))

    def mask(self, tokens: Tensor | None) -> DropoutMask | None:
        """The mask for these token keys, or None if nothing is dropped. Evaluation has no token keys."""
        if tokens is None or self.probability == 0:
            return None
        threshold = math.floor(self.probability * 2**32) - 2**31
        return DropoutMask(tokens.unsqueeze(-1), self._keys, self._columns, threshold)

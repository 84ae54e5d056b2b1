"""A checkpoint's safetensors files.

They are written here, not by the library, so that a full disk is an `OSError`, nothing is copied, and the slow calls
leave the GIL to training. They are read here because the library maps a file, where an I/O error is a SIGBUS, and
reports any failure to open one as a missing file.
"""

import json
import os
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.checkpoint.index import Row
from megalite.core.sharding import Box
from megalite.fs import retrying

_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_DTYPE_NAMED = {name: dtype for dtype, name in _DTYPES.items()}
_LONGEST_HEADER = 10**8  # safetensors' own limit


class Part(NamedTuple):
    name: str
    box: Box
    values: list[Tensor]  # one for each state


class Receipt(NamedTuple):
    """What the manifest and the index need to know of a file."""

    file: str
    size: int
    header_checksum: int
    rows: list[tuple[str, Row]]  # with each one's tensor


def write_shard(path: Path, states: Sequence[str], parts: Sequence[Part]) -> Receipt:
    """Write and sync. Tensors on a device come to the host one at a time."""
    # Each attempt writes from the start, since a failed write or fsync may have dropped earlier pages.
    return retrying(lambda: _write_shard(path, states, parts), path)


def _write_shard(path: Path, states: Sequence[str], parts: Sequence[Part]) -> Receipt:
    entries, end = {}, 0
    for name, box, values in parts:
        for state, tensor in zip(states, values, strict=True):
            span = [end, end := end + tensor.nbytes]
            entry = {"dtype": _DTYPES[tensor.dtype], "shape": box.shape, "data_offsets": span}
            entries[tensor_key(state, name, box)] = entry
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header, rows = len(text).to_bytes(8, "little") + text, list[tuple[str, Row]]()
    with path.open("wb") as file:
        file.write(header)
        for name, box, values in parts:
            checksums = []
            for content in map(raw_bytes, values):
                checksums.append(zlib.crc32(content))
                file.write(content)
            rows.append((name, [box.start, box.shape, path.name, checksums]))
        file.flush()
        os.fsync(file.fileno())
    return Receipt(path.name, len(header) + end, zlib.crc32(header), rows)


def check_header(path: Path, size: int, checksum: int) -> None:
    with path.open("rb") as file:
        if (actual := os.fstat(file.fileno()).st_size) != size:
            raise ValueError(f"it has {actual:,} bytes, and manifest.json says {size:,}")
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if length > min(size, _LONGEST_HEADER) or zlib.crc32(prefix + file.read(length)) != checksum:
            raise ValueError("its header does not match its checksum")


class ShardReader:
    """An open file. What does not fit the format raises `ValueError`, `LookupError` or `TypeError`."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._size = os.fstat(self._file.fileno()).st_size
        length = int.from_bytes(self._file.read(8), "little")
        if length > min(self._size, _LONGEST_HEADER):
            raise ValueError("its header is longer than the file")
        self._entries = json.loads(self._file.read(length))
        self._data_start = 8 + length

    def read(self, state: str, name: str, box: Box) -> Tensor:
        entry = self._entries[tensor_key(state, name, box)]
        dtype = _DTYPE_NAMED[entry["dtype"]]
        start = self._data_start + entry["data_offsets"][0]
        end = start + box.numel * dtype.itemsize
        # Before anything is allocated, so that the size is one that the file really has.
        if tuple(entry["shape"]) != box.shape or not self._data_start <= start <= end <= self._size:
            raise ValueError(f"the {state} of {name} is not where its header says")
        values = torch.empty(box.shape, dtype=dtype, device="cpu")
        self._file.seek(start)
        if self._file.readinto(raw_bytes(values)) != values.nbytes:
            raise ValueError("it is truncated")
        return values


def tensor_key(state: str, name: str, box: Box) -> str:
    return f"{state}/{name}@{','.join(map(str, box.start))}"


def raw_bytes(values: Tensor) -> memoryview:
    return values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data

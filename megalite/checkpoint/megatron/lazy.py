"""Tensors that stay on disk until a box of them is read, and a `torch.load` that returns them and runs no code.

`torch.load(mmap=True)` cannot replace `lazy_load`. It verifies no checksum of a tensor. And it maps only whole zip
files, so a rank would read all of a chunk in a .distcp file, or all of a file from before torch 1.6, for its one shard.
"""

import io
import math
import mmap
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from megalite.core.sharding import Box
from megalite.errors import UserError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor on disk. Making a view of it reads nothing, and `read` touches only the bytes under its box."""

    shape: Shape
    read: Callable[[Box], Tensor]

    @property
    def box(self) -> Box:
        return Box((0,) * len(self.shape), self.shape)

    def shard(self, dim: int, index: int, count: int) -> "LazyTensor":
        """Return `self.chunk(count, dim)[index]`."""
        size = self.shape[dim] // count

        def read(box: Box) -> Tensor:
            start = _replace(box.start, dim, box.start[dim] + index * size)
            return self.read(Box(start, box.shape))

        return LazyTensor(_replace(self.shape, dim, size), read)

    def select(self, index: Shape) -> "LazyTensor":
        """Return `self[index]`."""
        ones = (1,) * len(index)
        shape = self.shape[len(index) :]
        return LazyTensor(shape, lambda box: self.read(Box(index + box.start, ones + box.shape)).view(box.shape))

    def unsqueeze(self) -> "LazyTensor":
        return LazyTensor((1, *self.shape), lambda box: self.read(Box(box.start[1:], box.shape[1:]))[None])

    def transpose(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda box: self.read(Box(box.start[::-1], box.shape[::-1])).T.contiguous())

    def flatten(self) -> "LazyTensor":
        """Flatten a matrix."""
        rows, columns = self.shape

        def read(box: Box) -> Tensor:
            first_row, skip = divmod(box.start[0], columns)
            num_rows = math.ceil((skip + box.numel) / columns)
            return self.read(Box((first_row, 0), (num_rows, columns))).flatten()[skip : skip + box.numel]

        return LazyTensor((rows * columns,), read)

    def view(self, shape: Shape, offset: int = 0) -> "LazyTensor":
        """Return the elements of a flat tensor from `offset` on, in `shape`."""
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]

        def read(box: Box) -> Tensor:
            first, length = _flat_range(box, strides)
            return self.read(Box((offset + first,), (length,))).contiguous().as_strided(box.shape, strides)

        return LazyTensor(shape, read)


def deferred(shape: Shape, find: Callable[[], LazyTensor]) -> LazyTensor:
    """Return a tensor whose file is not even opened until something is read."""

    def read(box: Box) -> Tensor:
        tensor = find()
        if tensor.shape != shape:
            raise ValueError(f"a shard has the shape {tensor.shape}, not {shape}")
        return tensor.read(box)

    return LazyTensor(shape, read)


def from_shards(shape: Shape, shards: Sequence[tuple[Shape, LazyTensor]]) -> LazyTensor:
    """Assemble a tensor from disjoint shards, each with its offsets."""
    # Stacked layers of experts have tens of thousands of shards, too many to try one by one.
    starts = np.array([offsets for offsets, _ in shards])
    stops = starts + np.array([shard.shape for _, shard in shards])

    def read(box: Box) -> Tensor:
        overlapping = ((starts < np.add(box.start, box.shape)) & (stops > box.start)).all(axis=1)
        result = None
        filled = 0
        for index in np.flatnonzero(overlapping).tolist():
            offsets, shard = shards[index]
            shard_box = Box(offsets, shard.shape)
            overlap = shard_box.intersect(box)
            local_start = tuple(piece.start for piece in overlap.within(shard_box))
            values = shard.read(Box(local_start, overlap.shape))
            if overlap == box:
                return values
            if result is None:
                result = values.new_empty(box.shape)
            result[overlap.within(box)] = values
            filled += overlap.numel
        if result is None or filled != box.numel:
            raise ValueError("a part of a tensor is not stored")
        return result

    return LazyTensor(shape, read)


def cat(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    """Concatenate tensors of one shape."""
    first = tensors[0]
    size = first.shape[dim]
    shards = [(_replace(first.box.start, dim, index * size), tensor) for index, tensor in enumerate(tensors)]
    return from_shards(_replace(first.shape, dim, len(tensors) * size), shards)


def stack(tensors: Sequence[LazyTensor]) -> LazyTensor:
    return cat([tensor.unsqueeze() for tensor in tensors], 0)


def _flat_range(box: Box, strides: Sequence[int]) -> tuple[int, int]:
    """Return the first element and the length of the range of memory that holds a box."""
    first = sum(start * stride for start, stride in zip(box.start, strides, strict=True))
    length = 1 + sum((size - 1) * stride for size, stride in zip(box.shape, strides, strict=True))
    return first, length


def _replace(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


# Unpickling that runs no code.

# These would be placeholders too. But no honest checkpoint names them, so its other contents are not to be trusted.
_HOSTILE_MODULES = ("os", "posix", "nt", "subprocess", "sys", "runpy", "importlib", "shutil", "socket")
_HOSTILE_BUILTINS = ("eval", "exec", "compile", "open", "__import__")

# What goes wrong when bytes or structures are not what the format promises.
MALFORMED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, TypeError, ValueError),
    *(pickle.UnpicklingError, struct.error, zipfile.BadZipFile),
)


class Placeholder:
    """Stands in for any class or function that a pickle names. It keeps the arguments and attributes that it gets."""

    arguments: tuple[Any, ...] = ()
    fields: Mapping[str, Any] = {}

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.fields = state

    def _ignore(self, *_: Any) -> None:
        pass

    __call__ = __setitem__ = append = extend = add = _ignore


class SafeUnpickler(pickle.Unpickler):
    """A name that is not on the allow-list becomes a subclass of `Placeholder`, and is never imported."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self.allowed: dict[str, Any] = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if module in _HOSTILE_MODULES or (module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS):
            raise UserError(f"{self._path} tries to run {full_name}, as no checkpoint does; nothing was run")
        if full_name not in self.allowed:
            self.allowed[full_name] = type(name, (Placeholder,), {})
        return self.allowed[full_name]


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn what goes wrong in parsing a file or folder into a short error that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing") from error
    except MALFORMED as error:
        cause = str(error) or type(error).__name__
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        raise UserError(f"{path} is damaged: {cause[:200]}") from error


# The format of torch.save: a pickle, and a record of raw bytes for each storage.

_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_CRC_BLOCK_BYTES = 1 << 22


def lazy_load(path: Path, start: int = 0, size: int | None = None) -> Any:
    """Load what `torch.save` wrote to a file, or to a byte range of one. Its tensors come back as `LazyTensor`."""
    with reporting_damage(path):
        if size is None:
            size = path.stat().st_size
        return _TorchArchive(path, start, size).load()


class _FileRange(io.RawIOBase):
    """A byte range of a file, as a file for `zipfile`."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        remaining = max(0, self._size - self._position)
        self._file.seek(self._start + self._position)
        data = self._file.read(min(len(buffer), remaining))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _TorchArchive:
    """The output of one `torch.save`. It keeps no file open, so a read can be retried after an I/O error."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        self._path = path
        self._start = start
        self._size = size
        # These are by the name of a record.
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._byte_ranges: dict[str, tuple[int, int]] = {}  # the first byte in the file, and the size
        self._dtypes: dict[str, torch.dtype] = {}
        self._verified: set[str] = set()

    def load(self) -> Any:
        with self._path.open("rb", buffering=0) as file:
            if file.seek(0, io.SEEK_END) < self._start + max(self._size, 1):
                raise ValueError("it is cut short")
            file.seek(self._start)
            if file.read(2) != b"PK":
                return self._load_legacy(io.BufferedReader(file))
            try:
                members = zipfile.ZipFile(_FileRange(file, self._start, self._size)).infolist()
            except zipfile.BadZipFile as error:
                raise ValueError("it is cut short, or its index is overwritten") from error
            self._members = {member.filename.partition("/")[2]: member for member in members}
            self._verify_crc(file, "data.pkl")
            start, size = self._byte_range(file, "data.pkl")
            file.seek(start)
            return self._unpickle(io.BytesIO(file.read(size)))

    def _load_legacy(self, file: IO[bytes]) -> Any:
        """Before torch 1.6, a file has three pickles of header, the content, the storages' keys, then each storage."""
        file.seek(self._start)
        *_, content, keys = [self._unpickle(file) for _ in range(5)]
        for key in keys:
            (numel,) = struct.unpack("<q", file.read(8))
            size = numel * self._dtypes[f"data/{key}"].itemsize
            self._byte_ranges[f"data/{key}"] = (file.tell(), size)
            file.seek(size, io.SEEK_CUR)
        return content

    def _unpickle(self, file: IO[bytes]) -> Any:
        def find_record(storage_id: tuple[Any, ...]) -> str | None:
            _, dtype, key, *_ = storage_id
            if not isinstance(dtype, torch.dtype):
                return None
            self._dtypes[f"data/{key}"] = dtype
            return f"data/{key}"

        def rebuild_tensor(record: str | None, offset: int, shape: Shape, strides: Shape, *_: Any) -> Any:
            if record is None:
                return Placeholder()
            return LazyTensor(tuple(shape), lambda box: self._read(record, offset, strides, box))

        unpickler = SafeUnpickler(file, self._path)
        unpickler.persistent_load = find_record  # type: ignore[method-assign]
        unpickler.allowed |= _STORAGE_DTYPES
        unpickler.allowed |= {
            "torch._utils._rebuild_tensor_v2": rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
        }
        return unpickler.load()

    def _byte_range(self, file: IO[bytes], record: str) -> tuple[int, int]:
        if record not in self._byte_ranges:
            member = self._members[record]
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, as torch never does")
            file.seek(self._start + member.header_offset + 26)  # the last two fields of the zip's local header
            name_length, padding = struct.unpack("<HH", file.read(4))
            self._byte_ranges[record] = (file.tell() + name_length + padding, member.file_size)
        return self._byte_ranges[record]

    def _verify_crc(self, file: IO[bytes], record: str) -> None:
        member = self._members.get(record)
        if member is None or not member.CRC or record in self._verified:
            return
        start, size = self._byte_range(file, record)
        file.seek(start)
        crc = 0
        for done in range(0, size, _CRC_BLOCK_BYTES):
            crc = zlib.crc32(file.read(min(_CRC_BLOCK_BYTES, size - done)), crc)
        if crc != member.CRC:
            raise ValueError(f"bytes {start} to {start + size} do not match their checksum")
        self._verified.add(record)

    def _read(self, record: str, storage_offset: int, strides: Shape, box: Box) -> Tensor:
        with reporting_damage(self._path), self._path.open("rb", buffering=0) as file:
            first, length = _flat_range(box, strides)
            first += storage_offset
            if first == 0:  # of the ranks that share a record, only the reader of its first element reads all of it
                self._verify_crc(file, record)
            dtype = self._dtypes[record]
            width = dtype.itemsize
            start, size = self._byte_range(file, record)
            if first < 0 or min(strides, default=0) < 0 or (first + length) * width > size:
                raise ValueError("a tensor reaches outside its storage")

            first_byte = start + first * width
            skip = first_byte % mmap.ALLOCATIONGRANULARITY
            byte_strides = [stride * width for stride in strides]
            with mmap.mmap(file.fileno(), skip + length * width, prot=mmap.PROT_READ, offset=first_byte - skip) as data:
                bits = np.ndarray(box.shape, f"<i{width}", data, skip, byte_strides).copy()  # numpy has no bf16
            return torch.from_numpy(bits).view(dtype)

"""Read .bin and .idx files with pread, through an LRU cache of file descriptors, and notice when one changes.

They are never memory-mapped: a mapping of a file that was truncated, or replaced on NFS, ends the process with SIGBUS,
and no check beforehand can rule that out. Each read is followed by an fstat of the same descriptor, so a step costs
nothing for the files that it does not read.
"""

import math
import os
import resource
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalite.errors import UserError
from megalite.fs import retry_io, transient_cause

CHUNK = 1 << 20  # array elements read at a time, which bounds temporary memory
CHECKSUM_BLOCK = 1 << 16  # bytes
READ_ATTEMPTS = 10

ByteRange = tuple[int, int]  # start, stop


class _Descriptor:
    """A file descriptor that closes with its last reference, so eviction cannot close it under a reading thread."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class OpenFiles:
    """An LRU cache of descriptors, with room for `count` files if the limit on open files allows."""

    def __init__(self, count: int = 2, on_read: Callable[[], None] = lambda: None) -> None:
        self.on_read = on_read
        self._capacity = _reserve_descriptors(count)
        self._descriptors: OrderedDict[object, _Descriptor] = OrderedDict()
        self._lock = threading.Lock()

    def descriptor(self, key: object, path: Path) -> _Descriptor:
        with self._lock:
            if key not in self._descriptors:
                if len(self._descriptors) >= self._capacity:
                    self._descriptors.popitem(last=False)
                self._descriptors[key] = _Descriptor(path)
            self._descriptors.move_to_end(key)
            return self._descriptors[key]

    def close(self, key: object) -> None:
        with self._lock:
            self._descriptors.pop(key, None)


def _reserve_descriptors(count: int) -> int:
    """Return how many files may stay open: a quarter of the soft limit, or as many as the limit can be raised by."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or count <= soft // 4:
        return max(count, 2)
    raised = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    except (ValueError, OSError):
        raised = soft
    return max(raised - soft, raised // 4)


class _Stamp(NamedTuple):
    """The fstat fields that a write changes. So do touch, chmod and a new hard link, which leave the content alone."""

    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, descriptor: _Descriptor) -> "_Stamp":
        status = os.fstat(descriptor.number)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class DataFile:
    """A file that returns the bytes it had when opened, or raises an error that names it. Any thread may read it."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self.path = path
        self._files = files
        self._location = path.absolute()  # a script may change its working folder
        self._key = object()  # not `self`: with no reference cycle, a dataset's files close as soon as it is dropped
        self._stamp = _Stamp.of(files.descriptor(self._key, path))
        self.size = self._stamp.size
        self.error: str | None = None  # set once a change has been noticed
        self._checksum: int | None = None
        self._checksum_blocks: Sequence[int] = ()
        self._touched = False  # it has a new mtime, and is too large to have been compared in full
        self._replaced = False

    def take_checksum(self, budget: int) -> None:
        """Checksum the whole file if it is within `budget` bytes, otherwise evenly spread blocks.

        Without a checksum, a touch cannot be told from a write, and counts as a change.
        """
        blocks = math.ceil(self.size / CHECKSUM_BLOCK)
        wanted = blocks if self.size <= budget else budget // CHECKSUM_BLOCK
        self._checksum_blocks = evenly_spread(blocks, wanted)
        checksum = self._compute_checksum(self._descriptor())
        self.read([])  # fails if the file has changed since it was opened
        self._checksum = checksum

    def read(self, spans: Sequence[ByteRange]) -> list[bytes]:
        self._files.on_read()
        if self.error:
            raise UserError(self.error)
        return retry_io(lambda: self._read_once(spans), self._location)

    def revalidate(self) -> str | None:
        """Check the file without reading data. Return a warning if something new has happened to it."""
        inode: int | None
        try:
            # Opening a file makes an NFS client ask the server for its attributes, which it otherwise caches.
            inode = _Stamp.of(_Descriptor(self._location)).inode
        except FileNotFoundError:
            inode = None
        except OSError:
            inode = self._stamp.inode
        try:
            self._read_once([])
        except OSError as error:  # all that was trained on has been checked, so this need not cost the save
            return f"not checked ({error.strerror})"
        if inode != self._stamp.inode and not self._replaced:
            self._replaced = True
            return "replaced or removed; this job goes on with what it has open, but a resumed job needs the same data"
        if self._touched:
            self._touched = False
            return "touched or written to; training goes on, since the size and the sampled blocks are as before"
        return None

    def _descriptor(self) -> _Descriptor:
        return self._files.descriptor(self._key, self._location)

    def _read_once(self, spans: Sequence[ByteRange]) -> list[bytes]:
        """Raise `OSError` only for a transient error, which the caller may retry."""
        try:
            return self._read_unchanged(spans)
        except OSError as error:
            self._files.close(self._key)  # a stale handle stays stale
            if transient_cause(error):
                raise
            raise self._fail(f"can no longer be read ({error.strerror})") from None

    def _read_unchanged(self, spans: Sequence[ByteRange]) -> list[bytes]:
        descriptor = self._descriptor()
        for _ in range(READ_ATTEMPTS):
            expected = self._stamp
            parts = [_read_span(descriptor, start, stop) for start, stop in spans]
            # After the read, since a write sets the file's time before it changes any byte.
            stamp = _Stamp.of(descriptor)
            if stamp == expected:
                break
            self._accept(descriptor, stamp)
        else:
            raise self._fail("is being written to while in use")
        if sum(map(len, parts)) != sum(stop - start for start, stop in spans):  # the attributes were out of date
            raise self._fail("was truncated while in use")
        return parts

    def _accept(self, descriptor: _Descriptor, stamp: _Stamp) -> None:
        """Adopt a new stamp if the content is as it was, and raise otherwise."""
        if stamp.size != self.size:
            change = "was truncated" if stamp.size < self.size else "grew"
            raise self._fail(f"{change} while in use, from {self.size:,} bytes to {stamp.size:,}")
        if self._checksum != self._compute_checksum(descriptor):
            change = "overwritten" if stamp.inode == self._stamp.inode else "replaced"
            raise self._fail(f"was {change} while in use")
        if len(self._checksum_blocks) * CHECKSUM_BLOCK < self.size and stamp.mtime != self._stamp.mtime:
            self._touched = True
        self._stamp = stamp

    def _compute_checksum(self, descriptor: _Descriptor) -> int:
        checksum = 0
        for block in self._checksum_blocks:
            self._files.on_read()
            start = block * CHECKSUM_BLOCK
            checksum = zlib.crc32(_read_span(descriptor, start, min(start + CHECKSUM_BLOCK, self.size)), checksum)
        return checksum

    def _fail(self, what: str) -> UserError:
        self.error = f"{self.path} {what}; restore it and start again, and write new data under another name"
        return UserError(self.error)


def evenly_spread(blocks: int, wanted: int) -> list[int]:
    """Return `wanted` evenly spread block numbers, which always include the first and the last."""
    count = min(blocks, max(wanted, 2))
    return np.linspace(0, blocks - 1, count).round().astype(np.int64).tolist()


def _read_span(descriptor: _Descriptor, start: int, stop: int) -> bytes:
    """Repeat pread until it has given all the bytes or the file ends."""
    data = os.pread(descriptor.number, stop - start, start)
    while len(data) < stop - start:
        more = os.pread(descriptor.number, stop - start - len(data), start + len(data))
        if not more:
            break
        data += more
    return data


@dataclass(frozen=True)
class FileArray:
    """A one-dimensional array in a file. A slice of it is read into a read-only numpy array."""

    file: DataFile
    dtype: np.dtype
    size: int
    offset: int = 0  # in bytes

    def __len__(self) -> int:
        return self.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.size)
        if stop - start <= CHUNK:
            return self.gather([(start, max(start, stop))])[0]
        values = np.empty(stop - start, self.dtype)
        for first in range(start, stop, CHUNK):
            last = min(first + CHUNK, stop)
            values[first - start : last - start] = self[first:last]
        return values

    def item(self, index: int) -> int:
        return self[index : index + 1].item(0)

    def gather(self, spans: Sequence[ByteRange]) -> list[np.ndarray]:
        """Read several slices for the cost of one fstat."""
        width = self.dtype.itemsize
        parts = self.file.read([(self.offset + start * width, self.offset + stop * width) for start, stop in spans])
        return [np.frombuffer(part, self.dtype) for part in parts]


def in_chunks(array: FileArray | np.ndarray, span: range | None = None) -> Iterator[np.ndarray]:
    """Yield an array, or its elements in `span`, `CHUNK` elements at a time."""
    if span is None:
        span = range(len(array))
    for start in range(span.start, span.stop, CHUNK):
        yield array[start : min(start + CHUNK, span.stop)]

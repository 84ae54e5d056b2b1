"""A cache of index arrays, shared between processes by mmap.

An entry is one file, named by a hash of all that its arrays depend on: the arrays in .npy form, then a
CRC-32 of the name and those bytes. It appears whole, and builders that race write the same bytes, so
there are no locks. The first one's file stays: on NFS, replacing it would kill the other nodes that map it.
"""

import errno
import hashlib
import io
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from megalite.data.open_files import FileArray, in_chunks
from megalite.data.progress import Advance, BuildProgress, unreported
from megalite.data.resources import disk_of, format_bytes, memory_problem
from megalite.errors import PeerError, Report, UserError
from megalite.fs import Staging, map_file

FORMAT_VERSION = 1  # raise it whenever the same inputs would give other bytes
ALIGNMENT = 64
IO_BYTES = 64 << 20  # written and synced, or checksummed, between two signs of progress
MOST_MAPPINGS = 30_000  # further entries are read into memory; Linux allows a process 65,530 by default
SMALL_BYTES = 256 << 20  # so much may stay in each rank's memory when the disks are full

MEMORY_FIX = "shorten the run, or build the indices where there is more memory, with `megalite index` and these flags"
DISK_FIX = "free some space, or give another folder as --data-cache-path"

Arrays = Sequence[np.ndarray]


class Slice(NamedTuple):
    """An input of an entry that is hashed like `array[span]`, without being read whole."""

    array: FileArray | np.ndarray
    span: range


@dataclass(frozen=True)
class Entry:
    name: str  # from `entry_name`
    data_folder: Path | None
    size: int = 0  # bytes of its arrays
    scratch: int = 0  # bytes of memory that building needs besides


def entry_name(kind: str, inputs: Sequence[object]) -> str:
    """`inputs` (arrays and plain values) must determine the entry's arrays completely."""
    digest = hashlib.sha256()
    for value in inputs:
        if isinstance(value, np.ndarray):
            value = Slice(value, range(len(value)))
        if isinstance(value, Slice):
            digest.update(f"{value.array.dtype.str}{(len(value.span),)}".encode())
            for chunk in in_chunks(value.array, value.span):
                digest.update(np.ascontiguousarray(chunk).data)
        else:
            digest.update(f"{value!r};".encode())
    return f"{kind}-v{FORMAT_VERSION}-{digest.hexdigest()[:32]}.megalite"


class IndexCache:
    """Entries go to --data-cache-path or beside the data; failing that, to the user's cache; failing that, nowhere."""

    def __init__(
        self,
        chosen_folder: str | None,
        report: Report,
        *,
        read_only: bool = False,
        progress: BuildProgress | None = None,
    ) -> None:
        self._chosen_folder, self._report, self.read_only = chosen_folder, report, read_only
        self._progress = progress or BuildProgress()
        self._failures: dict[Path, OSError | UserError] = {}  # by folder
        self._mappings = 0
        self._unstored_bytes = 0

    def get(self, entry: Entry, build: Callable[[], Arrays]) -> Arrays:
        """What `build()` returns."""
        try:
            return self._get(entry, build)
        except MemoryError:
            raise UserError(
                f"no memory is left for a sample index of {format_bytes(entry.size)}; {MEMORY_FIX}"
            ) from None

    def find(self, entry: Entry) -> Path | None:
        """The folder that has the entry. Its checksum is not looked at."""
        for folder in self.folders(entry):
            if os.path.isfile(folder / entry.name) and os.path.getsize(folder / entry.name) > entry.size:
                return folder
        return None

    def folders(self, entry: Entry) -> list[Path]:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megalite", "indices")
        if self._chosen_folder:
            return [Path(self._chosen_folder), user_cache]
        return [entry.data_folder / "megalite-cache", user_cache] if entry.data_folder else []

    def _get(self, entry: Entry, build: Callable[[], Arrays]) -> Arrays:
        for folder in self.folders(entry):
            if (stored := self._load(folder / entry.name)) is not None:
                return stored
        if entry.size > IO_BYTES and (problem := memory_problem(entry.size + entry.scratch)):
            raise UserError(f"building a sample index {problem}; {MEMORY_FIX}")
        arrays = build()
        path = None if self.read_only else self._store(entry, arrays)
        if path is None:
            return arrays
        # The ranks of a node share the file's pages. Under `ulimit -v` there may be no room for both at once.
        del arrays
        stored = self._load(path)
        return build() if stored is None else stored

    def _load(self, path: Path) -> Arrays | None:
        arrays = _read(path, self._progress.stage("checking the cached file"), self._mappings < MOST_MAPPINGS)
        if arrays:
            self._mappings += 1
        return arrays

    def _store(self, entry: Entry, arrays: Arrays) -> Path | None:
        folders = self.folders(entry)
        for folder in folders:
            if folder in self._failures:
                continue
            path = folder / entry.name
            try:
                exists = os.path.exists(path)  # it is damaged, or another job was faster
                if not exists or _read(path, self._progress.stage("checking the cached file")) is None:
                    _write(path, arrays, exists, self._progress.stage("writing"))
                return path
            except PeerError:  # from a heartbeat
                raise
            except (OSError, UserError) as error:
                self._failures[folder] = error
                instead = "keeping them in memory" if folder == folders[-1] else f"using {folders[-1]}"
                if folder == folders[-1]:
                    self._refuse_if_disks_are_full(entry)
                self._report(f"cannot store indices in {folder} ({getattr(error, 'strerror', error)}); {instead}")
        self._refuse_if_disks_are_full(entry)
        self._unstored_bytes += entry.size
        return None

    def _refuse_if_disks_are_full(self, entry: Entry) -> None:
        """A quota shows only in writing."""
        if self._unstored_bytes + entry.size <= SMALL_BYTES:
            return
        for folder in self.folders(entry):
            error = self._failures[folder]
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                size = format_bytes(entry.size)
                raise UserError(f"a sample index of {size} does not fit in {folder} ({error.strerror}); {DISK_FIX}")


def _write(path: Path, arrays: Arrays, overwrite: bool, advance: Advance) -> None:
    total = sum(array.nbytes for array in arrays)
    if (disk := disk_of(path.parent)) and disk.free < total:  # rather than fill it for everyone else first
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    checksum = zlib.crc32(path.name.encode())
    with Staging(overwrite=overwrite) as staging:
        file = staging.create(path)
        for array in arrays:
            header = io.BytesIO()
            npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
            content = array.reshape(-1).view(np.uint8).data
            pieces: list[bytes | memoryview] = [header.getvalue()]
            pieces += [content[start : start + IO_BYTES] for start in range(0, len(content), IO_BYTES)]
            pieces.append(bytes(-array.nbytes % ALIGNMENT))
            for piece in pieces:
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
                if len(piece) == IO_BYTES:  # one sync at the end could take minutes
                    os.fsync(file.fileno())
                    advance(file.tell() / total)
        file.write(checksum.to_bytes(4, "little"))


def _read(path: Path, advance: Advance = unreported, mapped: bool = True) -> Arrays | None:
    """The entry's arrays, or None if it is absent or damaged."""
    try:
        raw = map_file(path) if mapped else np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from None
        return None
    body = raw[:-4]
    checksum = zlib.crc32(path.name.encode())
    for start in range(0, len(body), IO_BYTES):
        advance(start / len(body))
        checksum = zlib.crc32(body[start : start + IO_BYTES].data, checksum)
    if checksum.to_bytes(4, "little") != raw[-4:].tobytes():
        return None
    arrays = []
    while body.size:
        header = io.BytesIO(body[:1024].tobytes())
        npy.read_magic(header)
        shape, _, dtype = npy.read_array_header_1_0(header)
        array = np.ndarray(shape, dtype, body, header.tell())
        arrays.append(array)
        body = body[header.tell() + array.nbytes + -array.nbytes % ALIGNMENT :]
    return arrays

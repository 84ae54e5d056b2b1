"""The cache of sample indices (--data-cache-path), the progress of building them, and the check that they fit.

An entry is one file, named by a hash of all that its arrays depend on: the arrays in .npy form, then a CRC-32 of the
name and those bytes. The ranks of a node share it by mmap. It appears atomically, and builders that race write the same
bytes, so there are no locks. The first one's file stays: on NFS, replacing it would kill the other nodes that map it.
"""

import errno
import functools
import hashlib
import io
import math
import os
import re
import resource
import shutil
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from megalite.data.open_files import FileArray, in_chunks
from megalite.errors import PeerError, Report, UserError, some_of
from megalite.fs import AtomicWrite, map_file

FORMAT_VERSION = 1  # raise it whenever the same inputs would give other bytes
ALIGNMENT = 64
IO_BYTES = 64 << 20  # written and synced, or checksummed, between two progress updates
MAX_MAPPINGS = 30_000  # further entries are read into memory; Linux allows a process 65,530 by default
MAX_UNSTORED_BYTES = 256 << 20  # so much may stay in each rank's memory when the disks are full
REPORT_SECONDS = 30.0
PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")

MEMORY_FIX = "shorten the run, or build the indices where there is more memory, with `megalite index` and these flags"
DISK_FIX = "free some space, or give another folder as --data-cache-path"

Arrays = Sequence[np.ndarray]
OnProgress = Callable[[float], None]  # takes the fraction of the work that is done


class BuildProgress:
    """Prints a line and sends a heartbeat every `interval` seconds of indexing, which can take an hour.

    The work calls `tick`, or a stage's callback, after each small piece. Only one thread may do so until `close`.
    """

    def __init__(
        self,
        report: Report = lambda line: None,
        heartbeat: Callable[[], object] = lambda: None,
        interval: float = REPORT_SECONDS,
    ) -> None:
        self._report = report
        self._heartbeat = heartbeat
        self._interval = interval
        self._started = time.monotonic()
        self._due = self._started + interval
        self._task = self._detail = ""

    def begin(self, task: str) -> None:
        self._task = task
        self._detail = ""
        self.tick()

    def stage(self, name: str) -> OnProgress:
        def on_progress(fraction: float) -> None:
            self._detail = f": {name}, {fraction:.0%}"
            self.tick()

        return on_progress

    def tick(self) -> None:
        now = time.monotonic()
        if now >= self._due:
            self._report(f"  [{now - self._started:,.0f} s] {self._task}{self._detail}")
            self._heartbeat()
            self._due = time.monotonic() + self._interval

    def close(self) -> None:
        """Make later ticks do nothing."""
        self._due = math.inf


@dataclass(frozen=True)
class CacheEntry:
    name: str  # from `entry_name`
    data_folder: Path | None
    size: int = 0  # bytes of its arrays
    scratch: int = 0  # bytes of memory that building needs besides


class ArraySlice(NamedTuple):
    """An input of `entry_name` that is hashed like `array[span]`, without being read at once."""

    array: FileArray | np.ndarray
    span: range


def entry_name(kind: str, inputs: Sequence[object]) -> str:
    """Hash `inputs` (arrays and plain values), which must determine the entry's arrays completely."""
    digest = hashlib.sha256()
    for value in inputs:
        if isinstance(value, np.ndarray):
            value = ArraySlice(value, range(len(value)))
        if isinstance(value, ArraySlice):
            digest.update(f"{value.array.dtype.str}{(len(value.span),)}".encode())
            for chunk in in_chunks(value.array, value.span):
                digest.update(np.ascontiguousarray(chunk).data)
        else:
            digest.update(f"{value!r};".encode())
    return f"{kind}-v{FORMAT_VERSION}-{digest.hexdigest()[:32]}.megalite"


class IndexCache:
    """Entries go to --data-cache-path or beside the data; failing that, to the user's cache; failing that, nowhere."""

    def __init__(
        self, cache_path: str | None, report: Report, *, read_only: bool = False, progress: BuildProgress | None = None
    ) -> None:
        self._cache_path = cache_path
        self._report = report
        self.read_only = read_only
        self.progress = progress or BuildProgress()
        self._write_errors: dict[Path, OSError | UserError] = {}  # by folder
        self._mappings = 0
        self._unstored_bytes = 0

    def get(self, entry: CacheEntry, build: Callable[[], Arrays]) -> Arrays:
        """Return the entry's arrays. If they are not cached, call `build` and store its result."""
        try:
            return self._get(entry, build)
        except MemoryError:
            size = _format_bytes(entry.size)
            raise UserError(f"no memory is left for a sample index of {size}; {MEMORY_FIX}") from None

    def find(self, entry: CacheEntry) -> Path | None:
        """Return the folder that has the entry, without verifying its checksum."""
        for folder in self.folders(entry):
            if os.path.isfile(folder / entry.name) and os.path.getsize(folder / entry.name) > entry.size:
                return folder
        return None

    def folders(self, entry: CacheEntry) -> list[Path]:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megalite", "indices")
        if self._cache_path:
            return [Path(self._cache_path), user_cache]
        return [entry.data_folder / "megalite-cache", user_cache] if entry.data_folder else []

    def _get(self, entry: CacheEntry, build: Callable[[], Arrays]) -> Arrays:
        for folder in self.folders(entry):
            stored = self._load(folder / entry.name)
            if stored is not None:
                return stored
        problem = _memory_problem(entry.size + entry.scratch) if entry.size > IO_BYTES else None
        if problem:
            raise UserError(f"building a sample index {problem}; {MEMORY_FIX}")
        arrays = build()
        path = None if self.read_only else self._store(entry, arrays)
        if path is None:
            return arrays
        # The ranks of a node share the file's pages. Under `ulimit -v` there may be no room for both copies at once.
        del arrays
        stored = self._load(path)
        return build() if stored is None else stored

    def _load(self, path: Path) -> Arrays | None:
        mapped = self._mappings < MAX_MAPPINGS
        arrays = read_entry(path, self.progress.stage("checking the cached file"), mapped)
        if arrays:
            self._mappings += 1
        return arrays

    def _store(self, entry: CacheEntry, arrays: Arrays) -> Path | None:
        """Write the entry to the first folder that takes it, and return its path."""
        folders = self.folders(entry)
        for folder in folders:
            if folder in self._write_errors:
                continue
            path = folder / entry.name
            try:
                exists = os.path.exists(path)  # it is damaged, or another job was faster
                if not exists or read_entry(path, self.progress.stage("checking the cached file")) is None:
                    _write_entry(path, arrays, exists, self.progress.stage("writing"))
                return path
            except PeerError:  # from a heartbeat
                raise
            except (OSError, UserError) as error:
                self._write_errors[folder] = error
                instead = f"using {folders[-1]}"
                if folder == folders[-1]:
                    self._refuse_if_disks_are_full(entry)
                    instead = "keeping them in memory"
                self._report(f"cannot store indices in {folder} ({getattr(error, 'strerror', error)}); {instead}")
        self._refuse_if_disks_are_full(entry)
        self._unstored_bytes += entry.size
        return None

    def _refuse_if_disks_are_full(self, entry: CacheEntry) -> None:
        """`IndexFootprint` cannot foresee this, because a quota shows only in writing."""
        if self._unstored_bytes + entry.size <= MAX_UNSTORED_BYTES:
            return
        for folder in self.folders(entry):
            error = self._write_errors[folder]
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                size = _format_bytes(entry.size)
                raise UserError(f"a sample index of {size} does not fit in {folder} ({error.strerror}); {DISK_FIX}")


def _write_entry(path: Path, arrays: Arrays, overwrite: bool, on_progress: OnProgress) -> None:
    total = sum(array.nbytes for array in arrays)
    disk = _writable_disk(path.parent)
    if disk and disk.free < total:  # rather than fill it for everyone else first
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    checksum = zlib.crc32(path.name.encode())
    with AtomicWrite(overwrite=overwrite) as staging:
        file = staging.create(path)
        for array in arrays:
            header = io.BytesIO()
            npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
            content = array.reshape(-1).view(np.uint8).data
            blocks = [content[start : start + IO_BYTES] for start in range(0, len(content), IO_BYTES)]
            padding = memoryview(bytes(-array.nbytes % ALIGNMENT))
            for block in (header.getbuffer(), *blocks, padding):
                file.write(block)
                checksum = zlib.crc32(block, checksum)
                if len(block) == IO_BYTES:  # one sync at the end could take minutes
                    os.fsync(file.fileno())
                    on_progress(file.tell() / total)
        file.write(checksum.to_bytes(4, "little"))


def read_entry(path: Path, on_progress: OnProgress, mapped: bool = True) -> Arrays | None:
    """Return the arrays in an entry's file, or None if it is absent or damaged."""
    try:
        raw = map_file(path) if mapped else np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from None
        return None
    body = raw[:-4]
    checksum = zlib.crc32(path.name.encode())
    for start in range(0, len(body), IO_BYTES):
        on_progress(start / len(body))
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
        padding = -array.nbytes % ALIGNMENT
        body = body[header.tell() + array.nbytes + padding :]
    return arrays


class IndexFootprint:
    """The disk and memory that a job's indices will take, worked out before any is built."""

    def __init__(self, entries: Sequence[CacheEntry], cache: IndexCache) -> None:
        folders = {entry: cache.find(entry) for entry in entries}
        self._total_bytes = _total_size(folders)
        self.missing = [entry for entry, folder in folders.items() if folder is None]
        self.unstored: list[CacheEntry] = []  # those that no folder takes, which each rank keeps in memory
        self._folders = [folder for folder in folders.values() if folder]
        self._full: tuple[Path, int] | None = None  # a folder that lacks room, and its free bytes
        self._peak_bytes = 0

        # Entries are built one at a time. Each goes to the first of its folders that can be written and has room.
        writable_disk = functools.cache(_writable_disk)
        used: Counter[int] = Counter()  # bytes, by device
        kept = 0
        for entry in self.missing:
            self._peak_bytes = max(self._peak_bytes, kept + entry.size + entry.scratch)
            for folder in cache.folders(entry):
                disk = writable_disk(folder)
                if disk and used[disk.device] + entry.size <= disk.free:
                    used[disk.device] += entry.size
                    self._folders.append(folder)
                    break
                if disk and not self._full:
                    self._full = (folder, disk.free)
            else:
                self.unstored.append(entry)
                kept += entry.size

    def describe(self) -> str:
        places = [str(folder) for folder in dict.fromkeys(self._folders)]
        if self.unstored:
            places.append("each rank's memory")
        text = f"sample indices: {_format_bytes(self._total_bytes)} in {some_of(places)}"
        if not self.missing:
            return f"{text}; all cached"
        return (
            f"{text}; {_format_bytes(_total_size(self.missing))} not cached yet. Building takes up to "
            f"{_format_bytes(self._peak_bytes)} of memory, and `megalite index` with these flags does it beforehand"
        )

    def problems(self, ranks_on_node: int) -> list[str]:
        problems = []
        unstored_bytes = _total_size(self.unstored)
        subject = f"the sample indices ({_format_bytes(self._total_bytes)})"
        if self._full and unstored_bytes > MAX_UNSTORED_BYTES:
            folder, free = self._full
            problems.append(f"{subject} do not fit in {folder}, which has {_format_bytes(free)} free; {DISK_FIX}")
        if problem := _memory_problem(0, mapped=self._total_bytes):
            problems.append(f"mapping {subject} {problem}; raise that limit, or shorten the run")
        elif problem := _memory_problem(self._peak_bytes):
            problems.append(f"building {subject} {problem}; {MEMORY_FIX}")
        elif problem := _memory_problem(unstored_bytes, ranks=ranks_on_node):
            problems.append(f"a copy of {subject} for each rank {problem}; give a writable --data-cache-path")
        return problems


def _total_size(entries: Iterable[CacheEntry]) -> int:
    return sum(entry.size for entry in entries)


def _format_bytes(size: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:,.1f} {unit}"
    return f"{size / 1024:,.1f} TiB"


class _Disk(NamedTuple):
    device: int
    free: int  # bytes


def _writable_disk(folder: Path) -> _Disk | None:
    """Return the disk of a folder that may not exist yet, or None if the folder cannot be written."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return None
    usage = shutil.disk_usage(existing)
    return _Disk(existing.stat().st_dev, usage.free if usage.total else 1 << 62)  # some FUSE mounts report no sizes


def _memory_problem(private: int, mapped: int = 0, ranks: int = 1) -> str | None:
    """Say why `ranks` processes like this one cannot each allocate `private` more bytes and map `mapped` bytes.

    Where there is no /proc, the machine's memory counts as unlimited.
    """
    # Each limit is (bytes needed, bytes free, its source).
    limits = [(ranks * private, free, "the cgroup's limit leaves") for free in _free_in_cgroups()]
    machine = _read_numbers(PROC / "meminfo")
    if "MemAvailable" in machine:
        limits.append((ranks * private, 1024 * (machine["MemAvailable"] + machine["SwapFree"]), "the machine has"))
    status = _read_numbers(PROC / "self/status")
    for needed, kind, field, option in [
        (private + mapped, resource.RLIMIT_AS, "VmSize", "-v"),
        (private, resource.RLIMIT_DATA, "VmData", "-d"),
    ]:
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            limits.append((needed, limit - 1024 * status.get(field, 0), f"ulimit {option} leaves"))
    for needed, free, source in sorted(limits, key=lambda limit: limit[1]):
        if needed > max(free, 0):
            return f"needs {_format_bytes(needed)} of memory, and {source} {_format_bytes(max(free, 0))} free"
    return None


def _free_in_cgroups() -> Iterator[int]:
    """Yield the free bytes of this process's cgroup and of those above it, where SLURM and containers set limits."""
    for line in _read_text(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            root = CGROUPS
            files = ("memory.max", "memory.current")
            page_cache_keys = ("active_file", "inactive_file")
        elif "memory" in controllers.split(","):
            root = CGROUPS / "memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes")
            page_cache_keys = ("total_active_file", "total_inactive_file")
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            limit, usage = (_read_text(root / ancestor / file).strip() for file in files)
            if limit.isdigit() and usage.isdigit():
                stat = _read_numbers(root / ancestor / "memory.stat")
                page_cache = sum(stat.get(key, 0) for key in page_cache_keys)  # the kernel can drop it
                yield int(limit) - int(usage) + page_cache


def _read_numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):?\s+(\d+)", _read_text(path), re.MULTILINE)}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""File-system helpers for checkpoints and datasets: retries on network file systems, durable and atomic writes, mmap.

NFS, Lustre and FUSE mounts return I/O errors while a server fails over, and show another node's files only after a
delay. Both are waited out here, so that neither is mistaken for a missing or corrupt file.
"""

import ctypes
import errno
import mmap
import os
import signal
import stat
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np

from megalite.errors import UserError, error_message

Result = TypeVar("Result")

RETRY_SECONDS = 90.0  # for a transient I/O error to pass
VISIBILITY_SECONDS = 90.0  # for another node's file to show up; NFS caches a folder's entries for up to 60
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_TRANSIENT_ERRNOS = {
    errno.ESTALE,
    errno.EIO,
    errno.ETIMEDOUT,
    errno.ESHUTDOWN,
    errno.ENOTCONN,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.EHOSTDOWN,
    errno.EAGAIN,
}


class FileSystemError(UserError):
    """An I/O error outlasted the retries. It says nothing of the file's content, so no run is rolled back for it."""


def retry_io(action: Callable[[], Result], path: Path) -> Result:
    """Repeat an action on `path` while it meets a transient I/O error. Each attempt must open its files anew."""
    deadline = time.monotonic() + RETRY_SECONDS  # it passes before that of a nested call, so the waits do not multiply
    pause = 0.01
    while True:
        try:
            return action()
        except (OSError, UserError) as error:
            cause = transient_cause(error)
            if cause is None:
                raise
            if time.monotonic() > deadline:
                problem = f"{cause.filename or path}: {cause.strerror}, for {RETRY_SECONDS:.0f} s on end"
                raise FileSystemError(f"{problem}; check its file system") from error
        time.sleep(pause)
        pause = min(2 * pause, 5.0)
        refresh_folder(path)


def retry_until_visible(action: Callable[[], Result], folder: Path) -> Result:
    """Repeat an action until this node sees the files that another node has put in `folder`."""
    deadline = time.monotonic() + VISIBILITY_SECONDS
    while True:
        try:
            return retry_io(action, folder)
        except FileSystemError:
            raise
        except (FileNotFoundError, UserError) as error:
            if time.monotonic() > deadline:
                raise UserError(f"{error_message(error)} on this node; all ranks must see {folder}") from error
        time.sleep(0.1)
        refresh_folder(folder)


def transient_cause(error: BaseException | None) -> OSError | None:
    """Return the transient I/O error behind an exception, if any. zipfile, for one, reports it as a malformed file."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            return error
        error = error.__cause__ or error.__context__
    return None


def refresh_folder(folder: Path) -> None:
    """Open a folder and its parent, which makes an NFS client drop its cached "no such file" answers."""
    for path in (folder.parent, folder):
        with suppress(OSError):
            os.close(os.open(path, os.O_RDONLY))


# Newer versions of pathlib's exists, is_dir and glob take any I/O error for "not there", so that a job could miss its
# checkpoints and start afresh. These three retry the error, and then raise it.


def exists(path: Path) -> bool:
    return _file_mode(path) is not None


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_file_mode(path) or 0)


def list_folder(folder: Path) -> list[str]:
    """Return the names in a folder, or none if it is not a folder that may be listed."""
    if not is_folder(folder):
        return []
    try:
        return retry_io(lambda: os.listdir(folder), folder)
    except (FileNotFoundError, PermissionError):
        return []


def _file_mode(path: Path) -> int | None:
    try:
        return retry_io(path.stat, path).st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def fsync(path: Path) -> None:
    """Flush a file's content, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    retry_io(lambda: fsync(folder), folder)


def write_synced(path: Path, content: bytes) -> None:
    """Write a file in place and flush it to disk, with retries."""

    def attempt() -> None:  # a failed fsync may have dropped the pages, so they are written again too
        path.write_bytes(content)
        fsync(path)

    retry_io(attempt, path)


def nearest_existing(path: Path) -> Path:
    """Return the path, or else the closest of its parents that exists."""
    path = path.absolute()
    return next(each for each in (path, *path.parents) if exists(each))


class AtomicWrite:
    """Files that get their names when the `with` block succeeds, and vanish otherwise. None is ever seen half written.

    Without `overwrite`, a file that another process has written in the meantime stays.
    """

    def __init__(self, *, overwrite: bool = True) -> None:
        self._overwrite = overwrite
        self._temporaries: dict[Path, BinaryIO] = {}  # by final path

    def create(self, path: Path) -> BinaryIO:
        """Open the temporary file that will become `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise UserError(f"cannot write {path}: it is a folder")
        temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        self._temporaries[path] = temporary.open("xb")
        return self._temporaries[path]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            with signal_handler(signal.SIG_IGN, *STOP_SIGNALS):
                for file in self._temporaries.values():
                    with suppress(OSError):  # closing flushes, which fails again on a full disk
                        file.close()
                    Path(file.name).unlink(missing_ok=True)

    def _commit(self) -> None:
        for file in self._temporaries.values():
            file.flush()
            fsync(Path(file.name))
        # Old .idx files go first and new ones come last, so that even a crash cannot pair old files with new.
        indices = [path for path in self._temporaries if path.suffix == ".idx"]
        others = [path for path in self._temporaries if path.suffix != ".idx"]
        with signal_handler(signal.SIG_IGN, *STOP_SIGNALS):
            for path in indices:
                path.unlink(missing_ok=True)
            for path in others + indices:
                temporary = Path(self._temporaries[path].name)
                if not self._overwrite:
                    with suppress(OSError):  # the file exists, or the file system has no hard links
                        os.link(temporary, path)
                if self._overwrite or not path.exists():
                    temporary.replace(path)


@contextmanager
def signal_handler(handler: Any, *numbers: signal.Signals) -> Iterator[None]:
    """Use another handler for some signals within the block. Only the main thread runs handlers, and can set one."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original)


def sigterm_as_interrupt() -> AbstractContextManager[None]:
    """Make SIGTERM raise KeyboardInterrupt, so that a cancelled job removes its unfinished files."""
    return signal_handler(signal.default_int_handler, signal.SIGTERM)


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_file(path: Path) -> np.ndarray:
    """Map a file's bytes read-only. The mapping lives as long as any view of it.

    It holds no descriptor. Python's own mmap holds one before 3.13, and a blend can have thousands of mappings.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:  # mmap refuses an empty file
            return np.frombuffer(b"", np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(path))
    mapping = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(mapping, _libc.munmap, address, size).atexit = False  # a thread may read until the very end
    return np.frombuffer(memoryview(mapping).toreadonly(), np.uint8)

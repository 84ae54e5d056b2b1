"""Waiting out the I/O errors of a network file system, for checkpoints and data alike."""

import ctypes
import errno
import mmap
import os
import signal
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from megalite.errors import UserError

Result = TypeVar("Result")

RETRY_SECONDS = 90.0

# What NFS, Lustre and FUSE mounts give while a server fails over or a client reconnects.
_TRANSIENT = {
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


def retrying(action: Callable[[], Result], path: Path) -> Result:
    """Repeat an action on `path` while it meets a transient I/O error. Each attempt must open its files anew."""
    deadline, pause = time.monotonic() + RETRY_SECONDS, 0.01
    while True:
        try:
            return action()
        except FileSystemError:
            raise
        except (OSError, UserError) as error:
            cause = transient_cause(error)
            if cause is None:
                raise
            if time.monotonic() > deadline:
                problem = f"{cause.filename or path}: {cause.strerror}, for {RETRY_SECONDS:.0f} s on end"
                raise FileSystemError(f"{problem}; check its file system") from error
        time.sleep(pause)
        pause = min(2 * pause, 5.0)
        refresh(path)


def transient_cause(error: BaseException | None) -> OSError | None:
    """Libraries such as zipfile report an I/O error as a malformed file, so look down the chain."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _TRANSIENT:
            return error
        error = error.__cause__ or error.__context__
    return None


def refresh(folder: Path) -> None:
    """Opening a folder makes a network file system forget which names it lacked."""
    for path in (folder.parent, folder):
        with suppress(OSError):
            os.close(os.open(path, os.O_RDONLY))


# Making writes outlast a crash.


def sync(path: Path) -> None:
    """Of a file's content, or of a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# Mapping files into memory, and replacing them so that nobody sees them half written.

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_file(path: Path) -> np.ndarray:
    """The file's bytes, read-only. The mapping lives as long as any view of it.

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


@contextmanager
def handling(handler: Any, *numbers: signal.Signals) -> Iterator[None]:
    """Use another handler for some signals. Only the main thread runs handlers, so others need none."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original)


def terminating_like_ctrl_c() -> AbstractContextManager[None]:
    """Make SIGTERM raise KeyboardInterrupt, so that a cancelled job removes its unfinished files."""
    return handling(signal.default_int_handler, signal.SIGTERM)


class Staging:
    """Files that take their names together when the `with` block ends well, and vanish otherwise."""

    def __init__(self, *, overwrite: bool = True) -> None:
        self._overwrite = overwrite
        self._drafts: dict[Path, tuple[Path, BinaryIO]] = {}

    def create(self, path: Path) -> BinaryIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise UserError(f"cannot write {path}: it is a folder")
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        self._drafts[path] = (draft, draft.open("xb"))
        return self._drafts[path][1]

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self._publish()
        finally:
            with handling(signal.SIG_IGN, *STOP_SIGNALS):
                for draft, file in self._drafts.values():
                    with suppress(OSError):  # closing flushes, which fails again on a full disk
                        file.close()
                    draft.unlink(missing_ok=True)

    def _publish(self) -> None:
        for draft, file in self._drafts.values():
            file.flush()
            sync(draft)
        # Old .idx files go first and new ones come last: even a crash here cannot pair old files with new.
        indices = [path for path in self._drafts if path.suffix == ".idx"]
        with handling(signal.SIG_IGN, *STOP_SIGNALS):
            for path in indices:
                path.unlink(missing_ok=True)
            for path in sorted(self._drafts, key=indices.__contains__):
                if self._overwrite or not _link_if_absent(self._drafts[path][0], path):
                    self._drafts[path][0].replace(path)


def _link_if_absent(source: Path, target: Path) -> bool:
    """Whether the target exists afterwards. Some file systems have no hard links."""
    with suppress(OSError):
        os.link(source, target)
    return target.exists()

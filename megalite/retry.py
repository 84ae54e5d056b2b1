"""Waiting out the I/O errors of a network file system, for checkpoints and data alike."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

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

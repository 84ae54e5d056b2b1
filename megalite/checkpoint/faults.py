"""Failures of files: telling damage from the rest, waiting out a slow file system, and failing on all ranks at once."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from megalite.errors import CorruptCheckpointError, UserError, explain
from megalite.fs import FileSystemError, refresh, retrying, sync

Result = TypeVar("Result")

# Seconds for a file that another node has written to show. NFS caches a folder's entries for up to 60.
PATIENCE = 90.0


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for what is wrong with its content. Other errors, as of permissions or I/O, only get its name."""
    try:
        yield
    except FileNotFoundError as error:
        raise CorruptCheckpointError(f"{path} is missing") from error
    except (IsADirectoryError, NotADirectoryError) as error:
        raise CorruptCheckpointError(f"{path} is damaged: {error.strerror}") from error
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} is damaged: {str(error)[:200]}") from error


# Newer versions of pathlib's exists, is_dir and glob take any I/O error for "not there". A job could then start afresh.


def exists(path: Path) -> bool:
    return _mode(path) is not None


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path) or 0)


def names_in(folder: Path) -> list[str]:
    """Nothing, if it is no folder that may be listed."""
    if not is_folder(folder):
        return []
    try:
        return retrying(lambda: os.listdir(folder), folder)
    except (FileNotFoundError, PermissionError):
        return []


def _mode(path: Path) -> int | None:
    try:
        return retrying(path.stat, path).st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def write_synced(path: Path, content: bytes) -> None:
    def attempt() -> None:  # a failed fsync may have dropped the pages, so they are written again too
        path.write_bytes(content)
        sync(path)

    retrying(attempt, path)


def sync_folder(folder: Path) -> None:
    retrying(lambda: sync(folder), folder)


def patiently(action: Callable[[], Result], folder: Path) -> Result:
    """Do something that needs what another node has put in `folder`."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return retrying(action, folder)
        except FileSystemError:
            raise
        except (FileNotFoundError, UserError) as error:
            if time.monotonic() > deadline:
                raise UserError(f"{explain(error)} on this node; all ranks must see {folder}") from error
        time.sleep(0.1)
        refresh(folder)

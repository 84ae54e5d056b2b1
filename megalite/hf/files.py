"""The folders that a conversion reads and writes.

The target is filled so that a failed, killed or concurrent conversion does no harm:

    FOLDER/unfinished/lock         locked by the running conversion; the kernel releases it when that is killed
    FOLDER/unfinished/draft-XXXX/  the new files. The draft is inside, because FOLDER may be a mount point
    FOLDER/unfinished/moving.json  their names, once they have begun to move into FOLDER
"""

import fcntl
import json
import os
import shutil
import signal
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megalite.errors import UserError
from megalite.fs import STOP_SIGNALS, handling, sync

_WORK, _LOCK, _MOVING = "unfinished", "lock", "moving.json"


def fetch(name: str, files: Sequence[str]) -> Path:
    """A folder itself, or for a name on the Hub a folder with those of `files` that the repository has."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1:
        raise UserError(f"{name} is not a folder; give the one that holds config.json, or a name on the Hub")
    from huggingface_hub import snapshot_download  # comes with tokenizers
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # the Hub's client lets those of its HTTP library through
        raise UserError(f"{name} is not a folder, and the Hugging Face Hub did not supply it: {gist(error)}") from None


def gist(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def check_unused(flag: str, folder: Path) -> None:
    """What an unfinished conversion has put there does not count."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file; give a new or empty folder")
    held = {path.name for path in folder.iterdir()}
    work = folder / _WORK
    if (work / _LOCK).is_file() or (work.is_dir() and not any(work.iterdir())):
        held -= {_WORK, *_half_moved(work)}
    if held == {_WORK}:
        raise _leftover_error(flag, folder)
    if held:
        raise UserError(f"{flag} {folder} already holds {min(held)}; give a new or empty folder")


@contextmanager
def filling(flag: str, folder: Path, last: Sequence[str]) -> Iterator[Path]:
    """Give a draft, whose contents move into `folder` if the block ends well and vanish otherwise.

    The entries that make a folder loadable move `last`.
    """
    check_unused(flag, folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    work = folder / _WORK
    try:
        with _locked(flag, folder):
            check_unused(flag, folder)  # another conversion may have finished meanwhile
            _discard_unfinished(folder)
            draft = work / f"draft-{uuid.uuid4().hex[:8]}"
            draft.mkdir()
            try:
                yield draft
                _publish(draft, folder, last)
            finally:
                with handling(signal.SIG_IGN, *STOP_SIGNALS), suppress(OSError):
                    _discard_unfinished(folder)
    finally:
        with suppress(OSError):
            for path in (work, *created):
                path.rmdir()  # only while empty


@contextmanager
def _locked(flag: str, folder: Path) -> Iterator[None]:
    path = folder / _WORK / _LOCK
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
        first = True
    except FileExistsError:
        first = False
    busy = UserError(f"another conversion is writing to {flag} {folder}; wait for it, or give another folder")
    with path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:  # no locks, as on Lustre without its flock option, so the file's creator may be alive
            if not first:
                raise _leftover_error(flag, folder) from None
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(lock.fileno())):
            raise busy  # its holder removed the file just as we opened it
        try:
            yield
        finally:
            with suppress(OSError):
                if list(path.parent.iterdir()) == [path]:  # it marks any other leftovers as ours
                    path.unlink()


def _leftover_error(flag: str, folder: Path) -> UserError:
    return UserError(
        f"{flag} {folder} already holds {_WORK}; if a conversion left that and is no longer running, "
        f"delete {folder} and try again"
    )


def _publish(draft: Path, folder: Path, last: Sequence[str]) -> None:
    for path in draft.rglob("*"):
        sync(path)
    names = [path.name for path in draft.iterdir()]
    names.sort(key=lambda name: last.index(name) if name in last else -1)
    with handling(signal.SIG_IGN, *STOP_SIGNALS):
        record = draft.with_suffix(".json")
        write_json(record, {"draft": draft.name, "names": names})
        sync(record)
        record.rename(draft.with_name(_MOVING))
        for name in names:
            (draft / name).rename(folder / name)
        sync(folder)


def _half_moved(work: Path) -> list[str]:
    """The entries that a conversion moved into the folder without getting to the last one."""
    record = read_json(work / _MOVING)
    if not record:
        return []
    draft = work / record["draft"]
    moved = [name for name in record["names"] if not (draft / name).exists()]
    return [] if moved == record["names"] else moved


def _discard_unfinished(folder: Path) -> None:
    work = folder / _WORK
    half_moved = _half_moved(work)
    for path in list(folder.iterdir()):
        if path.name in half_moved:
            _remove(path)
    for path in list(work.iterdir()):
        if path.name != _LOCK:
            _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()

"""The folder of --save and --load: finding its checkpoints, committing new ones and removing old ones.

The layout is Megatron's: an iter_N folder for each checkpoint, and a tracker file that names the latest.
"""

import fnmatch
import itertools
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from megalite.checkpoint.format import INDEX, MANIFEST, TOKENIZER_FOLDER, RunMetadata, detect_corruption, read_manifest
from megalite.config.training import CheckpointConfig
from megalite.errors import CorruptCheckpointError, Report, UserError, error_message
from megalite.fs import (
    exists,
    fsync,
    is_folder,
    list_folder,
    nearest_existing,
    retry_io,
    sync_folder,
    transient_cause,
    write_synced,
)

TRACKER = "latest_checkpointed_iteration.txt"
_SUFFIX = ".megalite"  # of a checkpoint whose usual name is taken by a folder of Megatron's
_MEGATRON_FILES = (".metadata", "common.pt", "*.distcp", "mp_rank_*")
_LEASE_PREFIX = "megalite-job-"
_LEASE_DIGITS = 16


def checkpoint_path(root: Path, iteration: int) -> Path:
    path = root / f"iter_{iteration:07d}"
    return path.with_suffix(_SUFFIX) if exists(path.with_suffix(_SUFFIX)) else path


def saved_iterations(root: Path) -> list[int]:
    matches = (re.fullmatch(rf"iter_(\d{{7,}})({re.escape(_SUFFIX)})?", name) for name in list_folder(root))
    return sorted({int(match[1]) for match in matches if match})


def find_checkpoint(root: Path) -> Path | None:
    """Return a folder's latest checkpoint, megalite's or Megatron's, or None if it has never held one."""
    path = _latest_checkpoint(root)
    if path:
        check_is_checkpoint(path)
    return path


def check_is_checkpoint(path: Path) -> None:
    if not _is_checkpoint(path):
        raise CorruptCheckpointError(f"{path} has no {MANIFEST}, and none of Megatron's files: it is damaged")


def resume_candidates(root: Path, warn: Report, preferred: Callable[[Path], bool] = lambda path: True) -> list[Path]:
    """Return a folder's latest checkpoint, and then the earlier ones to fall back to.

    Without a sound tracker, only the `preferred` checkpoints count, if there are any.
    """
    paths = [checkpoint_path(root, iteration) for iteration in reversed(saved_iterations(root))]
    not_megatrons = [path for path in paths if exists(path / MANIFEST) or not _is_checkpoint(path)]

    def without_tracker(problem: str, candidates: list[Path]) -> list[Path]:
        candidates = [path for path in candidates if preferred(path)] or candidates
        warn(f"{problem}; taking {candidates[0].name}")
        return candidates

    try:
        latest = _latest_checkpoint(root)
    except CorruptCheckpointError as error:
        if not not_megatrons:
            raise
        return without_tracker(str(error), not_megatrons)
    if latest is None:
        return []
    if latest not in paths:  # `root` itself, or Megatron's "release"
        return [latest]
    if not exists(root / TRACKER):
        return without_tracker(f"{root / TRACKER} is missing", paths)
    position = paths.index(latest)
    later = [path for path in paths[:position] if path in not_megatrons and preferred(path)]
    if later:  # as after a rollback
        warn(f"{root / TRACKER} names {latest.name}, although there is {later[0].name}; --ckpt-step chooses another")
    return paths[position:]


def _latest_checkpoint(root: Path) -> Path | None:
    if _is_checkpoint(root) or _holds(root, "rank_*.safetensors"):
        return root
    if exists(root / "latest") and not is_folder(root / "latest") and _holds(root, "global_step*"):
        raise UserError(f"{root} is in DeepSpeed's format; convert it to Megatron's torch or torch_dist format")
    if exists(root / TRACKER):
        return retry_io(lambda: _follow_tracker(root), root / TRACKER)
    iterations = saved_iterations(root)
    if iterations:  # the first save was killed just before it wrote the tracker
        return checkpoint_path(root, iterations[-1])
    return root / "release" if _is_checkpoint(root / "release") else None


def _follow_tracker(root: Path) -> Path:
    tracker = root / TRACKER
    with detect_corruption(tracker), tracker.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(100).strip()
    if text != "release" and not text.isdecimal():
        raise CorruptCheckpointError(f"{tracker} should hold an iteration number, not {text[:40]!r}")
    path = root / text if text == "release" else checkpoint_path(root, int(text))
    if not is_folder(path):
        raise CorruptCheckpointError(f"{tracker} names {path.name}, which is missing")
    return path


def _is_checkpoint(path: Path) -> bool:
    if exists(path / MANIFEST):
        return True
    holds_checkpoints = exists(path / TRACKER) or _holds(path, "iter_*")
    return not holds_checkpoints and _holds(path, *_MEGATRON_FILES)


def _holds(folder: Path, *patterns: str) -> bool:
    names = list_folder(folder)
    return any(fnmatch.filter(names, pattern) for pattern in patterns)


def check_writable(root: Path, after: int, *, dry: bool) -> list[int]:
    """Fail now if saves will. Return the iterations past `after` that the folder already holds."""
    if _is_checkpoint(root):
        raise UserError(f"--save {root} is a checkpoint; give the folder that holds it")
    nearest = nearest_existing(root)
    if not (is_folder(nearest) and os.access(nearest, os.W_OK)):
        raise UserError(f"--save {root}: {nearest} is not a folder that can be written")
    if not dry:
        check_file_system(root)
    later = [iteration for iteration in saved_iterations(root) if iteration > after]
    for iteration in later:
        path = checkpoint_path(root, iteration)
        if not _is_checkpoint(path) and not exists(root / TRACKER):  # beside a tracker, it is a save that was killed
            raise UserError(f"--save {root} holds {path.name}, which megalite did not write; choose another folder")
    return later


def check_file_system(root: Path) -> None:
    """Make each kind of call that a save makes. A quota or a mount can refuse what the permissions allow."""
    try:
        retry_io(lambda: _probe_file_system(root), root)
    except OSError as error:
        raise UserError(f"--save {root} is not a folder that can be written ({error_message(error)})") from error


def _probe_file_system(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".megalite-probe-", dir=root, ignore_cleanup_errors=True) as name:
        folder = Path(name, "temporary")
        folder.mkdir()
        for file in (folder / "old", folder / "new"):  # some mounts of object storage rename only empty folders
            file.write_bytes(b"0")
            fsync(file)
        fsync(folder)
        try:
            folder = folder.rename(Path(name, "final"))
            (folder / "new").replace(folder / "old")
        except OSError as error:
            if transient_cause(error):
                raise
            raise UserError(
                f"{root} is on a file system that cannot rename folders or replace files ({error.strerror}), which "
                "is how a checkpoint is committed; save to another one, and copy finished checkpoints from there"
            ) from error


@dataclass(frozen=True)
class WriterLease:
    """The right to change a --save folder, held as a private folder inside it.

    A job commits or removes a checkpoint by a rename out of its private folder or into it. A job that starts deletes
    the private folders of earlier jobs, whose renames then fail (fencing). So there is one writer at a time, and no
    lock that a killed or frozen job could keep.
    """

    path: Path

    @classmethod
    def acquire(cls, root: Path) -> Self:
        path = _new_lease_path(root)
        # Created first, so that of two jobs that start at once, at least one sees the other.
        retry_io(lambda: path.mkdir(parents=True, exist_ok=True), path)
        for name in fnmatch.filter(list_folder(root), _LEASE_PREFIX + "[0-9a-f]" * _LEASE_DIGITS):
            if name != path.name:
                _revoke_lease(root / name)
        return cls(path)

    @property
    def root(self) -> Path:
        return self.path.parent

    def check(self) -> None:
        if not is_folder(self.path):
            raise UserError(f"another job has taken over {self.root}, or it was moved; give each job its own --save")

    def temporary_folder(self, iteration: int) -> Path:
        """Return where a checkpoint is written before its commit."""
        return self.path / f"iter_{iteration:07d}"

    def is_uncommitted(self, iteration: int) -> bool:
        return exists(self.temporary_folder(iteration)) or exists(self.path / TRACKER)

    def commit(self, iteration: int) -> None:
        """Rename a complete temporary folder into place, and then point the tracker at it."""
        write_synced(self.path / TRACKER, b"%d" % iteration)
        final = checkpoint_path(self.root, iteration)
        if exists(final) and not exists(final / MANIFEST):  # Megatron's, which is never touched
            final = final.with_suffix(_SUFFIX)
        if exists(final):  # another run's, a damaged one, or this run's from before a rollback
            backups = (final.with_suffix(f".replaced-{number}") for number in itertools.count(1))
            self.check()
            self._rename(final, next(backup for backup in backups if not exists(backup)))
        self._rename(self.temporary_folder(iteration), final)
        sync_folder(self.root)  # so that no crash keeps the new tracker without its checkpoint
        self._rename(self.path / TRACKER, self.root / TRACKER)
        sync_folder(self.root)

    def remove(self, checkpoint: Path) -> None:
        """Delete a checkpoint. It is renamed first, so a kill leaves no half of it where checkpoints are looked for."""
        shutil.rmtree(checkpoint.rename(self.path / f"{checkpoint.name}.removed"))

    def release(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _rename(self, source: Path, target: Path) -> None:
        attempts = itertools.count()

        def attempt() -> None:
            if next(attempts) > 0:
                was_renamed = not exists(source)  # the server may have renamed it, and its answer been lost
                self.check()
                if was_renamed:
                    return
            source.replace(target)

        retry_io(attempt, source)


def _new_lease_path(root: Path) -> Path:
    return root / (_LEASE_PREFIX + secrets.token_hex(_LEASE_DIGITS // 2))


def _revoke_lease(path: Path) -> None:
    revoked = _new_lease_path(path.parent)  # if we are killed here, the next job deletes it
    with suppress(FileNotFoundError):
        retry_io(lambda: path.rename(revoked), path)
    shutil.rmtree(revoked, ignore_errors=True)


class _SavedBy(NamedTuple):
    run_id: str | None  # None unless training wrote all that the folder holds
    had_retain_interval: bool


class Retention:
    """A job's retention policy: --keep-last-checkpoints and --save-retain-interval."""

    def __init__(self, flags: CheckpointConfig, damaged: Iterable[str]) -> None:
        self._flags = flags
        self._damaged = {os.path.realpath(path) for path in damaged}
        self._cache: dict[Path, _SavedBy] = {}  # a kept checkpoint's manifest is read once, and again before it goes

    def expired(self, root: Path, committed: RunMetadata) -> Iterator[Path]:
        """Yield the checkpoints before `committed` to remove. Damaged ones and other runs' neither go nor count."""
        keep_last = self._flags.keep_last_checkpoints
        interval = self._flags.save_retain_interval
        if not (keep_last or interval):
            return
        left_to_keep = keep_last - 1 if keep_last else 0
        earlier = [iteration for iteration in saved_iterations(root) if iteration < committed.progress.iteration]
        for iteration in reversed(earlier):
            if interval and iteration % interval == 0 and not left_to_keep:
                continue
            path = checkpoint_path(root, iteration)
            saved_by = self._cache.get(path) or self._read(path)
            if not saved_by or saved_by.run_id != committed.lineage:  # such as the base of a fine-tuning
                continue
            if left_to_keep:
                left_to_keep -= 1
                continue
            # As in Megatron, adding --save-retain-interval to a run does not remove what it has saved so far.
            removable = keep_last or saved_by.had_retain_interval
            if removable and self._read(path) == saved_by:  # a user may have put a file there since
                yield path

    def _read(self, path: Path) -> _SavedBy | None:
        if os.path.realpath(path) in self._damaged:
            return None
        try:
            manifest = read_manifest(path)
            names = set(os.listdir(path))
            untouched = not path.is_symlink() and names - {INDEX, TOKENIZER_FOLDER} == {MANIFEST, *manifest.files}
            if untouched and TOKENIZER_FOLDER in names:
                untouched = set(os.listdir(path / TOKENIZER_FOLDER)) == manifest.run.tokenizer_files.keys()
        except (UserError, OSError):
            return None
        run = manifest.run
        run_id = run.lineage if untouched and run.origin == "megalite" else None
        self._cache[path] = _SavedBy(run_id, bool(run.flags.get("save_retain_interval")))
        return self._cache[path]

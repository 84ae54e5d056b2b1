"""The folder of --save and --load: an iter_N folder for each checkpoint, and a tracker that names the latest."""

import fnmatch
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from megalite.checkpoint.faults import exists, is_folder, names_in, reading
from megalite.checkpoint.manifest import MANIFEST
from megalite.errors import CorruptCheckpointError, UserError, describe
from megalite.fs import retrying, sync, transient_cause

TRACKER = "latest_checkpointed_iteration.txt"
BESIDE = ".megalite"  # a checkpoint whose usual name is taken by a folder of Megatron's
_MEGATRON_FILES = (".metadata", "common.pt", "*.distcp", "mp_rank_*")


def checkpoint_path(root: Path, iteration: int) -> Path:
    path = root / f"iter_{iteration:07d}"
    return path.with_suffix(BESIDE) if exists(path.with_suffix(BESIDE)) else path


def saved_iterations(root: Path) -> list[int]:
    matches = (re.fullmatch(rf"iter_(\d{{7,}})({re.escape(BESIDE)})?", name) for name in names_in(root))
    return sorted({int(match[1]) for match in matches if match})


def find_checkpoint(root: Path) -> Path | None:
    """The checkpoint that a folder stands for, megalite's or Megatron's, or None if it has never held one."""
    path = _latest(root)
    return path and recognised(path)


def recognised(path: Path) -> Path:
    if not _is_checkpoint(path):
        raise CorruptCheckpointError(f"{path} has no {MANIFEST}, and none of Megatron's files: it is damaged")
    return path


def resume_order(
    root: Path, warn: Callable[[str], None], preferred: Callable[[Path], bool] = lambda path: True
) -> list[Path]:
    """The checkpoint that a folder stands for, and then those to fall back to.

    Without a sound tracker, they are the `preferred` ones, if there are any.
    """
    paths = [checkpoint_path(root, iteration) for iteration in reversed(saved_iterations(root))]
    ours = [path for path in paths if exists(path / MANIFEST) or not _is_checkpoint(path)]

    def guess(problem: object, among: list[Path]) -> list[Path]:
        among = list(filter(preferred, among)) or among
        warn(f"{problem}; taking {among[0].name}")
        return among

    try:
        latest = _latest(root)
    except CorruptCheckpointError as error:
        if not ours:
            raise
        return guess(error, ours)
    if latest is None or latest not in paths:
        return [latest] if latest else []
    if not exists(root / TRACKER):
        return guess(f"{root / TRACKER} is missing", paths)
    place = paths.index(latest)
    if later := [path for path in paths[:place] if path in ours and preferred(path)]:  # as after going back
        warn(f"{root / TRACKER} names {latest.name}, although there is {later[0].name}; --ckpt-step chooses another")
    return paths[place:]


def _latest(root: Path) -> Path | None:
    if _is_checkpoint(root) or _holds(root, "rank_*.safetensors"):
        return root
    if exists(root / "latest") and not is_folder(root / "latest") and _holds(root, "global_step*"):
        raise UserError(f"{root} is in DeepSpeed's format; convert it to Megatron's torch or torch_dist format")
    if exists(root / TRACKER):
        text = retrying(lambda: _read_tracker(root), root / TRACKER)
        if text != "release" and not text.isdecimal():
            raise CorruptCheckpointError(f"{root / TRACKER} should hold an iteration number, not {text[:40]!r}")
        path = root / text if text == "release" else checkpoint_path(root, int(text))
        if not is_folder(path):
            raise CorruptCheckpointError(f"{root / TRACKER} names {path.name}, which is missing")
        return path
    if iterations := saved_iterations(root):  # the first save was cut off just before its tracker
        return checkpoint_path(root, iterations[-1])
    return root / "release" if _is_checkpoint(root / "release") else None


def _read_tracker(root: Path) -> str:
    with reading(root / TRACKER), (root / TRACKER).open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(100).strip()


def _is_checkpoint(path: Path) -> bool:
    if exists(path / MANIFEST):
        return True
    holds_others = exists(path / TRACKER) or _holds(path, "iter_*")
    return not holds_others and _holds(path, *_MEGATRON_FILES)


def _holds(folder: Path, *patterns: str) -> bool:
    names = names_in(folder)
    return any(fnmatch.filter(names, pattern) for pattern in patterns)


def check_writable(root: Path, after: int, *, dry: bool) -> list[int]:
    """Fail now if saves will. Return the iterations of the checkpoints that saves may meet."""
    if _is_checkpoint(root):
        raise UserError(f"--save {root} is a checkpoint; give the folder that holds it")
    nearest = next(path for path in (root.absolute(), *root.absolute().parents) if exists(path))
    if not (is_folder(nearest) and os.access(nearest, os.W_OK)):
        raise UserError(f"--save {root}: {nearest} is not a folder that can be written")
    if not dry:
        check_file_system(root)
    later = [iteration for iteration in saved_iterations(root) if iteration > after]
    for path in (checkpoint_path(root, iteration) for iteration in later):
        # Beside a tracker, it is a save that was cut off.
        if not _is_checkpoint(path) and not exists(root / TRACKER):
            raise UserError(f"--save {root} holds {path.name}, which megalite did not write; choose another folder")
    return later


def check_file_system(root: Path) -> None:
    """Make each kind of call that a save makes. A quota or a mount can refuse what the permissions allow."""
    try:
        retrying(lambda: _probe(root), root)
    except OSError as error:
        raise UserError(f"--save {root} is not a folder that can be written ({describe(error)})") from error


def _probe(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".megalite-probe-", dir=root, ignore_cleanup_errors=True) as name:
        draft, final = Path(name, "draft"), Path(name, "final")
        draft.mkdir()
        for file in (draft / "old", draft / "new"):  # some mounts of object storage rename only empty folders
            file.write_bytes(b"0")
            sync(file)
        sync(draft)
        try:
            draft.rename(final)
            (final / "new").replace(final / "old")
        except OSError as error:
            if transient_cause(error):
                raise
            raise UserError(
                f"{root} is on a file system that cannot rename folders or replace files ({error.strerror}), which "
                "is how a checkpoint is published; save to another one, and copy finished checkpoints from there"
            ) from error

"""The right to change a --save folder, and the changes themselves.

A job prepares everything in a folder of its own, and publishes or removes a checkpoint by a rename out of it or into
it. A job that starts takes away the folders of earlier ones, whose renames then fail. So there is one writer at a time,
and no lock that a killed or frozen job could keep.
"""

import fnmatch
import itertools
import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megalite.checkpoint.faults import exists, is_folder, names_in, sync_folder, write_synced
from megalite.checkpoint.folder import BESIDE, TRACKER, checkpoint_path
from megalite.checkpoint.index import INDEX, Row, paginate
from megalite.checkpoint.manifest import MANIFEST, Manifest, RunMetadata
from megalite.checkpoint.shard import Receipt
from megalite.errors import UserError
from megalite.fs import retrying

_PREFIX, _DIGITS = "megalite-job-", 16


@dataclass(frozen=True)
class Claim:
    path: Path

    @classmethod
    def take(cls, root: Path) -> "Claim":
        path = _new_name(root)
        # First, so that of two jobs that start at once, at least one sees the other.
        retrying(lambda: path.mkdir(parents=True, exist_ok=True), path)
        for other in fnmatch.filter(names_in(root), _PREFIX + "[0-9a-f]" * _DIGITS):
            if other != path.name:
                _take_away(root / other)
        return cls(path)

    @property
    def root(self) -> Path:
        return self.path.parent

    def check(self) -> None:
        if not is_folder(self.path):
            raise UserError(f"another job has taken over {self.root}, or it was moved; give each job its own --save")

    def draft(self, iteration: int) -> Path:
        return self.path / f"iter_{iteration:07d}"

    def is_publishing(self, iteration: int) -> bool:
        return exists(self.draft(iteration)) or exists(self.path / TRACKER)

    def publish(
        self,
        run: RunMetadata,
        states: Sequence[str],
        shapes: Mapping[str, tuple[int, ...]],
        receipts: Iterable[Receipt],
    ) -> None:
        """Finish a save whose files are on disk. Until the renames, the folder stands for what it did before."""
        iteration, files, rows_of = run.progress.iteration, {}, {name: list[Row]() for name in shapes}
        for receipt in receipts:
            files[receipt.file] = (receipt.size, receipt.header_checksum)
            for name, row in receipt.rows:
                rows_of[name].append(row)
        index, pages = paginate(rows_of)
        manifest = Manifest(run=run, states=list(states), shapes=dict(shapes), files=dict(files), pages=pages)
        draft, final = self.draft(iteration), checkpoint_path(self.root, iteration)
        write_synced(draft / INDEX, index)
        write_synced(draft / MANIFEST, manifest.to_json())
        sync_folder(draft)
        write_synced(self.path / TRACKER, b"%d" % iteration)

        if exists(final) and not exists(final / MANIFEST):  # Megatron's, which is never touched
            final = final.with_suffix(BESIDE)
        if exists(final):  # another run's, a damaged one, or one that this run was taken back before
            names = (final.with_suffix(f".replaced-{number}") for number in itertools.count(1))
            self.check()
            self._rename(final, next(name for name in names if not exists(name)))
        self._rename(draft, final)
        sync_folder(self.root)  # so that no crash keeps the new tracker without its checkpoint
        self._rename(self.path / TRACKER, self.root / TRACKER)
        sync_folder(self.root)

    def remove(self, checkpoint: Path) -> None:
        """It vanishes whole, so a kill leaves no part of it where a checkpoint is looked for."""
        shutil.rmtree(checkpoint.rename(self.path / f"{checkpoint.name}.removed"))

    def _rename(self, source: Path, target: Path) -> None:
        attempts = itertools.count()

        def attempt() -> None:
            if next(attempts) > 0:
                was_done = not exists(source)  # the server may have renamed it, and its answer been lost
                self.check()
                if was_done:
                    return
            source.replace(target)

        retrying(attempt, source)

    def release(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _new_name(root: Path) -> Path:
    return root / (_PREFIX + secrets.token_hex(_DIGITS // 2))


def _take_away(other: Path) -> None:
    removed = _new_name(other.parent)
    with suppress(FileNotFoundError):
        retrying(lambda: other.rename(removed), other)
    shutil.rmtree(removed, ignore_errors=True)

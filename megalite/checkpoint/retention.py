"""Which checkpoints to remove once a newer one is published."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from megalite.checkpoint.folder import checkpoint_path, saved_iterations
from megalite.checkpoint.index import INDEX
from megalite.checkpoint.manifest import MANIFEST, RunMetadata, read_manifest
from megalite.checkpoint.tokenizer import TOKENIZER_FOLDER
from megalite.config.checkpoint import CheckpointConfig
from megalite.errors import UserError


class _Provenance(NamedTuple):
    lineage: str | None  # None unless training wrote all that the folder holds
    had_retain_interval: bool


class Retention:
    """One job's. It reads a kept checkpoint's manifest once, and again only before that checkpoint goes."""

    def __init__(self, root: Path, flags: CheckpointConfig, damaged: Collection[Path]) -> None:
        self._root, self._flags = root, flags
        self._damaged = {path.name for path in damaged if path.parent.resolve() == root.resolve()}
        self._known: dict[int, _Provenance] = {}

    def expired(self, published: RunMetadata) -> Iterator[Path]:
        """Only earlier ones. Those that are damaged, or are not purely this run's, neither go nor count."""
        keep_last, interval = self._flags.keep_last_checkpoints, self._flags.save_retain_interval
        if not (keep_last or interval):
            return
        room = (keep_last or 1) - 1
        earlier = [each for each in saved_iterations(self._root) if each < published.progress.iteration]
        for iteration in reversed(earlier):
            if interval and iteration % interval == 0 and not room:
                continue
            provenance = self._known.get(iteration) or self._read(iteration)
            if not provenance or provenance.lineage != published.lineage:  # such as what is being fine-tuned
                continue
            if room:
                room -= 1
                continue
            # As in Megatron, adding --save-retain-interval to a run does not thin out what it has saved so far.
            removable = keep_last or provenance.had_retain_interval
            if removable and self._read(iteration) == provenance:  # a user may have put a file there since
                yield checkpoint_path(self._root, iteration)

    def _read(self, iteration: int) -> _Provenance | None:
        path = checkpoint_path(self._root, iteration)
        if path.name in self._damaged:
            return None
        try:
            manifest = read_manifest(path)
            written = {MANIFEST, *manifest.files}
            pure = not path.is_symlink() and set(os.listdir(path)) - {INDEX, TOKENIZER_FOLDER} == written
            if (path / TOKENIZER_FOLDER).exists():
                pure = pure and set(os.listdir(path / TOKENIZER_FOLDER)) == manifest.run.tokenizer_files.keys()
        except (UserError, OSError):
            return None
        run = manifest.run
        lineage = run.lineage if pure and run.origin == "megalite" else None
        self._known[iteration] = _Provenance(lineage, bool(run.flags.get("save_retain_interval")))
        return self._known[iteration]

"""Loading with resharding: each rank reads the stored boxes that overlap its own shards, and checks every byte."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.folder import find_checkpoint
from megalite.checkpoint.format import (
    INDEX,
    MANIFEST,
    Checkpoint,
    StoredBox,
    detect_corruption,
    read_index_page,
    read_manifest,
)
from megalite.checkpoint.megatron.reader import MegatronCheckpoint
from megalite.checkpoint.shards import ShardReader, local_chunks
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.sharding import Box
from megalite.core.zero.store import ParameterStore
from megalite.errors import CorruptCheckpointError, UserError
from megalite.fs import exists, retry_io


def open_checkpoint(path: Path) -> Checkpoint:
    """Open one checkpoint, megalite's or Megatron's, as `find_checkpoint` names it."""
    reader = NativeCheckpoint if exists(path / MANIFEST) else MegatronCheckpoint
    return retry_io(lambda: reader(path), path)


def open_latest(flag: str, folder: str | Path) -> Checkpoint:
    """Open the latest checkpoint of the folder that a flag names, with no fallback to an earlier one."""
    path = find_checkpoint(Path(folder))
    if path is None:
        raise UserError(f"{flag} {folder} holds no checkpoint")
    return open_checkpoint(path)


def read_full_weight(checkpoint: Checkpoint, name: str) -> Tensor:
    shape = checkpoint.shapes[name]
    return checkpoint.read("weight", name, Box((0,) * len(shape), shape))


def load_checkpoint(
    source: Checkpoint, store: ParameterStore, states: Sequence[str], world: Group, *, partial: bool = False
) -> None:
    """Fill the master weights and the optimizer states among `states`, or fail on all ranks.

    With `partial`, a tensor that only one side has is skipped, as by torch's `strict=False`.
    """
    shapes = {name: spec.shape for name, spec in store.specs.items()}
    names = shapes.keys() & source.shapes.keys() if partial else shapes.keys() | source.shapes.keys()
    for name in sorted(names):
        stored = source.shapes.get(name, "absent")
        wanted = shapes.get(name, "absent")
        if stored != wanted:
            raise UserError(f"{name} is {stored} in {source.path}, but {wanted} in this model")

    def read_local_chunks() -> None:
        for chunk in local_chunks(store, states, owned_only=False):
            if chunk.name in names:
                for state in chunk.stored_states:
                    chunk.write(state, source.read(state, chunk.name, chunk.box))

    all_ranks_or_raise(world, read_local_chunks)
    store.copy_main_to_model()


class NativeCheckpoint:
    """A `Checkpoint` in megalite's own format."""

    unsupported: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        self.path = path
        self.run = manifest.run
        self.states = manifest.states
        self.shapes = manifest.shapes
        self._manifest = manifest
        self._open_shard = functools.lru_cache(64)(lambda name: ShardReader(path / name, *manifest.files[name]))
        self._read_page = functools.lru_cache(64)(lambda page: read_index_page(path, page))

        missing = manifest.files.keys() - os.listdir(path)  # one call, however many ranks there were
        if missing:
            raise CorruptCheckpointError(f"{path / min(missing)} is missing")
        if manifest.pages:
            with detect_corruption(path / INDEX):
                size = (path / INDEX).stat().st_size
                expected = sum(page.length for pages in manifest.pages.values() for page in pages)
                if size != expected:
                    raise ValueError(f"it has {size:,} bytes, and {MANIFEST} says {expected:,}")

    def boxes(self, name: str, box: Box) -> list[StoredBox]:
        """Return the stored boxes of a tensor that overlap `box`."""
        candidates = list(self._manifest.boxes.get(name, ()))
        for page in self._manifest.pages.get(name, ()):
            if _overlap(page.bounds, box):
                candidates += retry_io(functools.partial(self._read_page, page), self.path)
        return [stored for stored in candidates if _overlap(stored.box, box)]

    def read(self, state: str, name: str, box: Box) -> Tensor:
        boxes = self.boxes(name, box)
        overlaps = [stored.box.intersect(box) for stored in boxes]
        not_covered = CorruptCheckpointError(f"{self.path / MANIFEST} is damaged: its boxes do not cover {name}")
        if not boxes or sum(overlap.numel for overlap in overlaps) != box.numel:
            raise not_covered
        # Read before the result is allocated, so that its size is one that the files really have.
        tensors = [self._read_stored(state, name, stored) for stored in boxes]
        if len(boxes) == 1:
            return tensors[0][box.within(boxes[0].box)]
        result = tensors[0].new_empty(box.shape)
        filled = torch.zeros(box.shape, dtype=torch.bool)
        for stored, overlap, values in zip(boxes, overlaps, tensors, strict=True):
            result[overlap.within(box)] = values[overlap.within(stored.box)]
            filled[overlap.within(box)] = True
        if not filled.all():
            raise not_covered
        return result

    def _read_stored(self, state: str, name: str, stored: StoredBox) -> Tensor:
        with detect_corruption(self.path / INDEX):
            file = self.path / stored.file

        def attempt() -> Tensor:
            with detect_corruption(file):
                try:
                    shard = self._open_shard(stored.file)
                    states = [each for each in self.states if shard.has(each, name, stored.box)]
                    if len(states) != len(stored.checksums):
                        raise ValueError(f"it has other states of {name} than {INDEX} lists")
                    if state not in states:
                        raise UserError(f"{self.path} has no {state} of {name}; add --no-load-optim or --finetune")
                    return shard.read(state, name, stored.box, stored.checksums[states.index(state)])
                except OSError:
                    self._open_shard.cache_clear()  # a stale handle stays stale
                    raise

        return retry_io(attempt, file)


def _overlap(one: Box, other: Box) -> bool:
    corners = zip(one.start, one.shape, other.start, other.shape, strict=True)
    return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in corners)

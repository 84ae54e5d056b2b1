"""Reads megalite's own format, and checks every byte that it reads."""

import functools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.faults import reading
from megalite.checkpoint.index import INDEX, StoredBox, read_page
from megalite.checkpoint.manifest import MANIFEST, read_manifest
from megalite.checkpoint.shard import ShardReader, check_header, raw_bytes
from megalite.core.sharding import Box
from megalite.errors import CorruptCheckpointError
from megalite.fs import retrying


class NativeCheckpoint:
    unsupported: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self._manifest = manifest = read_manifest(path)
        self.path, self.run, self.states, self.shapes = path, manifest.run, manifest.states, manifest.shapes
        if missing := manifest.files.keys() - os.listdir(path):  # one call, however many ranks there were
            raise CorruptCheckpointError(f"{path / min(missing)} is missing")
        with reading(path / INDEX):
            if manifest.pages and (size := (path / INDEX).stat().st_size) != manifest.index_size:
                raise ValueError(f"it has {size:,} bytes, and {MANIFEST} says {manifest.index_size:,}")
        self._open = functools.lru_cache(maxsize=64)(functools.partial(_open, path, manifest.files))
        self._page = functools.lru_cache(maxsize=64)(functools.partial(read_page, path))

    def boxes(self, name: str, box: Box) -> list[StoredBox]:
        """Those that overlap `box`."""
        pages = [page for page in self._manifest.pages.get(name, ()) if _overlap(page.bounds, box)]
        near = [*self._manifest.boxes.get(name, ()), *(stored for page in pages for stored in self._page(page))]
        return [stored for stored in near if _overlap(stored.box, box)]

    def read(self, state: str, name: str, box: Box) -> Tensor:
        boxes = self.boxes(name, box)
        overlaps = [stored.box.intersect(box) for stored in boxes]
        gaps = CorruptCheckpointError(f"{self.path / MANIFEST} is damaged: its boxes do not cover {name}")
        if not boxes or sum(overlap.numel for overlap in overlaps) != box.numel:
            raise gaps
        # Read before anything is allocated, so that sizes are ones that the files really have.
        parts = [self._read_stored(state, name, stored) for stored in boxes]
        if len(parts) == 1:
            return parts[0][box.within(boxes[0].box)]
        result, filled = parts[0].new_empty(box.shape), torch.zeros(box.shape, dtype=torch.bool)
        for stored, overlap, values in zip(boxes, overlaps, parts, strict=True):
            result[overlap.within(box)], filled[overlap.within(box)] = values[overlap.within(stored.box)], True
        if not filled.all():
            raise gaps
        return result

    def _read_stored(self, state: str, name: str, stored: StoredBox) -> Tensor:
        with reading(self.path / INDEX):
            file, expected = self.path / stored.file, stored.checksums[self.states.index(state)]

        def attempt() -> Tensor:
            with reading(file):
                try:
                    values = self._open(stored.file).read(state, name, stored.box)
                except OSError:
                    self._open.cache_clear()  # a stale handle stays stale
                    raise
                if zlib.crc32(raw_bytes(values)) != expected:
                    raise ValueError(f"the {state} of {name} does not match its checksum")
            return values

        return retrying(attempt, file)


def _open(folder: Path, files: dict[str, tuple[int, ...]], name: str) -> ShardReader:
    if files[name]:
        check_header(folder / name, *files[name])
    return ShardReader(folder / name)


def _overlap(one: Box, other: Box) -> bool:
    corners = zip(one.start, one.shape, other.start, other.shape, strict=True)
    return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in corners)

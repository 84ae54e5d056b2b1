"""Says which file holds each box. It is cut into pages, so that a rank reads only the part near its own elements."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megalite.checkpoint.faults import reading
from megalite.core.sharding import Box
from megalite.fs import retrying

INDEX = "boxes.jsonl"
PAGE_ROWS = 128

# A stored box as JSON: start, shape, file, and a checksum for each state. A save has millions, so they stay lists.
Row = list[Any]


class StoredBox(NamedTuple):
    box: Box
    file: str
    checksums: tuple[int, ...]  # in the order of the manifest's states


class Page(NamedTuple):
    """A line of the index."""

    bounds: Box  # holds all of its boxes
    offset: int
    length: int
    checksum: int


def paginate(rows_of: Mapping[str, Sequence[Row]]) -> tuple[bytes, dict[str, list[Page]]]:
    """The index's content, and each tensor's pages."""
    content, pages = bytearray(), {name: list[Page]() for name in rows_of}
    for name, unsorted in rows_of.items():
        rows = sorted(unsorted)
        for first in range(0, len(rows), PAGE_ROWS):
            page = rows[first : first + PAGE_ROWS]
            dims = range(len(page[0][0]))
            start = tuple(min(row[0][dim] for row in page) for dim in dims)
            shape = tuple(max(row[0][dim] + row[1][dim] for row in page) - start[dim] for dim in dims)
            line = json.dumps(page, separators=(",", ":")).encode() + b"\n"
            pages[name].append(Page(Box(start, shape), len(content), len(line), zlib.crc32(line)))
            content += line
    return bytes(content), pages


def read_page(folder: Path, page: Page) -> list[StoredBox]:
    return retrying(lambda: _read_page(folder / INDEX, page), folder / INDEX)


def _read_page(path: Path, page: Page) -> list[StoredBox]:
    with reading(path), path.open("rb") as file:
        file.seek(page.offset)
        line = file.read(page.length)
        if zlib.crc32(line) != page.checksum:
            raise ValueError("it does not match its checksum in manifest.json")
        return [stored_box(row, page.bounds) for row in json.loads(line)]


def stored_box(row: Row, bounds: Box) -> StoredBox:
    start, shape, file, checksums = row
    return StoredBox(box_within(start, shape, bounds), file, counts(checksums))


def box_within(start: Any, shape: Any, bounds: Box) -> Box:
    box = Box(counts(start), counts(shape))
    corners = zip(box.start, box.shape, bounds.start, bounds.shape, strict=True)
    if not all(low <= first and first + size <= low + room for first, size, low, room in corners):
        raise ValueError(f"{box} lies outside {bounds}")
    return box


def counts(values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError(f"{values!r} is not a list of counts")
    return tuple(values)

"""The checkpoint format: the metadata of a run, the manifest and the box index. docs/checkpoints.md specifies them.

The index says which file holds each box. It is split into pages, so that a rank reads only those near its own shards.
Everything that is read is validated, so a corrupt file gives a `CorruptCheckpointError` and never wrong values.
"""

import dataclasses
import json
import re
import types
import typing
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from megalite.core.sharding import Box
from megalite.core.train_state import LossScale, TrainState
from megalite.errors import CorruptCheckpointError, UserError
from megalite.fs import FileSystemError, retry_io, sync_folder, write_synced

MANIFEST = "manifest.json"
INDEX = "boxes.jsonl"
TOKENIZER_FOLDER = "tokenizer"
FORMAT_VERSION = 4
PAGE_ROWS = 128
_MAX_MANIFEST_BYTES = 2**30

# Formats 1 and 2 store one table of flags, in which a script's own follow this one, the last of megalite's then.
_LAST_FLAG_OF_FORMAT_2 = "verify_full_size"

# A `StoredBox` as JSON: [start, shape, file, checksums]. A save has millions, so they stay lists.
IndexRow = list[Any]


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The run that wrote a checkpoint. The field names are the keys under "run" in the manifest."""

    flags: dict[str, Any]  # by field name
    vocab_size: int
    tokenizer: str  # a hash of its content; empty if that is not known
    schedule: dict[str, Any]  # of the learning rate and the weight decay, in samples
    train_samples: int
    progress: TrainState
    origin: str = "megalite"  # or "megatron" or "huggingface": the program that trained these weights
    data: dict[str, Any] | None = None  # the sample order; None if only the flags describe it
    lineage: str = ""  # the run id: drawn when a run starts and kept by its resumes, as a folder may hold several runs
    script_flags: dict[str, Any] = field(default_factory=dict)  # those that its script declared
    modifications: list[str] | None = None  # how its script's model differs from the stock GPT; None if not known
    update_rules: dict[str, str] = field(default_factory=dict)  # parameter -> the class of its script's rule, if any
    tokenizer_files: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each file in TOKENIZER_FOLDER
    # These are None or empty before format 4.
    software: dict[str, str] = field(default_factory=dict)  # versions, and the script's git commit
    script_arguments: list[str] | None = None  # the words of its script's flags
    parent: str | None = None  # the checkpoint that it began from; empty for random weights
    is_branch: bool = False  # whether it took more of that than the weights
    flags_changed_at: list[int] = field(default_factory=list)  # the steps after which it was resumed with other flags
    averaged: dict[str, float] = field(default_factory=dict)  # if it is a mean: the share of each checkpoint

    @property
    def consumed_tokens(self) -> int:
        """A checkpoint that does not count them is taken to have had one sequence length."""
        progress = self.progress
        return progress.consumed_train_tokens or progress.consumed_train_samples * self.flags.get("seq_length", 0)


class Checkpoint(Protocol):
    """Full tensors under megalite's names and shapes, whichever program wrote them. Opening one reads no tensor."""

    path: Path
    run: RunMetadata
    states: list[str]  # "weight", then the optimizer's states
    shapes: dict[str, tuple[int, ...]]
    unsupported: Sequence[str]  # "--flag value": settings of its model that megalite lacks, and `run.flags` leaves out
    warnings: Sequence[str]  # about what its writer did, for whoever loads it

    def read(self, state: str, name: str, box: Box) -> Tensor:
        """Return a box of a tensor, on the host and in the widest stored precision. It must not be written to."""


class StoredBox(NamedTuple):
    box: Box
    file: str
    checksums: tuple[int, ...]  # of the states that this tensor has, in the manifest's order


class IndexPage(NamedTuple):
    """Where a line of the index lies, and a box that contains all the boxes in that line."""

    bounds: Box
    offset: int
    length: int
    checksum: int


class ShardInfo(NamedTuple):
    """What the manifest and the index need to know of a shard file that has been written."""

    file: str
    size: int
    header_checksum: int
    rows: list[tuple[str, IndexRow]]  # each with its tensor's name


@dataclass(frozen=True, kw_only=True)
class Manifest:
    run: RunMetadata
    states: list[str]
    shapes: dict[str, tuple[int, ...]]
    files: dict[str, tuple[int, ...]]  # the size and the header's checksum; neither in format 1
    pages: dict[str, list[IndexPage]] = field(default_factory=dict)
    boxes: dict[str, list[StoredBox]] = field(default_factory=dict)  # in format 1, which has no index


def write_manifest(
    folder: Path,
    run: RunMetadata,
    states: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    shards: Sequence[ShardInfo],
) -> None:
    """Complete a folder of shard files with the index and the manifest."""
    rows: dict[str, list[IndexRow]] = {name: [] for name in shapes}
    for shard in shards:
        for name, row in shard.rows:
            rows[name].append(row)
    index, pages = _paginate(rows)
    content = {
        "version": FORMAT_VERSION,
        "run": dataclasses.asdict(run),
        "states": states,
        "shapes": shapes,
        "files": {shard.file: [shard.size, shard.header_checksum] for shard in shards},
        "pages": pages,
    }
    write_synced(folder / INDEX, index)
    write_synced(folder / MANIFEST, checksummed_json(content))
    sync_folder(folder)


def _paginate(rows_by_tensor: Mapping[str, list[IndexRow]]) -> tuple[bytes, dict[str, list[Any]]]:
    """Return the content of the index, and each tensor's pages as the manifest lists them."""
    index = bytearray()
    pages: dict[str, list[Any]] = {name: [] for name in rows_by_tensor}
    for name, rows in rows_by_tensor.items():
        rows.sort()
        for first in range(0, len(rows), PAGE_ROWS):
            page = rows[first : first + PAGE_ROWS]
            dims = range(len(page[0][0]))
            low = [min(start[dim] for start, *_ in page) for dim in dims]
            high = [max(start[dim] + shape[dim] for start, shape, *_ in page) for dim in dims]
            line = json.dumps(page, separators=(",", ":")).encode() + b"\n"
            pages[name].append([low, [high[dim] - low[dim] for dim in dims], len(index), len(line), zlib.crc32(line)])
            index += line
    return bytes(index), pages


def checksummed_json(content: dict[str, Any]) -> bytes:
    """Return JSON whose first key is a checksum of the bytes that follow. Later formats must keep this form."""
    rest = json.dumps(content, separators=(",", ":")).encode()[1:]
    return b'{"checksum":%d,%b' % (zlib.crc32(rest), rest)


@contextmanager
def detect_corruption(path: Path) -> Iterator[None]:
    """Report a missing or malformed file as corrupt. Other errors, as of permissions or I/O, only get its name."""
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


def read_manifest(folder: Path) -> Manifest:
    with detect_corruption(folder / MANIFEST):
        content = _read_checksummed_json(folder / MANIFEST)
        run = _parse_run(content["run"], content["version"])
        numbered = re.fullmatch(r"iter_(\d+)(\.megalite)?", folder.name)
        if numbered and int(numbered[1]) != run.progress.iteration:
            raise ValueError(f"it is that of iteration {run.progress.iteration}")
        states = content["states"]
        if states[:1] != ["weight"] or len({state for state in states if isinstance(state, str)}) != len(states):
            raise ValueError(f"its states are {states!r}")
        shapes = {name: _parse_counts(shape) for name, shape in content["shapes"].items()}

        pages, boxes = {}, {}
        for name, shape in shapes.items():
            full = Box((0,) * len(shape), shape)
            if content["version"] == 1:
                boxes[name] = [_parse_format_1_box(entry, states, full) for entry in content["boxes"][name]]
            else:
                pages[name] = [_parse_page(entry, full) for entry in content["pages"][name]]
        if content["version"] == 1:
            files: dict[str, tuple[int, ...]] = {stored.file: () for name in boxes for stored in boxes[name]}
        else:
            files = {name: _parse_counts([size, checksum]) for name, (size, checksum) in content["files"].items()}
        if not all(re.fullmatch(r"\w+\.safetensors", name) for name in files):
            raise ValueError("it names a file that is not a checkpoint's")
        return Manifest(run=run, states=states, shapes=shapes, files=files, pages=pages, boxes=boxes)


def try_read_run(folder: Path) -> RunMetadata | None:
    """Return None if the checkpoint is not megalite's, or its manifest is corrupt. An I/O error is neither."""
    try:
        return retry_io(lambda: read_manifest(folder), folder).run
    except FileSystemError:
        raise
    except (UserError, PermissionError):
        return None


def read_index_page(folder: Path, page: IndexPage) -> list[StoredBox]:
    with detect_corruption(folder / INDEX), (folder / INDEX).open("rb") as file:
        file.seek(page.offset)
        line = file.read(page.length)
        if zlib.crc32(line) != page.checksum:
            raise ValueError(f"it does not match its checksum in {MANIFEST}")
        return [_parse_row(row, page.bounds) for row in json.loads(line)]


def _read_checksummed_json(path: Path) -> dict[str, Any]:
    size = path.stat().st_size
    if size > _MAX_MANIFEST_BYTES:
        raise ValueError(f"it has {size:,} bytes")
    raw = path.read_bytes()
    prefix = re.match(rb'\{"checksum":(\d{1,10}),', raw)
    if prefix and int(prefix[1]) != zlib.crc32(raw[prefix.end() :]):
        raise ValueError("its checksum is wrong")
    content = json.loads(raw)
    if not prefix:  # format 1 has a checksum of the sorted content
        covered = {key: value for key, value in content.items() if key not in ("version", "checksum")}
        if content["version"] != 1 or content["checksum"] != zlib.crc32(json.dumps(covered, sort_keys=True).encode()):
            raise ValueError("its checksum is wrong")
    version = content["version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; a newer megalite wrote it, and is needed to read it")
    return content


def _parse_run(run: dict[str, Any], version: int) -> RunMetadata:
    progress = run["progress"]
    for name, value in progress.items():
        if isinstance(value, int) and value < 0:
            raise ValueError(f"its {name} is {value}")
    if progress["loss_scale"]:
        progress["loss_scale"] = _parse_dataclass(LossScale, progress["loss_scale"])
    run["progress"] = _parse_dataclass(TrainState, progress)
    names = list(run["flags"])
    if version < 3 and _LAST_FLAG_OF_FORMAT_2 in names:  # an imported model lacks it, and has no script
        script_names = names[names.index(_LAST_FLAG_OF_FORMAT_2) + 1 :]
        run["script_flags"] = {name: run["flags"].pop(name) for name in script_names}
    return _parse_dataclass(RunMetadata, run)


def _parse_dataclass(cls: Any, values: dict[str, Any]) -> Any:
    """Build a dataclass from JSON values, which must have the types of its fields."""
    for name, hint in typing.get_type_hints(cls).items():
        options = typing.get_args(hint) if isinstance(hint, types.UnionType) else [hint]
        allowed = [typing.get_origin(option) or option for option in options]
        if float in allowed:
            allowed.append(int)
        if name in values and type(values[name]) not in allowed:
            raise ValueError(f"its {name} is {values[name]!r}")
    return cls(**values)


def _parse_page(entry: list[Any], full: Box) -> IndexPage:
    start, shape, *location = entry
    return IndexPage(_parse_box(start, shape, full), *_parse_counts(location))


def _parse_row(row: IndexRow, bounds: Box) -> StoredBox:
    start, shape, file, checksums = row
    return StoredBox(_parse_box(start, shape, bounds), file, _parse_counts(checksums))


def _parse_format_1_box(entry: dict[str, Any], states: Sequence[str], full: Box) -> StoredBox:
    checksums = [entry["checksums"][state] for state in states]
    return _parse_row([entry["box"]["start"], entry["box"]["shape"], entry["file"], checksums], full)


def _parse_box(start: Any, shape: Any, bounds: Box) -> Box:
    box = Box(_parse_counts(start), _parse_counts(shape))
    for first, size, bounds_first, bounds_size in zip(box.start, box.shape, bounds.start, bounds.shape, strict=True):
        if first < bounds_first or first + size > bounds_first + bounds_size:
            raise ValueError(f"{box} lies outside {bounds}")
    return box


def _parse_counts(values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError(f"{values!r} is not a list of counts")
    return tuple(values)

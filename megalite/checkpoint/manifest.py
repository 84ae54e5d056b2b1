"""The JSON file that describes a checkpoint. docs/checkpoints.md defines the format."""

import dataclasses
import json
import re
import typing
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megalite.checkpoint.faults import reading
from megalite.checkpoint.index import Page, StoredBox, box_within, counts, stored_box
from megalite.config.job import FLAG_FIELDS
from megalite.core.sharding import Box
from megalite.core.train_state import LossScale, TrainState
from megalite.errors import UserError
from megalite.fs import FileSystemError, retrying

MANIFEST = "manifest.json"
FORMAT_VERSION = 3
_MOST_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """What the run that wrote a checkpoint was."""

    flags: dict[str, Any]  # by field name
    vocab_size: int
    tokenizer: str  # a hash of its content; empty if that is not known
    schedule: dict[str, Any]  # of the learning rate and the weight decay, in samples
    train_samples: int
    progress: TrainState
    origin: str = "megalite"  # or "megatron" or "huggingface": who trained these very weights
    data: dict[str, Any] | None = None  # how its samples were laid out; None if only the flags say
    lineage: str = ""  # drawn when a run starts and kept by its resumes, since a folder may hold several runs
    script_flags: dict[str, Any] = field(default_factory=dict)  # those that its script declared
    modifications: list[str] | None = None  # by which its script's model differs from the stock GPT; None if not known
    tokenizer_files: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each that the checkpoint carries


@dataclass(frozen=True, kw_only=True)
class Manifest:
    run: RunMetadata
    states: list[str]  # "weight", and the optimizer's moments
    shapes: dict[str, tuple[int, ...]]
    files: dict[str, tuple[int, ...]]  # the size and the header's checksum; neither in version 1
    pages: dict[str, list[Page]]
    boxes: dict[str, list[StoredBox]] = field(default_factory=dict)  # in version 1, which has no pages

    @property
    def index_size(self) -> int:
        return sum(page.length for pages in self.pages.values() for page in pages)

    def to_json(self) -> bytes:
        pages = {name: [(p.bounds.start, p.bounds.shape, *p[1:]) for p in own] for name, own in self.pages.items()}
        content = {"version": FORMAT_VERSION, "run": dataclasses.asdict(self.run), "states": self.states}
        return sealed(content | {"shapes": self.shapes, "files": self.files, "pages": pages})


def sealed(content: dict[str, Any]) -> bytes:
    """JSON whose first key is a checksum of the bytes that follow. Later versions must keep this form."""
    rest = json.dumps(content, separators=(",", ":")).encode()[1:]
    return b'{"checksum":%d,%b' % (zlib.crc32(rest), rest)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reading(path):
        content = _unsealed(path)
        run, states = content["run"], content["states"]
        scale = run["progress"]["loss_scale"]
        progress = _record(TrainState, run["progress"] | {"loss_scale": scale and _record(LossScale, scale)})
        if (named := re.fullmatch(r"iter_(\d+)(\.megalite)?", folder.name)) and int(named[1]) != progress.iteration:
            raise ValueError(f"it is that of iteration {progress.iteration}")
        if states[:1] != ["weight"] or len({state for state in states if isinstance(state, str)}) != len(states):
            raise ValueError(f"its states are {states!r}")
        shapes = {name: counts(shape) for name, shape in content["shapes"].items()}
        wholes = {name: Box((0,) * len(shape), shape) for name, shape in shapes.items()}
        tables = _version_1_tables(content, wholes) if content["version"] == 1 else _tables(content, wholes)
        if not all(re.fullmatch(r"\w+\.safetensors", name) for name in tables["files"]):
            raise ValueError("it names a file that is not a checkpoint's")
        if content["version"] < 3:
            run |= _split_flags(run["flags"])
        return Manifest(run=_record(RunMetadata, run | {"progress": progress}), states=states, shapes=shapes, **tables)


def stored_run(folder: Path) -> RunMetadata | None:
    """None if the checkpoint is not megalite's, or its manifest is damaged. An I/O error is neither."""
    try:
        return retrying(lambda: read_manifest(folder), folder).run
    except FileSystemError:
        raise
    except (UserError, PermissionError):
        return None


def _unsealed(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise ValueError(f"it has {size:,} bytes")
    raw = path.read_bytes()
    if seal := re.match(rb'\{"checksum":(\d{1,10}),', raw):
        intact = int(seal[1]) == zlib.crc32(raw[seal.end() :])
        content = json.loads(raw) if intact else {}
    else:
        content = json.loads(raw)
        covered = {key: value for key, value in content.items() if key not in ("version", "checksum")}
        checksum = zlib.crc32(json.dumps(covered, sort_keys=True).encode())
        intact = (content["version"], content["checksum"]) == (1, checksum)
    if not intact:
        raise ValueError("its checksum is wrong")
    if (version := content["version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; a newer megalite wrote it, and is needed to read it")
    return content


def _split_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Before version 3, a script's flags stood among megalite's, which then had none of the replaceable ones."""
    ours = {each.name for each in FLAG_FIELDS if not each.metadata["replaceable"]} | {"world_size"}
    return {
        "flags": {name: value for name, value in flags.items() if name in ours},
        "script_flags": {name: value for name, value in flags.items() if name not in ours},
    }


def _tables(content: dict[str, Any], wholes: dict[str, Box]) -> dict[str, Any]:
    files = {name: counts([size, checksum]) for name, (size, checksum) in content["files"].items()}
    pages = {
        name: [Page(box_within(start, shape, whole), *counts(rest)) for start, shape, *rest in content["pages"][name]]
        for name, whole in wholes.items()
    }
    return {"files": files, "pages": pages}


def _version_1_tables(content: dict[str, Any], wholes: dict[str, Box]) -> dict[str, Any]:
    def convert(entry: dict[str, Any], whole: Box) -> StoredBox:
        checksums = [entry["checksums"][state] for state in content["states"]]
        return stored_box([entry["box"]["start"], entry["box"]["shape"], entry["file"], checksums], whole)

    boxes = {name: [convert(entry, whole) for entry in content["boxes"][name]] for name, whole in wholes.items()}
    return {"files": {stored.file: () for own in boxes.values() for stored in own}, "pages": {}, "boxes": boxes}


def _record(kind: Any, values: dict[str, Any]) -> Any:
    """A dataclass whose values have the types of their fields. No count of progress is negative."""
    for name, hint in typing.get_type_hints(kind).items():
        options = typing.get_args(hint) if type(None) in typing.get_args(hint) else [hint]
        types = [typing.get_origin(option) or option for option in options]
        types += [int] * (float in types) + [list] * (tuple in types)  # as JSON has them
        if name in values and (
            type(values[name]) not in types or (kind is TrainState and hint is int and values[name] < 0)
        ):
            raise ValueError(f"its {name} is {values[name]!r}")
    return kind(**values)

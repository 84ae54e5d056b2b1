"""The copy of its tokenizer's files that a checkpoint carries, so that it can be used on any machine."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from megalite.checkpoint.base import Checkpoint
from megalite.disk import sync

TOKENIZER_FOLDER = "tokenizer"


def tokenizer_checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}


def write_tokenizer(checkpoint: Path, files: Mapping[str, bytes]) -> None:
    if not files:
        return
    folder = checkpoint / TOKENIZER_FOLDER
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
        sync(folder / name)
    sync(folder)


def carried_tokenizer(checkpoint: Checkpoint) -> Path | None:
    """The folder, if it holds the files as they were saved. Losing them does not make the weights any worse."""
    folder, checksums = checkpoint.path / TOKENIZER_FOLDER, checkpoint.run.tokenizer_files
    if not checksums or not folder.is_dir():
        return None
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name in checksums}
    return folder if tokenizer_checksums(files) == checksums else None

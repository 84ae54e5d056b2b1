"""The copy of its tokenizer's files that a checkpoint carries, so that it can be used on any machine."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.faults import names_in, sync_folder, write_synced
from megalite.fs import retrying

TOKENIZER_FOLDER = "tokenizer"


def tokenizer_checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}


def write_tokenizer(checkpoint: Path, files: Mapping[str, bytes]) -> None:
    if not files:
        return
    folder = checkpoint / TOKENIZER_FOLDER
    retrying(lambda: folder.mkdir(exist_ok=True), folder)
    for name, content in files.items():
        write_synced(folder / name, content)
    sync_folder(folder)


def carried_tokenizer(checkpoint: Checkpoint) -> Path | None:
    """The folder, if it holds the files as they were saved. Losing them does not make the weights any worse."""
    folder, checksums = checkpoint.path / TOKENIZER_FOLDER, checkpoint.run.tokenizer_files
    names = [name for name in names_in(folder) if name in checksums]
    files = retrying(lambda: {name: (folder / name).read_bytes() for name in names}, folder)
    return folder if checksums and tokenizer_checksums(files) == checksums else None

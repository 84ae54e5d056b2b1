"""The copy of the tokenizer's files that a checkpoint holds, and loading a job's tokenizer on all ranks.

With the copy, a checkpoint can be used on any machine. Only rank 0 reads the files, so the Hub is asked at most once.
"""

import dataclasses
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megalite.checkpoint.format import TOKENIZER_FOLDER, Checkpoint
from megalite.config.data import TokenizerConfig
from megalite.config.flags import build
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.data.tokenizer import build_tokenizer, with_files_in
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import CorruptCheckpointError
from megalite.fs import list_folder, retry_io, sync_folder, write_synced

_PATH_FLAGS = ("tokenizer_model", "vocab_file", "merge_file")


def tokenizer_checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}


def write_tokenizer(checkpoint: Path, files: Mapping[str, bytes]) -> None:
    if not files:
        return
    folder = checkpoint / TOKENIZER_FOLDER
    retry_io(lambda: folder.mkdir(exist_ok=True), folder)
    for name, content in files.items():
        write_synced(folder / name, content)
    sync_folder(folder)


def has_intact_copy(checkpoint: Checkpoint) -> bool:
    """Return whether the tokenizer's files are as they were saved. If not, the weights are still good."""
    folder = checkpoint.path / TOKENIZER_FOLDER
    checksums = checkpoint.run.tokenizer_files
    names = [name for name in list_folder(folder) if name in checksums]
    files = retry_io(lambda: {name: (folder / name).read_bytes() for name in names}, folder)
    return bool(checksums) and tokenizer_checksums(files) == checksums


def stored_tokenizer_flags(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's tokenizer flags, with paths into its copy; or none if `given` names another type."""
    names = {field.name for field in dataclasses.fields(TokenizerConfig)}
    names.remove("trust_remote_code")  # only the user may grant that
    stored = {name: value for name, value in checkpoint.run.flags.items() if name in names}
    if "tokenizer_type" in given and given["tokenizer_type"] != stored.get("tokenizer_type"):
        return {}
    folder = checkpoint.path / TOKENIZER_FOLDER
    if has_intact_copy(checkpoint):
        copy = with_files_in(build(TokenizerConfig, stored), folder)
        return stored | {name: getattr(copy, name) for name in _PATH_FLAGS}

    paths = [stored[name] for name in _PATH_FLAGS if stored.get(name) and name not in given]
    if checkpoint.run.tokenizer_files and not all(Path(path).exists() for path in paths):
        problem = f"{folder} is damaged or missing, and {paths[0]} is not here"
        raise CorruptCheckpointError(f"{problem}; give the tokenizer's flags")
    imported = checkpoint.path.parent / TOKENIZER_FOLDER  # where an import put it, if the folder has moved since
    if stored.get("tokenizer_model") and not Path(stored["tokenizer_model"]).exists() and imported.is_dir():
        stored["tokenizer_model"] = str(imported.resolve())
    return stored


def original_tokenizer_paths(config: TokenizerConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """If the flags point into the checkpoint's copy, which retention may delete, return the original paths."""
    copy = with_files_in(config, checkpoint.path / TOKENIZER_FOLDER)
    if config.tokenizer_type != checkpoint.run.flags.get("tokenizer_type") or config != copy:
        return {}
    return {name: checkpoint.run.flags.get(name) for name in _PATH_FLAGS}


def load_tokenizer(
    config: TokenizerConfig, checkpoint: Checkpoint | None, world: Group | None
) -> tuple[Tokenizer, dict[str, bytes]]:
    """Return the tokenizer and its files. Rank 0 reads them or asks the Hub, and broadcasts them."""
    if world is None or world.size == 1 or config.tokenizer_type == "NullTokenizer":
        return _read_tokenizer(config, checkpoint)
    tokenizer = None
    files: dict[str, bytes] = {}

    def read_on_rank_0() -> dict[str, int]:
        nonlocal tokenizer, files
        if world.index == 0:
            tokenizer, files = _read_tokenizer(config, checkpoint)
        return {name: len(content) for name, content in files.items()}

    sizes = all_ranks_or_raise(world, read_on_rank_0)[0]
    files = {name: _broadcast_bytes(files.get(name), size, world) for name, size in sizes.items()}
    return tokenizer or _build_from_files(files, config), files


def _read_tokenizer(config: TokenizerConfig, checkpoint: Checkpoint | None) -> tuple[Tokenizer, dict[str, bytes]]:
    """Use the checkpoint's copy if the flags are the checkpoint's, and name a Hub model or files that are gone."""
    if checkpoint:
        stored = build(TokenizerConfig, checkpoint.run.flags)
        same_flags = all(getattr(stored, name) == getattr(config, name) for name in ("tokenizer_type", *_PATH_FLAGS))
        paths = [getattr(config, name) for name in _PATH_FLAGS]
        if same_flags and any(path and not Path(path).exists() for path in paths) and has_intact_copy(checkpoint):
            config = with_files_in(config, checkpoint.path / TOKENIZER_FOLDER)
    tokenizer = build_tokenizer(config)
    return tokenizer, tokenizer.read_files()


def _broadcast_bytes(content: bytes | None, size: int, world: Group) -> bytes:
    """Broadcast from the one rank that has `content`, as an all-reduce to which the others add zeros."""
    local = torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.zeros(size, dtype=torch.uint8)
    return world.all_reduce(local.to(world.device)).wait().cpu().numpy().tobytes()


def _build_from_files(files: Mapping[str, bytes], config: TokenizerConfig) -> Tokenizer:
    with tempfile.TemporaryDirectory(prefix="megalite-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        tokenizer = build_tokenizer(with_files_in(config, Path(folder)))
    return dataclasses.replace(tokenizer, name=str(config.tokenizer_model or config.vocab_file))

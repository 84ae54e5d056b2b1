"""Which tokenizer goes with a checkpoint, and how the ranks come by it."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.tokenizer import TOKENIZER_FOLDER, carried_tokenizer
from megalite.config.flags import build
from megalite.config.tokenizer import TokenizerConfig
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.data.tokenizer import Tokenizer, build_tokenizer, tokenizer_files, with_files_in
from megalite.errors import CorruptCheckpointError

_PATH_FIELDS = ("tokenizer_model", "vocab_file", "merge_file")


def stored_tokenizer_flags(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """They name the checkpoint's own copy of the files. There are none if `given` names another type of tokenizer."""
    names = {field.name for field in dataclasses.fields(TokenizerConfig)} - {"trust_remote_code"}  # not its to grant
    stored = {name: value for name, value in checkpoint.run.flags.items() if name in names}
    if given.get("tokenizer_type", stored.get("tokenizer_type")) != stored.get("tokenizer_type"):
        return {}
    if folder := carried_tokenizer(checkpoint):
        carried = with_files_in(build(TokenizerConfig, stored), folder)
        return stored | {name: getattr(carried, name) for name in _PATH_FIELDS}
    paths = [stored[name] for name in _PATH_FIELDS if stored.get(name) and name not in given]
    if checkpoint.run.tokenizer_files and not all(Path(path).exists() for path in paths):
        raise CorruptCheckpointError(
            f"{checkpoint.path / TOKENIZER_FOLDER} is damaged or missing, and {paths[0]} is not here; "
            "give the tokenizer's flags"
        )
    beside = checkpoint.path.parent / TOKENIZER_FOLDER  # where an import put it, if the folder has moved since
    if stored.get("tokenizer_model") and not Path(stored["tokenizer_model"]).exists() and beside.is_dir():
        stored["tokenizer_model"] = str(beside.resolve())
    return stored


def original_paths(config: TokenizerConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """For flags that name the checkpoint's copy, those that it was made from. A copy goes when its checkpoint does."""
    copy = with_files_in(config, checkpoint.path / TOKENIZER_FOLDER)
    if config.tokenizer_type != checkpoint.run.flags.get("tokenizer_type") or config != copy:
        return {}
    return {name: checkpoint.run.flags.get(name) for name in _PATH_FIELDS}


def load_tokenizer(
    config: TokenizerConfig, checkpoint: Checkpoint | None, world: Group | None
) -> tuple[Tokenizer, dict[str, bytes]]:
    """The tokenizer and its files. Only the first rank reads them or asks the Hub, and it sends them to the others."""
    if world is None or world.size == 1 or config.tokenizer_type == "NullTokenizer":
        return _read(config, checkpoint)

    tokenizer, files = None, dict[str, bytes]()

    def read_on_first_rank() -> dict[str, int]:
        nonlocal tokenizer, files
        if world.index == 0:
            tokenizer, files = _read(config, checkpoint)
        return {name: len(content) for name, content in files.items()}

    sizes = all_ranks_or_raise(world, read_on_first_rank)[0]
    files = {name: _broadcast(files.get(name), size, world) for name, size in sizes.items()}
    return tokenizer or _build_from(files, config), files


def _read(config: TokenizerConfig, checkpoint: Checkpoint | None) -> tuple[Tokenizer, dict[str, bytes]]:
    if checkpoint and _names_absent_files_of(checkpoint, config) and (folder := carried_tokenizer(checkpoint)):
        config = with_files_in(config, folder)
    return build_tokenizer(config), tokenizer_files(config)


def _names_absent_files_of(checkpoint: Checkpoint, config: TokenizerConfig) -> bool:
    """Whether the flags are the checkpoint's, and name something that is not here: a Hub model, or moved files."""
    stored = build(TokenizerConfig, checkpoint.run.flags)
    if any(getattr(stored, name) != getattr(config, name) for name in ("tokenizer_type", *_PATH_FIELDS)):
        return False
    paths = [getattr(config, name) for name in _PATH_FIELDS]
    return any(path and not Path(path).exists() for path in paths)


def _broadcast(content: bytes | None, size: int, world: Group) -> bytes:
    """From the one rank that has `content`, as a sum to which the others add zeros."""
    own = torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.zeros(size, dtype=torch.uint8)
    return world.all_reduce(own.to(world.device)).wait().cpu().numpy().tobytes()


def _build_from(files: Mapping[str, bytes], config: TokenizerConfig) -> Tokenizer:
    with tempfile.TemporaryDirectory(prefix="megalite-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        tokenizer = build_tokenizer(with_files_in(config, Path(folder)))
    return dataclasses.replace(tokenizer, name=str(config.tokenizer_model or config.vocab_file))

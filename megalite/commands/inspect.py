"""`megalite inspect`: describe a dataset or a checkpoint, or print a document or the samples of a step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.config.data import TokenizerConfig
from megalite.config.flags import FlagParser, build, flag, split_arguments
from megalite.errors import UserError


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """What to show."""

    document: int | None = flag(None, "of a dataset: print this document, counted from 0", at_least=0)
    step: int | None = flag(None, "of a checkpoint: print the text of this step, counted from 1", at_least=1)
    flags: bool = flag(False, "of a checkpoint: print only the flags that start its run again, quoted for a shell")
    data_path: tuple[str, ...] = flag((), "with --step: where the corpora are now", aliases=("--train-data-path",))
    data_cache_path: str | None = flag(None, "with --step: where the run's sample indices are now")


def main(argv: Sequence[str]) -> None:
    description = "Describe a dataset or a checkpoint. Tokenizer flags default to the checkpoint's."
    parser = FlagParser("megalite inspect", description, [InspectConfig, TokenizerConfig])
    parser.usage = "%(prog)s PATH [FLAGS]"
    if not argv or argv[0].startswith("-"):
        parser.read([word for word in argv if word in ("-h", "--help")])
        raise UserError("give a dataset's prefix or a checkpoint's folder first: megalite inspect PATH [FLAGS]")
    path = split_arguments(argv)[0].values[0]
    given = parser.read(argv[1:])
    config = build(InspectConfig, given)
    tokenizer_flags = {name: value for name, value in given.items() if not hasattr(config, name)}

    if Path(path).is_dir() and not Path(f"{path}.idx").exists():
        lines = _inspect_checkpoint(path, config, tokenizer_flags)
    else:
        lines = _inspect_dataset(path, config, tokenizer_flags)
    for line in lines:
        print(line)


def _inspect_checkpoint(path: str, config: InspectConfig, tokenizer_flags: Mapping[str, Any]) -> Iterable[str]:
    if config.document is not None:
        raise UserError(f"--document needs a dataset's prefix, and {path} is a folder")
    # Imported late, so that --help and flag errors come at once, and a dataset needs no torch.
    from megalite.checkpoint.inspection import (
        describe_checkpoint,
        describe_flags,
        describe_step,
        open_latest_checkpoint,
    )

    checkpoint = open_latest_checkpoint(Path(path))
    if config.flags and config.step is not None:
        raise UserError("--flags and --step exclude each other")
    if config.flags:
        return [describe_flags(checkpoint)]
    if config.step is None:
        return describe_checkpoint(checkpoint)
    return describe_step(checkpoint, config.step, tokenizer_flags, config.data_path, config.data_cache_path)


def _inspect_dataset(prefix: str, config: InspectConfig, tokenizer_flags: Mapping[str, Any]) -> Iterable[str]:
    from megalite.data.indexed_dataset import IndexedDataset
    from megalite.data.inspection import describe_dataset, document_text

    dataset = IndexedDataset(prefix)
    if config.step is not None or config.flags:
        raise UserError(f"{'--flags' if config.flags else '--step'} needs a checkpoint, and {prefix} is a dataset")
    if config.document is None:
        return describe_dataset(dataset)
    return document_text(dataset, config.document, tokenizer_flags)

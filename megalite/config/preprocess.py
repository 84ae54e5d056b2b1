"""Flags of the commands that write datasets."""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megalite.config.flags import REQUIRED, flag

# Flags of Megatron's preprocessing that cannot change its output with the tokenizers that megalite has.
NO_EFFECT = (
    "--chunk-size",
    "--keep-newlines",
    "--lang",
    "--log-interval",
    "--make-vocab-size-divisible-by",
    "--max-documents",
    "--padded-vocab-size",
    "--performance-dir",
    "--use-gigatoken",
    "--workers-to-check",
    *(f"--{off}-{step}" for off in ("no", "disable") for step in ("pad-vocab-size", "save-tokenizer-assets")),
)

_OTHER_IDS = "it gives other token ids than the tokenizer's own files do"
REFUSED = {
    "--split-sentences": "GPT trains on whole documents; for one sequence per sentence, make the field a list",
    "--find-optimal-num-workers": "--workers defaults to the number of cores",
    "--tokenizer-sentencepiece-legacy": _OTHER_IDS,
    "--no-tokenizer-sentencepiece-ignore-extra-whitespaces": _OTHER_IDS,
    "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces": _OTHER_IDS,
    "--tokenizer-special-tokens": "add the tokens to the tokenizer's own files",
    "--tokenizer-metadata": "--tokenizer-type chooses the tokenizer",
}


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig:
    """Input and output."""

    input: tuple[str, ...] = flag(REQUIRED, "files or glob patterns: JSON Lines, JSON arrays, Parquet or text")
    output_prefix: str = flag(REQUIRED, "P gives P_KEY_document.bin and .idx for each key")
    json_keys: tuple[str, ...] = flag(("text",), "fields to tokenize, each a string or a list of strings")
    plain_text: str | None = flag(
        None, "the input is plain text, with a document in each of these", choices=("line", "paragraph", "file")
    )
    max_record_mib: int = flag(128, "a larger record is refused", at_least=1)
    append_eod: bool = flag(False, "end each document with the end-of-document token")
    workers: int | None = flag(None, "tokenizing processes (one per core if not given)", at_least=1)
    partitions: int = flag(1, "order documents as Megatron does: dealt to N piles, which are then joined", at_least=1)
    keep_sequential_samples: bool = flag(False, "keep the input's order whatever --partitions is")
    dataset_impl: str = flag("mmap", "format of the output", choices=("mmap",))

    def problems(self) -> Iterator[str]:
        yield from _output_problems(self.output_prefix)
        if len(set(self.json_keys)) < len(self.json_keys):
            yield "--json-keys names a key twice"


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    """Input and output."""

    input: str = flag(REQUIRED, "folder whose datasets are joined, in the order of their names")
    output_prefix: str = flag(REQUIRED, "P gives P.bin and P.idx")
    multimodal: bool = flag(False, "keep the mode of each sequence")
    allow_tokenizer_mismatch: bool = flag(False, "join datasets that are recorded as made by different tokenizers")

    def problems(self) -> Iterator[str]:
        yield from _output_problems(self.output_prefix)


def _output_problems(prefix: str) -> Iterator[str]:
    if os.path.basename(prefix) in ("", ".", ".."):
        yield f"--output-prefix {prefix!r} needs a file name at its end, as in {os.path.join(prefix, 'corpus')}"


def set_aside_foreign_flags(argv: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return our own part of a preprocessing command, the flags of no effect, and a message for each refused flag."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*NO_EFFECT, *REFUSED):
        parser.add_argument(name, dest=name, nargs="*", default=argparse.SUPPRESS)
    found, ours = parser.parse_known_args(argv)
    refusals = [f"{name} is not supported: {REFUSED[name]}" for name in vars(found) if name in REFUSED]
    return ours, [name for name in vars(found) if name in NO_EFFECT], refusals

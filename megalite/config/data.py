"""Flags for the training data."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megalite.config.flags import REQUIRED, flag, flag_name

PER_SPLIT_PATHS = ("train_data_path", "valid_data_path", "test_data_path")
SOURCE_FIELDS = ("data_path", "data_args_path", "mock_data", *PER_SPLIT_PATHS, "per_split_data_args_path")
DEFAULT_SPLIT = "969,30,1"


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data."""

    seq_length: int = flag(REQUIRED, "tokens in a sample", at_least=1)
    data_path: tuple[str, ...] = flag(
        (), "dataset prefixes, or pairs of weight and prefix, cut by --split", resume="checked"
    )
    split: str | None = flag(
        None, f"shares of training, validation and test data ({DEFAULT_SPLIT} if not given)", resume="checked"
    )
    train_data_path: tuple[str, ...] = flag((), "as --data-path, used whole for training", resume="checked")
    valid_data_path: tuple[str, ...] = flag((), "as --data-path, used whole for validation", resume="checked")
    test_data_path: tuple[str, ...] = flag((), "as --data-path, used whole for the final test", resume="checked")
    data_args_path: str | None = flag(None, "file that holds the words of --data-path", resume="checked")
    per_split_data_args_path: str | None = flag(
        None, "JSON file with such words under train, valid and test", resume="checked"
    )
    mock_data: bool = flag(False, "train on generated tokens", resume="checked")
    data_cache_path: str | None = flag(None, "folder for sample indices", resume="free")
    no_mmap_bin_files: bool = flag(
        False, "always so: .bin and .idx files are read with pread, not mapped", replaceable=True, resume="free"
    )
    mid_level_dataset_surplus: float = flag(
        0.005, "a corpus is ordered for this much over its share", at_least=0, resume="checked"
    )
    dataloader_type: str = flag(
        "single", "cyclic shuffles samples again, and repeats", choices=("single", "cyclic"), resume="checked"
    )
    no_data_sharding: bool = flag(
        False, "with cyclic, shuffle all samples together, not each data rank's apart", resume="checked"
    )
    cyclic_layout: tuple[int, ...] = flag(
        (), "DP MICRO_BATCH: with cyclic, the order of a run with these sizes", resume="checked"
    )
    allow_data_repeats: bool = flag(
        False, "on resume, begin fresh epochs where the order cannot be carried on", resume="free"
    )
    allow_tokenizer_mismatch: bool = flag(
        False, "train on data that is recorded as made by another tokenizer", resume="free"
    )
    eod_mask_loss: bool = flag(False, "leave out the loss where the input token ends a document")
    reset_position_ids: bool = flag(False, "restart positions after each document")
    reset_attention_mask: bool = flag(False, "attend only within a document")
    dataloader_inter_document_masking: bool = flag(False, "restart attention and positions at each document")

    @property
    def needs_eod(self) -> bool:
        return self.eod_mask_loss or self.reset_position_ids or self.reset_attention_mask

    def notes_for_own_dataset(self) -> Iterator[str]:
        """The flags that name data, which a dataset function replaces."""
        if given := [flag_name(name) for name in (*SOURCE_FIELDS, "split", "data_cache_path") if getattr(self, name)]:
            yield f"flags with no effect, unless the dataset function reads them from setup.flags: {' '.join(given)}"

    def order_problems(self) -> Iterator[str]:
        """The rules that hold for a user's own dataset too."""
        if self.cyclic_layout and (len(self.cyclic_layout) != 2 or min(self.cyclic_layout) < 1):
            yield "--cyclic-layout takes two numbers above 0: the data-parallel size and the micro-batch size"

    def problems(self) -> Iterator[str]:
        yield from self.order_problems()
        per_split = [flag_name(name) for name in PER_SPLIT_PATHS if getattr(self, name)]
        whole = [flag_name(name) for name in SOURCE_FIELDS if name not in PER_SPLIT_PATHS and getattr(self, name)]
        sources = whole + per_split[:1]
        if not sources:
            yield "no data: give --data-path, --train-data-path or --mock-data"
        if len(sources) > 1:
            yield f"{' and '.join(sources)} exclude each other"
        if (per_split or self.per_split_data_args_path) and self.split is not None:
            yield f"--split cuts only --data-path; leave it out with {sources[-1]}"
        for name in ("data_path", *PER_SPLIT_PATHS):
            try:
                parse_blend(getattr(self, name))
            except ValueError as error:
                yield f"{flag_name(name)}: {error}"
        try:
            parse_split(self.split)
        except ValueError as error:
            yield f"--split {self.split}: {error}"


def parse_split(text: str | None) -> list[float]:
    """The three shares, not normalised. As in Megatron, anything but digits and dots separates them."""
    shares = [_number(word) for word in re.findall(r"[0-9.]+", DEFAULT_SPLIT if text is None else text)]
    if len(shares) > 3 or None in shares or not any(shares):
        raise ValueError(f"expected up to three numbers that are not all zero, such as {DEFAULT_SPLIT}")
    return [share or 0.0 for share in shares] + [0.0] * (3 - len(shares))


def parse_blend(words: Sequence[str]) -> tuple[list[str], list[float] | None]:
    """The prefixes and, if the words are pairs of weight and prefix, the weights."""
    words = [word.strip() for word in words]
    weights = [number for word in words[::2] if (number := _number(word)) is not None]
    only_numbers = all(_number(word) is not None for word in words)  # shards may be named 00, 01, 02
    if not weights or (len(words) % 2 and only_numbers):
        return words, None
    if 2 * len(weights) != len(words):
        raise ValueError("give a weight before every prefix, or before none")
    if not (min(weights) > 0 and math.isfinite(sum(weights))):
        raise ValueError("weights must be finite and above 0; leave out a dataset that is not to be used")
    return words[1::2], weights


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None

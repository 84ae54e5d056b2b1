"""Flags for the training data, the tokenizer, and the commands that write datasets."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megalite.config.flags import REQUIRED, Requirement, Section, flag, flag_name

PER_SPLIT_PATHS = ("train_data_path", "valid_data_path", "test_data_path")
SOURCE_FIELDS = ("data_path", "data_args_path", "mock_data", *PER_SPLIT_PATHS, "per_split_data_args_path")
BOUNDARY_FIELDS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "dataloader_inter_document_masking")
DEFAULT_SPLIT = "969,30,1"
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")

# The fields that each type of tokenizer requires.
TOKENIZER_NEEDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(SENTENCEPIECE_TYPES, ("tokenizer_model",)),
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "TikTokenizer": ("tokenizer_model",),
    "NullTokenizer": ("vocab_size",),
}

_CYCLIC = Requirement("--dataloader-type cyclic", lambda c: c.data.dataloader_type == "cyclic")
_FIM = Requirement("--fim-data", lambda c: c.fim.fim_data)
_FRAGMENTS = Requirement("--fim-split-sample", lambda c: c.fim.fim_split_sample)
_LEGACY = Requirement("the legacy SentencePieceTokenizer", lambda c: c.tokenizer.appends_special_tokens)


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """Data."""

    RESUME = "checked"  # by the content of the files and the order of the samples

    seq_length: int = flag(REQUIRED, "tokens in a sample", at_least=1, resume="listed")
    data_path: tuple[str, ...] = flag(
        (), "prefixes, folders or globs, each with a weight before it or none; --split divides them"
    )
    split: str | None = flag(None, f"proportions of training, validation and test data ({DEFAULT_SPLIT})")
    train_data_path: tuple[str, ...] = flag((), "like --data-path, but all for training")
    valid_data_path: tuple[str, ...] = flag((), "like --data-path, but all for validation")
    test_data_path: tuple[str, ...] = flag((), "like --data-path, but all for the final test")
    data_args_path: str | None = flag(None, "file that holds the values of --data-path")
    per_split_data_args_path: str | None = flag(None, "JSON file with such values under train, valid and test")
    mock_data: bool = flag(False, "train on generated tokens")
    data_cache_path: str | None = flag(None, "folder for cached sample indices", resume="free")
    no_mmap_bin_files: bool = flag(False, "always so: .bin and .idx are read by pread", resume="free")
    mid_level_dataset_surplus: float = flag(0.005, "fraction of spare samples for each corpus of a blend", at_least=0)
    dataloader_type: str = flag("single", "cyclic reshuffles the samples, and repeats", choices=("single", "cyclic"))
    no_data_sharding: bool = flag(False, "shuffle all samples together, not each DP rank's shard", needs=_CYCLIC)
    cyclic_layout: tuple[int, ...] = flag((), "DP MICRO_BATCH: use the sample order of these sizes", needs=_CYCLIC)
    allow_data_repeats: bool = flag(False, "on resume, start new epochs if the order cannot continue", resume="free")
    allow_tokenizer_mismatch: bool = flag(False, "train on data that another tokenizer made", resume="free")
    eod_mask_loss: bool = flag(False, "mask the loss where the input token ends a document", resume="listed")
    reset_position_ids: bool = flag(False, "restart position ids after each document", resume="listed")
    reset_attention_mask: bool = flag(False, "attend only within a document", resume="listed")
    dataloader_inter_document_masking: bool = flag(
        False, "restart attention and positions by document", resume="listed"
    )

    @property
    def needs_eod(self) -> bool:
        return self.eod_mask_loss or self.reset_position_ids or self.reset_attention_mask

    @property
    def masks_documents(self) -> bool:
        return self.reset_attention_mask or self.dataloader_inter_document_masking

    def notes_for_own_dataset(self) -> Iterator[str]:
        """Yield a line about the data flags that a script's dataset function replaces, if any was given."""
        given = [flag_name(name) for name in (*SOURCE_FIELDS, "split", "data_cache_path") if getattr(self, name)]
        if given:
            yield f"flags with no effect, unless the dataset function reads them from setup.flags: {' '.join(given)}"

    def order_problems(self) -> Iterator[str]:
        """Yield the problems that apply to a script's own dataset too."""
        if self.cyclic_layout and (len(self.cyclic_layout) != 2 or min(self.cyclic_layout) < 1):
            yield "--cyclic-layout takes two numbers above 0: the data-parallel size and the micro-batch size"

    def problems(self) -> Iterator[str]:
        yield from self.order_problems()
        per_split = [flag_name(name) for name in PER_SPLIT_PATHS if getattr(self, name)]
        sources = [flag_name(name) for name in SOURCE_FIELDS if name not in PER_SPLIT_PATHS and getattr(self, name)]
        sources += per_split[:1]  # together they are one source
        if not sources:
            yield "no data: give --data-path, --train-data-path or --mock-data"
        if len(sources) > 1:
            yield f"{' and '.join(sources)} exclude each other"
        if (per_split or self.per_split_data_args_path) and self.split is not None:
            yield f"--split divides only --data-path; leave it out with {sources[-1]}"
        for name in ("data_path", *PER_SPLIT_PATHS):
            try:
                parse_blend(getattr(self, name))
            except ValueError as error:
                yield f"{flag_name(name)}: {error}"
        try:
            parse_split(self.split)
        except ValueError as error:
            yield f"--split {self.split}: {error}"


@dataclass(frozen=True, kw_only=True)
class FIMConfig(Section):
    """Fill-in-the-middle."""

    fim_data: bool = flag(False, "rearrange documents so that their middle comes last")
    fim_rate: float | None = flag(None, "share of the documents (0.5)", at_least=0, at_most=1, needs=_FIM)
    fim_spm_rate: float = flag(0.5, "share of those with the suffix first", at_least=0, at_most=1, needs=_FIM)
    fim_split_sample: str | None = flag(None, "token that divides a document into fragments, such as files", needs=_FIM)
    fim_fragment_rate: float = flag(
        0.5, "share of a chosen document's fragments", at_least=0, at_most=1, needs=[_FIM, _FRAGMENTS]
    )
    fim_no_prefix: str | None = flag(None, "leave a text that begins with this as it is", needs=_FIM)
    fim_prefix_token: str = flag("<fim_prefix>", "token before the prefix", needs=_FIM)
    fim_middle_token: str = flag("<fim_middle>", "token before the middle", needs=_FIM)
    fim_suffix_token: str = flag("<fim_suffix>", "token before the suffix", needs=_FIM)
    fim_pad_token: str = flag("<fim_pad>", "token that fills up a sample that has become shorter", needs=_FIM)
    fim_eod_token: str = flag("<|endoftext|>", "token that ends a document", needs=_FIM)

    @property
    def rate(self) -> float:
        return 0.5 if self.fim_rate is None else self.fim_rate

    def problems(self) -> Iterator[str]:
        if self.fim_rate and not self.fim_data:
            yield "--fim-rate needs --fim-data, although in BigCode's fork it turns fill-in-the-middle on alone"


def parse_split(text: str | None) -> list[float]:
    """Return the three proportions, not normalised. As in Megatron, anything but digits and dots separates them."""
    parts = [_as_number(word) for word in re.findall(r"[0-9.]+", DEFAULT_SPLIT if text is None else text)]
    if len(parts) > 3 or None in parts or not any(parts):
        raise ValueError(f"expected up to three numbers that are not all zero, such as {DEFAULT_SPLIT}")
    return [part or 0.0 for part in parts] + [0.0] * (3 - len(parts))


def parse_blend(words: Sequence[str]) -> tuple[list[str], list[float] | None]:
    """Return the prefixes and, if the words are pairs of weight and prefix, the weights."""
    words = [word.strip() for word in words]
    numbers = [_as_number(word) for word in words]
    weights = [number for number in numbers[::2] if number is not None]
    numbered_files = len(words) % 2 == 1 and None not in numbers  # such as 00 01 02
    if not weights or numbered_files:
        return words, None
    if 2 * len(weights) != len(words):
        raise ValueError("give a weight before every prefix, or before none")
    if not (min(weights) > 0 and math.isfinite(sum(weights))):
        raise ValueError("weights must be finite and above 0; leave out a dataset that is not to be used")
    return words[1::2], weights


def _as_number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    """Tokenizer."""

    RESUME = "checked"  # by the tokenizer's identity, which covers only the vocabulary

    tokenizer_type: str = flag("GPT2BPETokenizer", f"one of {', '.join(TOKENIZER_NEEDS)}")
    tokenizer_model: str | None = flag(None, "SentencePiece model, or Hugging Face name, folder or tokenizer.json")
    vocab_file: str | None = flag(None, "vocab.json of GPT2BPETokenizer")
    merge_file: str | None = flag(None, "merges.txt of GPT2BPETokenizer")
    vocab_size: int | None = flag(None, "NullTokenizer's last id, which is its EOD; TikTokenizer's size", at_least=1)
    null_tokenizer_eod_id: int | None = flag(None, "NullTokenizer's end-of-document (EOD) id", at_least=0)
    null_tokenizer_pad_id: int = flag(-1, "NullTokenizer's id with no loss; -1 for none", at_least=-1, resume="listed")
    null_tokenizer_stop_ids: tuple[int, ...] = flag(
        (), "NullTokenizer's other ids that end generation", at_least=0, resume="free"
    )
    legacy_tokenizer: bool = flag(False, "tokenize as Megatron did up to 0.14", resume="listed")
    vocab_extra_ids: int = flag(
        0,
        "<extra_id_N> tokens that the legacy SentencePieceTokenizer adds",
        at_least=0,
        needs=_LEGACY,
    )
    tiktoken_pattern: str | None = flag(None, "TikTokenizer's split regex (v2)", choices=("v1", "v2"), resume="listed")
    tiktoken_num_special_tokens: int = flag(1000, "ids that TikTokenizer reserves for special tokens", at_least=1)
    tiktoken_special_tokens: tuple[str, ...] = flag((), "the first special tokens, which must include <unk> <s> </s>")
    tokenizer_hf_include_special_tokens: bool = flag(False, "let HuggingFaceTokenizer add BOS and the like (default)")
    tokenizer_hf_no_include_special_tokens: bool = flag(False, "do not let it add them", resume="listed")
    tokenizer_hf_use_fast: bool = flag(False, "run HuggingFaceTokenizer on the tokenizers library (default)")
    tokenizer_hf_no_use_fast: bool = flag(False, "load HuggingFaceTokenizer through transformers, with use_fast=False")
    trust_remote_code: bool = flag(False, "let a Hugging Face tokenizer run the code that comes with it")

    @property
    def appends_special_tokens(self) -> bool:
        """Whether <EOD> and the like follow the vocabulary. Only then does --vocab-extra-ids have an effect."""
        return self.legacy_tokenizer and self.tokenizer_type == "SentencePieceTokenizer"

    def problems(self) -> Iterator[str]:
        if self.tokenizer_type not in TOKENIZER_NEEDS:
            yield f"--tokenizer-type {self.tokenizer_type} is not supported; choose from {', '.join(TOKENIZER_NEEDS)}"
        missing = [flag_name(name) for name in TOKENIZER_NEEDS.get(self.tokenizer_type, ()) if not getattr(self, name)]
        if missing:
            yield f"--tokenizer-type {self.tokenizer_type} needs {' and '.join(missing)}"
        if self.tokenizer_hf_include_special_tokens and self.tokenizer_hf_no_include_special_tokens:
            yield "--tokenizer-hf-include-special-tokens contradicts --tokenizer-hf-no-include-special-tokens"
        if self.tokenizer_hf_use_fast and self.tokenizer_hf_no_use_fast:
            yield "--tokenizer-hf-use-fast contradicts --tokenizer-hf-no-use-fast"


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(Section):
    """Input and output."""

    input: tuple[str, ...] = flag(REQUIRED, "files or glob patterns: JSON Lines, JSON arrays, Parquet or text")
    output_prefix: str = flag(REQUIRED, "P gives P_KEY_document.bin and .idx for each key")
    json_keys: tuple[str, ...] = flag(("text",), "fields to tokenize, each a string or a list of strings")
    chat: bool = flag(False, "the field, then by default messages, is a conversation; only the assistant has a loss")
    chat_template: str | None = flag(None, "Jinja file for --chat (the tokenizer's template)")
    plain_text: str | None = flag(
        None, "the input is plain text, with one document in each of these", choices=("line", "paragraph", "file")
    )
    max_record_mib: int = flag(128, "refuse a record that is larger than this", at_least=1)
    append_eod: bool = flag(False, "end each document with the end-of-document token")
    workers: int | None = flag(None, "tokenizing processes (one per core)", at_least=1)
    partitions: int = flag(1, "Megatron's document order: round-robin over N partitions, then joined", at_least=1)
    keep_sequential_samples: bool = flag(False, "keep the input's order whatever --partitions is")
    dataset_impl: str = flag("mmap", "format of the output", choices=("mmap",))

    def problems(self) -> Iterator[str]:
        yield from _output_prefix_problems(self.output_prefix)
        if len(set(self.json_keys)) < len(self.json_keys):
            yield "--json-keys names a key twice"
        if self.chat_template is not None and not self.chat:
            yield "--chat-template needs --chat"
        if self.chat and self.plain_text:
            yield "--chat reads records with messages, and --plain-text reads none; drop one"


@dataclass(frozen=True, kw_only=True)
class MergeConfig(Section):
    """Input and output."""

    input: str = flag(REQUIRED, "folder whose datasets are merged, in the order of their names")
    output_prefix: str = flag(REQUIRED, "P gives P.bin and P.idx")
    multimodal: bool = flag(False, "keep the mode of each sequence")
    allow_tokenizer_mismatch: bool = flag(False, "merge datasets that different tokenizers made")

    def problems(self) -> Iterator[str]:
        yield from _output_prefix_problems(self.output_prefix)


def _output_prefix_problems(prefix: str) -> Iterator[str]:
    if os.path.basename(prefix) in ("", ".", ".."):
        yield f"--output-prefix {prefix!r} needs a file name at its end, as in {os.path.join(prefix, 'corpus')}"

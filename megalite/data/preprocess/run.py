"""Megatron's tools/preprocess_data.py: tokenize text files into .bin and .idx files, byte for byte as it does."""

import functools
import glob
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megalite.config.data import PreprocessConfig, TokenizerConfig
from megalite.data.indexed_dataset import (
    DatasetWriter,
    IndexedDataset,
    Provenance,
    open_writers,
    token_type,
    write_provenance,
)
from megalite.data.preprocess.chat import ChatEncoder
from megalite.data.preprocess.readers import read_batches
from megalite.data.preprocess.workers import Batch, BatchEncoder, EncodedDocuments, parallel_map
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import Report, UserError


@dataclass
class _Counts:
    """What the summary says about one key."""

    special_ids: range  # see `_legacy_special_ids`
    special: int = 0  # tokens among `special_ids`, without appended end tokens
    empty: int = 0
    null: int = 0
    with_loss: int = 0  # tokens of the assistant
    without_loss: int = 0  # conversations

    def add(self, documents: EncodedDocuments, eod: int | None) -> None:
        empty = documents.sequences_per_document.count(0)
        self.empty += empty
        self.null += documents.num_null
        self.with_loss += documents.loss_mask.count(1)
        self.without_loss += documents.num_without_loss
        if self.special_ids:
            tokens = np.asarray(documents.tokens)
            self.special += int(np.count_nonzero((tokens >= self.special_ids.start) & (tokens < self.special_ids.stop)))
            if eod is not None and eod in self.special_ids:
                self.special -= len(documents.sequences_per_document) - empty


def preprocess(config: PreprocessConfig, tokenizer_config: TokenizerConfig, report: Report) -> None:
    paths = _find_inputs(config.input)
    tokenizer = build_tokenizer(tokenizer_config)
    if tokenizer.vocab_size > 2**31:
        raise UserError(f"a dataset holds ids below 2**31, and the tokenizer has {tokenizer.vocab_size:,}")
    if config.chat:
        ChatEncoder(tokenizer, config.chat_template)  # fails now, and not at the first record
    eod = tokenizer.eod if config.append_eod else None
    encoder = BatchEncoder(tokenizer_config, config.json_keys, eod, config.chat, config.chat_template)
    provenance = Provenance.of(tokenizer, config.append_eod)
    prefixes = [f"{config.output_prefix}_{key}_document" for key in config.json_keys]
    counts = [_Counts(_legacy_special_ids(tokenizer_config, tokenizer)) for _ in prefixes]

    with open_writers(prefixes, token_type(tokenizer.vocab_size), masked=config.chat) as writers:
        if config.partitions == 1 or config.keep_sequential_samples:
            _tokenize(paths, config, encoder, writers, counts, report)
        else:
            with tempfile.TemporaryDirectory(suffix=".partial", dir=Path(prefixes[0]).parent) as folder:
                sequential = [Path(folder, str(number)) for number in range(len(writers))]
                with open_writers(sequential, writers[0].dtype, masked=config.chat) as sequential_writers:
                    _tokenize(paths, config, encoder, sequential_writers, counts, report)
                for prefix, writer in zip(sequential, writers, strict=True):
                    _copy_in_partition_order(IndexedDataset(prefix), config.partitions, writer)

    for writer, count in zip(writers, counts, strict=True):
        write_provenance(writer.prefix, provenance)
        summary = writer.summary()
        if config.chat:
            summary += f", of which {count.with_loss:,} are the assistant's and have a loss"
        if count.empty:
            summary += f"; {count.empty:,} empty"
        if count.null:
            summary += f"; skipped {count.null:,} with null text"
        report(summary)
        if count.without_loss:
            report(
                f"warning: {count.without_loss:,} of the conversations have no turn of the assistant, and so no loss"
            )
    if config.chat:  # the template has written all the special tokens that a conversation needs
        return
    _report_legacy_difference(tokenizer_config, sum(count.special for count in counts), report)
    adds_eod = tokenizer.end_id in (provenance.added_ids or ()) and tokenizer.encode("a")[-1] == tokenizer.end_id
    if adds_eod and config.append_eod:
        report("warning: the tokenizer ends each text with the end token, and --append-eod has added a second one")
    elif not adds_eod and not config.append_eod:
        report("documents have no end token; GPT training usually wants --append-eod")


def _find_inputs(patterns: Sequence[str]) -> list[str]:
    """Return the files in the order given, and the matches of a glob pattern in the order of their names."""
    paths = []
    for pattern in patterns:
        if os.path.isdir(pattern):
            example = os.path.join(pattern, "*.jsonl")
            raise UserError(f"--input {pattern} is a folder; give a pattern such as '{example}'")
        matches = [pattern] if os.path.exists(pattern) else glob.glob(os.path.expanduser(pattern), recursive=True)
        files = sorted(path for path in matches if not os.path.isdir(path))
        if not files:
            raise UserError(f"--input {pattern}: no such file")
        paths += files
    return paths


def _tokenize(
    paths: list[str],
    config: PreprocessConfig,
    encoder: BatchEncoder,
    writers: list[DatasetWriter],
    counts: list[_Counts],
    report: Report,
) -> None:
    """Fill the writer and the counts of each key, in the order of the input."""
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    total_bytes = sum(map(os.path.getsize, paths)) or None  # unknown for a pipe
    interval = 0.2 if os.isatty(2) else 10  # a log file gets the bar too, but rarely redrawn
    with tqdm(desc="tokenizing", total=total_bytes, unit="B", unit_scale=True, mininterval=interval, delay=0.5) as bar:
        batches = _read_files(paths, config, bar, functools.cache(report))  # the cache prints each line once
        with closing(parallel_map(encoder, batches, config.workers or num_cores or 1)) as results:
            for outputs in results:
                for documents, writer, count in zip(outputs, writers, counts, strict=True):
                    sizes = documents.sequences_per_document
                    loss_mask = np.frombuffer(documents.loss_mask, np.uint8)
                    writer.add(documents.tokens, documents.sequence_lengths, sizes, loss_mask=loss_mask)
                    count.add(documents, encoder.eod)
    for key, writer, count in zip(encoder.keys, writers, counts, strict=True):
        if not writer.documents:
            raise UserError(f"found no {key!r} to tokenize in {paths[0] if len(paths) == 1 else 'any input file'}")
        if config.chat and not count.with_loss:
            raise UserError(f"no token of {key!r} would have a loss: no message has the role assistant")


def _read_files(paths: list[str], config: PreprocessConfig, bar: tqdm, report: Report) -> Iterator[Batch]:
    for path in paths:
        start = bar.n
        empty = True
        with open(path, "rb") as file:
            for batch in read_batches(file, path, config, report):
                empty = False
                if file.seekable():
                    bar.update(start + file.tell() - bar.n)
                elif isinstance(batch.records, bytes):
                    bar.update(len(batch.records))
                yield batch
        if empty:
            report(f"warning: {path} is empty")


def _copy_in_partition_order(dataset: IndexedDataset, partitions: int, writer: DatasetWriter) -> None:
    """Copy documents 0, n, 2n, ..., then 1, n + 1, ..., and so on: the order of Megatron's n partitions."""
    bounds = dataset.document_bounds
    for partition in range(min(partitions, len(bounds))):
        for document in range(partition, len(bounds) - 1, partitions):
            first, stop = bounds[document : document + 2].tolist()
            lengths = dataset.lengths[first:stop]
            start = dataset.offsets.item(first) // dataset.dtype.itemsize if stop > first else 0
            span = slice(start, start + lengths.sum())
            loss_mask = None if dataset.loss_mask is None else dataset.loss_mask[span]
            writer.add(dataset.tokens[span], lengths, [stop - first], loss_mask=loss_mask)


def _legacy_special_ids(config: TokenizerConfig, tokenizer: Tokenizer) -> range:
    """Return the ids of the special tokens whose spelling Megatron up to 0.14 tokenized as plain text."""
    if config.tokenizer_type == "GPT2BPETokenizer":
        return range(tokenizer.eod, tokenizer.eod + 1)
    if config.tokenizer_type == "TikTokenizer":
        return range(config.tiktoken_num_special_tokens)
    return range(0)


def _report_legacy_difference(config: TokenizerConfig, num_special: int, report: Report) -> None:
    """Say so if Megatron up to 0.14 wrote other ids, since old and new shards of a corpus would then differ."""
    if config.legacy_tokenizer:
        return
    if config.tokenizer_type == "Llama2Tokenizer":
        change = "documents do not begin with BOS"
    elif config.tokenizer_type == "SentencePieceTokenizer":
        change = "the end token is the model's EOS, and the vocabulary gains no <EOD> or other special tokens"
    elif num_special:
        change = f"special tokens that the texts spell out ({num_special:,}) got their own ids, not those of plain text"
    else:
        return
    report(f"unlike in Megatron up to 0.14, {change}; --legacy-tokenizer matches data from then")

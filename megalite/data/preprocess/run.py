"""Text files to .bin and .idx files, byte for byte as Megatron writes them."""

import functools
import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megalite.config.preprocess import PreprocessConfig
from megalite.config.tokenizer import TokenizerConfig
from megalite.data.indexed_dataset import DatasetWriter, IndexedDataset, open_writers, token_type
from megalite.data.preprocess.encoder import BatchEncoder, Documents
from megalite.data.preprocess.formats import find_inputs, read_batches
from megalite.data.preprocess.legacy import legacy_difference, spelled_special_ids
from megalite.data.preprocess.workers import ordered_map
from megalite.data.provenance import Provenance, write_provenance
from megalite.data.tokenizer import build_tokenizer
from megalite.errors import UserError


def preprocess(config: PreprocessConfig, tokenizer_config: TokenizerConfig, report: Callable[[str], None]) -> None:
    paths = find_inputs(config.input)
    tokenizer = build_tokenizer(tokenizer_config)
    if tokenizer.vocab_size > 2**31:
        raise UserError(f"a dataset holds ids below 2**31, and the tokenizer has {tokenizer.vocab_size:,}")
    encoder = BatchEncoder(tokenizer_config, config.json_keys, tokenizer.eod if config.append_eod else None)
    prefixes = [f"{config.output_prefix}_{key}_document" for key in config.json_keys]
    provenance = Provenance.of(tokenizer, config.append_eod)
    special_ids = spelled_special_ids(tokenizer_config, tokenizer)
    with open_writers(prefixes, token_type(tokenizer.vocab_size)) as writers:
        if config.partitions == 1 or config.keep_sequential_samples:
            notes, spelled = _tokenize(paths, config, encoder, writers, special_ids, report)
        else:
            with tempfile.TemporaryDirectory(suffix=".partial", dir=Path(prefixes[0]).parent) as folder:
                drafts = [Path(folder, str(number)) for number in range(len(writers))]
                with open_writers(drafts, writers[0].dtype) as in_order:
                    notes, spelled = _tokenize(paths, config, encoder, in_order, special_ids, report)
                for draft, writer in zip(drafts, writers, strict=True):
                    _deal(IndexedDataset(draft), config.partitions, writer)
    for writer, note in zip(writers, notes, strict=True):
        write_provenance(writer.prefix, provenance)
        report(writer.summary() + note)
    if difference := legacy_difference(tokenizer_config, spelled):
        report(difference)
    ends_itself = tokenizer.end_id in (provenance.added_ids or ()) and tokenizer.encode("a")[-1] == tokenizer.end_id
    if ends_itself and config.append_eod:
        report("warning: the tokenizer ends each text with the end token, and --append-eod has added a second one")
    elif not (ends_itself or config.append_eod):
        report("documents have no end token; GPT training usually wants --append-eod")


def _tokenize(
    paths: list[str],
    config: PreprocessConfig,
    encoder: BatchEncoder,
    writers: list[DatasetWriter],
    special_ids: range,
    report: Callable[[str], None],
) -> tuple[list[str], int]:
    """Fill one writer for each key.

    Return for each a remark on its empty and null texts, and how many of `special_ids` all the texts gave.
    """
    empties, nulls = [0] * len(writers), [0] * len(writers)
    spelled = 0
    size = sum(map(os.path.getsize, paths)) or None  # unknown for a pipe
    # A log file gets the bar too, but rarely redrawn.
    interval = 0.2 if os.isatty(2) else 10
    with tqdm(desc="tokenizing", total=size, unit="B", unit_scale=True, mininterval=interval, delay=0.5) as bar:
        once = functools.cache(report)
        batches = (batch for path in paths for batch in read_batches(path, config, bar.update, once))
        with closing(ordered_map(encoder, batches, config.workers or _usable_cores())) as results:
            for outputs in results:
                for key, documents in enumerate(outputs):
                    writers[key].add(documents.tokens, documents.lengths, documents.sizes)
                    empties[key] += documents.sizes.count(0)
                    nulls[key] += documents.nulls
                    spelled += _count_in_texts(documents, special_ids, encoder.eod)
    for name, writer in zip(encoder.keys, writers, strict=True):
        if not writer.documents:
            raise UserError(f"found no {name!r} to tokenize in {paths[0] if len(paths) == 1 else 'any input file'}")
    notes = [
        (f"; {empty:,} empty" if empty else "") + (f"; skipped {null:,} with null text" if null else "")
        for empty, null in zip(empties, nulls, strict=True)
    ]
    return notes, spelled


def _count_in_texts(documents: Documents, ids: range, eod: int | None) -> int:
    """Appended end tokens do not count."""
    if not ids:
        return 0
    tokens = np.asarray(documents.tokens)
    found = int(np.count_nonzero((tokens >= ids.start) & (tokens < ids.stop)))
    if eod is not None and eod in ids:
        found -= len(documents.sizes) - documents.sizes.count(0)
    return found


def _deal(dataset: IndexedDataset, piles: int, writer: DatasetWriter) -> None:
    """Copy documents 0, n, 2n, ..., then 1, n + 1, ..., and so on: the order of Megatron's n partitions."""
    bounds = dataset.document_bounds
    for pile in range(min(piles, len(bounds))):
        for document in range(pile, len(bounds) - 1, piles):
            first, stop = bounds[document : document + 2].tolist()
            lengths = dataset.lengths[first:stop]
            start = dataset.offsets.item(first) // dataset.dtype.itemsize if stop > first else 0
            writer.add(dataset.tokens[start : start + lengths.sum()], lengths, [stop - first])


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Describe a .bin/.idx dataset and print its documents, for `megalite inspect`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from megalite.config.data import TokenizerConfig
from megalite.config.flags import build
from megalite.data.indexed_dataset import IndexedDataset, read_provenance
from megalite.data.open_files import in_chunks
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.base import Tokenizer
from megalite.data.tokenizer.megatron import NULL_NAME
from megalite.errors import UserError

END_MARK = "<end of document>"
QUANTILES = {"shortest": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}


def describe_dataset(dataset: IndexedDataset) -> Iterator[str]:
    sizes = np.diff(dataset.document_bounds)
    yield f"dataset: {dataset.prefix}"
    yield f"documents: {len(sizes):,}, in {len(dataset):,} sequences; {np.count_nonzero(sizes == 0):,} have none"
    yield from dataset.stale_table_warnings()
    yield f"tokens: {len(dataset.tokens):,} of type {dataset.dtype.name}"
    if len(dataset):
        lengths = dataset.lengths[:]
        values = np.quantile(lengths, list(QUANTILES.values()), method="inverted_cdf")
        spread = ", ".join(f"{name} {int(value):,}" for name, value in zip(QUANTILES, values, strict=True))
        yield f"tokens in a sequence: mean {lengths.mean():,.1f}; {spread}"
    if dataset.loss_mask is not None:
        yield f"loss mask: {sum(map(np.count_nonzero, in_chunks(dataset.loss_mask))):,} tokens have a loss"
    yield f"fingerprint: {dataset.fingerprint}"
    record = read_provenance(dataset)
    if record:
        yield f"tokenizer: {record.description}"
        yield f"markers: {record.markers}"
    else:
        yield "tokenizer: not recorded"


def document_text(dataset: IndexedDataset, document: int, tokenizer_flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each sequence of a document: its text, or without a tokenizer its ids."""
    count = len(dataset.document_bounds) - 1
    if document >= count:
        raise UserError(f"--document {document}: {dataset.prefix} has {count:,} documents, counted from 0")
    tokenizer = build_tokenizer(build(TokenizerConfig, tokenizer_flags)) if tokenizer_flags else None
    record = read_provenance(dataset)
    if tokenizer and record and record.identity != tokenizer.identity and record.tokenizer != NULL_NAME:
        yield f"warning: another tokenizer made this dataset ({record.description})"
    for sequence in range(*dataset.document_bounds[document : document + 2]):
        tokens = dataset[sequence]
        yield decode_with_eod(tokens, tokenizer) if tokenizer else " ".join(map(str, tokens.tolist()))
        if dataset.loss_mask is not None:
            (has_loss,) = dataset.read_loss_mask([sequence])
            cuts = np.flatnonzero(np.diff(has_loss, prepend=False))
            for span in np.split(tokens, cuts)[1::2]:
                yield f"with a loss: {decode_with_eod(span, tokenizer) if tokenizer else span.tolist()!r}"


def decode_with_eod(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    """Return the text, with a mark for each end-of-document token if the tokenizer decodes that to nothing."""
    if tokenizer.end_id is None or tokenizer.decode([tokenizer.end_id]):
        return tokenizer.decode(tokens.tolist())
    documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.end_id))
    return END_MARK.join(tokenizer.decode(document.tolist()) for document in documents)

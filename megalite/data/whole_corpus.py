"""Corpora that are read once and whole, for --full-validation and `megalite eval`.

The documents are joined in their stored order and cut every seq_length tokens, so no seed, batch size or run length
enters. Each token but the first is a label exactly once, and the last sample is padded.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from megalite.data.gpt_dataset import ChainedDataset, GPTDataset, GPTIndices
from megalite.data.splits import CorpusSlice, Split
from megalite.errors import UserError


def whole_dataset(split: Split, vocab_size: int) -> ChainedDataset:
    """Return the samples of all the split's corpora, one corpus after another."""
    length = split.config.seq_length
    packed = split.config.dataloader_inter_document_masking
    datasets = [
        GPTDataset(each.corpus, _indices_in_order(each, length), vocab_size, packed, pad_to=length + 1)
        for each in split.slices
        if each.tokens > 1
    ]
    if not datasets:
        raise UserError(f"{split.slices[0].corpus.prefix} has one {split.name} token, and so nothing to predict")
    *starts, size = itertools.accumulate(map(len, datasets), initial=0)
    return ChainedDataset(datasets, starts, size)


def _indices_in_order(corpus_slice: CorpusSlice, seq_length: int) -> GPTIndices:
    documents = corpus_slice.documents
    lengths = corpus_slice.corpus.lengths[documents.start : documents.stop].astype(np.int64)
    ends = np.cumsum(lengths)
    last_token = corpus_slice.tokens - 1
    first_tokens = np.append(np.arange(0, last_token, seq_length), last_token)
    positions = np.searchsorted(ends, first_tokens, side="right")
    offsets = first_tokens - (ends - lengths)[positions]
    document_index = np.arange(documents.start, documents.stop)
    return GPTIndices(document_index, np.stack([positions, offsets], axis=1), np.arange(len(first_tokens) - 1))


def predicted_documents(corpus_slice: CorpusSlice, numbers: slice) -> Iterator[Sequence[int]]:
    """Yield the tokens of some of the slice's documents, less its very first token and those outside a loss mask."""
    corpus = corpus_slice.corpus
    documents = corpus_slice.documents
    first_with_tokens = next(document for document in documents if corpus.lengths[document : document + 1].any())
    for document in documents[numbers]:
        start = int(document == first_with_tokens)
        (tokens,) = corpus.read([document], start, None)
        if corpus.loss_mask is not None:
            tokens = tokens[corpus.read_loss_mask([document], start, None)[0]]
        yield tokens.tolist()

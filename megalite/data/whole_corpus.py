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


def predicted_documents(corpus_slice: CorpusSlice, part: slice, masking_id: int | None) -> Iterator[Sequence[int]]:
    """Yield the tokens that have a loss, for some consecutive documents. One that follows `masking_id` has none."""
    corpus = corpus_slice.corpus
    documents = corpus_slice.documents[part]
    earlier = (corpus.read([each], 0, None)[0] for each in reversed(corpus_slice.documents[: part.start]))
    last_token = next((int(tokens[-1]) for tokens in earlier if len(tokens)), None)
    for document in documents:
        (tokens,) = corpus.read([document], 0, None)
        if not len(tokens):
            continue
        follows_input = last_token is not None and last_token != masking_id
        has_loss = np.append(follows_input, tokens[:-1] != masking_id)
        if corpus.loss_mask is not None:
            has_loss &= corpus.read_loss_mask([document])[0]
        last_token = int(tokens[-1])
        yield tokens[has_loss].tolist()

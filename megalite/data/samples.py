"""Reading samples of one corpus or of a blend. Nothing changes after construction, so any thread may read."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.mock import MockCorpus
from megalite.data.sample_order import SampleOrder
from megalite.data.token_check import first_stray, stray_error

Corpus = IndexedDataset | MockCorpus


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray:
        """A fresh int64 array of seq_length + 1 tokens, all within the vocabulary."""

    def locate(self, index: int, /) -> tuple["CorpusSamples", int]:
        """The corpus that an item comes from, and its number there."""


@dataclass(frozen=True, eq=False)
class CorpusSamples:
    corpus: Corpus
    order: SampleOrder
    vocab_size: int

    def __len__(self) -> int:
        return len(self.order.shuffle_index)

    def locate(self, index: int) -> tuple["CorpusSamples", int]:
        return self, index

    def pieces(self, index: int) -> tuple[list[int], list[np.ndarray]]:
        """The documents of an item, and the tokens that it has of each."""
        sample = self.order.shuffle_index.item(index)
        (first, start), (last, end) = self.order.sample_index[sample : sample + 2].tolist()
        sequences = self.order.document_index[first : last + 1].tolist()
        return sequences, self.corpus.read(sequences, start, end + 1)

    def __getitem__(self, index: int) -> np.ndarray:
        sequences, pieces = self.pieces(index)
        tokens = np.concatenate(pieces, dtype=np.int64)
        if (stray := first_stray(tokens, self.vocab_size)) is not None:
            piece = np.searchsorted(np.cumsum([len(piece) for piece in pieces]), stray, side="right")
            raise stray_error(self.corpus.locate(sequences[piece]), tokens[stray], self.vocab_size)
        return tokens


@dataclass(frozen=True, eq=False)
class ChainedSamples:
    """A stretch of several orders of one corpus, laid end to end."""

    orders: Sequence[CorpusSamples]
    starts: Sequence[int]  # of each order; the first may begin before item 0
    size: int

    def __len__(self) -> int:
        return self.size

    def locate(self, index: int) -> tuple[CorpusSamples, int]:
        number = bisect.bisect_right(self.starts, index) - 1
        return self.orders[number], index - self.starts[number]

    def __getitem__(self, index: int) -> np.ndarray:
        order, item = self.locate(index)
        return order[item]


@dataclass(frozen=True, eq=False)
class BlendedSamples:
    """Item i is item `item_index[i]` of `parts[corpus_index[i]]`."""

    parts: Sequence[Samples]
    corpus_index: np.ndarray
    item_index: np.ndarray

    def __len__(self) -> int:
        return len(self.corpus_index)

    def __getitem__(self, index: int) -> np.ndarray:
        order, item = self.locate(index)
        return order[item]

    def locate(self, index: int) -> tuple[CorpusSamples, int]:
        return self.parts[self.corpus_index.item(index)].locate(self.item_index.item(index))


class Packed(NamedTuple):
    tokens: np.ndarray
    starts: np.ndarray  # for each token, whether the .idx begins a document there


@dataclass(frozen=True, eq=False)
class WithDocumentStarts:
    """For --dataloader-inter-document-masking, which needs no end tokens."""

    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Packed:
        order, item = self.samples.locate(index)
        return Packed(order[item], np.concatenate([np.arange(len(piece)) == 0 for piece in order.pieces(item)[1]]))

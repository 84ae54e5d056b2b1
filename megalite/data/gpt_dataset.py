"""Cut one corpus into shuffled samples, with the three indices of Megatron's `GPTDataset`.

The documents of enough epochs are shuffled (the document index) and concatenated. Sample j is the tokens from
j * seq_length to (j + 1) * seq_length inclusive (the sample index), and the samples are shuffled again (the shuffle
index). Here, as in Megatron, a "document" is a sequence of the .idx.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megalite.data.index_cache import BuildProgress, OnProgress
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.open_files import CHUNK, FileArray
from megalite.errors import UserError

NEARLY_WHOLE_EPOCH = 0.8
SHUFFLE_BLOCK = 1 << 14  # swaps made together; their positions stay in a core's cache
SHUFFLE_TAIL = 1 << 22  # so few positions are left to numpy, which takes a fraction of a second for them


class MockCorpus:
    """Megatron's --mock-data: 100,000 documents of fixed random lengths. Each counts 1, 2, 3, ... and ends with EOD."""

    prefix = fingerprint = "mock data"
    loss_mask = None

    def __init__(self, vocab_size: int, eod: int) -> None:
        self.lengths = np.random.default_rng(0).integers(1, 4096, size=100_000, dtype=np.int32)
        self._counting = np.arange(1, 4096) % vocab_size
        self._eod = eod

    def read(self, sequences: Sequence[int], start: int, stop: int | None) -> list[np.ndarray]:
        """See `IndexedDataset.read`."""
        tokens = [np.append(self._counting[: self.lengths[sequence] - 1], self._eod) for sequence in sequences]
        tokens[-1] = tokens[-1][:stop]
        tokens[0] = tokens[0][start:]
        return tokens

    def locate(self, sequence: int) -> str:
        return f"mock data, document {sequence}"


Corpus = IndexedDataset | MockCorpus


class GPTIndices(NamedTuple):
    document_index: np.ndarray  # [epochs * documents]: the shuffled document ids
    sample_index: np.ndarray  # [samples + 1, 2]: each sample's start, as (position in document_index, token offset)
    shuffle_index: np.ndarray  # [samples]: item i is sample shuffle_index[i]


class AnnotatedSample(NamedTuple):
    """A sample of which more is known than its ids. The other fields have a bool for each token."""

    tokens: np.ndarray
    starts_document: np.ndarray | None = None  # from the .idx, for --dataloader-inter-document-masking
    has_loss: np.ndarray | None = None  # as a label: from a corpus's loss mask, and never for padding


Sample = np.ndarray | AnnotatedSample  # seq_length + 1 token ids, as a new int64 array


def annotated(sample: Sample) -> AnnotatedSample:
    return sample if isinstance(sample, AnnotatedSample) else AnnotatedSample(sample)


def padded(sample: AnnotatedSample, length: int, pad_id: int = 0) -> AnnotatedSample:
    tokens, starts_document, has_loss = sample
    padding = (0, length - len(tokens))
    return AnnotatedSample(
        np.pad(tokens, padding, constant_values=pad_id),
        None if starts_document is None else np.pad(starts_document, padding),
        np.pad(np.ones(len(tokens), bool) if has_loss is None else has_loss, padding),
    )


@dataclass(frozen=True, eq=False)
class GPTDataset:
    """The samples of one corpus. Nothing changes after construction, so any thread may read."""

    corpus: Corpus
    indices: GPTIndices
    vocab_size: int
    packed: bool = False  # whether items say where documents start
    pad_to: int = 0  # tokens, for indices whose last sample is short

    def __len__(self) -> int:
        return len(self.indices.shuffle_index)

    def __getitem__(self, index: int) -> Sample:
        documents, document_tokens = self.read_documents(index)
        tokens = np.concatenate(document_tokens, dtype=np.int64)
        invalid = first_invalid_token(tokens, self.vocab_size)
        if invalid is not None:
            document = np.repeat(documents, [len(ids) for ids in document_tokens])[invalid]
            raise invalid_token_error(self.corpus.locate(int(document)), tokens[invalid], self.vocab_size)
        sample = AnnotatedSample(tokens)
        if self.packed:
            starts_document = np.concatenate([np.arange(len(ids)) == 0 for ids in document_tokens])
            sample = sample._replace(starts_document=starts_document)
        if self.corpus.loss_mask is not None:
            sample = sample._replace(has_loss=np.concatenate(self.corpus.read_loss_mask(*self._span(index))))
        if len(tokens) < self.pad_to:
            return padded(sample, self.pad_to)
        return sample if self.packed or sample.has_loss is not None else tokens

    def read_documents(self, index: int) -> tuple[list[int], list[np.ndarray]]:
        """Return the ids of the documents in an item, and the tokens that the item has of each."""
        documents, start, stop = self._span(index)
        return documents, self.corpus.read(documents, start, stop)

    def _span(self, index: int) -> tuple[list[int], int, int]:
        """Return an item's documents, where it starts in the first, and where it stops in the last."""
        sample = self.indices.shuffle_index.item(index)
        (first, start), (last, end) = self.indices.sample_index[sample : sample + 2].tolist()
        return self.indices.document_index[first : last + 1].tolist(), start, end + 1

    def locate(self, index: int) -> tuple["GPTDataset", int]:
        """Return the `GPTDataset` that holds an item, and its index there. Chains and blends have this method too."""
        return self, index


@dataclass(frozen=True, eq=False)
class ChainedDataset:
    """A window of `size` samples over several `GPTDataset`s, laid end to end."""

    datasets: Sequence[GPTDataset]
    starts: Sequence[int]  # the index of each dataset's first sample, which is negative if it is before the window
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Sample:
        dataset, item = self.locate(index)
        return dataset[item]

    def locate(self, index: int) -> tuple[GPTDataset, int]:
        number = bisect.bisect_right(self.starts, index) - 1
        return self.datasets[number], index - self.starts[number]


def first_invalid_token(tokens: np.ndarray, vocab_size: int) -> int | None:
    """Return the position of the first id outside the vocabulary."""
    if tokens.size == 0 or (int(tokens.min()) >= 0 and int(tokens.max()) < vocab_size):
        return None
    return int(np.argmax((tokens < 0) | (tokens.astype(np.int64) >= vocab_size)))


def invalid_token_error(location: str, token: int, vocab_size: int) -> UserError:
    return UserError(
        f"{location}: token id {token} is outside the model's vocabulary of {vocab_size}; "
        "train with the tokenizer that preprocessed this data"
    )


def count_samples(tokens: int, seq_length: int) -> int:
    return max(tokens - 1, 0) // seq_length


def epoch_groups(tokens: int, seq_length: int, num_samples: int | None) -> tuple[int, ...]:
    """Return the fewest epochs that hold `num_samples`, in groups that are shuffled apart. None asks for one epoch.

    A last epoch of which little is needed is a group of its own (Megatron's `separate_final_epoch`), so that all the
    earlier ones are read in full.
    """
    if num_samples is None:
        return (1,)
    full_epochs = num_samples * seq_length // tokens
    from_last_epoch = num_samples - count_samples(full_epochs * tokens, seq_length)
    if full_epochs and from_last_epoch < int(NEARLY_WHOLE_EPOCH * count_samples(tokens, seq_length)):
        return full_epochs, 1
    return (full_epochs + 1,)


def index_type(limit: int) -> np.dtype:
    """Return int32 if it holds 0 to `limit`, and otherwise int64."""
    return np.dtype(np.int32 if limit < 2**31 else np.int64)


def gpt_index_bytes(documents: range, epochs: int, samples: int) -> tuple[int, int]:
    """Return the size of the result of `build_gpt_indices`, and the temporary memory that it needs besides."""
    positions = epochs * len(documents)
    document_index = positions * index_type(documents.stop).itemsize
    sample_index = 2 * (samples + 1) * index_type(positions).itemsize
    shuffle_index = samples * index_type(samples).itemsize
    scratch = 4 * len(documents) + 64 * CHUNK  # the documents' lengths, and a few int64 arrays of a chunk
    return document_index + sample_index + shuffle_index, scratch


def build_gpt_indices(
    all_lengths: FileArray | np.ndarray,
    documents: range,
    groups: tuple[int, ...],
    seq_length: int,
    seed: int,
    progress: BuildProgress,
) -> GPTIndices:
    """Index some documents of a corpus for the epochs of `epoch_groups`. Memory stays near the size of the result."""
    lengths = all_lengths[documents.start : documents.stop]
    tokens = int(lengths.sum(dtype=np.int64))
    epoch_bounds = [0, *np.cumsum(groups).tolist()]
    sample_bounds = [count_samples(epochs * tokens, seq_length) for epochs in epoch_bounds]
    samples = sample_bounds[-1]
    random = np.random.RandomState(seed)  # frozen by numpy: the same numbers in every version

    document_index = _tile(documents, sum(groups), progress.stage("listing documents"))
    for start, stop in pairwise(epochs * len(documents) for epochs in epoch_bounds):
        shuffle(document_index[start:stop], random, progress.stage("shuffling documents"))
    shuffle_index = _tile(range(samples), 1, progress.stage("listing samples"))
    for start, stop in pairwise(sample_bounds):
        shuffle(shuffle_index[start:stop], random, progress.stage("shuffling samples"))

    on_progress = progress.stage("cutting samples")
    sample_index = np.zeros((samples + 1, 2), index_type(len(document_index)))
    done = 1  # the first sample starts at (0, 0), even if that document is empty
    tokens_so_far = 0
    for first in range(0, len(document_index), CHUNK):
        sizes = lengths[document_index[first : first + CHUNK] - documents.start].astype(np.int64)
        ends = tokens_so_far + np.cumsum(sizes)
        tokens_so_far = int(ends[-1])
        on_progress(done / len(sample_index))
        while done <= count_samples(tokens_so_far, seq_length):
            stop = min(count_samples(tokens_so_far, seq_length) + 1, done + CHUNK)
            first_tokens = np.arange(done, stop, dtype=np.int64) * seq_length
            positions = np.searchsorted(ends, first_tokens, side="right")
            sample_index[done:stop, 0] = first + positions
            sample_index[done:stop, 1] = first_tokens - (ends[positions] - sizes[positions])
            done = stop
            on_progress(done / len(sample_index))
    return GPTIndices(document_index, sample_index, shuffle_index)


def _tile(numbers: range, times: int, on_progress: OnProgress) -> np.ndarray:
    """Compute `np.tile(numbers, times)` a chunk at a time."""
    rows = np.empty((times, len(numbers)), index_type(numbers.stop))
    height = max(CHUNK // max(len(numbers), 1), 1)
    for row in range(0, times, height):
        for column in range(0, len(numbers), CHUNK):
            chunk = numbers[column : column + CHUNK]
            rows[row : row + height, column : column + CHUNK] = np.arange(chunk.start, chunk.stop, dtype=rows.dtype)
            on_progress((row * len(numbers) + column) / rows.size)
    return rows.reshape(-1)


def shuffle(values: np.ndarray, random: np.random.RandomState, on_progress: OnProgress) -> None:
    """Do `random.shuffle(values)` a block at a time: the same permutation, and the same random state afterwards.

    numpy's is one call that holds the GIL, for minutes on a large index, during which a rank can send no heartbeat.
    It is a Fisher-Yates shuffle: for i from the last position down to 1, swap i with a random position up to i.
    `values` is one-dimensional, of an integer type that holds `SHUFFLE_BLOCK`.
    """
    remaining = len(values)
    while remaining > SHUFFLE_TAIL:
        positions = np.arange(remaining - 1, remaining - 1 - SHUFFLE_BLOCK, -1)
        partners = random.randint(0, positions + 1, dtype=np.int64)  # the very draws that numpy's shuffle makes
        _swap(values, positions, partners)
        remaining -= SHUFFLE_BLOCK
        on_progress(1 - remaining / len(values))
    random.shuffle(values[:remaining])


def _swap(values: np.ndarray, positions: np.ndarray, partners: np.ndarray) -> None:
    """Swap each position with its partner, as if in turn. The positions are consecutive and descend."""
    swaps = np.arange(len(positions), dtype=values.dtype)
    picked = values[partners]

    # Swaps that share a partner are found by writing each one's number there: only one of the numbers stays.
    values[partners] = swaps
    stayed = values[partners]
    values[partners] = picked
    conflicts = stayed != swaps
    conflicts[stayed[conflicts]] = True
    # A partner may also be the position of another swap of this block.
    inside = partners >= positions[-1]
    conflicts[inside] = True
    conflicts[positions[0] - partners[inside]] = True

    # No two of the other swaps touch the same element, so their order does not matter.
    free = ~conflicts
    free_positions = positions[free]
    values[partners[free]] = values[free_positions]
    values[free_positions] = picked[free]
    for position, partner in zip(positions[conflicts].tolist(), partners[conflicts].tolist(), strict=True):
        values[position], values[partner] = values[partner], values[position]

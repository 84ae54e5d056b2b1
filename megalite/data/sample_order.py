"""The order in which Megatron cuts one corpus into samples. Here, as there, a "document" is a sequence of the .idx.

The documents of enough epochs are shuffled and joined into one stream of tokens. Sample j is the tokens
from j * seq_length to (j + 1) * seq_length inclusive, and the samples are shuffled again.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megalite.data.open_files import FileArray
from megalite.data.progress import Advance, BuildProgress
from megalite.data.shuffle import shuffle

CHUNK = 1 << 20  # documents placed at a time, so that memory stays near the size of the result
NEARLY_WHOLE_EPOCH = 0.8


class SampleOrder(NamedTuple):
    document_index: np.ndarray  # [epochs * documents]: the documents in stream order
    sample_index: np.ndarray  # [samples + 1, 2]: each sample's start, as (place in document_index, offset in there)
    shuffle_index: np.ndarray  # [samples]: item i is sample shuffle_index[i]


def count_epochs(tokens: int, seq_length: int, wanted: int | None) -> int:
    """The fewest epochs that hold `wanted` samples. None asks for one epoch."""
    return 1 if wanted is None else wanted * seq_length // tokens + 1


def count_samples(tokens: int, seq_length: int) -> int:
    return max(tokens - 1, 0) // seq_length


def plan_epochs(tokens: int, seq_length: int, wanted: int | None) -> tuple[int, ...]:
    """The sizes of the groups of epochs that are shuffled apart.

    A last epoch of which little is needed gets its own group, so that all earlier ones are read in full.
    """
    epochs = count_epochs(tokens, seq_length, wanted)
    if wanted is not None and epochs > 1:
        from_last_epoch = wanted - count_samples((epochs - 1) * tokens, seq_length)
        if from_last_epoch < int(NEARLY_WHOLE_EPOCH * count_samples(tokens, seq_length)):
            return epochs - 1, 1
    return (epochs,)


def order_bytes(documents: range, epochs: int, samples: int) -> int:
    """The size of what `build_order` returns."""
    places = epochs * len(documents)
    document_index = places * np.dtype(index_type(documents.stop)).itemsize
    sample_index = 2 * (samples + 1) * np.dtype(index_type(places)).itemsize
    shuffle_index = samples * np.dtype(index_type(samples)).itemsize
    return document_index + sample_index + shuffle_index


def order_scratch_bytes(documents: range) -> int:
    """What `build_order` needs besides: the documents' lengths, and a few int64 arrays of a chunk."""
    return 4 * len(documents) + 64 * CHUNK


def build_order(
    lengths: FileArray | np.ndarray,
    documents: range,
    groups: tuple[int, ...],
    seq_length: int,
    seed: int,
    progress: BuildProgress | None = None,
) -> SampleOrder:
    """Order the given documents of a corpus, whose sizes are `lengths`, for the epochs of `plan_epochs`."""
    progress = progress or BuildProgress()
    own_lengths = lengths[documents.start : documents.stop]
    tokens = int(own_lengths.sum(dtype=np.int64))
    epoch_bounds = [0, *np.cumsum(groups).tolist()]
    sample_bounds = [count_samples(epochs * tokens, seq_length) for epochs in epoch_bounds]
    samples = sample_bounds[-1]
    random = np.random.RandomState(seed)  # frozen by numpy: the same stream in every version

    document_index = _repeated(documents, sum(groups), progress.stage("listing documents"))
    for start, stop in pairwise(epochs * len(documents) for epochs in epoch_bounds):
        shuffle(document_index[start:stop], random, progress.stage("shuffling documents"))
    shuffle_index = _repeated(range(samples), 1, progress.stage("listing samples"))
    for start, stop in pairwise(sample_bounds):
        shuffle(shuffle_index[start:stop], random, progress.stage("shuffling samples"))
    advance = progress.stage("cutting samples")
    sample_index = _find_starts(own_lengths, documents.start, document_index, seq_length, samples, advance)
    return SampleOrder(document_index, sample_index, shuffle_index)


def index_type(limit: int) -> type[np.signedinteger]:
    """The narrower of the two types that hold 0 to `limit`. Positions in the token stream are always int64."""
    return np.int32 if limit < 2**31 else np.int64


def _repeated(numbers: range, times: int, advance: Advance) -> np.ndarray:
    """`np.tile(numbers, times)`, a chunk at a time."""
    rows = np.empty((times, len(numbers)), index_type(numbers.stop))
    height = max(CHUNK // max(len(numbers), 1), 1)
    for row in range(0, times, height):
        for column in range(0, len(numbers), CHUNK):
            part = numbers[column : column + CHUNK]
            rows[row : row + height, column : column + CHUNK] = np.arange(part.start, part.stop, dtype=rows.dtype)
            advance((row * len(numbers) + column) / rows.size)
    return rows.reshape(-1)


def _find_starts(
    lengths: np.ndarray,
    first_document: int,
    document_index: np.ndarray,
    seq_length: int,
    samples: int,
    advance: Advance,
) -> np.ndarray:
    """`lengths` begin with that of `first_document`."""
    starts = np.zeros((samples + 1, 2), index_type(len(document_index)))
    done, position = 1, 0  # the first sample starts at (0, 0), even if that document is empty
    for first in range(0, len(document_index), CHUNK):
        sizes = lengths[document_index[first : first + CHUNK] - first_document].astype(np.int64)
        ends = position + np.cumsum(sizes)
        position = int(ends[-1])
        advance(done / len(starts))
        while (stop := min(count_samples(position, seq_length) + 1, done + CHUNK)) > done:
            tokens = np.arange(done, stop, dtype=np.int64) * seq_length
            places = np.searchsorted(ends, tokens, side="right")
            starts[done:stop, 0] = first + places
            starts[done:stop, 1] = tokens - (ends[places] - sizes[places])
            done = stop
            advance(done / len(starts))
    return starts

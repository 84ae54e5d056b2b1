"""Blend corpora by weight in the order of Megatron's `BlendedDataset`, with numpy in place of its C++ helper.

Position i takes the next sample of the corpus k that lags most: the one with the largest
weights[k] * max(i, 1) - counts[k] in float64, the lowest k on a tie, where counts are the picks so far.

Each pick depends on the one before, but the rule forgets: two runs that start from slightly different
counts soon reach the same ones. So many lanes run side by side in numpy, each from guessed counts, and a
lane carries on over the work of those ahead until it arrives with the very counts that they went on from.
When all have stopped, every block continues the one before it, and the first began at zero. The result is
therefore exact whatever the guesses were; they only decide how much is done twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from megalite.data.gpt_dataset import ChainedDataset, GPTDataset, Sample, index_type
from megalite.data.index_cache import Arrays, CacheEntry, IndexCache, OnProgress, entry_name
from megalite.data.open_files import in_chunks

LANE_CELLS = 1 << 15  # lanes x corpora: the working arrays fit in a core's cache
BLOCKS_PER_LANE = 64
SHORTEST_BLOCK = 16
BLEND_SCRATCH_BYTES = 64 << 20  # the counts at each block, and the lanes' working arrays
STEPS_AT_ONCE = 256  # steps of all lanes between two progress updates


@dataclass(frozen=True, eq=False)
class BlendedDataset:
    """Item i is item `dataset_sample_index[i]` of `datasets[dataset_index[i]]`."""

    datasets: Sequence[GPTDataset | ChainedDataset]
    dataset_index: np.ndarray
    dataset_sample_index: np.ndarray

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, index: int) -> Sample:
        dataset, item = self.locate(index)
        return dataset[item]

    def locate(self, index: int) -> tuple[GPTDataset, int]:
        dataset = self.datasets[self.dataset_index.item(index)]
        return dataset.locate(self.dataset_sample_index.item(index))


def blend_entry(weights: Sequence[float], size: int, data_folder: Path | None) -> CacheEntry:
    sample_bytes = _dataset_index_type(len(weights)).itemsize + index_type(size).itemsize
    name = entry_name("blend", [np.array(weights), size])
    return CacheEntry(name, data_folder, size * sample_bytes + 8 * len(weights), BLEND_SCRATCH_BYTES)


def cached_blend_indices(cache: IndexCache, weights: Sequence[float], size: int, data_folder: Path | None) -> Arrays:
    cache.progress.begin(f"indexing a blend of {len(weights):,} corpora")
    build = partial(build_blend_indices, np.array(weights), size, cache.progress.stage("interleaving"))
    return cache.get(blend_entry(weights, size, data_folder), build)


def samples_per_corpus(
    cache: IndexCache, weights: Sequence[float], size: int, count: int, data_folder: Path | None
) -> list[int]:
    """Return how many of the first `count` samples of a blend each corpus gives. A dry run only estimates it."""
    if len(weights) < 2 or cache.read_only:
        return [round(count * weight) for weight in weights]
    dataset_index, _, _ = cached_blend_indices(cache, weights, max(size, count), data_folder)
    counts = np.zeros(len(weights), np.int64)
    for chunk in in_chunks(dataset_index, range(count)):
        counts += np.bincount(chunk, minlength=len(counts))
        cache.progress.tick()
    return counts.tolist()


def build_blend_indices(weights: np.ndarray, size: int, on_progress: OnProgress) -> Arrays:
    """Return the dataset index [size], the dataset sample index [size] and each corpus's count. Weights sum to 1."""
    lanes = max(LANE_CELLS // max(len(weights), 16), 1)
    block_size = max(math.ceil(size / (lanes * BLOCKS_PER_LANE)), SHORTEST_BLOCK)
    blocks = math.ceil(size / block_size)
    corpora = np.empty((blocks, block_size), _dataset_index_type(len(weights)))
    items = np.empty((blocks, block_size), index_type(blocks * block_size))
    entering = np.full((blocks + 1, len(weights)), -1.0)  # the counts that each block was last started from

    current = np.arange(0, blocks, BLOCKS_PER_LANE)  # the block that each lane is at
    entering[current] = _guess_counts(weights, current * block_size)
    done = 0  # positions, some of them twice
    while current.size:
        counts = entering[current]
        for first in range(0, block_size, STEPS_AT_ONCE):
            steps = min(STEPS_AT_ONCE, block_size - first)
            picked_corpora, picked_items = _pick(weights, counts, current * block_size + first, steps)
            corpora[current, first : first + steps] = picked_corpora
            items[current, first : first + steps] = picked_items
            done += picked_items.size
            on_progress(min(done / items.size, 0.99))
        current += 1
        differs = (counts != entering[current]).any(axis=1)
        entering[current] = counts
        current = current[differs & (current < blocks)]
    past_the_end = np.bincount(corpora.reshape(-1)[size:], minlength=len(weights))
    totals = entering[blocks].astype(np.int64) - past_the_end
    return corpora.reshape(-1)[:size], items.reshape(-1)[:size], totals


def _dataset_index_type(corpora: int) -> np.dtype:
    return np.dtype(np.int16 if corpora < 2**15 else np.int32)


def _guess_counts(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Apportion the picks before each position by largest remainder: [lanes, corpora]. It is exact at position 0."""
    remainders, counts = np.modf(np.outer(positions, weights))
    ranks = np.argsort(np.argsort(-remainders, axis=1, kind="stable"), axis=1)
    left_over = positions - counts.sum(axis=1)
    return np.where(ranks < left_over[:, None], counts + 1, counts)


def _pick(weights: np.ndarray, counts: np.ndarray, starts: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Apply the rule in every lane, updating `counts`. Return the corpora and the items: [lanes, steps] each."""
    positions = np.maximum(np.arange(steps)[:, None] + starts, 1).astype(np.float64)[:, :, None]
    corpora = np.empty((steps, len(starts)), np.intp)
    items = np.empty((steps, len(starts)))
    lag = np.empty_like(counts)
    flat_counts = counts.reshape(-1)  # a view
    lane_offsets = np.arange(len(starts)) * len(weights)
    for position, corpus, item in zip(positions, corpora, items, strict=True):
        np.multiply(position, weights, out=lag)
        lag -= counts
        lag.argmax(axis=1, out=corpus)
        picked = lane_offsets + corpus
        flat_counts.take(picked, out=item)
        flat_counts[picked] = item + 1
    return corpora.T, items.T

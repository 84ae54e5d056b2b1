"""The order in which Megatron interleaves the corpora of a blend.

Position i takes the next sample of the corpus k that lags most: the one with the largest
weights[k] * max(i, 1) - counts[k] in float64, the lowest k on a tie, where counts are the picks so far.

Each pick depends on the one before, but the rule forgets: two runs that start from slightly different
counts soon reach the same ones. So many lanes run side by side in numpy, each from guessed counts, and a
lane carries on over the work of those ahead until it arrives with the very counts that they went on from.
When all have stopped, every block continues the one before it, and the first began at zero. The result is
therefore exact whatever the guesses were; they only decide how much is done twice.
"""

import numpy as np

from megalite.data.progress import Advance, unreported
from megalite.data.sample_order import index_type

LANE_CELLS = 1 << 15  # lanes x corpora: the working arrays fit in a core's cache
BLOCKS_PER_LANE = 64
SHORTEST_BLOCK = 16
BLEND_SCRATCH_BYTES = 64 << 20  # the counts at each block, and the lanes' working arrays
STEPS_AT_ONCE = 256  # of all lanes, between two signs of progress


def blend_bytes(corpora: int, size: int) -> int:
    """The size of what `interleave` returns."""
    return size * (np.dtype(_corpus_type(corpora)).itemsize + np.dtype(index_type(size)).itemsize) + 8 * corpora


def interleave(
    weights: np.ndarray, size: int, advance: Advance = unreported
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each position's corpus and item of that corpus, and how many items each corpus gives. The weights sum to 1."""
    lanes = max(LANE_CELLS // max(len(weights), 16), 1)
    block_size = max(-(-size // (lanes * BLOCKS_PER_LANE)), SHORTEST_BLOCK)
    blocks = -(-size // block_size)
    corpora = np.empty((blocks, block_size), _corpus_type(len(weights)))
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
            advance(min(done / items.size, 0.99))
        current += 1
        differs = (counts != entering[current]).any(axis=1)
        entering[current] = counts
        current = current[differs & (current < blocks)]
    drawn = entering[blocks].astype(np.int64) - np.bincount(corpora.reshape(-1)[size:], minlength=len(weights))
    return corpora.reshape(-1)[:size], items.reshape(-1)[:size], drawn


def _corpus_type(corpora: int) -> type[np.signedinteger]:
    return np.int16 if corpora < 2**15 else np.int32


def _guess_counts(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Share out each position's picks by largest remainder: [lanes, corpora]. Exact at position 0."""
    remainders, counts = np.modf(np.outer(positions, weights))
    ranks = np.argsort(np.argsort(-remainders, axis=1, kind="stable"), axis=1)
    return counts + (ranks < (positions - counts.sum(axis=1))[:, None])


def _pick(weights: np.ndarray, counts: np.ndarray, starts: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Apply the rule in every lane, updating `counts`. Return the corpora and the items: [lanes, steps] each."""
    positions = np.maximum(np.arange(steps)[:, None] + starts, 1).astype(np.float64)[:, :, None]
    corpora, items = np.empty((steps, len(starts)), np.intp), np.empty((steps, len(starts)))
    lag, flat_counts, rows = np.empty_like(counts), counts.reshape(-1), np.arange(len(starts)) * len(weights)
    for position, corpus, item in zip(positions, corpora, items, strict=True):
        np.multiply(position, weights, out=lag)
        lag -= counts
        picked = lag.argmax(axis=1, out=corpus) + rows
        flat_counts[picked] = flat_counts.take(picked, out=item) + 1
    return corpora.T, items.T

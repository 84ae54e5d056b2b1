"""numpy's `RandomState.shuffle`, a block at a time: the same permutation, and the same random state afterwards.

numpy's is one call that holds the GIL, for minutes on a large index, during which a rank can show no sign of life.
It is a Fisher-Yates shuffle: for i from the last place down to 1, swap place i with a random place up to i.
"""

import numpy as np

from megalite.data.progress import Advance, unreported

BLOCK = 1 << 14  # swaps made together; their places stay in a core's cache
TAIL = 1 << 22  # so few places are left to numpy, which takes a fraction of a second for them


def shuffle(values: np.ndarray, random: np.random.RandomState, advance: Advance = unreported) -> None:
    """In place. `values` is one-dimensional, of an integer type that holds `BLOCK`."""
    remaining = len(values)
    while remaining > TAIL:
        places = np.arange(remaining - 1, remaining - 1 - BLOCK, -1)
        partners = random.randint(0, places + 1, dtype=np.int64)  # draws from the stream exactly as shuffle does
        _swap(values, places, partners)
        remaining -= BLOCK
        advance(1 - remaining / len(values))
    random.shuffle(values[:remaining])


def _swap(values: np.ndarray, places: np.ndarray, partners: np.ndarray) -> None:
    """As if each place were swapped with its partner in turn. The places are consecutive and descend."""
    swaps = np.arange(len(places), dtype=values.dtype)
    picked = values[partners]

    # Swaps that share a partner are found by writing each one's number there: only one of the numbers stays.
    values[partners] = swaps
    stayed = values[partners]
    values[partners] = picked
    conflicts = stayed != swaps
    conflicts[stayed[conflicts]] = True
    # A partner may also be the place of another swap of this block.
    inside = partners >= places[-1]
    conflicts[inside] = True
    conflicts[places[0] - partners[inside]] = True

    # No two of the other swaps touch the same element, so their order does not matter.
    free = ~conflicts
    free_places = places[free]
    values[partners[free]] = values[free_places]
    values[free_places] = picked[free]
    for place, partner in zip(places[conflicts].tolist(), partners[conflicts].tolist(), strict=True):
        values[place], values[partner] = values[partner], values[place]

"""Finding token ids that the model has no embedding for."""

import numpy as np

from megalite.data.cache import Arrays, Entry, IndexCache, entry_name
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.open_files import evenly_spread
from megalite.errors import UserError

SCAN_BYTES = 512 << 20  # for all corpora of a job together
BLOCK_BYTES = 1 << 20


def first_stray(tokens: np.ndarray, vocab_size: int) -> int | None:
    """The position of the first id outside the vocabulary."""
    if tokens.size == 0 or (int(tokens.min()) >= 0 and int(tokens.max()) < vocab_size):
        return None
    return int(np.argmax((tokens < 0) | (tokens.astype(np.int64) >= vocab_size)))


def stray_error(place: str, token: int, vocab_size: int) -> UserError:
    return UserError(
        f"{place}: token id {token} is outside the model's vocabulary of {vocab_size}; "
        "train with the tokenizer that preprocessed this data"
    )


def scan_tokens(dataset: IndexedDataset, vocab_size: int, budget: int, cache: IndexCache) -> None:
    """Check a .bin before training: all of it if it is within `budget` bytes, otherwise evenly spread blocks."""
    limits = np.iinfo(dataset.dtype)
    if limits.min >= 0 and limits.max < vocab_size:
        return

    def scan() -> Arrays:
        block = BLOCK_BYTES // dataset.dtype.itemsize
        blocks = -(-len(dataset.tokens) // block)
        for number in evenly_spread(blocks, budget // BLOCK_BYTES):
            start = number * block
            if (stray := first_stray(dataset.tokens[start : start + block], vocab_size)) is not None:
                offset = (start + stray) * dataset.dtype.itemsize
                sequence = int(np.searchsorted(dataset.offsets[:], offset, side="right")) - 1
                raise stray_error(dataset.locate(sequence), dataset.tokens.item(start + stray), vocab_size)
        return []

    if dataset.tokens.nbytes <= BLOCK_BYTES:
        scan()
    else:
        # An empty entry tells other ranks and later runs that this file passed. Hashing the file would cost more
        # than the scan, so its metadata stands in; that is safe because every sample is checked again when read.
        stat = dataset.bin_path.stat()
        inputs = [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, dataset.dtype.str, vocab_size, budget]
        cache.get(Entry(entry_name("scan", inputs), dataset.bin_path.parent), scan)

"""Megatron's --mock-data."""

from collections.abc import Sequence

import numpy as np


class MockCorpus:
    """100,000 documents of fixed random lengths. Each counts 1, 2, 3, ... and ends with the end-of-document id."""

    prefix = fingerprint = "mock data"

    def __init__(self, vocab_size: int, eod: int) -> None:
        self.lengths = np.random.default_rng(0).integers(1, 4096, size=100_000, dtype=np.int32)
        self._counting, self._eod = np.arange(1, 4096) % vocab_size, eod

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        return np.append(self._counting[: self.lengths[sequence] - 1], self._eod)

    def read(self, sequences: Sequence[int], start: int = 0, stop: int | None = None) -> list[np.ndarray]:
        """As `IndexedDataset.read`."""
        pieces = [self[sequence] for sequence in sequences]
        pieces[-1] = pieces[-1][:stop]
        pieces[0] = pieces[0][start:]
        return pieces

    def locate(self, sequence: int) -> str:
        return f"mock data, document {sequence}"

"""What a checkpoint offers, whoever wrote it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from megalite.checkpoint.manifest import RunMetadata
from megalite.core.sharding import Box


class Checkpoint(Protocol):
    """Whole logical tensors under megalite's names and shapes. Opening one reads no tensor."""

    path: Path
    run: RunMetadata
    states: list[str]  # "weight", and the optimizer's moments
    shapes: dict[str, tuple[int, ...]]
    unsupported: Sequence[str]  # "--flag value": settings of its model that megalite lacks, and `run.flags` leaves out
    warnings: Sequence[str]  # about what its writer did, for whoever loads it

    def read(self, state: str, name: str, box: Box) -> Tensor:
        """A box of a tensor, on the host and in the widest precision that is stored. It must not be written to."""

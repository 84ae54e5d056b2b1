"""The mean of several checkpoints' weights, as a checkpoint."""

import dataclasses
import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.format import TOKENIZER_FOLDER, Checkpoint
from megalite.checkpoint.load import read_full_weight
from megalite.checkpoint.save import save_full_tensors
from megalite.checkpoint.shards import plan_shards
from megalite.checkpoint.tokenizer import has_intact_copy
from megalite.core.sharding import Box
from megalite.core.units import accumulation_dtype


class AveragedCheckpoint:
    """Implements `Checkpoint`, with weights alone. Its flags, step and data position are those of the latest."""

    def __init__(self, checkpoints: Sequence[Checkpoint], weights: Sequence[float]) -> None:
        latest = max(checkpoints, key=lambda checkpoint: checkpoint.run.progress.iteration)
        self._checkpoints = checkpoints
        self._shares = [weight / sum(weights) for weight in weights]
        self.path = latest.path
        share_of: dict[str, float] = defaultdict(float)
        for checkpoint, share in zip(checkpoints, self._shares, strict=True):
            share_of[str(checkpoint.path.resolve())] += share
        self.run = dataclasses.replace(
            latest.run,
            flags=latest.run.flags | {"no_save_optim": True},
            lineage=secrets.token_hex(8),
            averaged=dict(share_of),
        )
        self.states = ["weight"]
        self.shapes = latest.shapes
        self.unsupported: Sequence[str] = sorted({flag for each in checkpoints for flag in each.unsupported})
        self.warnings = latest.warnings

    def read(self, state: str, name: str, box: Box) -> Tensor:
        total = torch.zeros(box.shape, dtype=torch.float64)
        dtype = torch.float32
        for checkpoint, share in zip(self._checkpoints, self._shares, strict=True):
            values = checkpoint.read(state, name, box)
            total.add_(values, alpha=share)
            dtype = torch.promote_types(dtype, accumulation_dtype(values.dtype))
        return total.to(dtype)


def save_weights(checkpoint: Checkpoint, root: Path, shard_bytes: int) -> None:
    """Write a checkpoint's weights and its tokenizer into `root`, one file of at most `shard_bytes` at a time."""
    run = checkpoint.run
    if not has_intact_copy(checkpoint):
        run = dataclasses.replace(run, tokenizer_files={})
    tokenizer_files = {name: (checkpoint.path / TOKENIZER_FOLDER / name).read_bytes() for name in run.tokenizer_files}
    sizes = {name: math.prod(shape) * torch.float32.itemsize for name, shape in checkpoint.shapes.items()}
    save_full_tensors(
        root, run, plan_shards(sizes, shard_bytes), partial(read_full_weight, checkpoint), tokenizer_files
    )

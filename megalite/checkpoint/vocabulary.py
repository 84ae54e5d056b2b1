"""A job's vocabulary beside its checkpoint's: an embedding that is larger than the tokenizer, or that must grow."""

import dataclasses
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from megalite.checkpoint.format import Checkpoint
from megalite.checkpoint.load import read_full_weight
from megalite.checkpoint.tokenizer import stored_tokenizer_flags
from megalite.config.data import TokenizerConfig
from megalite.config.flags import build
from megalite.config.job import Config
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.sharding import Box, ParamSpec
from megalite.data.tokenizer import Tokenizer, build_tokenizer
from megalite.errors import Report, UserError

_ROWS_AT_ONCE = 4096  # that are widened to fp64


def adds_tokens(tokenizer: Tokenizer, checkpoint: Checkpoint, world: Group | None) -> bool:
    """Whether the tokenizer is the checkpoint's with further tokens after its last."""
    run = checkpoint.run
    if run.tokenizer == tokenizer.identity or (not run.tokenizer and tokenizer.vocab_size <= run.vocab_size):
        return False
    if tokenizer.extends(run.tokenizer, run.vocab_size, tokenizer.end_id):
        return True
    if world is None:
        return _extends_stored(tokenizer, checkpoint)
    return all_ranks_or_raise(world, lambda: world.index == 0 and _extends_stored(tokenizer, checkpoint))[0]


def _extends_stored(tokenizer: Tokenizer, checkpoint: Checkpoint) -> bool:
    """Load the checkpoint's tokenizer, since the embedding may have spare rows, or the end token be another."""
    run = checkpoint.run
    try:
        old = build_tokenizer(build(TokenizerConfig, stored_tokenizer_flags(checkpoint, {})))
    except UserError:
        return False
    is_checkpoints = run.tokenizer == old.identity if run.tokenizer else old.vocab_size <= run.vocab_size
    return is_checkpoints and tokenizer.extends(old.identity, old.vocab_size, old.end_id)


def fit_vocab_size(config: Config, checkpoint: Checkpoint, num_ids: int, extended: bool, report: Report) -> Config:
    """Choose the embedding's rows for a tokenizer of `num_ids`. `extended` says that it `adds_tokens`."""
    stored = checkpoint.run.vocab_size
    padded_size = config.model.padded_vocab_size
    if num_ids <= stored:
        if padded_size is None and stored > num_ids:
            report(f"the vocabulary is the checkpoint's {stored:,} ids, of which the tokenizer has {num_ids:,}")
            return config.with_flags(padded_vocab_size=stored)
        return config
    if not (extended or config.data.allow_tokenizer_mismatch):
        raise UserError(
            f"the tokenizer has {num_ids:,} ids, but the checkpoint's embedding only {stored:,}, and it is not the "
            "checkpoint's tokenizer with added tokens; give that one, or add --allow-tokenizer-mismatch to add the rows"
        )
    if "padded_vocab_size" not in config.given:  # it was the checkpoint's
        config = config.with_flags(padded_vocab_size=None)
    size = config.model.padded_vocab_size or num_ids
    if size >= num_ids:
        report(f"the vocabulary grows from {stored:,} to {size:,} ids; a new row starts as the mean of the old ones")
    return config


@dataclasses.dataclass
class GrownCheckpoint:
    """Implements `Checkpoint`: another one, with more rows in some tables. Their optimizer state is zero.

    A new row is the mean of the old ones, so a new token's logit is the mean logit, and the loss hardly moves.
    """

    source: Checkpoint
    tables: Collection[str]
    rows: int

    def __post_init__(self) -> None:
        source = self.source
        self.path = source.path
        self.run = source.run
        self.states = source.states
        self.shapes = source.shapes | {name: (self.rows, *source.shapes[name][1:]) for name in self.tables}
        self.unsupported = source.unsupported
        self.warnings = source.warnings
        self._mean_rows: dict[str, Tensor] = {}

    def read(self, state: str, name: str, box: Box) -> Tensor:
        old_shape = self.source.shapes[name]
        old = box.intersect(Box((0,) * len(old_shape), old_shape))
        if old == box:
            return self.source.read(state, name, box)
        values = torch.zeros(box.shape, dtype=torch.float64)
        if state == "weight":
            values += self._mean_row(name)[box.start[1] : box.stop[1]]
        if old.numel:
            values[old.within(box)] = self.source.read(state, name, old)
        return values

    def _mean_row(self, name: str) -> Tensor:
        if name not in self._mean_rows:
            table = read_full_weight(self.source, name)
            sums = [rows.sum(0, dtype=torch.float64) for rows in table.split(_ROWS_AT_ONCE)]
            self._mean_rows[name] = torch.stack(sums).sum(0) / len(table)
        return self._mean_rows[name]


def with_vocab_size(checkpoint: Checkpoint, specs: Iterable[ParamSpec], vocab_size: int) -> Checkpoint:
    """Return the checkpoint with that many rows in each table that has one for each token."""
    stored = checkpoint.run.vocab_size
    tables = [
        spec.name
        for spec in specs
        if spec.kind == "embedding"
        and len(spec.shape) == 2
        and spec.shape[0] == vocab_size > stored
        and checkpoint.shapes.get(spec.name) == (stored, spec.shape[1])
    ]
    return GrownCheckpoint(checkpoint, tables, vocab_size) if tables else checkpoint

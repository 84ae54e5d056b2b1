"""What a job trains: functions that make its model, objective and data. Importing this does not import torch."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megalite.config.job import Config
from megalite.errors import UserError

if TYPE_CHECKING:
    from megalite.core.kernels.backends import Kernels
    from megalite.core.mpu import MPU
    from megalite.core.units import Model, Objective
    from megalite.data.dataloader import Dataset
    from megalite.data.tokenizer.base import Tokenizer
    from megalite.model.builder import Parts


class Setup:
    """What those functions are given. `flags`, `mpu`, `tokenizer` and `vocab_size` are public."""

    def __init__(self, config: Config, mpu: MPU, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.mpu, self.tokenizer, self._config, self._vocab_size = mpu, tokenizer, config, vocab_size
        derived = {"global_batch_size": config.global_batch_size, "ffn_hidden_size": config.model.ffn_size}
        self.flags = argparse.Namespace(**config.flags() | derived)

    @property
    def vocab_size(self) -> int:
        if not self._vocab_size:
            raise UserError("the model needs a vocabulary: give --vocab-size, or the tokenizer's flags")
        return self._vocab_size

    @functools.cached_property
    def kernels(self) -> Kernels:
        from megalite.core.kernels.backends import Kernels

        return Kernels(self._config.compute, self.mpu.device)

    @property
    def parts(self) -> Parts:
        from megalite.model.builder import Parts

        model, length = self._config.model, self._config.data.seq_length
        return Parts(config=model, vocab_size=self.vocab_size, seq_length=length, mpu=self.mpu, kernels=self.kernels)


def gpt(setup: Setup) -> Model:
    """The GPT that the flags describe, up to its final norm."""
    from megalite.checkpoint.modifications import mark_as_stock
    from megalite.model.gpt import GPT

    return mark_as_stock(GPT(setup.parts, setup.flags.seed))


def next_token_loss(setup: Setup, model: Model) -> Objective:
    """The output head and its cross-entropy, tied to the embedding of `gpt` unless the flags untie it."""
    from megalite.checkpoint.modifications import mark_as_stock
    from megalite.model.gpt import Embedding, NextTokenLoss

    if setup.flags.untie_embeddings_and_output_weights:
        return mark_as_stock(NextTokenLoss(setup.parts, tied_to=None))
    if not isinstance(first := model.units[0], Embedding):
        raise UserError("this model does not start with GPT's embedding; add --untie-embeddings-and-output-weights")
    return mark_as_stock(NextTokenLoss(setup.parts, tied_to=first))


if TYPE_CHECKING:
    ModelFunction = Callable[[Setup], Model]
    ObjectiveFunction = Callable[[Setup, Model], Objective]
    DatasetFunction = Callable[[Setup, tuple[int, int, int]], Sequence[Dataset | None]]


@dataclass(frozen=True)
class Recipe:
    model: ModelFunction = gpt
    objective: ObjectiveFunction = next_token_loss
    dataset: DatasetFunction | None = None  # None reads the data flags

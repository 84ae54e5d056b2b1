"""The GPT's first unit: token embeddings, and learned positions if it has those."""

from collections.abc import Hashable

import torch
from torch import Tensor

from megalite.core.kernels import pointwise
from megalite.core.rng import DropoutMask
from megalite.core.tensor_parallel.embedding import PositionEmbedding, VocabParallelEmbedding
from megalite.core.units import Context, Unit, UnitOutput
from megalite.model.inputs import Dropout, batch_signature, input_tokens
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import is_stock


def _add_and_dropout(
    words: Tensor, positions: Tensor | None, multiplier: float, widen: bool, mask: DropoutMask | None, scale: float
) -> Tensor:
    x = words.to(torch.float32) if widen else words
    if positions is not None:
        x = x + positions
    if multiplier != 1:
        x = x * multiplier
    return pointwise.dropout(x, mask, scale)


class Embedding(Unit):
    cuts_sequences = True

    def __init__(self, setup: ModelSetup, name: str = "embedding") -> None:
        super().__init__()
        config = setup.model_config
        std = setup.embedding_std
        self.name = name
        self.word_embeddings = VocabParallelEmbedding(
            setup.vocab_size, config.hidden_size, setup.mpu, std=std, align=config.make_vocab_size_divisible_by
        )
        self.position_embeddings = None
        if config.positions == "learned_absolute":
            rows = config.max_position_embeddings or setup.seq_length
            self.position_embeddings = PositionEmbedding(rows, config.hidden_size, setup.mpu, std=std)
        self._mpu = setup.mpu
        self._multiplier = config.embedding_scale
        self._widen = setup.has_fp32_residual
        self._dropout = Dropout(f"{name}.output", config.hidden_dropout, setup)
        self._add_and_dropout = setup.kernels.compile(_add_and_dropout)

    def forward(self, hidden: None, context: Context) -> UnitOutput:
        return UnitOutput(self.embed(input_tokens(context, "tokens", self._mpu), context))

    def embed(self, ids: Tensor, context: Context) -> Tensor:
        words = self.word_embeddings(ids, context.sink)
        positions = None
        if self.position_embeddings is not None:
            positions = self.position_embeddings(input_tokens(context, "position_ids", self._mpu), context.sink)
        mask = self._dropout.mask(context)
        return self._add_and_dropout(words, positions, self._multiplier, self._widen, mask, self._dropout.scale)

    def can_replay(self) -> bool:
        return is_stock(self, Embedding, VocabParallelEmbedding, PositionEmbedding, Dropout)

    def replay_signature(self, context: Context) -> Hashable:
        return batch_signature(context)

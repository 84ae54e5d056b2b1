"""Multi-token prediction (MTP; DeepSeek-V3, arXiv 2412.19437): depth k has one block, and predicts token t + k + 1.

These units follow the final norm. The hidden state is then a tuple: the trunk's output, and each depth's so far.
"""

from collections.abc import Hashable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.core.replay import host_call
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.tensor_parallel.embedding import VocabParallelEmbedding
from megalite.core.tensor_parallel.linear import RowParallelLinear
from megalite.core.units import Context, Hidden, Unit, UnitOutput, tensors_of
from megalite.model.block import STATIC_MODULES, Block
from megalite.model.embedding import Embedding
from megalite.model.inputs import batch_signature, batch_tensor, input_batch, shard_tokens
from megalite.model.moe import MixtureOfExperts
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import is_stock

_WEIGHTED_MODULES = ("enorm", "hnorm", "eh_proj", "transformer_layer", "final_layernorm")


def shifted(batch: Mapping[str, Tensor], name: str, depth: int, setup: ModelSetup) -> Tensor:
    """Move whole samples left, with zeros entering. As in Megatron, only packed documents are each moved alone."""
    x = F.pad(batch_tensor(batch, name)[:, depth:], (0, depth))
    if not (setup.packs_documents and "document_ids" in batch):
        return x
    document_ids = batch["document_ids"]
    return x.masked_fill(document_ids.roll(-depth, dims=1) != document_ids, 0)


class MTPLayer(Unit):
    """One depth, counted from 1. With `shares_with`, it has that layer's modules."""

    is_mtp_layer = True
    cuts_sequences = True
    enorm: nn.Module
    hnorm: nn.Module
    eh_proj: RowParallelLinear
    transformer_layer: Block
    final_layernorm: nn.Module

    def __init__(self, depth: int, embedding: Embedding, setup: ModelSetup, shares_with: "MTPLayer | None") -> None:
        super().__init__()
        config = setup.model_config
        self.name = f"mtp.layers.{depth - 1}"
        self.embedding = Embedding(setup, f"{self.name}.embedding")
        self.embedding.word_embeddings.weight = embedding.word_embeddings.weight
        if shares_with is None:
            hidden_size = config.hidden_size
            self.enorm = setup.norm()
            self.hnorm = setup.norm()
            self.eh_proj = RowParallelLinear(
                2 * hidden_size, hidden_size, setup.mpu, std=setup.hidden_std, bias=False, gemm=setup.kernels.gemm
            )
            self.transformer_layer = Block(f"{self.name}.transformer_layer", config.layer_specs[-1], setup)
            self.final_layernorm = setup.norm()
        else:
            for attribute in _WEIGHTED_MODULES:
                setattr(self, attribute, getattr(shares_with, attribute))
            if isinstance(self.transformer_layer.mlp, MixtureOfExperts):
                self.transformer_layer.mlp.uses += 1
        self._depth = depth
        self._setup = setup
        self._activations = ActivationSharding(setup.mpu)

    def forward(self, hidden: Hidden, context: Context) -> UnitOutput:
        earlier = tensors_of(hidden)
        if not context.training:  # validation and generation use only the trunk, and messages keep their shapes
            return UnitOutput((*earlier, earlier[-1]))
        embedded = self.embedding.embed(self._ids(context), context)
        halves = [self._activations.gather(x) for x in (self.enorm(embedded), self.hnorm(earlier[-1]))]
        own_features = self._setup.mpu.tp.shard(torch.cat(halves, dim=-1), -1).contiguous()
        x = self.eh_proj(own_features, context.sink).to(embedded.dtype)
        x, _ = self.transformer_layer(x, context)
        return UnitOutput((*earlier, self.final_layernorm(x)))

    def can_replay(self) -> bool:
        return is_stock(self, MTPLayer, Embedding, VocabParallelEmbedding, Block, *STATIC_MODULES)

    def replay_signature(self, context: Context) -> Hashable:
        return batch_signature(context)

    @host_call
    def _ids(self, context: Context) -> Tensor:
        return shard_tokens(shifted(input_batch(context), "tokens", self._depth, self._setup), self._setup.mpu)

"""The GPT as a list of units: an embedding, blocks, a final norm and any MTP layers. The head is its objective."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megalite.core.kernels.pointwise import ResidualAdd
from megalite.core.replay import host_call
from megalite.core.tensor_parallel.cross_entropy import LogitRule, VocabParallelHead
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import (
    Context,
    LoggedLoss,
    Microbatch,
    Model,
    Objective,
    Unit,
    UnitOutput,
    accumulation_dtype,
    tensors_of,
)
from megalite.errors import UserError
from megalite.model.block import Block
from megalite.model.embedding import Embedding
from megalite.model.inputs import batch_signature, batch_tensor, shard_tokens
from megalite.model.mtp import MTPLayer, shifted
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import ResidualKernels, can_fuse, is_stock


class GPT(Model):
    """Its units also work in a plain `Model`."""

    def __init__(self, units: Sequence[Unit]) -> None:
        super().__init__(units)
        self.embedding = units[0]

    def prepare(self, microbatch: Microbatch, training: bool) -> Microbatch:
        return microbatch


def build_gpt(setup: ModelSetup, layer_numbers: Iterable[int] | None = None) -> Model:
    """Build the GPT of the flags, without its head, with all of its layers or with some. It has no storage yet."""
    config = setup.model_config
    specs = config.layer_specs
    numbers = range(len(specs)) if layer_numbers is None else layer_numbers
    embedding = Embedding(setup)
    blocks = [Block(f"decoder.layers.{number}", specs[number], setup) for number in numbers]
    mtp_layers: list[MTPLayer] = []
    for depth in range(1, config.mtp_num_layers + 1):
        shares_with = mtp_layers[0] if mtp_layers and config.mtp_use_repeated_layer else None
        mtp_layers.append(MTPLayer(depth, embedding, setup, shares_with))
    return GPT([embedding, *blocks, FinalNorm(setup), *mtp_layers])


class FinalNorm(Unit):
    name = "decoder"  # so that its parameters have Megatron's names
    cuts_sequences = True

    def __init__(self, setup: ModelSetup) -> None:
        super().__init__()
        self.final_layernorm = setup.norm()
        self._residual = ResidualKernels(setup.kernels)

    def forward(self, hidden: Tensor | ResidualAdd, context: Context) -> UnitOutput:
        _, normalized = self._residual.add_and_normalize(hidden, self.final_layernorm)
        return UnitOutput(normalized)

    def takes_deferred_add(self) -> bool:
        return can_fuse(self, FinalNorm)

    def can_replay(self) -> bool:
        return is_stock(self, FinalNorm, Norm)


class NextTokenLoss(Objective):
    """The output head and its cross-entropy. Its mean over ranks and microbatches is the global batch's token mean."""

    name = ""  # Megatron's name is plain output_layer.weight
    loss_name = "lm loss"
    cuts_sequences = True

    def __init__(self, setup: ModelSetup, model: Model, *, untied: bool | None = None) -> None:
        super().__init__()
        config = setup.model_config
        if untied is None:
            untied = config.untie_embeddings_and_output_weights
        self._setup = setup
        self.output_layer = VocabParallelHead(
            setup.vocab_size,
            config.hidden_size,
            setup.mpu,
            setup.kernels,
            std=setup.embedding_std if config.use_mup else config.init_method_std,
            align=config.make_vocab_size_divisible_by,
            rule=LogitRule(config.logit_scale, config.final_logit_softcapping, config.z_loss_weight),
        )
        if not untied:
            embedding = model.units[0]
            if not isinstance(embedding, Embedding):
                raise UserError(
                    "this model does not start with GPT's embedding; add --untie-embeddings-and-output-weights"
                )
            # A tied embedding. `GradReducer` in core/zero/grad_reduce.py sums its gradient across pipeline stages.
            self.output_layer.weight = embedding.word_embeddings.weight

        depths = range(1, config.mtp_num_layers + 1)
        self._mtp_weight = config.mtp_loss_scaling_factor / max(len(depths), 1)
        self._mtp_losses = [LoggedLoss(f"mtp_{depth} loss") for depth in depths]
        for depth, module in enumerate(self._mtp_losses, 1):
            self.add_module(f"mtp_{depth}", module)
        self.token_counters = tuple(partial(self._count_mtp_tokens, depth) for depth in depths)

    def loss(self, hidden: Any, context: Context) -> Tensor:
        """Return the next token's loss. Those of multi-token prediction and the z-loss are logged apart from it."""
        trunk, *mtp_outputs = tensors_of(hidden)
        if len(mtp_outputs) != len(self._mtp_losses):
            raise UserError(
                f"next_token_loss takes one tensor, and one more for each of --mtp-num-layers {len(self._mtp_losses)}, "
                f"but the model returned {1 + len(mtp_outputs)}"
            )
        dtype = accumulation_dtype(trunk.dtype)
        labels, token_weights = self._targets(context, dtype, 0)
        loss = self.output_layer(trunk, labels, token_weights, context)
        for depth, x in enumerate(mtp_outputs if context.training else (), 1):
            labels, token_weights = self._targets(context, dtype, depth)
            weighted = self.output_layer(x, labels, token_weights * self._mtp_weight, context, is_next_token=False)
            self._mtp_losses[depth - 1](weighted.detach() / self._mtp_weight, context, minimized=weighted)
        return loss

    def can_replay(self) -> bool:
        return is_stock(self, NextTokenLoss, VocabParallelHead, LoggedLoss)

    def replay_signature(self, context: Context) -> Hashable:
        return batch_signature(context)

    def _ahead(self, batch: Mapping[str, Tensor], name: str, depth: int) -> Tensor:
        return shifted(batch, name, depth, self._setup) if depth else batch_tensor(batch, name)

    def _count_mtp_tokens(self, depth: int, batch: Mapping[str, Tensor]) -> Tensor:
        return self._ahead(batch, "loss_mask", depth).sum(dtype=torch.float64)

    @host_call
    def _targets(self, context: Context, dtype: torch.dtype, depth: int) -> tuple[Tensor, Tensor]:
        """Return the labels, and each token's weight in the loss. Depth 0 is the next token."""
        labels = shard_tokens(self._ahead(context.batch, "labels", depth), self._setup.mpu)
        loss_mask = shard_tokens(self._ahead(context.batch, "loss_mask", depth), self._setup.mpu)
        mean_count = context.mean_counts[self.token_counters[depth - 1]] if depth else context.mean_count
        return labels.masked_fill(loss_mask == 0, 0), loss_mask.to(dtype) / mean_count

"""The GPT: an embedding, blocks and a final norm. Its objective is a unit apart."""

from torch import Tensor

from megalite.core.context_parallel import split_sequence
from megalite.core.kernels import pointwise
from megalite.core.kernels.attention import DropoutKeys
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.rng import DropoutMask, name_key, token_keys
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.tensor_parallel.cross_entropy import VocabParallelHead
from megalite.core.tensor_parallel.embedding import PositionEmbedding, VocabParallelEmbedding
from megalite.core.units import Context, Microbatch, Model, Objective, Unit, accumulation_dtype
from megalite.errors import UserError
from megalite.model.block import Block
from megalite.model.builder import Inputs, Parts
from megalite.model.rope import RotaryTable


def _add_and_drop(words: Tensor, positions: Tensor | None, mask: DropoutMask | None, scale: float) -> Tensor:
    return pointwise.dropout(words if positions is None else words + positions, mask, scale)


class Embedding(Unit):
    name, cuts_sequences = "embedding", True

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        config, mpu = parts.config, parts.mpu
        hidden, align, std = config.hidden_size, config.make_vocab_size_divisible_by, config.embedding_init_method_std
        std = config.init_method_std if std is None else std
        self.word_embeddings = VocabParallelEmbedding(parts.vocab_size, hidden, mpu, std=std, align=align)
        learned, rows = config.positions == "learned_absolute", config.max_position_embeddings or parts.seq_length
        self.position_embeddings = PositionEmbedding(rows, hidden, mpu, std=std) if learned else None
        self._dropout = parts.hidden_dropout("embedding.output")
        self._add_and_drop = parts.kernels.compile(_add_and_drop)

    def forward(self, hidden: None, context: Context) -> tuple[Tensor, None]:
        inputs, sink, site = context.inputs, context.sink, self._dropout
        words = self.word_embeddings(inputs.tokens, sink)
        positions = None if self.position_embeddings is None else self.position_embeddings(inputs.positions, sink)
        return self._add_and_drop(words, positions, site.mask(inputs.own_token_keys), site.scale), None


class FinalNorm(Unit):
    name, cuts_sequences = "decoder", True

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.final_layernorm = parts.norm()

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, None]:
        return self.final_layernorm(hidden), None


class GPT(Model):
    def __init__(self, parts: Parts, seed: int) -> None:
        config, kernels = parts.config, parts.kernels
        self.parts, self.embedding, self._seed = parts, Embedding(parts), seed
        blocks = [Block(number, parts) for number in range(config.num_layers)]
        super().__init__([self.embedding, *blocks, FinalNorm(parts)])
        self._rotary = None
        if config.positions == "rope":
            self._rotary = RotaryTable(config, parts.seq_length, kernels.dtype, kernels.device)

    def prepare(self, microbatch: Microbatch, training: bool) -> Inputs:
        tensors, parts, row = microbatch.tensors, self.parts, self.parts.mpu.row
        if not {"tokens", "position_ids"} <= tensors.keys():
            raise UserError("GPT needs a dataset of token ids, or of dicts with tokens and position_ids")
        if "document_ids" in tensors and parts.kernels.flash_attn and "document_offsets" not in tensors:
            raise UserError("flash-attn cannot use a dataset's own document_ids; add --attention-backend fused")
        tokens, positions = parts.own(tensors["tokens"]), parts.own(tensors["position_ids"]).flatten()
        first_sample = microbatch.first_sample + row.index * len(tokens)
        documents, dropout = row.shard(tensors["document_ids"]) if "document_ids" in tensors else None, None
        if training and (parts.config.hidden_dropout or parts.config.attention_dropout):
            keys = token_keys(
                self._seed, first_sample * parts.seq_length, tokens.numel() * parts.mpu.cp.size, tokens.device
            )
            dropout = DropoutKeys(
                split_sequence(keys.view(len(tokens), -1), parts.mpu), name_key(self._seed, first_sample)
            )
        return Inputs(
            batch_size=len(tokens),
            tokens=tokens.flatten(),
            positions=positions,
            rotation=self._rotary.at(positions) if self._rotary else None,
            visibility=AttentionMask(tokens.device, documents, tensors.get("document_offsets")),
            dropout=dropout,
            own_token_keys=ActivationSharding(parts.mpu).local_tokens(dropout.tokens.flatten()) if dropout else None,
        )


class NextTokenLoss(Objective):
    """Its mean over ranks and microbatches is the mean over the counted tokens of the global batch."""

    name, loss_name, cuts_sequences = "", "lm loss", True

    def __init__(self, parts: Parts, tied_to: Embedding | None) -> None:
        super().__init__()
        config, self._parts = parts.config, parts
        std, align = config.init_method_std, config.make_vocab_size_divisible_by
        self.output_layer = VocabParallelHead(
            parts.vocab_size, config.hidden_size, parts.mpu, parts.kernels, std=std, align=align
        )
        if tied_to is not None:
            self.output_layer.weight = tied_to.word_embeddings.weight

    def loss(self, hidden: Tensor, context: Context) -> Tensor:
        if not {"labels", "loss_mask"} <= context.batch.keys():
            raise UserError("the next-token loss needs a dataset of token ids, or of dicts with labels and loss_mask")
        labels, mask = (self._parts.own(context.batch[name]).flatten() for name in ("labels", "loss_mask"))
        weights = mask.to(accumulation_dtype(hidden.dtype)) / context.mean_count
        return self.output_layer(hidden, labels.masked_fill(mask == 0, 0), weights, context)

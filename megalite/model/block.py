"""A pre-norm transformer block."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megalite.core.kernels import pointwise
from megalite.core.units import Context, Unit, WithStats
from megalite.model.attention import SelfAttention
from megalite.model.builder import Parts
from megalite.model.mlp import MLP
from megalite.model.moe import MixtureOfExperts


class Block(Unit):
    is_layer = cuts_sequences = True

    def __init__(self, number: int, parts: Parts) -> None:
        super().__init__()
        self.name = name = f"decoder.layers.{number}"
        self.input_layernorm = parts.norm()
        self.self_attention = SelfAttention(f"{name}.self_attention", parts, parts.config.window(number))
        self.pre_mlp_layernorm = parts.norm()
        self.mlp: MLP | MixtureOfExperts
        if number in parts.config.expert_layers:
            self.mlp, module = MixtureOfExperts(parts), "moe"
            self.stats_size = self.mlp.router.stats_size
        else:
            self.mlp, module = MLP(parts, parts.config.ffn_size, bias=not parts.config.disable_bias_linear), "mlp"
        self._attention_dropout = parts.hidden_dropout(f"{name}.attention_output")
        self._mlp_dropout = parts.hidden_dropout(f"{name}.mlp_output")
        self._add_branch = parts.kernels.compile(pointwise.bias_dropout_add)
        self._add_branch_and_normalize = parts.kernels.compile(pointwise.bias_dropout_add_norm)
        # The other module, core_attn, needs nothing here: every attention kernel recomputes its scores.
        self._recompute_mlp = module in parts.kernels.config.recomputed_modules

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, WithStats | None]:
        keys, sink = context.inputs.own_token_keys, context.sink

        branch = self.self_attention(self.input_layernorm(hidden), context.inputs, sink)
        bias, site = self.self_attention.linear_proj.bias, self._attention_dropout
        addition, norm = (hidden, branch, bias, site.mask(keys), site.scale), self.pre_mlp_layernorm
        if norm.communicates:
            normalized = norm(hidden := self._add_branch(*addition))
        else:
            hidden, normalized = self._add_branch_and_normalize(*addition, norm.weights())

        mlp: Any = self.mlp
        if self._recompute_mlp and hidden.requires_grad:
            mlp = partial(checkpoint, mlp, use_reentrant=False, preserve_rng_state=False)
        if isinstance(self.mlp, MLP):
            branch, bias, tallied = mlp(normalized, sink), self.mlp.linear_fc2.bias, None
        else:
            (branch, tallied), bias = mlp(normalized, context), None
        site = self._mlp_dropout
        return self._add_branch(hidden, branch, bias, site.mask(keys), site.scale), tallied

    def stats_to_metrics(self, tally: Sequence[float], terms: int) -> dict[str, float]:
        return self.mlp.router.stats_to_metrics(tally, terms) if isinstance(self.mlp, MixtureOfExperts) else {}

    def update_from_stats(self, tally: Tensor) -> None:
        if isinstance(self.mlp, MixtureOfExperts):
            self.mlp.router.update_from_stats(tally)

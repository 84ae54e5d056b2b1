"""A pre-norm transformer block, built from a `LayerSpec`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megalite.config.layer_spec import AttentionSpec, LayerSpec, MLPSpec, MoESpec
from megalite.core.kernels import pointwise
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import Context, Unit, UnitOutput
from megalite.errors import UserError
from megalite.model.attention import SelfAttention
from megalite.model.inputs import Dropout
from megalite.model.mlp import MLP
from megalite.model.moe import MixtureOfExperts
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import Sublayer, SublayerOutput

# The module for each type of spec. It is built from (name, spec, setup).
SUBLAYERS: dict[type, Callable[[str, Any, ModelSetup], Sublayer]] = {
    AttentionSpec: SelfAttention,
    MLPSpec: MLP,
    MoESpec: MixtureOfExperts,
}


class Block(Unit):
    """A script may replace `self_attention` and `mlp` by any `Sublayer`, and the two norms by any module."""

    is_layer = True
    cuts_sequences = True
    sublayer_names = ("self_attention", "mlp")

    def __init__(self, number: int, spec: LayerSpec, setup: ModelSetup) -> None:
        super().__init__()
        self.name = f"decoder.layers.{number}"
        self.input_layernorm = setup.norm()
        self.self_attention = SUBLAYERS[type(spec.mixer)](f"{self.name}.self_attention", spec.mixer, setup)
        self.pre_mlp_layernorm = setup.norm()
        self.mlp: Any = SUBLAYERS[type(spec.feed_forward)](f"{self.name}.mlp", spec.feed_forward, setup)

        self._attention_dropout = Dropout(f"{self.name}.attention_output", setup.model_config.hidden_dropout, setup)
        self._mlp_dropout = Dropout(f"{self.name}.mlp_output", setup.model_config.hidden_dropout, setup)
        self._bias_dropout_add = setup.kernels.compile(pointwise.bias_dropout_add)
        self._bias_dropout_add_norm = setup.kernels.compile(pointwise.bias_dropout_add_norm)
        # Selective activation checkpointing of core_attn needs nothing: every attention kernel recomputes its scores.
        module = "moe" if isinstance(spec.feed_forward, MoESpec) else "mlp"
        self._recompute_mlp = module in setup.kernels.config.recomputed_modules

    def forward(self, hidden: Tensor, context: Context) -> UnitOutput:
        attention = self._checked(self.self_attention(self.input_layernorm(hidden), context), hidden)
        hidden, normalized = self._add_attention_and_norm(hidden, attention, context)
        mlp = self._checked(self._run_mlp(normalized, context), hidden)
        dropout = self._mlp_dropout
        hidden = self._bias_dropout_add(hidden, mlp.output, mlp.bias, dropout.mask(context), dropout.scale)
        return UnitOutput(hidden, mlp.loss)

    def _add_attention_and_norm(
        self, hidden: Tensor, attention: SublayerOutput, context: Context
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream and its norm, from one kernel if the norm allows that."""
        if attention.loss is not None:
            raise UserError(f"{self.name}: only a block's mlp may return a loss")
        norm = self.pre_mlp_layernorm
        mask = self._attention_dropout.mask(context)
        scale = self._attention_dropout.scale
        if type(norm) is Norm and not norm.communicates:
            return self._bias_dropout_add_norm(hidden, attention.output, attention.bias, mask, scale, norm.weights())
        hidden = self._bias_dropout_add(hidden, attention.output, attention.bias, mask, scale)
        return hidden, norm(hidden)

    def _run_mlp(self, x: Tensor, context: Context) -> Tensor | SublayerOutput:
        if self._recompute_mlp and x.requires_grad:
            return checkpoint(self.mlp, x, context, use_reentrant=False, preserve_rng_state=False)
        return self.mlp(x, context)

    def _checked(self, result: Tensor | SublayerOutput, hidden: Tensor) -> SublayerOutput:
        result = SublayerOutput(*result) if isinstance(result, tuple) else SublayerOutput(result)
        if not isinstance(result.output, Tensor) or result.output.shape != hidden.shape:  # or it might broadcast
            raise UserError(
                f"{self.name}: a block's self_attention and mlp must return a tensor of their input's shape, "
                f"{tuple(hidden.shape)}; end them with a RowParallelLinear"
            )
        return result

    @property
    def stats_size(self) -> int:  # type: ignore[override]
        return getattr(self.mlp, "stats_size", 0)

    def stats_to_metrics(self, stats: Sequence[float], count: int) -> dict[str, float]:
        return self.mlp.stats_to_metrics(stats, count)

    def update_from_stats(self, stats: Tensor) -> None:
        self.mlp.update_from_stats(stats)

"""A pre-norm transformer block, built from a `LayerSpec`."""

from collections.abc import Callable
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
from megalite.model.sublayer import Sublayer, Unbiased, can_fuse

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
        self.mlp = SUBLAYERS[type(spec.feed_forward)](f"{self.name}.mlp", spec.feed_forward, setup)

        self._attention_dropout = Dropout(f"{self.name}.attention_output", setup.model_config.hidden_dropout, setup)
        self._mlp_dropout = Dropout(f"{self.name}.mlp_output", setup.model_config.hidden_dropout, setup)
        self._bias_dropout_add = setup.kernels.compile(pointwise.bias_dropout_add)
        self._bias_dropout_add_norm = setup.kernels.compile(pointwise.bias_dropout_add_norm)
        # Selective activation checkpointing of core_attn needs nothing: every attention kernel recomputes its scores.
        module = "moe" if isinstance(spec.feed_forward, MoESpec) else "mlp"
        self._recompute_mlp = module in setup.kernels.config.recomputed_modules

    def forward(self, hidden: Tensor, context: Context) -> UnitOutput:
        if not isinstance(hidden, Tensor):
            raise UserError(f"{self.name} takes one tensor; wrap it in a unit that passes the others on")
        attention = self._call(self.self_attention, self.input_layernorm(hidden), context)
        hidden, normalized = self._add_attention_and_norm(hidden, attention, context)
        if self._recompute_mlp and normalized.requires_grad:
            mlp = checkpoint(self._call, self.mlp, normalized, context, use_reentrant=False, preserve_rng_state=False)
        else:
            mlp = self._call(self.mlp, normalized, context)
        dropout = self._mlp_dropout
        return UnitOutput(self._bias_dropout_add(hidden, mlp.output, mlp.bias, dropout.mask(context), dropout.scale))

    def _add_attention_and_norm(self, hidden: Tensor, attention: Unbiased, context: Context) -> tuple[Tensor, Tensor]:
        """Return the residual stream and its norm, from one kernel if the norm allows that."""
        norm = self.pre_mlp_layernorm
        mask = self._attention_dropout.mask(context)
        scale = self._attention_dropout.scale
        if can_fuse(norm, Norm) and not norm.communicates:
            return self._bias_dropout_add_norm(hidden, attention.output, attention.bias, mask, scale, norm.weights())
        hidden = self._bias_dropout_add(hidden, attention.output, attention.bias, mask, scale)
        return hidden, norm(hidden)

    def _call(self, sublayer: Any, x: Tensor, context: Context) -> Unbiased:
        if can_fuse(sublayer, SelfAttention, MLP):
            return sublayer.without_bias(x, context)
        output = sublayer(x, context)
        if not isinstance(output, Tensor) or output.shape != x.shape:  # or it might broadcast
            raise UserError(
                f"{self.name}: a block's self_attention and mlp must return a tensor of their input's shape, "
                f"{tuple(x.shape)}, as a RowParallelLinear gives. Only a unit can return a loss"
            )
        return Unbiased(output, None)

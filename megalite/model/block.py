"""A transformer block, built from a `LayerSpec`."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megalite.config.layer_spec import AttentionSpec, LatentAttentionSpec, LayerSpec, MLPSpec, MoESpec
from megalite.core.kernels.pointwise import ResidualAdd, add_bias
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import Context, Unit, UnitOutput
from megalite.errors import UserError
from megalite.model.attention import DotProductAttention
from megalite.model.experts import Experts, GroupedLinear
from megalite.model.inputs import Dropout, batch_signature
from megalite.model.latent_attention import LatentAttention
from megalite.model.mlp import MLP
from megalite.model.moe import MixtureOfExperts
from megalite.model.rope import RotaryEmbedding
from megalite.model.router import Gate, Router
from megalite.model.self_attention import AcrossHeadsNorm, SelfAttention
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import ResidualKernels, Sublayer, Unbiased, can_fuse, is_stock

# The module for each type of spec. It is built from (name, spec, setup).
SUBLAYERS: dict[type, Callable[[str, Any, ModelSetup], Sublayer]] = {
    AttentionSpec: SelfAttention,
    LatentAttentionSpec: LatentAttention,
    MLPSpec: MLP,
    MoESpec: MixtureOfExperts,
}
# Those that a replay can stand in for.
STATIC_MODULES = (
    SelfAttention,
    LatentAttention,
    AcrossHeadsNorm,
    DotProductAttention,
    RotaryEmbedding,
    MLP,
    MixtureOfExperts,
    Router,
    Gate,
    Experts,
    GroupedLinear,
    ColumnParallelLinear,
    RowParallelLinear,
    ReplicatedLinear,
    Norm,
    Dropout,
)


class Block(Unit):
    """A script may replace `self_attention` and `mlp` by any `Sublayer`, and its norms by any module."""

    is_layer = True
    cuts_sequences = True
    sublayer_names = ("self_attention", "mlp")

    def __init__(self, name: str, spec: LayerSpec, setup: ModelSetup) -> None:
        super().__init__()
        self.name = name
        has_pre_norms = spec.norm_placement != "post"
        has_post_norms = spec.norm_placement != "pre"
        self.input_layernorm = setup.norm() if has_pre_norms else None
        self.self_attention = SUBLAYERS[type(spec.mixer)](f"{self.name}.self_attention", spec.mixer, setup)
        self.post_self_attn_layernorm = setup.norm() if has_post_norms else None
        self.pre_mlp_layernorm = setup.norm() if has_pre_norms else None
        self.mlp = SUBLAYERS[type(spec.feed_forward)](f"{self.name}.mlp", spec.feed_forward, setup)
        self.post_mlp_layernorm = setup.norm() if has_post_norms else None

        self._attention_dropout = Dropout(f"{self.name}.attention_output", setup.model_config.hidden_dropout, setup)
        self._mlp_dropout = Dropout(f"{self.name}.mlp_output", setup.model_config.hidden_dropout, setup)
        self.starts_backward_with_collective = setup.mpu.tp.size > 1 and not setup.mpu.layout.tp_overlap
        self._multiplier = spec.residual_multiplier
        self._residual = ResidualKernels(setup.kernels)
        # Selective activation checkpointing of core_attn needs nothing: every attention kernel recomputes its scores.
        module = "moe" if isinstance(spec.feed_forward, MoESpec) else "mlp"
        self._recompute_mlp = module in setup.kernels.config.recomputed_modules

    def forward(self, hidden: Tensor | ResidualAdd, context: Context, *, defer_add: bool = False) -> UnitOutput:
        if not isinstance(hidden, Tensor | ResidualAdd):
            raise UserError(f"{self.name} takes one tensor; wrap it in a unit that passes the others on")
        hidden, normalized = self._residual.add_and_normalize(hidden, self.input_layernorm)
        attention = self._call(self.self_attention, normalized, context)
        add = self._residual_add(hidden, attention, self.post_self_attn_layernorm, self._attention_dropout, context)

        hidden, normalized = self._residual.add_and_normalize(add, self.pre_mlp_layernorm)
        if self._recompute_mlp and normalized.requires_grad:
            mlp = checkpoint(self._call, self.mlp, normalized, context, use_reentrant=False, preserve_rng_state=False)
        else:
            mlp = self._call(self.mlp, normalized, context)
        add = self._residual_add(hidden, mlp, self.post_mlp_layernorm, self._mlp_dropout, context)
        return UnitOutput(add if defer_add else self._residual.add(add))

    def can_defer_add(self) -> bool:
        """The stage frees the MLP's output after the add, so no script may have seen it, and no norm may need it."""
        mlp: Any = self.mlp
        if not can_fuse(self, Block) or not can_fuse(mlp, MLP, MixtureOfExperts) or self.post_mlp_layernorm is not None:
            return False
        last_module = mlp.linear_fc2 if isinstance(mlp, MLP) else mlp.experts
        return can_fuse(last_module, RowParallelLinear, Experts)

    def takes_deferred_add(self) -> bool:
        return can_fuse(self, Block)

    def can_replay(self) -> bool:
        return is_stock(self, Block, *STATIC_MODULES)

    def replay_signature(self, context: Context) -> Hashable:
        return batch_signature(context)

    def _call(self, sublayer: Any, x: Tensor, context: Context) -> Unbiased:
        if can_fuse(sublayer, SelfAttention, LatentAttention, MLP):
            return sublayer.without_bias(x, context)
        output = sublayer(x, context)
        if not isinstance(output, Tensor) or output.shape != x.shape:  # or it might broadcast
            raise UserError(
                f"{self.name}: a block's self_attention and mlp must return a tensor of their input's shape, "
                f"{tuple(x.shape)}, as a RowParallelLinear gives. Only a unit can return a loss"
            )
        return Unbiased(output, None)

    def _residual_add(
        self, hidden: Tensor, sublayer: Unbiased, post_norm: Any, dropout: Dropout, context: Context
    ) -> ResidualAdd:
        add = ResidualAdd(hidden, *sublayer, dropout.mask(context), dropout.scale, self._multiplier)
        if post_norm is None:
            return add
        if can_fuse(post_norm, Norm) and post_norm.fusable:
            return add._replace(norm=post_norm.weights())
        return add._replace(x=post_norm(add_bias(*sublayer)), bias=None)

"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv 2405.04434): keys and values come from one narrow latent.

The down-projections are replicated, and each TP rank applies them to its share of the tokens. The up-projections are
column-parallel. A head's query is [content | rotary], and all heads share the key's rotary part.
"""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.config.layer_spec import LatentAttentionSpec
from megalite.core.kernels import pointwise
from megalite.core.mappings import all_gather
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import Context
from megalite.model.attention import AttentionSublayer
from megalite.model.inputs import local_batch_size
from megalite.model.rope import RotaryEmbedding
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import Unbiased, call_linear, can_fuse


class _HeadSizes(NamedTuple):
    content: int
    rotary: int
    value: int


class _Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool


def _split_latent(x: Tensor, rank: int, norm: pointwise.NormWeights | None) -> tuple[Tensor, Tensor]:
    """Return the latent and the rotary key, which skips the norm."""
    latent, rotary_key = x.split([rank, x.shape[-1] - rank], dim=-1)
    return (latent if norm is None else pointwise.normalize(latent, norm)).contiguous(), rotary_key.contiguous()


def _rotated(x: Tensor, rotation: _Rotation | None) -> Tensor:
    return x if rotation is None else pointwise.apply_rope(x, *rotation)


def _assemble_heads(
    q: Tensor, kv: Tensor, rotary_key: Tensor, sizes: _HeadSizes, rotation: _Rotation | None
) -> tuple[Tensor, ...]:
    """Return q, k and v as [tokens, heads, d], padded to the one head size that the fused kernels take."""
    q_content, q_rotary = q.unflatten(-1, (-1, sizes.content + sizes.rotary)).split([sizes.content, sizes.rotary], -1)
    k_content, v = kv.unflatten(-1, (-1, sizes.content + sizes.value)).split([sizes.content, sizes.value], -1)
    k_rotary = _rotated(rotary_key[:, None], rotation).expand(q_rotary.shape)
    q = torch.cat([q_content, _rotated(q_rotary, rotation)], dim=-1)
    k = torch.cat([k_content, k_rotary], dim=-1)
    size = max(q.shape[-1], sizes.value)
    return tuple(x.contiguous() if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))


def _without_padding(heads: Tensor, sizes: _HeadSizes) -> Tensor:
    size = sizes.content + sizes.rotary
    values, _ = heads.unflatten(-1, (-1, size)).split([sizes.value, size - sizes.value], dim=-1)
    return values.contiguous().flatten(1)


class LatentAttention(AttentionSublayer):
    def __init__(self, name: str, spec: LatentAttentionSpec, setup: ModelSetup) -> None:
        super().__init__(setup.mpu)
        mpu = setup.mpu
        kernels = setup.kernels
        hidden_size = setup.model_config.hidden_size

        def down(outputs: int) -> ReplicatedLinear:
            return ReplicatedLinear(hidden_size, outputs, mpu, std=setup.hidden_std, gemm=kernels.gemm)

        def up(inputs: int, head_size: int) -> ColumnParallelLinear:
            outputs = spec.heads * head_size
            return ColumnParallelLinear(inputs, outputs, mpu, std=setup.hidden_std, bias=False, gemm=kernels.gemm)

        def norm(rank: int) -> Norm | None:
            return setup.norm(head_size=rank, epsilon=spec.latent_norm_epsilon) if spec.latent_norm_epsilon else None

        if spec.q_rank:
            self.linear_q_down_proj = down(spec.q_rank)
            self.q_layernorm = norm(spec.q_rank)
            self.linear_q_up_proj = up(spec.q_rank, spec.content_size + spec.rotary_size)
        else:
            self.linear_q_proj = up(hidden_size, spec.content_size + spec.rotary_size)
        self.linear_kv_down_proj = down(spec.kv_rank + spec.rotary_size)
        self.kv_layernorm = norm(spec.kv_rank)
        self.linear_kv_up_proj = up(spec.kv_rank, spec.content_size + spec.value_size)
        self.rope = RotaryEmbedding(setup, spec.rope) if spec.rope else None
        self._add_core_attention(name, spec, setup)
        values = spec.heads * spec.value_size
        self.linear_proj = RowParallelLinear(
            values, hidden_size, mpu, std=setup.output_std, bias=spec.output_bias, gemm=kernels.gemm
        )

        self._spec = spec
        self._sizes = _HeadSizes(spec.content_size, spec.rotary_size, spec.value_size)
        self._activations = ActivationSharding(mpu)
        self._split_latent = kernels.compile(_split_latent)
        self._assemble_heads = kernels.compile(_assemble_heads)
        self._without_padding = kernels.compile(_without_padding)

    def without_bias(self, x: Tensor, context: Context) -> Unbiased:
        tokens = self._activations.to_token_shards(x)
        q = self._queries(x, tokens, context)
        latent, rotary_key = self._latent(tokens, context)
        if context.kv_cache is not None:
            heads = self._attend_to_latents(q, latent, rotary_key, context)
        else:
            kv = self.linear_kv_up_proj(self._activations.from_token_shards(latent), context.sink)
            # The all-gather's backward sums the rotary key's gradient over the TP ranks' heads.
            heads = self._attend_to_heads(q, kv, all_gather(rotary_key, self.mpu.tp), context)
        return call_linear(self.linear_proj, heads, context)

    def _queries(self, x: Tensor, tokens: Tensor, context: Context) -> Tensor:
        if not self._spec.q_rank:
            return self.linear_q_proj(x, context.sink)
        latent = self.linear_q_down_proj(tokens, context.sink)
        if self.q_layernorm is not None:
            latent = self.q_layernorm(latent)
        return self.linear_q_up_proj(self._activations.from_token_shards(latent), context.sink)

    def _latent(self, tokens: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        down = self.linear_kv_down_proj(tokens, context.sink)
        norm = self.kv_layernorm
        if norm is None or can_fuse(norm, Norm):
            return self._split_latent(down, self._spec.kv_rank, norm.weights() if norm else None)
        latent, rotary_key = self._split_latent(down, self._spec.kv_rank, None)
        return norm(latent), rotary_key

    def _attend_to_heads(self, q: Tensor, kv: Tensor, rotary_key: Tensor, context: Context) -> Tensor:
        sizes = self._sizes
        rotation = None
        if self.rope is not None and can_fuse(self.rope, RotaryEmbedding) and self.rope.spec:
            rotation = _Rotation(*self.rope.cos_sin(context), self.rope.spec.interleaved)
        elif self.rope is not None:
            q_content, q_rotary, rotary_key = self._rotate_by_module(q, rotary_key, context)
            q = torch.cat([q_content, q_rotary], dim=-1).flatten(1)
        q, k, v = self._assemble_heads(q, kv, rotary_key, sizes, rotation)
        heads = self._attend(q, k, v, context)
        return self._without_padding(heads, sizes) if sizes.value < q.shape[-1] else heads

    def _rotate_by_module(self, q: Tensor, rotary_key: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries' two parts, each [tokens, heads, d], and the key's."""
        content, rotary, _ = self._sizes
        q_content, q_rotary = q.unflatten(-1, (-1, content + rotary)).split([content, rotary], dim=-1)
        if self.rope is None:
            return q_content, q_rotary, rotary_key
        return q_content, self.rope(q_rotary, context), self.rope(rotary_key[:, None], context)[:, 0]

    def _attend_to_latents(self, q: Tensor, latent: Tensor, rotary_key: Tensor, context: Context) -> Tensor:
        """In generation, the cache holds only each token's latent and rotary key, as one KV head.

        The up-projection's keys are absorbed into the queries, and its values are applied to the result.
        """
        assert context.kv_cache is not None
        content, _, value = self._sizes
        q_content, q_rotary, rotary_key = self._rotate_by_module(q, rotary_key, context)
        keys = torch.cat([latent, rotary_key], dim=-1).unflatten(0, (local_batch_size(context, self.mpu), -1))
        if self in context.kv_cache:
            keys = torch.cat([context.kv_cache[self], keys], dim=1)
        context.kv_cache[self] = keys
        keys = keys.flatten(0, 1)[:, None]

        up_keys, up_values = self.linear_kv_up_proj.weight.unflatten(0, (-1, content + value)).split(
            [content, value], 1
        )
        q = torch.cat([torch.einsum("thc,hcr->thr", q_content, up_keys), q_rotary], dim=-1)
        mixed = self._attend(q, keys, keys, dataclasses.replace(context, kv_cache=None)).view(q.shape)
        return torch.einsum("thr,hvr->thv", mixed[..., : self._spec.kv_rank], up_values).flatten(1)

"""Self-attention from a fused QKV projection, with grouped queries (GQA), QK norms, RoPE and an output gate."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.config.layer_spec import AttentionSpec
from megalite.core.kernels import pointwise
from megalite.core.kernels.pointwise import NormWeights
from megalite.core.mappings import all_gather, all_reduce
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import Context, accumulation_dtype
from megalite.model.attention import AttentionSublayer
from megalite.model.rope import RotaryEmbedding
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import Unbiased, call_linear, can_fuse


class _Groups(NamedTuple):
    """This rank's part of the QKV projection. In Megatron's order, a group is its queries, gates, key and value."""

    number: int
    queries: int  # of one group
    gated: bool
    head_size: int

    @property
    def heads(self) -> tuple[int, ...]:
        return (self.queries, self.queries, 1, 1) if self.gated else (self.queries, 1, 1)


class _QKNorms(NamedTuple):
    q: NormWeights
    k: NormWeights
    across_heads: bool
    mean_squares: Tensor | None  # [tokens, 2], if other TP ranks have some of the heads


def _split_groups(qkv: Tensor, bias: Tensor | None, groups: _Groups) -> tuple[Tensor, ...]:
    """Return each kind of head as [tokens, groups, heads, d]. Flattening those now would be a kernel of its own."""
    qkv = pointwise.add_bias(qkv, bias).unflatten(-1, (groups.number, -1, groups.head_size))
    return qkv.split(groups.heads, dim=2)


def _mean_square(x: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x.dtype)).square().mean(tuple(range(1, x.dim())))


def _qk_mean_squares(qkv: Tensor, bias: Tensor | None, groups: _Groups, ranks: int) -> Tensor:
    """Return this rank's share of the means. A key head that several ranks hold counts as often as any other."""
    q, *_, k, _ = _split_groups(qkv, bias, groups)
    return torch.stack([_mean_square(q), _mean_square(k)], dim=1) / ranks


def _normalize_across_heads(x: Tensor, norm: NormWeights, mean_square: Tensor) -> Tensor:
    inverse_rms = (mean_square + norm.epsilon).rsqrt().view(-1, *[1] * (x.dim() - 1))
    scale = norm._replace(weight=norm.weight.to(inverse_rms.dtype)).scale
    return (x * inverse_rms * scale.view(x.shape[1:])).to(x.dtype)


def _split_qkv(
    qkv: Tensor,
    bias: Tensor | None,
    groups: _Groups,
    norms: _QKNorms | None,
    cos_sin: tuple[Tensor, Tensor] | None,
    interleaved: bool,
) -> tuple[Tensor, ...]:
    """Return q, k, v and any gate, each as [tokens, heads, d]."""
    q, *gate, k, v = _split_groups(qkv, bias, groups)
    if norms is not None and norms.across_heads:
        means = (_mean_square(q), _mean_square(k)) if norms.mean_squares is None else norms.mean_squares.unbind(1)
        q = _normalize_across_heads(q, norms.q, means[0])
        k = _normalize_across_heads(k, norms.k, means[1])
    elif norms is not None:
        q = pointwise.normalize(q, norms.q)
        k = pointwise.normalize(k, norms.k)
    if cos_sin is not None:
        cos, sin = (x[:, None] for x in cos_sin)
        q = pointwise.apply_rope(q, cos, sin, interleaved)
        k = pointwise.apply_rope(k, cos, sin, interleaved)
    return tuple(x.contiguous().flatten(1, 2) for x in (q, k, v, *gate))


def _view_qkv(qkv: Tensor, added_bias: Tensor | None, groups: _Groups) -> tuple[Tensor, ...]:
    """Do what `_split_qkv` does with no kernel, where each group has one query head and nothing changes q and k."""
    if added_bias is not None:
        qkv = pointwise.attach_bias_grad(qkv, added_bias)
    return tuple(x.flatten(0, -3) for x in qkv.unflatten(-1, (groups.number, 3, groups.head_size)).unbind(-2))


def _apply_gate(heads: Tensor, gate: Tensor) -> Tensor:
    return heads * gate.flatten(1).sigmoid()


class AcrossHeadsNorm(ShardedModule):
    """One RMSNorm over the query or the key heads of all TP ranks. It takes [tokens, this rank's heads, d]."""

    def __init__(self, heads: int, head_size: int, setup: ModelSetup) -> None:
        super().__init__(setup.mpu)
        config = setup.model_config
        tp = setup.mpu.tp
        self.epsilon = config.norm_epsilon
        self._zero_centered = config.apply_layernorm_1p
        self._own_part = None
        if heads < tp.size:  # several ranks have one head, so each keeps the whole weight
            head = tp.index * heads // tp.size
            self._own_part = slice(head * head_size, (head + 1) * head_size)
        sharding = {} if self._own_part else {"tp": 0}
        mean = 0.0 if self._zero_centered else 1.0
        spec = ParamSpec(shape=(heads * head_size,), kind="vector", sharding=sharding, mean=mean)
        self.weight = self.declare("weight", spec)

    def weights(self) -> NormWeights:
        weight = self.weight[self._own_part] if self._own_part else self.weight
        return NormWeights(weight, None, self.epsilon, self._zero_centered)

    def forward(self, x: Tensor) -> Tensor:
        mean_square = all_reduce(_mean_square(x) / self.mpu.tp.size, self.mpu.tp)
        return _normalize_across_heads(x, self.weights(), mean_square)


class SelfAttention(AttentionSublayer):
    def __init__(self, name: str, spec: AttentionSpec, setup: ModelSetup) -> None:
        super().__init__(setup.mpu)
        mpu = setup.mpu
        kernels = setup.kernels
        hidden_size = setup.model_config.hidden_size
        all_groups = _Groups(spec.kv_heads, spec.heads // spec.kv_heads, spec.output_gate, spec.head_size)
        row_split = tuple(heads * spec.head_size for heads in all_groups.heads)
        self.linear_qkv = ColumnParallelLinear(
            hidden_size,
            spec.kv_heads * sum(row_split),
            mpu,
            std=setup.hidden_std,
            bias=spec.qkv_bias,
            row_split=row_split,
            gemm=kernels.gemm,
        )
        self.q_layernorm = _qk_norm(spec, spec.heads, setup)
        self.k_layernorm = _qk_norm(spec, spec.kv_heads, setup)
        self.rope = RotaryEmbedding(setup, spec.rope) if spec.rope else None
        self._add_core_attention(name, spec, setup)
        self.linear_proj = RowParallelLinear(
            spec.heads * spec.head_size,
            hidden_size,
            mpu,
            std=setup.output_std,
            bias=spec.output_bias,
            gemm=kernels.gemm,
        )

        self._spec = spec
        self._all_groups = all_groups
        local_groups = max(spec.kv_heads // mpu.tp.size, 1)
        self._groups = all_groups._replace(number=local_groups, queries=spec.heads // mpu.tp.size // local_groups)
        self._split_qkv = kernels.compile(_split_qkv)
        self._view_qkv = kernels.compile(_view_qkv)
        self._qk_mean_squares = kernels.compile(_qk_mean_squares)
        self._apply_gate = kernels.compile(_apply_gate)
        # A view keeps the GEMM's whole output alive, so it pays only if attention saves all three as they are.
        self._can_view = spec.kv_heads == spec.heads and mpu.cp.size == 1 and not spec.output_gate

    def without_bias(self, x: Tensor, context: Context) -> Unbiased:
        q, k, v, *gate = self._heads(x, context)
        heads = self._attend(q, k, v, context)
        if gate:
            heads = self._apply_gate(heads, *gate)
        return call_linear(self.linear_proj, heads, context)

    def _heads(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        """Project to q, k, v and any gate, with the QK norms and RoPE in one kernel if those allow it."""
        linear = self.linear_qkv
        norms = [norm for norm in (self.q_layernorm, self.k_layernorm) if norm is not None]
        if self._can_view and not norms and self.rope is None and can_fuse(linear, ColumnParallelLinear):
            return self._view_qkv(linear.with_detached_bias(x, context.sink), linear.bias, self._groups)

        qkv, bias = call_linear(linear, x, context)
        if self._spec.kv_heads < self.mpu.tp.size:
            qkv = self._local_part_of_group(pointwise.add_bias(qkv, bias))
            bias = None
        norm_type = AcrossHeadsNorm if self._spec.qk_norm == "all heads" else Norm
        fuses_norms = len(norms) != 1 and all(can_fuse(norm, norm_type) for norm in norms)
        if fuses_norms and (self.rope is None or can_fuse(self.rope, RotaryEmbedding)):
            fused_norms = self._fused_norms(qkv, bias, *norms) if norms else None
            rope = self.rope.spec if self.rope else None
            cos_sin = self.rope.cos_sin(context) if self.rope and rope else None
            return self._split_qkv(qkv, bias, self._groups, fused_norms, cos_sin, rope is not None and rope.interleaved)
        q, k, *others = self._split_qkv(qkv, bias, self._groups, None, None, False)
        if self.q_layernorm is not None:
            q = self.q_layernorm(q)
        if self.k_layernorm is not None:
            k = self.k_layernorm(k)
        if self.rope is not None:
            q = self.rope(q, context)
            k = self.rope(k, context)
        return q, k, *others

    def _fused_norms(self, qkv: Tensor, bias: Tensor | None, q_norm: Any, k_norm: Any) -> _QKNorms:
        tp = self.mpu.tp
        across_heads = isinstance(q_norm, AcrossHeadsNorm)
        mean_squares = None
        if across_heads and tp.size > 1:
            mean_squares = all_reduce(self._qk_mean_squares(qkv, bias, self._groups, tp.size), tp)
        return _QKNorms(q_norm.weights(), k_norm.weights(), across_heads, mean_squares)

    def _local_part_of_group(self, qkv: Tensor) -> Tensor:
        """With fewer KV heads than TP ranks the weight is still sharded evenly, so the ranks all-gather its output."""
        groups = self._all_groups
        local_heads = self.core_attention.local_heads
        group_index, first_head = divmod(local_heads.start, groups.queries)
        widths = [heads * groups.head_size for heads in groups.heads]
        group = all_gather(qkv, self.mpu.tp, -1).narrow(-1, group_index * sum(widths), sum(widths))
        *per_query, key, value = group.split(widths, dim=-1)
        own = [x.narrow(-1, first_head * groups.head_size, len(local_heads) * groups.head_size) for x in per_query]
        return torch.cat([*own, key, value], dim=-1)


def _qk_norm(spec: AttentionSpec, heads: int, setup: ModelSetup) -> Norm | AcrossHeadsNorm | None:
    if spec.qk_norm == "all heads":
        return AcrossHeadsNorm(heads, spec.head_size, setup)
    return setup.norm(head_size=spec.head_size) if spec.qk_norm else None

"""Self-attention. Each tensor rank has whole heads."""

import torch
from torch import Tensor, nn

from megalite.core.context_parallel import AllGatherKVAttention
from megalite.core.kernels import pointwise
from megalite.core.kernels.attention import CausalAttention
from megalite.core.mappings import all_gather
from megalite.core.rng import DropoutMasks
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megalite.core.units import GradientSink
from megalite.model.builder import Inputs, Parts


def _split_heads(
    qkv: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int, int],
    norms: tuple[pointwise.NormWeights, pointwise.NormWeights] | None,
    rotation: tuple[Tensor, Tensor] | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each result is [tokens, heads, d]. In Megatron's order, a group is its query heads, its key and its value."""
    qkv = pointwise.add_bias(qkv, bias).unflatten(-1, shape)  # [tokens, groups, queries in a group + 2, d]
    q, k, v = (x.flatten(1, 2) for x in qkv.split([shape[1] - 2, 1, 1], dim=2))
    if norms is not None:
        q, k = pointwise.normalize(q, norms[0]), pointwise.normalize(k, norms[1])
    if rotation is not None:
        q, k = pointwise.apply_rope(q, *rotation, interleaved), pointwise.apply_rope(k, *rotation, interleaved)
    return q.contiguous(), k.contiguous(), v.contiguous()


class SelfAttention(nn.Module):
    def __init__(self, name: str, parts: Parts, window: int | None) -> None:
        super().__init__()
        config, mpu, tp = parts.config, parts.mpu, parts.mpu.tp
        hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
        bias, std = not config.disable_bias_linear, config.init_method_std
        qkv_size = (heads + 2 * config.kv_heads) * size
        self.linear_qkv = ColumnParallelLinear(
            hidden, qkv_size, mpu, std=std, bias=bias or config.add_qkv_bias, gemm=parts.kernels.gemm
        )
        self.q_layernorm = parts.norm(per_head=True) if config.qk_layernorm else None
        self.k_layernorm = parts.norm(per_head=True) if config.qk_layernorm else None
        self.linear_proj = RowParallelLinear(
            heads * size, hidden, mpu, std=parts.output_std, bias=bias, gemm=parts.kernels.gemm
        )

        own_heads = range(tp.index * heads // tp.size, (tp.index + 1) * heads // tp.size)
        keys = range(parts.seq_length)
        dropout = DropoutMasks(f"{name}.dropout", config.attention_dropout, keys, mpu.device, own_heads)
        attend = CausalAttention(parts.kernels, dropout, window)
        self._attend = attend if mpu.cp.size == 1 else AllGatherKVAttention(attend, mpu.cp)
        self._split_heads = parts.kernels.compile(_split_heads)
        self._config, self._tp, self._own_heads = config, tp, own_heads
        groups = max(config.kv_heads // tp.size, 1)
        self._qkv_shape = (groups, len(own_heads) // groups + 2, size)

    def forward(self, x: Tensor, inputs: Inputs, sink: GradientSink | None) -> Tensor:
        """The caller adds `linear_proj.bias`."""
        norms = None
        if self.q_layernorm is not None and self.k_layernorm is not None:
            norms = self.q_layernorm.weights(), self.k_layernorm.weights()
        qkv, bias = self.linear_qkv.without_bias(x, sink), self.linear_qkv.bias
        if self._config.kv_heads < self._tp.size:
            qkv, bias = self._own_part_of_group(pointwise.add_bias(qkv, bias)), None
        heads = self._split_heads(qkv, bias, self._qkv_shape, norms, inputs.rotation, self._config.rotary_interleaved)
        q, k, v = (part.unflatten(0, (inputs.batch_size, -1)) for part in heads)
        if inputs.cache is not None:
            if earlier := inputs.cache.get(self):
                k, v = torch.cat([earlier[0], k], dim=1), torch.cat([earlier[1], v], dim=1)
            inputs.cache[self] = k, v
        attended = self._attend(q, k, v, inputs.visibility, inputs.dropout)
        return self.linear_proj.without_bias(attended.reshape(len(qkv), -1), sink)

    def _own_part_of_group(self, qkv: Tensor) -> Tensor:
        """Several ranks share a group. The weight is still cut evenly, so they exchange what it gave them."""
        config, heads = self._config, self._own_heads
        sharing, size = config.num_attention_heads // config.kv_heads, config.head_size
        number, first = divmod(heads.start, sharing)
        group = all_gather(qkv, self._tp, -1).narrow(-1, number * (sharing + 2) * size, (sharing + 2) * size)
        return torch.cat([group.narrow(-1, first * size, len(heads) * size), group[:, -2 * size :]], dim=-1)

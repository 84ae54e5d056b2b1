"""The core of every attention layer: causal attention of given heads, with a sliding window, sinks and a KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config.layer_spec import AttentionSpec, LatentAttentionSpec
from megalite.core.context_parallel import AllGatherKVAttention
from megalite.core.kernels import pointwise
from megalite.core.kernels.attention import CausalAttention
from megalite.core.kernels.attention_choice import SDPA_KERNELS, TORCH_FLASH, AttentionKind
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.replay import call_with_autograd, is_capturing
from megalite.core.rng import DropoutMasks
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.units import Context
from megalite.errors import UserError
from megalite.model.inputs import dropout_keys, input_batch, local_batch_size
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import Unbiased


class DotProductAttention(nn.Module):
    """Causal attention of this TP rank's heads, on the job's kernels, within documents and across CP ranks.

    It maps q [tokens, local heads, d], k [tokens, local kv heads, d] and v [tokens, local kv heads, d_v <= d] to
    [tokens, local heads x d_v]. `heads` counts the query heads of all TP ranks, and `name` seeds the dropout masks.
    `sinks` has a logit for each local head, which joins the softmax's denominator.
    """

    def __init__(
        self,
        name: str,
        setup: ModelSetup,
        *,
        heads: int,
        dropout: float = 0.0,
        window: int | None = None,
        softmax_scale: float | None = None,
    ) -> None:
        super().__init__()
        mpu = setup.mpu
        if heads % mpu.tp.size:
            raise UserError(f"DotProductAttention: {mpu.tp.size} TP ranks do not divide {heads} heads")
        self.local_heads = range(mpu.tp.index * heads // mpu.tp.size, (mpu.tp.index + 1) * heads // mpu.tp.size)
        self._setup = setup
        self._window = window
        self.masks = DropoutMasks(name, dropout, range(setup.seq_length), mpu.device, self.local_heads)
        kernel = CausalAttention(setup.kernels, self.masks, window, softmax_scale)
        self._attention = kernel if mpu.cp.size == 1 else AllGatherKVAttention(kernel, mpu.cp)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context, *, sinks: Tensor | None = None) -> Tensor:
        if q.dim() != 3 or q.shape[1] != len(self.local_heads):
            raise UserError(f"DotProductAttention takes q of [tokens, {len(self.local_heads)}, d], not {list(q.shape)}")
        if sinks is not None and sinks.shape != q.shape[1:2]:
            raise UserError(f"DotProductAttention takes sinks of [{len(self.local_heads)}], not {list(sinks.shape)}")
        tokens = len(q)
        value_size = v.shape[-1]
        if value_size < q.shape[-1]:  # the fused kernels take one head size
            v = F.pad(v, (0, q.shape[-1] - value_size))
        batch_size = local_batch_size(context, self._setup.mpu)
        q, k, v = (x.unflatten(0, (batch_size, -1)) for x in (q, k, v))

        if context.kv_cache is not None:
            if self in context.kv_cache:
                earlier_k, earlier_v = context.kv_cache[self]
                k = torch.cat([earlier_k, k], dim=1)
                v = torch.cat([earlier_v, v], dim=1)
            context.kv_cache[self] = k, v

        mask = context.cached("attention mask", lambda: self._mask(context))
        keys = dropout_keys(context, self._setup) if context.training and self.masks.probability else None
        out = self._attention(q, k, v, mask, keys, sinks)
        if value_size < q.shape[-1]:
            out = out[..., :value_size]
        return out.reshape(tokens, -1)

    def is_static(self, q: Tensor, context: Context, *, sinks: bool) -> bool:
        """Whether `forward` is the same few torch operators for every microbatch of this shape."""
        mpu = self._setup.mpu
        if self.masks.probability or mpu.cp.size > 1 or "document_ids" in input_batch(context):
            return False
        queries = len(q) // local_batch_size(context, mpu)
        has_window = self._window is not None and self._window < queries
        kind = AttentionKind(q.dtype, q.shape[-1], queries, is_plain=not has_window, sinks=sinks)
        kernel = self._setup.kernels.attention_kernel(kind)
        return kernel == TORCH_FLASH if has_window else kernel in SDPA_KERNELS  # the others take a window as a bias

    def _mask(self, context: Context) -> AttentionMask:
        batch = input_batch(context)
        mpu = self._setup.mpu
        if "document_ids" not in batch:
            return AttentionMask(mpu.device)
        document_ids = mpu.row.shard(batch["document_ids"])
        if batch["document_ids"] is not context.batch.get("document_ids"):  # the loader's bounds are of other ids
            return AttentionMask(mpu.device, document_ids)
        longest = max(batch["longest_document"].tolist()) if "longest_document" in batch else None  # on the host
        return AttentionMask(mpu.device, document_ids, batch.get("document_offsets"), longest)


class AttentionSublayer(ShardedModule):
    """What self-attention and latent attention share: the core attention, with its sinks."""

    cuts_sequences = True

    def _add_core_attention(self, name: str, spec: AttentionSpec | LatentAttentionSpec, setup: ModelSetup) -> None:
        self.core_attention = DotProductAttention(
            f"{name}.dropout",
            setup,
            heads=spec.heads,
            dropout=spec.dropout,
            window=spec.window,
            softmax_scale=spec.softmax_scale,
        )
        self._softmax_type = spec.softmax_type
        self.softmax_offset = None
        if spec.softmax_type == "learnable":
            sinks = ParamSpec(shape=(spec.heads,), kind="vector", sharding={"tp": 0}, std=setup.hidden_std)
            self.softmax_offset = self.declare("softmax_offset", sinks)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return pointwise.add_bias(*self.without_bias(x, context))

    def without_bias(self, x: Tensor, context: Context) -> Unbiased:
        raise NotImplementedError

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        attention = self.core_attention
        sinks = q.new_zeros(q.shape[1]) if self._softmax_type == "off-by-one" else self.softmax_offset
        if is_capturing() and not attention.is_static(q, context, sinks=sinks is not None):
            if sinks is None:
                return call_with_autograd(attention, (q, k, v), context)
            return call_with_autograd(self._attend_with_sinks, (q, k, v, sinks), context)
        return attention(q, k, v, context) if sinks is None else self._attend_with_sinks(q, k, v, sinks, context)

    def _attend_with_sinks(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, context: Context) -> Tensor:
        return self.core_attention(q, k, v, context, sinks=sinks)

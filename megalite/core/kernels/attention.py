"""Causal attention by cuDNN, FlashAttention, SDPA or chunked matmuls. None of them keeps the scores for backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalite.core.kernels.attention_choice import (
    CPU_SDPA,
    CUDNN,
    FLASH_ATTN,
    FLASH_KERNELS,
    MATMULS,
    MEMORY_EFFICIENT,
    TORCH_FLASH,
    AttentionKind,
)
from megalite.core.kernels.attention_mask import AttentionMask, QueryRanges, Varlen
from megalite.core.kernels.attention_sinks import FusedSinks
from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.chunked_attention import ChunkedAttention
from megalite.core.kernels.gemm import operand
from megalite.core.rng import DropoutMasks, name_key

_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's mask that pairs the last query with the last key


class DropoutKeys(NamedTuple):
    """What seeds the dropout masks of some tokens."""

    tokens: Tensor  # int32 [batch, queries]
    microbatch: int  # for kernels that draw their own masks


class CausalAttention:
    """Maps q [batch, queries, heads, d] and k, v [batch, keys, kv heads, d] to the shape of q.

    The keys start at the sequence's first token, and the queries are the last of them. The inputs may be strided
    views, such as those of a QKV projection's output. `softmax_scale` is by default 1 / sqrt(d). `sinks` is [heads].
    """

    def __init__(
        self, kernels: Kernels, dropout: DropoutMasks, window: int | None = None, softmax_scale: float | None = None
    ) -> None:
        self._kernels = kernels
        self._dropout = dropout
        self._window = window
        self._softmax_scale = softmax_scale
        self._chunked = ChunkedAttention(kernels, dropout.scale, softmax_scale)
        self._fused_sinks = FusedSinks(kernels)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        dropout_keys: DropoutKeys | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        ranges = (_query_positions(q, k),)
        kernel = self.kernel_for(q, mask, dropout_keys, ranges, sinks=sinks is not None)
        return self.attend(kernel, q, k, v, mask, dropout_keys, ranges, sinks=sinks)

    def kernel_for(
        self, q: Tensor, mask: AttentionMask, dropout_keys: DropoutKeys | None, ranges: QueryRanges, *, sinks: bool
    ) -> str:
        _, queries, _, head_size = q.shape
        dropout = self._dropout.probability if dropout_keys else 0.0
        is_plain = mask.document_ids is None and queries == ranges[-1].stop and self._window_over(queries) is None
        kind = AttentionKind(q.dtype, head_size, queries, dropout, is_plain, mask.needs_bias, sinks)
        return self._kernels.attention_kernel(kind)

    def attend(
        self,
        kernel: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        dropout_keys: DropoutKeys | None,
        ranges: QueryRanges,
        first_head: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Run a kernel on this rank's heads from `first_head` on. Only the `FLASH_KERNELS` take several ranges."""
        window = self._window_over(ranges[-1].stop)
        if kernel == MATMULS:
            dropped = self._dropout.mask(dropout_keys.tokens if dropout_keys else None)
            if dropped and len(dropped.heads) > q.shape[2]:
                dropped = dropped._replace(heads=dropped.heads[first_head : first_head + q.shape[2]].clone())
            return self._chunked(q, k, v, mask, window, dropped, sinks)

        self._kernels.ran.add(kernel)
        if not q.stride(-1) == k.stride(-1) == v.stride(-1) == 1:
            q, k, v = (x.contiguous() for x in (q, k, v))
        dropout = 0.0
        seeded: Any = nullcontext()
        if dropout_keys and self._dropout.probability:
            dropout = self._dropout.probability
            head = self._dropout.heads.start + first_head
            seeded = _seeded(q.device, name_key(dropout_keys.microbatch, self._dropout.name, head, ranges[-1].stop))
        run: Callable[[], tuple[Tensor, Tensor | None]]
        with seeded:
            if kernel in FLASH_KERNELS:
                varlen = mask.varlen(q.shape[0], ranges)
                run = partial(self._flash, kernel, q, k, v, varlen, window, dropout, needs_lse=sinks is not None)
            elif kernel == CUDNN:
                run = partial(self._cudnn, q, k, v, dropout)
            else:
                return self._sdpa(q, k, v, mask, window, dropout)
            out = run()[0] if sinks is None else self._fused_sinks(run, sinks)
        return out if out.dim() == q.dim() else out.view(q.shape)

    def _window_over(self, keys: int) -> int | None:
        """Return the window, if it hides any of so many keys."""
        return self._window if self._window and self._window < keys else None

    def _cudnn(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
            q,
            k,
            v,
            attn_bias=None,
            compute_log_sumexp=True,
            dropout_p=dropout,
            is_causal=True,
            scale=self._softmax_scale,
        )
        return out.transpose(1, 2), lse.view(q.shape[:-1])

    def _flash(
        self,
        kernel: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        varlen: Varlen | None,
        window: int | None,
        dropout: float,
        *,
        needs_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and the log-sum-exp. With `varlen`, their samples lie end to end."""
        if varlen:
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if kernel == TORCH_FLASH:
            return self._torch_flash(q, k, v, varlen, window, dropout)
        options: dict[str, Any] = {"softmax_scale": self._softmax_scale, "causal": True}
        if window:
            options["window_size"] = (window - 1, 0)
        if kernel == FLASH_ATTN:
            options |= {"dropout_p": dropout, "deterministic": self._kernels.config.deterministic_mode}
        if needs_lse:
            options["return_attn_probs"] = True
        package = self._kernels.flash_attn if kernel == FLASH_ATTN else self._kernels.flash_attn_3
        assert package is not None
        if varlen:
            result = package.flash_attn_varlen_func(q, k, v, *varlen, **options)
        else:
            result = package.flash_attn_func(q, k, v, **options)
        return result[:2] if needs_lse else (result, None)

    def _torch_flash(
        self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen | None, window: int | None, dropout: float
    ) -> tuple[Tensor, Tensor]:
        """Call the operator under SDPA and `varlen_attn`. The latter has no dropout, nor grouped queries in 2.11."""
        head_size = q.shape[-1]
        scale = head_size**-0.5 if self._softmax_scale is None else self._softmax_scale
        padding = -head_size % 8
        if padding:
            q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
        lengths = varlen or (None, None, q.shape[1], k.shape[1])
        window_options = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            q, k, v, *lengths, dropout, is_causal=True, return_debug_mask=False, scale=scale, **window_options
        )
        return out[..., :head_size] if padding else out, lse

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, window: int | None, dropout: float) -> Tensor:
        """Run the CPU's kernel or the GPU's memory-efficient one. They take documents and windows as a bias."""
        dtype = q.dtype
        heads = q.shape[2]
        queries = _query_positions(q, k)
        scale = self._softmax_scale
        kernel = MEMORY_EFFICIENT if q.is_cuda else CPU_SDPA
        q, k, v = (kernel_input(kernel, x, heads) for x in (q, k, v))
        is_causal = mask.document_ids is None and window is None
        if is_causal and q.is_cuda:
            no_bias_or_varlen = (None,) * 5
            return torch.ops.aten._efficient_attention_forward.default(
                q, k, v, *no_bias_or_varlen, dropout, _CAUSAL_FROM_BOTTOM_RIGHT, compute_log_sumexp=True, scale=scale
            )[0]

        # SDPA's `is_causal` pairs the first query with the first key.
        bias = None if is_causal and queries.start == 0 else mask.sdpa_bias(queries, window, q.dtype)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if q.is_cuda else nullcontext():
            out = F.scaled_dot_product_attention(
                q, k, v, bias, dropout, is_causal=bias is None, scale=scale, enable_gqa=heads != k.shape[1]
            )
        return out.transpose(1, 2).to(dtype)


def kernel_input(kernel: str, x: Tensor, heads: int) -> Tensor:
    """Return [..., kv heads, d] in the form that a kernel with so many query heads saves, so that it makes no copy."""
    if kernel == MEMORY_EFFICIENT and x.shape[-2] < heads:  # it has no grouped-query attention
        return x.repeat_interleave(heads // x.shape[-2], dim=-2)
    return operand(x) if kernel == CPU_SDPA else x


def _query_positions(q: Tensor, k: Tensor) -> range:
    keys = k.shape[1]
    return range(keys - q.shape[1], keys)


@contextmanager
def _seeded(device: torch.device, key: int) -> Iterator[None]:
    """Borrow the device's generator, seeded so that a recomputation and a resumed run draw the same numbers."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(key % 2**63)
    try:
        yield
    finally:
        generator.set_state(state)

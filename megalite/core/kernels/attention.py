"""Causal attention by flash-attn, SDPA or chunked matmuls. None of them keeps the scores for backward."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.chunked_attention import ChunkedAttention
from megalite.core.kernels.gemm import operand
from megalite.core.rng import DropoutMasks, name_key

_WIDEST_FLASH_HEAD = 256
_SDPA_NAMES = {
    SDPBackend.CUDNN_ATTENTION: "SDPA cuDNN",
    SDPBackend.FLASH_ATTENTION: "SDPA flash",
    SDPBackend.EFFICIENT_ATTENTION: "SDPA memory-efficient",
}


class DropoutKeys(NamedTuple):
    """What seeds the dropout masks of some tokens."""

    tokens: Tensor  # int32 [batch, queries]
    microbatch: int  # for kernels that draw their own masks


class CausalAttention:
    """Maps q [batch, queries, heads, d] and k, v [batch, keys, kv heads, d] to the shape of q.

    The keys start at the sequence's first token, and the queries are the last of them. `softmax_scale` is by default
    1 / sqrt(d).
    """

    def __init__(
        self, kernels: Kernels, dropout: DropoutMasks, window: int | None = None, softmax_scale: float | None = None
    ) -> None:
        self._kernels = kernels
        self._dropout = dropout
        self._window = window
        self._softmax_scale = softmax_scale
        self._chunked = ChunkedAttention(kernels, dropout.scale, softmax_scale)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, dropout_keys: DropoutKeys | None
    ) -> Tensor:
        kernels = self._kernels
        dropout = self._dropout
        window = self._window if self._window and self._window < k.shape[1] else None
        fused = self._flash_attn if kernels.flash_attn and q.shape[-1] <= _WIDEST_FLASH_HEAD else self._sdpa
        out = None
        if kernels.fused_attention and (dropout_keys is None or dropout.probability == 0):
            out = fused(q, k, v, mask, window, 0.0)
        elif kernels.fused_attention_dropout and dropout_keys is not None:
            with _seeded(q.device, name_key(dropout_keys.microbatch, dropout.name, dropout.heads.start, k.shape[1])):
                out = fused(q, k, v, mask, window, dropout.probability)
        if out is not None:
            return out
        return self._chunked(q, k, v, mask, window, dropout.mask(dropout_keys.tokens if dropout_keys else None))

    def kernel_input(self, x: Tensor, heads: int, mask: AttentionMask) -> Tensor:
        """Return keys or values in the form that the kernel saves for backward, so that it makes no copy."""
        if self._kernels.flash_attn or not self._kernels.fused_attention:
            return x
        return _for_sdpa(x, heads, needs_bias=mask.document_ids is not None or self._window is not None)

    def _flash_attn(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, window: int | None, dropout: float
    ) -> Tensor:
        flash_attn = self._kernels.flash_attn
        assert flash_attn is not None
        self._kernels.ran.add("flash-attn")
        options = {
            "dropout_p": dropout,
            "softmax_scale": self._softmax_scale,
            "causal": True,
            "deterministic": self._kernels.config.deterministic_mode,
            **({"window_size": (window - 1, 0)} if window else {}),
        }
        if mask.document_ids is None:
            return flash_attn.flash_attn_func(q, k, v, **options)
        queries = _query_positions(q, k)
        cu_seqlens = (mask.cu_seqlens(queries), mask.cu_seqlens(range(queries.stop)))
        packed = (x.flatten(0, 1) for x in (q, k, v))
        return flash_attn.flash_attn_varlen_func(*packed, *cu_seqlens, q.shape[1], k.shape[1], **options).view(q.shape)

    def _sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, window: int | None, dropout: float
    ) -> Tensor | None:
        """Return None where torch would fall back to its unfused kernel, which keeps every score."""
        dtype = q.dtype
        heads = q.shape[2]
        queries = _query_positions(q, k)
        # `is_causal` pairs the first query with the first key. Only a GPU has a kernel that pairs the last ones.
        needs_bias = mask.document_ids is not None or window is not None or (queries.start > 0 and not q.is_cuda)
        q, k, v = (_for_sdpa(x, heads, needs_bias=needs_bias).transpose(1, 2) for x in (q, k, v))
        bias = mask.sdpa_bias(queries, window, q.dtype) if needs_bias else None

        backend = self._gpu_backend(q, k, v, bias, dropout) if q.is_cuda else None
        if q.is_cuda and backend is None:
            message = f"no fused attention takes {dtype} heads of {q.shape[-1]} here; using slower matmuls"
            warnings.warn(message, stacklevel=1)
            return None
        self._kernels.ran.add("SDPA" if backend is None else _SDPA_NAMES[backend])
        if queries.start and not needs_bias:
            from torch.nn.attention.bias import causal_lower_right  # imports dynamo, which takes a second

            bias = causal_lower_right(1, 1)  # given the true sizes, it would allocate a host tensor of that shape
            bias.seq_len_q = len(queries)
            bias.seq_len_kv = queries.stop
        gqa = q.shape[1] != k.shape[1]
        with nullcontext() if backend is None else sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(
                q, k, v, bias, dropout, is_causal=bias is None, scale=self._softmax_scale, enable_gqa=gqa
            )
        return out.transpose(1, 2).to(dtype)

    def _gpu_backend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> SDPBackend | None:
        """Return the fastest of SDPA's fused kernels that is right for these [batch, heads, seq, d] inputs."""
        cuda = torch.backends.cuda
        gqa = q.shape[1] != k.shape[1]
        is_causal = bias is None and q.shape[2] == k.shape[2]
        call = cuda.SDPAParams(q, k, v, bias, dropout, is_causal, gqa)
        # With a mask, cuDNN's backward is known to give NaN at some lengths. And some of its kernels round the dropout
        # probability to sixteenths, which torch 2.11 does not guard against.
        cudnn_is_right = is_causal and (16 * dropout).is_integer()
        backends = []
        if self._kernels.cudnn_attention and cudnn_is_right and cuda.can_use_cudnn_attention(call):
            backends.append(SDPBackend.CUDNN_ATTENTION)
        if cuda.can_use_flash_attention(call):
            backends.append(SDPBackend.FLASH_ATTENTION)
        if cuda.can_use_efficient_attention(call):
            backends.append(SDPBackend.EFFICIENT_ATTENTION)
        if not backends:
            return None
        with sdpa_kernel(backends):  # among these, torch knows each GPU's best
            return SDPBackend(torch._fused_sdp_choice(q, k, v, bias, dropout, is_causal, enable_gqa=gqa))


def _query_positions(q: Tensor, k: Tensor) -> range:
    return range(k.shape[1] - q.shape[1], k.shape[1])


def _for_sdpa(x: Tensor, heads: int, *, needs_bias: bool) -> Tensor:
    # The one fused GPU kernel that takes a bias or fp32 has no grouped-query attention.
    if heads > x.shape[-2] and x.is_cuda and (needs_bias or x.dtype.itemsize != 2):
        x = x.repeat_interleave(heads // x.shape[-2], dim=-2)
    return operand(x)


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

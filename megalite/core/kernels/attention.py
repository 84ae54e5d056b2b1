"""Causal attention, by the fastest path that the job allows. No path keeps the scores for backward."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from megalite.core.kernels.attention_mask import Visibility
from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.chunked_attention import ChunkedAttention
from megalite.core.kernels.gemm import operand
from megalite.core.rng import DropoutSite, name_key

_WIDEST_FLASH_HEAD = 256
_SDPA_NAMES = {
    SDPBackend.CUDNN_ATTENTION: "SDPA cuDNN",
    SDPBackend.FLASH_ATTENTION: "SDPA flash",
    SDPBackend.EFFICIENT_ATTENTION: "SDPA memory-efficient",
}


@dataclass(frozen=True)
class DropoutKeys:
    """What identifies the dropout masks of some queries."""

    tokens: Tensor  # int32 [batch, queries]
    microbatch: int  # for kernels that draw their own masks


class CausalAttention:
    """Maps q [batch, queries, heads, d] and k, v [batch, keys, kv heads, d] to the shape of q.

    The keys start at the sequence's first token, and the queries are the last of them.
    """

    def __init__(self, kernels: Kernels, dropout: DropoutSite, window: int | None = None) -> None:
        self._kernels, self._dropout, self._window = kernels, dropout, window
        self._chunked = ChunkedAttention(kernels)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, keys: DropoutKeys | None) -> Tensor:
        kernels, site = self._kernels, self._dropout
        window = self._window if self._window and self._window < k.shape[1] else None
        fused = self._flash_attn if kernels.flash_attn and q.shape[-1] <= _WIDEST_FLASH_HEAD else self._sdpa
        out = None
        if kernels.fused_attention and (keys is None or site.probability == 0):
            out = fused(q, k, v, visibility, window, 0.0)
        elif kernels.fused_attention_dropout and keys is not None:
            with _seeded(q.device, name_key(keys.microbatch, site.name, site.heads.start, k.shape[1])):
                out = fused(q, k, v, visibility, window, site.probability)
        if out is not None:
            return out
        mask = site.mask(keys.tokens if keys else None)
        return self._chunked(q, k, v, visibility, window, mask, site.scale if mask else 1.0)

    def prepared(self, x: Tensor, heads: int, visibility: Visibility) -> Tensor:
        """Keys or values in a form of which no path saves a copy."""
        if self._kernels.flash_attn or not self._kernels.fused_attention:
            return x
        return _for_sdpa(x, heads, masked=visibility.documents is not None or self._window is not None)

    def _flash_attn(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, window: int | None, dropout: float
    ) -> Tensor:
        package = self._kernels.flash_attn
        assert package is not None
        self._kernels.ran.add("flash-attn")
        options: dict[str, object] = {"dropout_p": dropout, "causal": True}
        options["deterministic"] = self._kernels.config.deterministic_mode
        if window:
            options["window_size"] = (window - 1, 0)
        if visibility.documents is None:
            return package.flash_attn_func(q, k, v, **options)
        queries, keys = q.shape[1], k.shape[1]
        offsets = visibility.offsets(range(keys - queries, keys)), visibility.offsets(range(keys))
        packed = (x.flatten(0, 1) for x in (q, k, v))
        return package.flash_attn_varlen_func(*packed, *offsets, queries, keys, **options).view(q.shape)

    def _sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, window: int | None, dropout: float
    ) -> Tensor | None:
        """None where torch would fall back to its unfused kernel, which keeps every score."""
        dtype, heads, queries = q.dtype, q.shape[2], range(k.shape[1] - q.shape[1], k.shape[1])
        # `is_causal` pairs the first query with the first key. Only a GPU has a kernel that pairs the last ones.
        masked = visibility.documents is not None or window is not None or (queries.start > 0 and not q.is_cuda)
        q, k, v = (_for_sdpa(x, heads, masked=masked).transpose(1, 2) for x in (q, k, v))
        bias = visibility.bias(queries, window, q.dtype) if masked else None
        grouped = q.shape[1] != k.shape[1]
        backend = self._gpu_backend(q, k, v, bias, dropout) if q.is_cuda else None
        if q.is_cuda and backend is None:
            message = f"no fused attention takes {dtype} heads of {q.shape[-1]} here; using slower matmuls"
            warnings.warn(message, stacklevel=1)
            return None
        self._kernels.ran.add("SDPA" if backend is None else _SDPA_NAMES[backend])
        if queries.start and not masked:
            bias = causal_lower_right(1, 1)  # given the true sizes, it would allocate a host tensor of that shape
            bias.seq_len_q, bias.seq_len_kv = len(queries), queries.stop
        with nullcontext() if backend is None else sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal=bias is None, enable_gqa=grouped)
        return out.transpose(1, 2).to(dtype)

    def _gpu_backend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> SDPBackend | None:
        """The fastest of SDPA's fused kernels that is right for these [batch, heads, seq, d] inputs."""
        cuda, grouped = torch.backends.cuda, q.shape[1] != k.shape[1]
        plain = bias is None and q.shape[2] == k.shape[2]
        call = cuda.SDPAParams(q, k, v, bias, dropout, plain, grouped)
        # With a mask, cuDNN's backward is known to give NaN at some lengths. And some of its kernels round the dropout
        # probability to sixteenths, which torch 2.11 does not guard against.
        cudnn_is_right = plain and (16 * dropout).is_integer()
        usable = {
            SDPBackend.CUDNN_ATTENTION: (
                self._kernels.cudnn_attention and cudnn_is_right and cuda.can_use_cudnn_attention(call)
            ),
            SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention(call),
            SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention(call),
        }
        backends = [backend for backend, works in usable.items() if works]
        if not backends:
            return None
        with sdpa_kernel(backends):  # among these, torch knows each GPU's best
            return SDPBackend(torch._fused_sdp_choice(q, k, v, bias, dropout, plain, enable_gqa=grouped))


def _for_sdpa(x: Tensor, heads: int, *, masked: bool) -> Tensor:
    # The one fused GPU kernel that takes a mask or fp32 has no grouped queries.
    if heads > x.shape[-2] and x.is_cuda and (masked or x.dtype.itemsize != 2):
        x = x.repeat_interleave(heads // x.shape[-2], dim=-2)
    return operand(x)


@contextmanager
def _seeded(device: torch.device, key: int) -> Iterator[None]:
    """Lend the device's generator, seeded so that a recomputation and a resumed run draw the same numbers."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(key % 2**63)
    try:
        yield
    finally:
        generator.set_state(state)

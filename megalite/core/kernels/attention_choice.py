"""Chooses the fastest attention kernel that is right for a kind of input, in Transformer Engine's order."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalite.config.job import Config
from megalite.config.layer_spec import AttentionSpec, LatentAttentionSpec

if TYPE_CHECKING:
    from megalite.core.kernels.backends import Kernels

# The kernels, by the names that reports give them.
CUDNN = "SDPA cuDNN"
FLASH_ATTN_3 = "flash-attn 3"
FLASH_ATTN = "flash-attn"
TORCH_FLASH = "SDPA flash"  # torch's own build of FlashAttention-2
MEMORY_EFFICIENT = "SDPA memory-efficient"
CPU_SDPA = "SDPA"
MATMULS = "matmuls"
FLASH_KERNELS = (FLASH_ATTN_3, FLASH_ATTN, TORCH_FLASH)  # these take `cu_seqlens`, and a window's size
SDPA_KERNELS = (CUDNN, TORCH_FLASH, MEMORY_EFFICIENT, CPU_SDPA)

_WIDEST_FLASH_HEAD = 256


class AttentionKind(NamedTuple):
    """All that the choice depends on, of a call's inputs."""

    dtype: torch.dtype
    head_size: int
    queries: int  # of one sample
    dropout: float = 0.0
    is_plain: bool = True  # no documents, no window, and as many keys as queries
    needs_bias: bool = False  # documents that are not given as `cu_seqlens`
    sinks: bool = False


def attention_kinds(config: Config) -> list[AttentionKind]:
    """Return those of the layers that the flags describe, in training."""
    dtype = getattr(torch, config.compute.precision)
    seq_length = config.data.seq_length
    cp_size = config.parallel.context_parallel_size
    kinds = []
    for layer in config.model.layer_specs:
        spec = layer.mixer
        if isinstance(spec, AttentionSpec | LatentAttentionSpec):
            has_window = spec.window is not None and spec.window < seq_length
            is_plain = cp_size == 1 and not has_window and not config.data.masks_documents
            kind = AttentionKind(dtype, spec.head_size, seq_length // cp_size, spec.dropout, is_plain)
            kinds.append(kind._replace(sinks=spec.softmax_type != "vanilla"))
    return kinds


def choose_kernel(kernels: Kernels, kind: AttentionKind) -> str:
    if not (kernels.fused_attention_dropout if kind.dropout else kernels.fused_attention):
        return MATMULS
    sdpa_best = CPU_SDPA
    if kernels.device.type == "cuda":
        sdpa_best = _best_of_sdpa(kind, kernels.device, cudnn=kernels.cudnn_attention)
    if sdpa_best == CUDNN:
        return CUDNN
    if kind.head_size <= _WIDEST_FLASH_HEAD and not kind.needs_bias:
        if kernels.flash_attn_3 and not kind.dropout and kind.head_size % 8 == 0:
            return FLASH_ATTN_3
        # With dropout, flash-attn returns the log-sum-exp that sinks need only together with every probability.
        if kernels.flash_attn and not (kind.sinks and kind.dropout and kernels.device.type == "cuda"):
            return FLASH_ATTN
    if kind.sinks and sdpa_best == CPU_SDPA:
        return MATMULS
    if sdpa_best == MATMULS:  # torch would fall back to its unfused kernel, which keeps every score
        heads = f"{kind.dtype} heads of {kind.head_size}" + (" with sinks" if kind.sinks else "")
        message = f"no fused attention takes {heads} here; using slower matmuls"
        warnings.warn(message, stacklevel=1)
    return sdpa_best


@torch.enable_grad()  # some kernels lack only the backward
def _best_of_sdpa(kind: AttentionKind, device: torch.device, *, cudnn: bool) -> str:
    cuda = torch.backends.cuda
    head = torch.empty(kind.head_size, dtype=kind.dtype, device=device, requires_grad=True)
    x = head.expand(1, 1, kind.queries, -1)
    call = cuda.SDPAParams(x, x, x, None, kind.dropout, True, False)
    usable = {}
    # Torch could give cuDNN any other mask only as a bias, with which its backward is known to give NaN at some
    # lengths. And some of its kernels round the dropout probability to sixteenths, which torch 2.11 lets happen.
    cudnn_is_right = kind.is_plain and (16 * kind.dropout).is_integer()
    if cudnn and cudnn_is_right and cuda.can_use_cudnn_attention(call):
        usable[SDPBackend.CUDNN_ATTENTION] = CUDNN
    if not kind.needs_bias and cuda.can_use_flash_attention(call):
        usable[SDPBackend.FLASH_ATTENTION] = TORCH_FLASH
    if not kind.sinks and cuda.can_use_efficient_attention(call):
        usable[SDPBackend.EFFICIENT_ATTENTION] = MEMORY_EFFICIENT
    if not usable:
        return MATMULS
    with sdpa_kernel(list(usable)):  # among these, torch knows each GPU's best: cuDNN on Hopper, flash on Ampere
        return usable[SDPBackend(torch._fused_sdp_choice(x, x, x, None, kind.dropout, True))]

"""Stands in for FlashAttention-3's functions, with their names for the options that megalite gives, and their checks.

Those options are keywords here, because FlashAttention-3 has others between them. It has no dropout.
"""

import torch

from tests.null_gpu import calls


def _attend(q, k, v, lengths, *, softmax_scale=None, causal=False, window_size=(-1, -1), return_attn_probs=False):
    assert torch.cuda.get_device_capability(q.device)[0] == 9
    assert q.shape[-1] % 8 == 0, "it does not pad heads"
    calls["flash_attn_3.fwd"] += 1
    options = {"scale": softmax_scale, "window_size_left": window_size[0], "window_size_right": window_size[1]}
    out, lse, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False, **options)
    return (out, lse) if return_attn_probs else out


def flash_attn_func(q, k, v, *, return_attn_probs=False, **options):
    return _attend(q, k, v, (None, None, q.shape[1], k.shape[1]), return_attn_probs=return_attn_probs, **options)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    return _attend(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), **options)

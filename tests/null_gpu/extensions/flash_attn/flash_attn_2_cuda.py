"""Stands in for flash-attn's compiled part, under its real Python layer. Torch has the same host code and checks."""

import torch

from tests.null_gpu import calls

aten = torch.ops.aten


def _forward(q, k, v, sizes, dropout, scale, causal, left, right):
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    out, lse, state, _, _ = aten._flash_attention_forward(q, k, v, *sizes, dropout, causal, False, **options)
    return out, lse, q.new_empty(0), state


def _backward(inputs, targets, sizes, dropout, scale, causal, left, right, state):
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    grads = aten._flash_attention_backward(*inputs, *sizes, dropout, causal, state, state, **options)
    for target, grad in zip(targets, grads, strict=True):
        target.copy_(grad)
    return *targets, torch.empty_like(inputs[-1])


def fwd(q, k, v, out, alibi, dropout, scale, causal, left, right, softcap, return_softmax, generator):
    calls["flash_attn.fwd"] += 1
    return _forward(q, k, v, (None, None, q.shape[1], k.shape[1]), dropout, scale, causal, left, right)


def bwd(grad, q, k, v, out, lse, dq, dk, dv, alibi, dropout, scale, causal, left, right, *rest):
    calls["flash_attn.bwd"] += 1
    sizes = None, None, q.shape[1], k.shape[1]
    return _backward((grad, q, k, v, out, lse), (dq, dk, dv), sizes, dropout, scale, causal, left, right, rest[-1])


def varlen_fwd(q, k, v, out, cu_q, cu_k, used, padding, blocks, alibi, max_q, max_k, dropout, scale, *rest):
    calls["flash_attn.varlen_fwd"] += 1
    _, causal, left, right, *_ = rest
    return _forward(q, k, v, (cu_q, cu_k, max_q, max_k), dropout, scale, causal, left, right)


def varlen_bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, alibi, max_q, max_k, dropout, scale, *rest):
    calls["flash_attn.varlen_bwd"] += 1
    _, causal, left, right, *_, state = rest
    sizes = cu_q, cu_k, max_q, max_k
    return _backward((grad, q, k, v, out, lse), (dq, dk, dv), sizes, dropout, scale, causal, left, right, state)

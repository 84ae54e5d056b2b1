"""Unfused attention, a chunk of queries at a time, with a dropout mask that every layout agrees on.

As in FlashAttention (Dao et al., arXiv 2205.14135), forward saves each row's log-sum-exp (lse), and backward recomputes
the scores from it. Queries are [batch, kv heads, queries x heads per kv head, d], so one matmul serves a GQA group.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.kernels import pointwise
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.gemm import operand
from megalite.core.rng import DropoutMask
from megalite.core.units import accumulation_dtype

_MIN_CHUNK = 128
_MAX_CHUNK = 256


def _softmax_numerator(scores: Tensor, dropout: DropoutMask | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp(scores - row max) after dropout, the row max and the row sum. Dividing the output is cheaper."""
    wide = scores.to(accumulation_dtype(scores.dtype))
    row_max = wide.amax(-1, keepdim=True)
    numerator = (wide - row_max).exp()
    return pointwise.dropout(numerator, dropout, 1).to(scores.dtype), row_max, numerator.sum(-1, keepdim=True)


def _softmax_backward(scores: Tensor, grads: Tensor, lse: Tensor, delta: Tensor, dropout: DropoutMask | None) -> None:
    """In place, turn `scores` into the probabilities after dropout, and their `grads` into those of the scores."""
    probs = (scores - lse).exp()
    kept_probs = pointwise.dropout(probs, dropout, 1)
    grads.copy_(kept_probs * grads - probs * delta)
    scores.copy_(kept_probs)


def _delta(out: Tensor, grad: Tensor) -> Tensor:
    """Return the row sums of out x grad, which FlashAttention calls D."""
    wide = accumulation_dtype(out.dtype)
    return (out.to(wide) * grad.to(wide)).sum(-1, keepdim=True)


class ChunkedAttention:
    def __init__(self, kernels: Kernels, dropout_scale: float, softmax_scale: float | None) -> None:
        self.dropout_scale = dropout_scale
        self.softmax_scale = softmax_scale
        # Dynamic, because each chunk sees a different number of keys.
        self.softmax_numerator = kernels.compile(_softmax_numerator, dynamic=True)
        self.softmax_backward = kernels.compile(_softmax_backward, dynamic=True)
        self.delta = kernels.compile(_delta)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        window: int | None,
        dropout: DropoutMask | None,
        sinks: Tensor | None,
    ) -> Tensor:
        softmax_scale = q.shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        dropout_scale = self.dropout_scale if dropout else 1.0
        return _ChunkedAttention.apply(q, k, v, sinks, _Call(self, mask, window, dropout, softmax_scale, dropout_scale))


class _Call(NamedTuple):
    functions: ChunkedAttention
    mask: AttentionMask
    window: int | None
    dropout: DropoutMask | None
    softmax_scale: float
    dropout_scale: float


class _ChunkedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call) -> Tensor:
        queries, keys, values = _operands(q, k, v, call)
        outputs, row_maxes, row_sums = [], [], []
        for chunk in _chunks(q, k, call):
            scores = chunk.scores(queries[:, :, chunk.rows], chunk.select(keys), call)
            numerator, row_max, row_sum = call.functions.softmax_numerator(scores, chunk.dropout)
            outputs.append(numerator.flatten(2, 3) @ chunk.select(values))
            row_maxes.append(row_max)
            row_sums.append(row_sum)
        row_sum = torch.cat(row_sums, dim=2)
        lse = torch.cat(row_maxes, dim=2) + row_sum.log()  # [batch, kv heads, queries, heads per kv head, 1]
        factor = call.dropout_scale / row_sum
        if sinks is not None:
            factor = factor * torch.sigmoid(lse - _like_lse(sinks, lse))
            lse = torch.logaddexp(lse, _like_lse(sinks, lse))
        out = _ungrouped(torch.cat(outputs, dim=2) * factor.flatten(2, 3), q)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        call: _Call = ctx.call
        kv_heads = k.shape[2]
        queries, keys, values = _operands(q, k, v, call)
        out_grads = _grouped(grad if call.dropout_scale == 1 else grad * call.dropout_scale, kv_heads)
        delta = call.functions.delta(out.detach(), grad).unflatten(2, (kv_heads, -1)).transpose(1, 2)
        query_grads = []
        key_grad = torch.zeros_like(keys, dtype=lse.dtype)
        value_grad = torch.zeros_like(keys, dtype=lse.dtype)
        for chunk in _chunks(q, k, call):
            chunk_queries = queries[:, :, chunk.rows].contiguous()
            chunk_grads = out_grads[:, :, chunk.rows].contiguous()
            chunk_keys = chunk.select(keys)
            probs = chunk.scores(chunk_queries, chunk_keys, call)
            score_grads = (chunk_grads @ chunk.select(values).mT).view(probs.shape)
            chunk_lse = lse[:, :, chunk.indices].clone(memory_format=torch.contiguous_format)
            chunk_delta = delta[:, :, chunk.indices].clone(memory_format=torch.contiguous_format)
            call.functions.softmax_backward(probs, score_grads, chunk_lse, chunk_delta, chunk.dropout)
            probs = probs.flatten(2, 3)
            score_grads = score_grads.flatten(2, 3)
            query_grads.append(score_grads @ chunk_keys)
            key_grad[:, :, chunk.keys] += score_grads.mT @ chunk_queries
            value_grad[:, :, chunk.keys] += probs.mT @ chunk_grads
        query_grad = torch.cat(query_grads, dim=2).mul_(call.softmax_scale)
        sink_grad = None
        if sinks is not None:  # a sink is a key whose value is zero
            sink_grad = -((_like_lse(sinks, lse) - lse).exp() * delta).sum((0, 2)).flatten().to(sinks.dtype)
        return _ungrouped(query_grad, q), _ungrouped(key_grad, k), _ungrouped(value_grad, v), sink_grad, None


def _like_lse(sinks: Tensor, lse: Tensor) -> Tensor:
    return sinks.to(lse.dtype).view(lse.shape[1], 1, -1, 1)


def _operands(q: Tensor, k: Tensor, v: Tensor, call: _Call) -> tuple[Tensor, Tensor, Tensor]:
    kv_heads = k.shape[2]
    return _grouped(q, kv_heads) * call.softmax_scale, _grouped(k, kv_heads), _grouped(v, kv_heads)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[batch, seq, heads, d] -> [batch, kv heads, seq x heads per kv head, d]"""
    return operand(x).unflatten(2, (kv_heads, -1)).transpose(1, 2).contiguous().flatten(2, 3)


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    result = like.new_empty(like.shape)
    result.unflatten(2, (x.shape[1], -1)).copy_(x.unflatten(2, (like.shape[1], -1)).transpose(1, 2))
    return result


class _Chunk(NamedTuple):
    indices: slice  # of its queries
    rows: slice  # the same, among the grouped queries
    positions: range  # the same, in the sequence
    keys: slice  # those in reach
    dropout: DropoutMask | None

    def select(self, keys_or_values: Tensor) -> Tensor:
        return keys_or_values[:, :, self.keys].contiguous()  # or the matmul would copy it, more slowly

    def scores(self, queries: Tensor, keys: Tensor, call: _Call) -> Tensor:
        """Return [batch, kv heads, queries, heads per kv head, keys], with minus infinity where a key is masked."""
        scores = (queries @ keys.mT).unflatten(2, (len(self.positions), -1))
        bias = call.mask.chunk_bias(self.positions, range(self.keys.start, self.keys.stop), call.window, scores.dtype)
        scores[..., -bias.shape[-1] :].add_(bias[:, None, :, None])
        return scores


def _chunks(q: Tensor, k: Tensor, call: _Call) -> Iterator[_Chunk]:
    length = q.shape[1]
    kv_heads = k.shape[2]
    group_size = q.shape[2] // kv_heads
    first_position = k.shape[1] - length
    size = min(max(length // 4, _MIN_CHUNK), _MAX_CHUNK)  # a chunk computes half a square of masked scores
    for start in range(0, length, size):
        stop = min(start + size, length)
        positions = range(first_position + start, first_position + stop)
        first_key = max(positions.start + 1 - call.window, 0) if call.window else 0
        keys = slice(first_key, positions.stop)
        dropout = call.dropout and DropoutMask(
            call.dropout.tokens[:, None, start:stop, None].clone(),  # copies: a view's offset would be compiled in
            call.dropout.heads.view(kv_heads, 1, group_size, 1),
            call.dropout.columns[keys].clone(),
            call.dropout.threshold,
        )
        yield _Chunk(slice(start, stop), slice(start * group_size, stop * group_size), positions, keys, dropout)

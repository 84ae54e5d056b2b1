"""Attention from plain matmuls, a few queries at a time, with a dropout mask that every layout agrees on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.kernels import pointwise
from megalite.core.kernels.attention_mask import Visibility
from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.gemm import operand
from megalite.core.rng import DropoutMask
from megalite.core.units import accumulation_dtype

_LEAST_QUERIES, _MOST_QUERIES = 128, 256


def _weights(scores: Tensor, mask: DropoutMask | None) -> tuple[Tensor, Tensor, Tensor]:
    """Not yet divided by their sum, which is cheaper on the output. Also each row's peak, and that sum."""
    wide = scores.to(accumulation_dtype(scores.dtype))
    peak = wide.amax(-1, keepdim=True)
    weights = (wide - peak).exp()
    return pointwise.dropout(weights, mask, 1).to(scores.dtype), peak, weights.sum(-1, keepdim=True)


def _overwrite_with_weights_and_grads(
    scores: Tensor, weight_grads: Tensor, log_sums: Tensor, mean_grads: Tensor, mask: DropoutMask | None
) -> None:
    """`scores` become the weights, and `weight_grads` the gradients of the scores."""
    probabilities = (scores - log_sums).exp()
    weights = pointwise.dropout(probabilities, mask, 1)
    weight_grads.copy_(weights * weight_grads - probabilities * mean_grads)
    scores.copy_(weights)


def _mean_grads(out: Tensor, grad: Tensor) -> Tensor:
    """The weights' gradients, averaged by the weights."""
    wide = accumulation_dtype(out.dtype)
    return (out.to(wide) * grad.to(wide)).sum(-1, keepdim=True)


class ChunkedAttention:
    def __init__(self, kernels: Kernels) -> None:
        # Dynamic, because each chunk sees a different number of keys.
        self.weights = kernels.region(_weights, dynamic=True)
        self.overwrite_with_weights_and_grads = kernels.region(_overwrite_with_weights_and_grads, dynamic=True)
        self.mean_grads = kernels.region(_mean_grads)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        window: int | None,
        mask: DropoutMask | None,
        scale: float,
    ) -> Tensor:
        """`scale` makes up for the dropped weights."""
        return _Chunked.apply(q, k, v, visibility, window, mask, scale, self)


class _Chunked(torch.autograd.Function):
    """Inside, queries are [batch, groups, chunk x heads in a group, d], so that one matmul serves a whole group."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        window: int | None,
        mask: DropoutMask | None,
        scale: float,
        regions: ChunkedAttention,
    ) -> Tensor:
        queries, keys, values = _operands(q, k, v)
        outputs, sums, peaks = [], [], []
        for chunk in _chunks(q, k, window, mask):
            scores = chunk.scores(queries[:, :, chunk.rows], chunk.of(keys), visibility, window)
            weights, peak, total = regions.weights(scores, chunk.mask)
            outputs.append(weights.flatten(2, 3) @ chunk.of(values))
            peaks.append(peak)
            sums.append(total)
        total = torch.cat(sums, dim=2)
        out = _ungrouped(torch.cat(outputs, dim=2) * (scale / total.flatten(2, 3)), q)
        ctx.save_for_backward(q, k, v, out, torch.cat(peaks, dim=2) + total.log())
        ctx.rest = visibility, window, mask, scale, regions
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums = ctx.saved_tensors
        visibility, window, mask, scale, regions = ctx.rest
        queries, keys, values = _operands(q, k, v)
        grads = _grouped(grad if scale == 1 else grad * scale, k.shape[2])
        mean_grads = regions.mean_grads(out.detach(), grad).unflatten(2, (k.shape[2], -1)).transpose(1, 2)
        query_grads = []
        key_grads, value_grads = (torch.zeros_like(keys, dtype=log_sums.dtype) for _ in range(2))
        for chunk in _chunks(q, k, window, mask):
            own_queries, own_grads = (x[:, :, chunk.rows].contiguous() for x in (queries, grads))
            seen_keys = chunk.of(keys)
            weights = chunk.scores(own_queries, seen_keys, visibility, window)
            score_grads = (own_grads @ chunk.of(values).mT).view(weights.shape)
            by_row = (
                x[:, :, chunk.places].clone(memory_format=torch.contiguous_format) for x in (log_sums, mean_grads)
            )
            regions.overwrite_with_weights_and_grads(weights, score_grads, *by_row, chunk.mask)
            weights, score_grads = weights.flatten(2, 3), score_grads.flatten(2, 3)
            query_grads.append(score_grads @ seen_keys)
            key_grads[:, :, chunk.seen] += score_grads.mT @ own_queries
            value_grads[:, :, chunk.seen] += weights.mT @ own_grads
        query_grad = _ungrouped(torch.cat(query_grads, dim=2).mul_(q.shape[-1] ** -0.5), q)
        return query_grad, _ungrouped(key_grads, k), _ungrouped(value_grads, v), None, None, None, None, None


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = k.shape[2]
    return _grouped(q, groups) * q.shape[-1] ** -0.5, _grouped(k, groups), _grouped(v, groups)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """[batch, seq, heads, d] -> [batch, groups, seq x heads in a group, d]"""
    return operand(x).unflatten(2, (groups, -1)).transpose(1, 2).contiguous().flatten(2, 3)


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    result = like.new_empty(like.shape)
    result.unflatten(2, (x.shape[1], -1)).copy_(x.unflatten(2, (like.shape[1], -1)).transpose(1, 2))
    return result


class _Chunk(NamedTuple):
    places: slice  # among the queries
    rows: slice  # the same, of the grouped queries
    queries: range  # the same, in the sequence
    seen: slice  # the keys in reach
    mask: DropoutMask | None

    def of(self, x: Tensor) -> Tensor:
        return x[:, :, self.seen].contiguous()  # or the matmul would copy it, more slowly

    def scores(self, queries: Tensor, keys: Tensor, visibility: Visibility, window: int | None) -> Tensor:
        """[batch, groups, queries, heads in a group, keys], and minus infinity where a key is hidden."""
        scores = (queries @ keys.mT).unflatten(2, (len(self.queries), -1))
        bias = visibility.band(self.queries, range(self.seen.start, self.seen.stop), window, scores.dtype)
        scores[..., -bias.shape[-1] :].add_(bias[:, None, :, None])
        return scores


def _chunks(q: Tensor, k: Tensor, window: int | None, mask: DropoutMask | None) -> Iterator[_Chunk]:
    length, groups = q.shape[1], k.shape[2]
    sharing, earlier = q.shape[2] // groups, k.shape[1] - length
    size = min(max(length // 4, _LEAST_QUERIES), _MOST_QUERIES)  # a chunk computes half a square of hidden scores
    for start in range(0, length, size):
        stop = min(start + size, length)
        queries = range(earlier + start, earlier + stop)
        seen = slice(max(queries.start + 1 - window, 0) if window else 0, queries.stop)
        chunk_mask = mask and DropoutMask(
            mask.tokens[:, None, start:stop, None].clone(),  # copies: a view's offset would be compiled in
            mask.site.view(groups, 1, sharing, 1),
            mask.columns[seen].clone(),
            mask.threshold,
        )
        yield _Chunk(slice(start, stop), slice(start * sharing, stop * sharing), queries, seen, chunk_mask)

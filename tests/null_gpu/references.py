"""Plain CPU forms of the CUDA operators that the CPU lacks, or has with other dtypes."""

import itertools
from typing import NamedTuple

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten


class _Attention(NamedTuple):
    """Tensors are [batch, seq, heads, d]. As in the kernels, the weights are rounded to the inputs' dtype."""

    dropout: float
    seed: int
    scale: float | None
    causal: str | None  # "last" pairs the last query with the last key, and "first" the first ones
    window: int | None = None  # the earlier keys that a query sees
    bias: torch.Tensor | None = None

    def forward(self, q, k, v):
        """Return the output, and the log-sum-exp as [batch, seq, heads]."""
        scores, kept = self._scores(q, k)
        out = _rounded(scores.softmax(-1) * kept, q) @ _by_head(v, q)
        return [out.transpose(1, 2), scores.logsumexp(-1).mT]

    def backward(self, q, k, v, grad, out, lse=None):
        """Like the flash kernels, it trusts the `out` and the `lse` that it is given."""
        scores, kept = self._scores(q, k)
        weights = scores.softmax(-1) if lse is None else (scores - lse.mT[..., None]).exp()
        grad, out = _by_head(grad, q), _by_head(out, q)
        mean_grads = (grad * out).sum(-1, keepdim=True)
        score_grads = _rounded(weights * (grad @ _by_head(v, q).mT * kept - mean_grads), q) * self._scale(q)
        key_grads, value_grads = score_grads.mT @ _by_head(q, q), _rounded(weights * kept, q).mT @ grad
        grouped = [x.unflatten(1, (k.shape[2], -1)).sum(2) for x in (key_grads, value_grads)]
        return [x.transpose(1, 2) for x in (score_grads @ _by_head(k, q), *grouped)]

    def _scale(self, q):
        return self.scale or q.shape[-1] ** -0.5

    def _scores(self, q, k):
        """[batch, heads, queries, keys]: the masked scores, and dropout's factors."""
        scores = _by_head(q, q) @ _by_head(k, q).mT * self._scale(q)
        if self.bias is not None:
            scores += self.bias
        first = k.shape[1] - q.shape[1] if self.causal == "last" else 0
        distance = torch.arange(first, first + q.shape[1])[:, None] - torch.arange(k.shape[1])
        if self.causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if self.window is not None and self.window >= 0:
            scores.masked_fill_(distance > self.window, -torch.inf)
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(self.seed))
        return scores, (draws >= self.dropout) / (1 - self.dropout)


def _by_head(x, q):
    """fp32 [batch, q's heads, seq, d]"""
    return x.float().repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2)


def _rounded(x, like):
    return x.to(like.dtype).float()


def _by_document(function, tensors, query_offsets, key_offsets, most_queries, most_keys):
    """`tensors` are q, k, v, and any more that are shaped like q. With offsets, they are [tokens, heads, d]."""
    if query_offsets is None or not query_offsets.numel():
        return function(*tensors)
    spans = []
    for offsets, most, x in ((query_offsets, most_queries, tensors[0]), (key_offsets, most_keys, tensors[1])):
        assert (offsets[0], offsets[-1]) == (0, len(x))
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= most
        spans.append([slice(*span) for span in itertools.pairwise(offsets.tolist())])
    results = []
    for queries, keys in zip(*spans, strict=True):
        rows = (queries, keys, keys, queries, queries, queries)
        results.append(function(*(x[None, own] for x, own in zip(tensors, rows, strict=False))))
    return [torch.cat(parts, dim=1)[0] for parts in zip(*results, strict=True)]


def _draw_seed():
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    return (generator.initial_seed() + generator.get_offset()) % 2**62


def _flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, window_size_left=None, **_):
    attention = _Attention(dropout, _draw_seed(), scale, "last" if causal else None, window_size_left)
    out, lse = _by_document(attention.forward, (q, k, v), cu_q, cu_k, max_q, max_k)
    return out, lse.mT, torch.tensor([attention.seed, 0])


def _flash_backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, state, unused, **options):
    window = options.get("window_size_left")
    attention = _Attention(dropout, state[0].item(), options.get("scale"), "last" if causal else None, window)
    return _by_document(attention.backward, (q, k, v, grad, out, lse.mT), cu_q, cu_k, max_q, max_k)


_MASK_TYPES = (None, "first", "last")


def _efficient(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, with_lse=False, *, scale=None):
    attention = _Attention(dropout, _draw_seed(), scale, _MASK_TYPES[mask_type], bias=bias)
    return attention.forward(q, k, v)[0], None, torch.tensor(attention.seed)


def _efficient_backward(grad, q, k, v, bias, out, *rest, scale=None):
    dropout, seed, _, mask_type, _ = rest[-5:]
    return _Attention(dropout, seed.item(), scale, _MASK_TYPES[mask_type], bias=bias).backward(q, k, v, grad, out)


def _cudnn(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert bias is None
    assert (16 * dropout).is_integer(), "some of cuDNN's kernels would round this probability"
    out, lse, *sizes, state, _, mask = aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)
    seed, offset = (x.clone() for x in state.view(torch.int64))
    return out, lse.unsqueeze(-1), *sizes, seed, offset, mask  # in cuDNN's shapes, which a compiled caller checks


def _cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *sizes_and_options, scale=None):
    state = torch.stack([seed, offset]).view(torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(
        grad, q, k, v, out, lse.squeeze(-1), *sizes_and_options, state, state, scale=scale
    )


# cuDNN cannot start on the null GPU, so torch's flash kernel answers its calls.
CUDNN_BY_FLASH = {
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


def _in_fp32(function):
    def widen(x):
        return x.to(torch.promote_types(x.dtype, torch.float32)) if isinstance(x, torch.Tensor) else x

    return lambda *args: function(*map(widen, args))


def _addmm_into_fp32(total, a, b, dtype, *, out):
    out.copy_(total + a.float() @ b.float())


def _mm_into_fp32(a, b, dtype):
    return a.float() @ b.float()


def _grouped_mm(rows, matrices, ends):
    if matrices.dim() == 2:  # a wgrad: the groups are along the summed dimension
        assert ends[-1] == len(matrices)
        runs = zip(rows.tensor_split(ends[:-1].tolist(), 1), matrices.tensor_split(ends[:-1].tolist()), strict=True)
        return torch.stack([a.float() @ b.float() for a, b in runs])
    assert ends[-1] == len(rows)
    runs = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([run.float() @ matrix.float() for run, matrix in zip(runs, matrices, strict=True)])


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    assert all(x.data_ptr() % 16 == 0 for x in (a, b, scale_a, scale_b)), "cuBLAS takes no such pointer"
    product = a.float() @ b.float() * scale_a * scale_b
    return product if bias is None else product + bias


REFERENCES = {
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
    aten._efficient_attention_forward.default: _efficient,
    aten._efficient_attention_backward.default: _efficient_backward,
    aten.addmm.dtype_out: _addmm_into_fp32,
    aten.mm.dtype: _mm_into_fp32,
    aten._grouped_mm.default: _grouped_mm,
    aten._scaled_mm.default: _scaled_mm,
    aten._fused_rms_norm.default: _in_fp32(decomposition_table[aten._fused_rms_norm.default]),
    aten._fused_rms_norm_backward.default: _in_fp32(decomposition_table[aten._fused_rms_norm_backward.default]),
    aten.native_layer_norm.default: _in_fp32(aten.native_layer_norm.default),
    aten.native_layer_norm_backward.default: _in_fp32(aten.native_layer_norm_backward.default),
}

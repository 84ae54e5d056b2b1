"""Stands in for apex's norms, with the checks of their C++."""

import torch.nn.functional as F

from tests.null_gpu import calls


def _check(shape, x, *vectors):
    calls["apex.norm"] += 1
    assert all(each.is_cuda and each.dtype == x.dtype for each in (x, *vectors))
    assert all(vector.shape == tuple(shape) for vector in vectors)


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
    _check(normalized_shape, input, weight, bias)
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
    _check(normalized_shape, input, weight)
    return F.rms_norm(input, normalized_shape, weight, eps)

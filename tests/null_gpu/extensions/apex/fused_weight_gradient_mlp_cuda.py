"""Stands in for apex's weight-gradient kernel, which takes bare pointers."""

import torch

from tests.null_gpu import calls


def wgrad_gemm_accum_fp32(input, d_output, d_weight):
    calls["apex.wgrad"] += 1
    assert all(x.is_cuda and x.is_contiguous() for x in (input, d_output, d_weight))
    assert (input.dtype, d_weight.dtype) == (d_output.dtype, torch.float32)
    torch.addmm(d_weight, d_output.t(), input, out_dtype=torch.float32, out=d_weight)

"""Matrix products, and their accumulation into fp32 gradients."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

TF32_OVERRIDE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"  # NVIDIA's images set it, and torch then starts with TF32 on
_CACHED_ELEMENTS = 2**18


@functools.cache
def operand_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which to multiply. A CPU without 16-bit instructions is many times faster in fp32.

    The products are exact and the sums fp32 either way, as on a GPU.
    """
    if device.type != "cpu" or dtype.itemsize != 2:
        return dtype
    mkldnn = torch.ops.mkldnn
    has_instructions = torch.backends.mkldnn.is_available() and (
        mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported()
    )
    return dtype if has_instructions else torch.float32


def operand(x: Tensor) -> Tensor:
    return x.to(operand_dtype(x.dtype, x.device))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, in the dtype of `a`."""
    return (operand(a) @ operand(b)).to(a.dtype)


def set_cuda_precision(*, tf32: bool | None) -> None:
    """Make cuBLAS sum in fp32, and choose TF32. None leaves that to the script.

    False undoes only the override. Under it, torch cannot tell whether a script has also asked for TF32.
    """
    settings = torch.backends.cuda.matmul
    # By default, the partial sums of a split-K matmul may be added in 16 bits.
    settings.allow_bf16_reduced_precision_reduction = False
    settings.allow_fp16_reduced_precision_reduction = False
    if tf32 or (tf32 is False and os.environ.get(TF32_OVERRIDE) == "1"):
        settings.allow_tf32 = tf32


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """The products that have an optional kernel. By default they use none."""

    apex_wgrad: ModuleType | None = None
    addmm_wgrad: bool = False
    grouped_mm: bool = False
    ran: set[str] = field(default_factory=set)  # see `Kernels.ran`

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """total += a @ b, where `total` may be wider than the factors."""
        a, b = operand(a), operand(b)
        if a.dtype == total.dtype:
            total.addmm_(a, b)
        elif self.apex_wgrad and all(x.is_contiguous() for x in (total, a.t(), b)):  # it takes bare pointers
            self.ran.add("apex wgrad")
            self.apex_wgrad.wgrad_gemm_accum_fp32(b, a.t(), total)
        elif self.addmm_wgrad:
            self.ran.add("addmm wgrad")
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
        else:
            # A CPU widens the whole addend before it adds. Done in pieces, that copy stays in the cache.
            rows = max(1, _CACHED_ELEMENTS // total.shape[1]) if total.is_cpu else len(total)
            for part, addend in zip(total.split(rows), (a @ b).split(rows), strict=True):
                part.add_(addend)

    def grouped(self, rows: Tensor, matrices: Tensor, sizes: Sequence[int], ends: Tensor) -> Tensor:
        """Runs of rows, each times its own matrix. `ends` has the running sum of their `sizes`, on the device."""
        aligned = all(size % 8 == 0 for size in matrices.shape[1:])  # the kernel's rows must be multiples of 16 bytes
        if self.grouped_mm and aligned and len(rows):
            self.ran.add("grouped_mm")
            return F.grouped_mm(rows, matrices, offs=ends)
        wide = operand(rows)
        out = wide.new_empty(len(rows), matrices.shape[-1])
        for run, matrix, result in zip(wide.split(list(sizes)), matrices, out.split(list(sizes)), strict=True):
            if len(run):
                torch.mm(run, operand(matrix), out=result)
        return out.to(rows.dtype)


def has_grouped_mm(dtype: torch.dtype, device: torch.device) -> bool:
    """Elsewhere torch loops over the groups itself, after it has waited for their sizes."""
    return dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def has_addmm_wgrad(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether addmm adds a 16-bit product into fp32. That depends on the GPU and on torch's build, so try it."""
    if device.type != "cuda":
        return False
    total, ones = torch.ones(16, 16, device=device), torch.ones(16, 16, dtype=dtype, device=device)
    try:
        torch.addmm(total, ones.t(), ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == 17).all())

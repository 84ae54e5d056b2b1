"""Muon (Jordan et al., 2024): momentum, orthogonalized by a Newton-Schulz iteration. The settings are Megatron's."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.config.training import OptimizerConfig
from megalite.core.kernels.gemm import operand
from megalite.core.optimizer.update_rules import MatrixRule, StepSettings
from megalite.core.units import accumulation_dtype

Coefficients = tuple[float, float, float]  # of the polynomial a x + b x^3 + c x^5, which maps each singular value

_SIMPLE = (3.4445, -4.7750, 2.0315)
# Past its end, one of these lists starts again,
_CYCLING: dict[str, list[Coefficients]] = {
    "simple": [_SIMPLE],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
    "cubic5": [
        (3.3656576, -3.3420992, 0.0),
        (2.5744352, -1.4957376, 0.0),
        (2.5368962, -1.4312570, 0.0),
        (2.4418906, -1.2764040, 0.0),
        (2.2230472, -0.9630650, 0.0),
    ],
}
# and one of these repeats its last entry.
_CONVERGING: dict[str, list[Coefficients]] = {
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "deepseekv4": [*[_SIMPLE] * 8, (2.0, -1.5, 0.5)],
}
_MIN_NORM = 1e-15  # an expert that got no token has a momentum of zero


def coefficients(kind: str, steps: int) -> tuple[Coefficients, ...]:
    if kind in _CYCLING:
        return tuple(itertools.islice(itertools.cycle(_CYCLING[kind]), steps))
    listed = _CONVERGING[kind]
    return tuple(listed[min(step, len(listed) - 1)] for step in range(steps))


@dataclass(frozen=True, kw_only=True)
class Muon(MatrixRule):
    momentum: float
    nesterov: bool
    coefficients: tuple[Coefficients, ...]
    scale_mode: str
    extra_scale: float
    precision: str  # of fp32 matmuls, by torch's names: "medium" is bf16, and "high" is TF32
    splits_qkv: bool = True
    states = ("momentum_buffer",)

    @classmethod
    def of(cls, config: OptimizerConfig) -> "Muon":
        return cls(
            momentum=config.muon_momentum,
            nesterov=config.muon_nesterov,
            coefficients=coefficients(config.muon_coefficient_type, config.muon_num_ns_steps),
            scale_mode=config.muon_scale_mode,
            extra_scale=config.muon_extra_scale_factor,
            precision=config.muon_fp32_matmul_prec,
            splits_qkv=not config.muon_no_split_qkv,
        )

    def prepare(self, grad: Tensor, state: Mapping[str, Tensor], settings: StepSettings) -> None:
        momentum_buffer = state["momentum_buffer"]
        momentum_buffer.lerp_(grad, 1 - self.momentum)
        if self.nesterov:
            grad.lerp_(momentum_buffer, self.momentum)
        else:
            grad.copy_(momentum_buffer)

    def matrix_dtype(self, main_dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.precision == "medium" and main_dtype == torch.float32 else main_dtype

    def transform(self, matrices: Tensor) -> Tensor:
        _, outputs, inputs = matrices.shape
        scale = self.extra_scale * _scale(self.scale_mode, outputs, inputs)
        with _tf32() if self.precision == "high" and matrices.is_cuda else nullcontext():
            if outputs > inputs:  # the Gram matrix of the short side is the smaller one
                return newton_schulz(matrices.mT, self.coefficients, scale).mT
            return newton_schulz(matrices, self.coefficients, scale)

    def flops(self, outputs: int, inputs: int) -> int:
        short, long = sorted((outputs, inputs))
        return len(self.coefficients) * (4 * short * short * long + 2 * short**3)


def newton_schulz(x: Tensor, steps: tuple[Coefficients, ...], scale: float) -> Tensor:
    """Move the singular values of each matrix of [batch, rows, columns >= rows] towards `scale`. This overwrites x."""
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=accumulation_dtype(x.dtype))
    x.div_(norms.clamp_min_(_MIN_NORM))
    for number, (a, b, c) in enumerate(steps, 1):
        factor = scale if number == len(steps) else 1
        gram = (operand(x) @ operand(x).mT).to(x.dtype)
        polynomial = _add_product(gram, gram, beta=b, alpha=c)
        del gram
        x = _add_product(polynomial, x, beta=a * factor, alpha=factor)
        del polynomial
    return x


def _add_product(left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
    """Return beta right + alpha left @ right, rounded once."""
    widened = operand(right)
    return torch.baddbmm(widened, operand(left), widened, beta=beta, alpha=alpha).to(right.dtype)


def _scale(mode: str, outputs: int, inputs: int) -> float:
    if mode == "spectral":
        return math.sqrt(max(outputs, inputs))
    if mode == "unit_rms_norm":
        return math.sqrt(outputs / inputs)
    return math.sqrt(max(1, outputs / inputs))


@contextmanager
def _tf32() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    previous = settings.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = previous

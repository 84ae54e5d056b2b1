"""Checks Muon in the job's precision.

Newton-Schulz multiplies small singular values by hundreds. So bf16 turns the rounding of a momentum of low rank into a
large part of the update, in any layout, and no limit on that would show a fault. The runs that are compared therefore
iterate in fp32, and the job's own iteration is compared on matrices of full rank.
"""

from collections.abc import Iterable

import torch

from megalite.config.job import Config
from megalite.core.layout import Layout
from megalite.core.optimizer.matrix_plan import matrices_of
from megalite.core.optimizer.muon import Muon
from megalite.core.optimizer.param_groups import is_linear_weight
from megalite.core.sharding import ParamSpec
from megalite.verify.sides import CheckResults

NEWTON_SCHULZ_LIMITS = {"medium": 0.1, "high": 0.02, "highest": 1e-3}  # the error over the result's norm


def with_repeatable_update(config: Config) -> tuple[Config, str]:
    """Return the job whose rounding is compared, and a line that says how it differs."""
    if config.parallel.bf16_grads and config.compute.bf16:
        note = "Muon would magnify the rounding of bf16 gradients, so in bf16 the runs update with AdamW."
        return config.with_flags(optimizer="adam"), note
    note = "Rounding is compared with Newton-Schulz in fp32. The job's own is checked on random matrices."
    return config.with_flags(muon_fp32_matmul_prec="highest"), note


def check_newton_schulz(
    config: Config, specs: Iterable[ParamSpec], device: torch.device, results: CheckResults
) -> None:
    rule = Muon.of(config.optimizer)
    kinds = {next(matrices_of(spec, Layout(), rule)).kind for spec in specs if is_linear_weight(spec)}
    generator = torch.Generator().manual_seed(config.run.seed)
    for outputs, inputs in sorted({part for kind in kinds for part in kind.parts}):
        matrices = _well_conditioned(outputs, inputs, generator).to(device)
        rounded = rule.transform(matrices.to(rule.matrix_dtype(torch.float32)))
        exact = rule.transform(matrices)
        difference = ((rounded - exact).norm() / exact.norm()).item()
        subject = f"a matrix of {outputs} x {inputs}"
        results.add("Newton-Schulz error against fp64", subject, difference, NEWTON_SCHULZ_LIMITS[rule.precision])


def _well_conditioned(outputs: int, inputs: int, generator: torch.Generator) -> torch.Tensor:
    """Return [1, outputs, inputs] in fp64, with singular values from 1 to 2."""
    short, long = sorted((outputs, inputs))
    basis, _ = torch.linalg.qr(torch.randn(long, short, generator=generator, dtype=torch.float64))
    tall = basis * torch.linspace(1, 2, short, dtype=torch.float64)
    return (tall if outputs >= inputs else tall.T).contiguous()[None]

"""The comparison in the job's own precision and kernels.

A layout may not round much worse than one process, and neither may be far from fp64. All sides update with the fp64
gradients. Their weights thus stay together, so that a step's error is its own, and the optimizer is checked alone.
"""

import dataclasses
import math

import torch
from torch import Tensor

from megalite.config.job import Config
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.train_state import LossScale
from megalite.core.zero.replica_check import first_bad_weight
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.training.startup import Session, start
from megalite.training.trainer import StepResult
from megalite.verify.ledger import Ledger
from megalite.verify.sides import compute_gradients, error_of, in_fp64, start_one_process, unscaled, whole_tensors

RATIO_LIMIT = 3
# A gradient's error over its size. A router that chooses another expert for a token in a thousand must stay inside.
GRADIENT_LIMITS = {"bfloat16": 0.25, "float16": 0.1, "tf32": 0.1, "float32": 1e-3}
# The weights' error over how far they moved, by the width of the gradients that the optimizer is given.
UPDATE_LIMITS = {4: 1e-3, 2: 1e-2}
_KERNEL_FAULT = "a kernel or the precision is at fault"


def check_precision(config: Config, recipe: Recipe, mpu: MPU, ledger: Ledger) -> Kernels:
    """Return the kernels of the layout's side."""
    config = config.with_flags(save=None)
    if mpu.device.type == "cuda" and config.model.attention_dropout and not config.compute.deterministic_mode:
        config = config.with_flags(attention_dropout=0.0)
        if mpu.rank == 0:
            print_line("Rounding is compared without attention dropout, whose masks a GPU's kernel draws by layout.")
    spread = start(config, mpu, recipe, quiet=True)
    exact = start_one_process(in_fp64(config), recipe, spread)
    rounded = [spread, start_one_process(config, recipe, spread)] if mpu.rank == 0 else [spread]
    if spread.trainer.progress.loss_scale:
        scale = _scale_that_fits(spread)
        for session in rounded:
            session.trainer.progress.loss_scale = scale

    initial = whole_tensors(exact, "weight")
    squares = torch.zeros(3, len(initial), dtype=torch.float64)
    for number in range(1, config.train_iters + 1):
        expected = compute_gradients(exact)
        results = [compute_gradients(session) for session in rounded]
        gradients = whole_tensors(exact, "gradient")
        squares += _squares(gradients, rounded, "gradient")
        exact.trainer.clip_and_update(expected)
        for session, result in zip(rounded, results, strict=True):
            _update_with(gradients, expected, session, result)
        problem = first_bad_weight(spread.trainer.store.buckets, mpu.world) or results[0].non_finite
        check = f"{config.compute.precision} copies of a weight"
        ledger.add(check, 0, math.inf if problem else 0, problem or "", shared=True)
        if not ledger.settle(f"Step {number}"):
            break
    else:
        when = f"Over {config.train_iters} steps"
        _judge_gradients(mpu.world.all_reduce(squares.to(mpu.device)).wait().cpu(), spread, ledger, when)
        _judge_updates(initial, exact, rounded, ledger, when)
    for session in (exact, *rounded):
        session.close()
    return spread.kernels


def _update_with(gradients: dict[str, Tensor], expected: StepResult, session: Session, own: StepResult) -> None:
    trainer = session.trainer
    for piece in trainer.store.local_shards("gradient"):
        piece.values.copy_(gradients[piece.spec.name][piece.box.within(piece.spec.box)] * trainer.loss_scale)
    trainer.clip_and_update(dataclasses.replace(own, grad_norm=expected.grad_norm, spike=expected.spike))


def _judge_gradients(squares: Tensor, spread: Session, ledger: Ledger, when: str) -> None:
    """`squares` is the sum of `_squares` over the steps and ranks."""
    label, specs = spread.kernels.config.precision, spread.trainer.store.specs
    ours, usual, size = squares
    share_of_elements = torch.tensor([spec.box.numel for spec in specs.values()], dtype=torch.float64)
    share_of_elements /= share_of_elements.sum()

    def judge(check: str, limit: float, errors: Tensor, yardsticks: Tensor, whole_yardstick: Tensor) -> None:
        for order, name in enumerate(specs):
            ledger.add(f"{label} {check}", limit, _ratio(errors[order], yardsticks[order]), name, -order, shared=True)
        ledger.add(f"{label} {check}", limit, _ratio(errors.sum(), whole_yardstick), "the whole model", 1, shared=True)

    # A tensor of a few elements can be lucky in one process. It is allowed what the model has on average.
    average = torch.maximum(size / size.sum(), share_of_elements) * usual.sum()
    judge("gradient error over one process's", RATIO_LIMIT, ours, torch.maximum(usual, average), usual.sum())
    ledger.settle(when, "the layout or a kernel is at fault")

    # Likewise, a gradient that is nearly zero is measured against the model's average.
    yardsticks = torch.maximum(size, share_of_elements * size.sum())
    limit = GRADIENT_LIMITS["tf32" if label == "float32" and spread.kernels.tf32 else label]
    judge("gradient error against fp64", limit, ours, yardsticks, size.sum())
    judge("gradient error against fp64, one process", limit, usual, yardsticks, size.sum())
    ledger.settle(when, _KERNEL_FAULT)


def _judge_updates(
    initial: dict[str, Tensor], exact: Session, rounded: list[Session], ledger: Ledger, when: str
) -> None:
    trainer, weights = rounded[0].trainer, whole_tensors(exact, "weight")
    config, mpu = trainer.config, trainer.mpu
    # A router's bias follows counts of tokens, and no gradient.
    trained = [spec.kind != "statistic" for spec in trainer.store.specs.values()]
    squares = mpu.world.all_reduce(_squares(weights, rounded, "weight").to(mpu.device)).wait().cpu()
    ours, usual, size = squares[:, trained].sum(1)
    moved = torch.stack([(weights[name] - start).square().sum() for name, start in initial.items()])[trained].sum()

    narrow = config.parallel.grad_reduce_in_bf16 and config.compute.bf16
    limit = UPDATE_LIMITS[2 if narrow else 4]
    # However small the rate, each step rounds the fp32 weights.
    rounding = (config.train_iters * torch.finfo(torch.float32).eps) ** 2 * size
    for side, error in (("", ours), (", one process", usual)):
        difference = _ratio(error, moved + rounding / limit**2)
        check = f"{config.compute.precision} update error against fp64{side}"
        ledger.add(check, limit, difference, "the whole model", shared=True)
    ledger.settle(when, _KERNEL_FAULT)


def _scale_that_fits(session: Session) -> LossScale:
    """The dynamic scale, lowered until the first step has room to spare. Skipped steps would compare nothing."""
    progress, config = session.trainer.progress, session.trainer.config.optimizer
    value = config.initial_loss_scale
    while True:
        progress.loss_scale = LossScale(4 * value, config.hysteresis)
        if value <= config.min_loss_scale or compute_gradients(session).finite:
            return LossScale(value, config.hysteresis)
        value = max(value / 16, config.min_loss_scale)


def _squares(expected: dict[str, Tensor], rounded: list[Session], state: str) -> Tensor:
    """[3, tensors]: this rank's share of the squared error of the layout and of one process, and of the true size."""
    column = {name: index for index, name in enumerate(expected)}
    squares = torch.zeros(3, len(column), dtype=torch.float64)
    for row, session in enumerate(rounded):
        for piece in unscaled(session, state, owned_only=True):
            squares[row, column[piece.spec.name]] += error_of(piece, expected).square().sum()
    if len(rounded) == 2:
        squares[2] = torch.stack([x.square().sum() for x in expected.values()])
    return squares


def _ratio(squared_error: Tensor, squared_usual: Tensor) -> float:
    return (squared_error / squared_usual).sqrt().item() if squared_error else 0.0

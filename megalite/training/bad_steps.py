"""Steps that are skipped: where a NaN or an infinity came from, gradient-norm spikes, and when to give up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from megalite.config.training import OptimizerConfig
from megalite.core.comm import Group
from megalite.core.pipeline.schedules import F
from megalite.core.pipeline.stage import NanProbe
from megalite.core.train_state import TrainState
from megalite.core.units import Unit, unit_names
from megalite.core.zero.store import ParameterStore
from megalite.errors import UserError, some_of

if TYPE_CHECKING:
    from megalite.training.trainer import StepResult

SPIKE_WINDOW = 20  # steps that the running mean of the norm remembers, and that pass before any is judged


def count_skipped_step(result: StepResult, progress: TrainState, config: OptimizerConfig) -> None:
    """Count a step that makes no update, or end the run if it may not be skipped."""
    scale = progress.loss_scale
    scale_can_fall = scale is not None and scale.value > config.min_loss_scale
    if result.spike or scale_can_fall or config.no_check_for_nan_in_loss_and_grad:
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row <= config.max_consecutive_skipped_steps:
            return
        advice = f"That is more in a row than --max-consecutive-skipped-steps {config.max_consecutive_skipped_steps}"
    else:
        remedy = "--loss-scale" if config.loss_scale and result.losses_finite else "--lr"
        advice = f"Lower {remedy}, or skip such steps with --no-check-for-nan-in-loss-and-grad"
    if result.spike:
        raise UserError(f"step {progress.iteration + 1} is a spike: {result.spike}. {advice}")
    what = "gradient" if result.losses_finite else "loss"
    where = f"at iteration {progress.iteration + 1}"
    if scale:
        where += f", at a loss scale of {scale.value:g}"
    raise UserError(f"the {what} is not finite {where}: {result.non_finite}. No weight was changed. {advice}")


def describe_spike(norm: float, progress: TrainState, factor: float | None) -> str | None:
    """Say how a norm stands out, if it does. The running mean is saved, so a resumed run skips the same steps."""
    mean = progress.mean_grad_norm
    if factor and progress.grad_norms_seen >= SPIKE_WINDOW and norm > factor * mean > 0:
        return f"its gradient norm, {norm:.4g}, is {norm / mean:.1f} times the recent mean"
    return None


def track_grad_norm(norm: float, progress: TrainState, factor: float) -> None:
    """A spike counts as the limit that it broke: one hardly moves the mean, and a lasting rise is accepted in time."""
    if describe_spike(norm, progress, factor):
        norm = factor * progress.mean_grad_norm
    progress.grad_norms_seen += 1
    progress.mean_grad_norm += (norm - progress.mean_grad_norm) / min(progress.grad_norms_seen, SPIKE_WINDOW)


def locate_non_finite(probes: Sequence[NanProbe], units: Sequence[Unit], store: ParameterStore, world: Group) -> str:
    """Say where a value that is not finite first appeared. All ranks get the same answer."""
    by_rank = world.gather_json(min(_non_finite_places(probes, units, store), default=None))
    if not any(by_rank):
        return "the gradient norm overflowed"
    first = min(filter(None, by_rank))
    ranks = [str(rank) for rank, place in enumerate(by_rank) if place == first]
    return f"first in {first[1]}, on {'ranks' if len(ranks) > 1 else 'rank'} {some_of(ranks, 8)}"


def _non_finite_places(
    probes: Sequence[NanProbe], units: Sequence[Unit], store: ParameterStore
) -> Iterator[tuple[list[int], str]]:
    """Yield each with a key that sorts causes first: weights, then activations and dgrads, then weight gradients."""
    order = {name: index for index, name in enumerate(store.specs)}
    for shard in store.local_shards("weight"):
        if not shard.values.isfinite().all():
            yield [0, order[shard.spec.name]], f"the weight of {shard.spec.name}"
    names = unit_names(units)
    for probe in probes:
        if not probe.total.isfinite():
            index = units.index(probe.unit)
            unit = f"{type(probe.unit).__name__} {names[index]}".strip()
            if probe.action_type is F:
                yield [1, probe.microbatch, 0, index], f"the forward pass of {unit}, microbatch {probe.microbatch}"
            else:
                yield [1, probe.microbatch, 1, -index], f"the backward pass of {unit}, microbatch {probe.microbatch}"
    for shard in store.local_shards("gradient"):
        if not shard.values.isfinite().all():
            yield [2, -order[shard.spec.name]], f"the gradient of {shard.spec.name}"

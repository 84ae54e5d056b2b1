"""What a step's gradients came to, and whether a run may go on without them."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from megalite.checkpoint.modifications import modifications
from megalite.checkpoint.save import CheckpointSaver
from megalite.cluster.signals import ControlRequest
from megalite.config.job import Config
from megalite.config.training import OptimizerConfig
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.core.optimizer.optimizer import Optimizer, clip_coefficient
from megalite.core.optimizer.update_rules import param_group
from megalite.core.pipeline.executor import Executor
from megalite.core.pipeline.partition import make_stages
from megalite.core.pipeline.program import Program, add_communication
from megalite.core.pipeline.schedules import forward_schedule, training_schedule
from megalite.core.pipeline.stage import Outcome, Stage
from megalite.core.rng import init_shard
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.train_state import LossScale, TrainState
from megalite.core.units import Context, Microbatch, Model, Objective, Unit
from megalite.core.zero.store import ParameterStore
from megalite.errors import UserError
from megalite.training.non_finite import locate_non_finite


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The same on every rank."""

    samples: int
    losses: dict[str, float]
    figures: dict[str, float]  # what the units have tallied, each the mean over the units that give it
    grad_norm: float  # unscaled, before clipping
    grad_zeros: float | None
    fault: str | None  # where a value that is not finite first appeared
    spike: str | None = None  # how the gradient's norm stands out
    requests: frozenset[ControlRequest] = frozenset()  # those that any rank had

    @property
    def logged(self) -> dict[str, float]:
        return self.losses | self.figures

    @property
    def losses_finite(self) -> bool:
        return all(map(math.isfinite, self.losses.values()))

    @property
    def finite(self) -> bool:
        return self.fault is None

    @property
    def skipped(self) -> bool:
        return bool(self.fault or self.spike)


def note_skip(result: StepResult, progress: TrainState, config: OptimizerConfig) -> None:
    """Count a step that makes no update, or end the run if it may not be skipped."""
    scale = progress.loss_scale
    remedy = "--loss-scale" if config.loss_scale and result.losses_finite else "--lr"
    advice = f"Lower {remedy}, or skip such steps with --no-check-for-nan-in-loss-and-grad"
    if result.spike or (scale and scale.value > config.min_loss_scale) or config.no_check_for_nan_in_loss_and_grad:
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row <= config.max_consecutive_skipped_steps:
            return
        advice = f"That is more in a row than --max-consecutive-skipped-steps {config.max_consecutive_skipped_steps}"
    if result.spike:
        raise UserError(f"step {progress.iteration + 1} is a spike: {result.spike}. {advice}")
    what = "gradient" if result.losses_finite else "loss"
    where = f"at iteration {progress.iteration + 1}"
    if scale:
        where += f", at a loss scale of {scale.value:g}"
    raise UserError(f"the {what} is not finite {where}: {result.fault}. No weight was changed. {advice}")


# --skip-grad-norm-spikes. The running mean is part of the run's progress, so a resumed run skips the same steps.

WINDOW = 20  # steps that the mean remembers, and that pass before any is judged


def describe_spike(norm: float, progress: TrainState, factor: float | None) -> str | None:
    mean = progress.mean_grad_norm
    if factor and progress.grad_norms_seen >= WINDOW and norm > factor * mean > 0:
        return f"its gradient norm, {norm:.4g}, is {norm / mean:.1f} times the recent mean"
    return None


def note_norm(norm: float, progress: TrainState, factor: float) -> None:
    """A spike counts as the limit that it broke: one hardly moves the mean, and a lasting rise is accepted in time."""
    if describe_spike(norm, progress, factor):
        norm = factor * progress.mean_grad_norm
    progress.grad_norms_seen += 1
    progress.mean_grad_norm += (norm - progress.mean_grad_norm) / min(progress.grad_norms_seen, WINDOW)


# One training step, and evaluation.

OwnRequests = Callable[[], Collection[ControlRequest]]


class Trainer:
    """One rank's share of a model, with its optimizer and the run's progress."""

    def __init__(self, config: Config, mpu: MPU, kernels: Kernels, model: Model, objective: Objective) -> None:
        self.config, self.mpu, self.model, self.objective = config, mpu, model, objective
        self.modifications = modifications(model, objective)
        self.units = [*model.units, objective]
        self.stages, ranks = make_stages(config, self.units), config.pipeline_shape.stage_ranks
        self.store = ParameterStore(
            self.stages,
            mpu,
            kernels.dtype,
            config.parallel,
            ranks,
            kernels.gemm,
            functools.partial(param_group, config.optimizer),
        )
        self.optimizer = Optimizer(self.store, kernels)
        self.scheduler = LRScheduler.of(config)
        dynamic_scale = config.compute.fp16 and config.optimizer.loss_scale is None
        self.progress = TrainState(loss_scale=LossScale.initial(config.optimizer) if dynamic_scale else None)

        own_stages = {
            number: Stage(units, self.store, config.compute)
            for number, units in enumerate(self.stages)
            if ranks[number] == mpu.pp.index
        }
        tokens = config.run.micro_batch_size * config.data.seq_length // mpu.cp.size
        message_shape = ActivationSharding(mpu).local_shape(model.hidden_shape or (tokens, config.model.hidden_size))
        self._executor = Executor(own_stages, len(ranks), self.store.param_gatherer, mpu, message_shape, kernels.dtype)
        self._program = functools.cache(self._lower)
        self._executor.connect(self._program(1, True))
        self._tallies: dict[Unit, Tensor] = {}  # of the latest step, summed over its microbatches and ranks
        self._loss_names = list(dict.fromkeys(unit.loss_name for unit in self.units if unit.loss_name))
        self._needs_rehearsal = mpu.pp.size > 1 and not config.compute.no_compile  # alike on all ranks

    @property
    def loss_scale(self) -> float:
        dynamic = self.progress.loss_scale
        return dynamic.value if dynamic else self.config.optimizer.loss_scale or 1.0

    def initialize_weights(self) -> None:
        for piece in self.store.local_shards("weight"):
            init_shard(piece, self.config.run.seed)
        self.store.copy_main_to_model()

    def step(self, microbatches: Sequence[Microbatch], own_requests: OwnRequests = tuple) -> StepResult:
        result = self.compute_gradients(microbatches, own_requests)
        self.update(result)
        return result

    def compute_gradients(self, microbatches: Sequence[Microbatch], own_requests: OwnRequests = tuple) -> StepResult:
        self.store.grad_reducer.zero_grad()
        _, own_losses, outcomes = self._run(microbatches, training=True)
        self.store.grad_reducer.finalize_grads()

        count_zeros, own_squares = self.config.logging.log_num_zeros_in_grad, self.optimizer.local_grad_squares()
        own_zeros = self.optimizer.local_grad_zeros() if count_zeros else torch.zeros_like(own_squares)
        own, tallies = torch.stack([own_squares, own_zeros, *own_losses]), self._own_tallies(outcomes, own_squares)
        pending = own_requests()
        votes = [
            own.new_full((1,), request in pending) for request in ControlRequest
        ]  # a copy from the host would block
        sizes = [len(own), len(votes), *map(len, tallies.values())]
        totals = self.mpu.world.all_reduce(torch.cat([own, *votes, *tallies.values()])).wait()
        self._tallies = dict(zip(tallies, totals.split(sizes)[2:], strict=True))
        values = iter(totals.tolist())  # the step's one read
        (squares, zeros, *losses), voted, *tallied = (list(itertools.islice(values, size)) for size in sizes)
        terms = len(microbatches) * self.mpu.intra_stage.size
        figures = [unit.figures(tally, terms) for unit, tally in zip(tallies, tallied, strict=True)]
        finite, norm = all(map(math.isfinite, [squares, *losses])), math.sqrt(squares) / self.loss_scale
        probes = [probe for stage in self._executor.stages.values() for probe in stage.probes]
        return StepResult(
            samples=len(microbatches) * self.config.run.micro_batch_size * self.mpu.dp.size,
            losses=dict(zip(self._loss_names, losses, strict=True)),
            figures=_means(figures),
            grad_norm=norm,
            grad_zeros=zeros if count_zeros else None,
            fault=None if finite else locate_non_finite(probes, self.units, self.store, self.mpu.world),
            spike=describe_spike(norm, self.progress, self.config.run.skip_grad_norm_spikes) if finite else None,
            requests=frozenset(itertools.compress(ControlRequest, voted)),
        )

    def update(self, result: StepResult) -> None:
        """Apply the gradients, or skip the step if they are not finite or are a spike."""
        progress, config, batch = self.progress, self.config.optimizer, result.samples
        if not result.skipped:
            progress.updates += 1
            progress.skipped_in_a_row = 0
            rates = self.scheduler.at(progress.scheduled_samples)
            with self.mpu.timer.range("optimizer"):
                self.optimizer.step(
                    progress.updates, rates, clip_coefficient(result.grad_norm, config.clip_grad) / self.loss_scale
                )
            for unit in filter(self._tallies.__contains__, self.store.units):
                unit.adjust(self._tallies[unit])
            progress.scheduled_samples += batch
        else:
            note_skip(result, progress, config)
        if result.finite and (factor := self.config.run.skip_grad_norm_spikes):
            note_norm(result.grad_norm, progress, factor)
        if scale := progress.loss_scale:
            progress.loss_scale = scale.after_good_step(config) if result.finite else scale.after_overflow(config)
        progress.iteration += 1
        progress.consumed_train_samples += batch

    def evaluate(self, batches: Iterable[Sequence[Microbatch]]) -> dict[str, float]:
        """Mean losses, in which each batch weighs as much as it has counted tokens."""
        runs = (self._run(microbatches, training=False) for microbatches in batches)
        totals = torch.stack([torch.stack([count, *(loss * count for loss in losses)]) for count, losses, _ in runs])
        count, *sums = self.mpu.world.all_reduce(totals.sum(0)).wait().tolist()
        count = count / self.mpu.world.size or 1
        return {name: total / count for name, total in zip(self._loss_names, sums, strict=True)}

    def weight_norm(self) -> float:
        return math.sqrt(self.mpu.world.all_reduce(self.optimizer.local_weight_squares()).wait().item())

    def check_weights(self) -> None:
        self.store.check_replicas(self.progress.iteration)

    def save(self, saver: CheckpointSaver, data_record: dict[str, Any] | None) -> None:
        saver.start(
            self.progress,
            optimizer_states=self.store.optimizer_states,
            schedule=asdict(self.scheduler),
            modifications=self.modifications,
            data=data_record,
        )

    def _run(self, microbatches: Sequence[Microbatch], *, training: bool) -> tuple[Tensor, list[Tensor], list[Outcome]]:
        """Return the global batch's counted tokens, this rank's share of each named loss, and what its units gave."""
        count = self.mpu.dp.all_reduce(torch.stack([_count(batch.tensors) for batch in microbatches]).sum()).wait()
        mean_count = torch.where(count > 0, count, 1) / (len(microbatches) * self.mpu.data.size * self.mpu.cp.size)
        loss_count = len(microbatches) * self.mpu.intra_stage.size  # the objective is the mean of this many losses

        def context(number: int) -> Context:
            return Context(
                batch=microbatches[number].tensors,
                inputs=self.model.prepare(microbatches[number], training),
                mean_count=mean_count,
                loss_gradient=self.loss_scale / loss_count,
                sink=self.store.grad_reducer if training else None,
            )

        if training and self._needs_rehearsal:
            # Stages would otherwise compile one after another, and a deep pipeline would outlast the timeout.
            self._needs_rehearsal = False
            self._executor.rehearse(context(0))
            self.store.grad_reducer.finalize_grads()
            self.store.grad_reducer.zero_grad()
        outcomes = self._executor.run(self._program(len(microbatches), training), context)
        by_name = (
            [x for unit, x, _ in outcomes if unit.loss_name == name and x is not None] for name in self._loss_names
        )
        return count, [torch.stack([torch.zeros_like(count), *own]).sum() / loss_count for own in by_name], outcomes

    def _own_tallies(self, outcomes: Sequence[Outcome], like: Tensor) -> dict[Unit, Tensor]:
        """Of every unit of the model that keeps one: zeros for those of other stages."""
        tallies = {unit: [like.new_zeros(unit.tally_size)] for unit in self.units if unit.tally_size}
        for unit, _, tally in outcomes:
            if tally is not None:
                tallies[unit].append(tally)
        return {unit: torch.stack(own).sum(0) for unit, own in tallies.items()}

    def _lower(self, microbatches: int, training: bool) -> Program:
        schedule = training_schedule if training else forward_schedule
        return add_communication(schedule(self.config.pipeline_shape, microbatches))[self.mpu.pp.index]


def _means(figures: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in figures for name in each)
    return {name: statistics.fmean(each[name] for each in figures if name in each) for name in names}


def _count(batch: Mapping[str, Tensor]) -> Tensor:
    """Counted tokens or, in a batch with no loss mask, samples."""
    if "loss_mask" in batch:
        return batch["loss_mask"].sum(dtype=torch.float64)
    first = next(iter(batch.values()))
    return first.new_full((), len(first), dtype=torch.float64)

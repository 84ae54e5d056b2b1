"""One training step, and evaluation. Start reading at `Trainer.train_step`."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.cluster.signals import POLLED_REQUESTS, ControlRequest
from megalite.config.job import Config
from megalite.core.comm import Group
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.optimizer.lr_scheduler import LRScheduler, Rates
from megalite.core.optimizer.optimizer import Optimizer, clip_coefficient
from megalite.core.optimizer.param_groups import ScriptRuleOf, param_groups
from megalite.core.pipeline.executor import MessageType, PipelineExecutor
from megalite.core.pipeline.partition import make_stages
from megalite.core.pipeline.program import Program, add_communication
from megalite.core.pipeline.schedules import forward_schedule, training_schedule
from megalite.core.pipeline.stage import Stage
from megalite.core.rng import init_shard
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.train_state import LossScale, TrainState
from megalite.core.units import (
    Context,
    Measurements,
    Microbatch,
    Model,
    Objective,
    StatsModule,
    TokenCounter,
    Unit,
    loss_names,
    token_counters_of,
)
from megalite.core.zero.store import ParameterStore
from megalite.model.setup import residual_dtype
from megalite.training.bad_steps import count_skipped_step, describe_spike, locate_non_finite, track_grad_norm
from megalite.training.diagnostics import StepDiagnostics, StepProbe

LoadBatch = Callable[[int], Sequence[Microbatch]]  # this rank's part of the global batch after so many samples
PollRequests = Callable[[], Collection[ControlRequest]]  # this rank's requests to save or to stop


def _no_requests() -> Collection[ControlRequest]:
    return ()


class LocalResult(NamedTuple):
    """This rank's share of what a global batch gave. All of it is on the device, in fp64."""

    microbatches: int
    token_count: Tensor  # of the whole global batch
    losses: dict[str, Tensor]
    stats: dict[StatsModule, Tensor]  # zeros for the modules of other stages
    measurements: Measurements | None


class LossSums(NamedTuple):
    """An evaluation's counted tokens, and each of its losses summed over them."""

    tokens: float
    sums: Mapping[str, float]

    @property
    def means(self) -> dict[str, float]:
        return {name: total / (self.tokens or 1) for name, total in self.sums.items()}

    @classmethod
    def total(cls, parts: Sequence["LossSums"]) -> "LossSums":
        sums = {name: sum(part.sums[name] for part in parts) for name in parts[0].sums}
        return cls(sum(part.tokens for part in parts), sums)


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The same on every rank."""

    samples: int
    losses: dict[str, float]
    metrics: dict[str, float]  # from the modules' statistics, each the mean over the modules that give it
    grad_norm: float  # unscaled, before clipping
    grad_zeros: float | None
    has_tokens: bool = True  # False if the loss mask left none, as in a batch of long prompts
    non_finite: str | None  # where a value that is not finite first appeared
    spike: str | None = None  # how the gradient norm stands out
    requests: frozenset[ControlRequest] = frozenset()  # those that any rank had
    stats: Mapping[StatsModule, Tensor] = field(default_factory=dict)
    metrics_by_module: Mapping[StatsModule, Mapping[str, float]] = field(default_factory=dict)
    diagnostics: StepDiagnostics | None = None  # of a spike, and on --log-layer-stats-interval

    @property
    def logged(self) -> dict[str, float]:
        return self.losses | self.metrics

    @property
    def losses_finite(self) -> bool:
        return all(map(math.isfinite, self.losses.values()))

    @property
    def finite(self) -> bool:
        return self.non_finite is None

    @property
    def skipped(self) -> bool:
        return bool(self.non_finite or self.spike)


class Trainer:
    """One rank's part of a model, with its optimizer and the run's progress."""

    def __init__(
        self,
        config: Config,
        mpu: MPU,
        kernels: Kernels,
        model: Model,
        objective: Objective,
        scheduler: LRScheduler,
        script_rule_of: ScriptRuleOf | None = None,
    ) -> None:
        self.config = config
        self.mpu = mpu
        self.model = model
        self.objective = objective
        self.scheduler = scheduler
        self.units = [*model.units, objective]
        self.stages = make_stages(config, self.units)
        stage_ranks = config.pipeline_shape.stage_ranks
        group_of = param_groups(config, script_rule_of)
        self.store = ParameterStore(
            self.stages, mpu, kernels.dtype, config.parallel, stage_ranks, kernels.gemm, group_of
        )
        self.optimizer = Optimizer(self.store, kernels, mpu)
        self._kernels = kernels
        dynamic_scale = config.compute.fp16 and config.optimizer.loss_scale is None
        self.progress = TrainState(loss_scale=LossScale.initial(config.optimizer) if dynamic_scale else None)

        delay_wgrad = config.pipeline_shape.splits_backward
        frozen_prefix = len(self.store.frozen_prefix())
        local_stages = {}
        for number, units in enumerate(self.stages):
            if stage_ranks[number] == mpu.pp.index:
                forward_only = max(frozen_prefix - sum(map(len, self.stages[:number])), 0)
                stage = Stage(units, self.store, config.compute, delay_wgrad=delay_wgrad, forward_only=forward_only)
                local_stages[number] = stage
        self._executor = PipelineExecutor(
            local_stages, len(self.stages), self.store.param_gatherer, mpu, self._message_types()
        )
        self._program = functools.cache(self._build_program)
        self._executor.warm_up_p2p(self._program(microbatches=1, training=True))
        self._stats_modules = _stats_modules(self.units)
        self._updated_stats_modules = [
            module for module in _stats_modules(self.store.units) if not self.store.has_frozen_statistic(module)
        ]
        self._loss_names = list(dict.fromkeys(name for unit in self.units for name in loss_names(unit)))
        self._needs_compile_warm_up = mpu.pp.size > 1 and not config.compute.no_compile

    def train_step(self, load_batch: LoadBatch, poll_requests: PollRequests = _no_requests) -> StepResult:
        with self.mpu.timer.range("data"):
            microbatches = load_batch(self.progress.consumed_train_samples)
        local_result = self.forward_backward(microbatches)
        result = self.reduce(local_result, poll_requests)
        if result.finite and (result.spike or self._logs_layer_stats):
            return self._update_and_diagnose(result, local_result)
        self.clip_and_update(result)
        return result

    def forward_backward(self, microbatches: Sequence[Microbatch]) -> LocalResult:
        """Run the pipeline schedule, which accumulates gradients and may start to reduce them."""
        self.store.grad_reducer.zero_grad()
        return self._run_pipeline(microbatches, training=True)

    def reduce(self, local: LocalResult, poll_requests: PollRequests = _no_requests) -> StepResult:
        self.store.grad_reducer.finalize_grads()
        return self._summarize_step(local, poll_requests)

    def clip_and_update(self, result: StepResult) -> None:
        """Make the optimizer step, or skip it if the gradients are not finite or are a spike."""
        progress = self.progress
        config = self.config.optimizer
        if result.skipped:
            count_skipped_step(result, progress, config)
        else:
            grad_scale = clip_coefficient(result.grad_norm, config.clip_grad) / self.loss_scale
            with self.mpu.timer.range("optimizer"):
                self.optimizer.step(progress.updates + 1, self.rates, grad_scale)
            for module in self._updated_stats_modules:
                module.update_from_stats(result.stats[module])
            progress.updates += 1
            progress.scheduled_samples += result.samples
            progress.skipped_in_a_row = 0
        self._advance_progress(result)

    def _update_and_diagnose(self, result: StepResult, local: LocalResult) -> StepResult:
        assert local.measurements is not None
        first = self.progress.consumed_train_samples
        probe = StepProbe(self.units, self.store, self.mpu, self.loss_scale, updates=not result.skipped)
        self.clip_and_update(result)
        return replace(result, diagnostics=probe.finish(local.measurements, range(first, first + result.samples)))

    @property
    def _logs_layer_stats(self) -> bool:
        """Whether the step that is under way does."""
        interval = self.config.logging.log_layer_stats_interval
        return bool(interval and (self.progress.iteration + 1) % interval == 0)

    def _summarize_step(self, local: LocalResult, poll_requests: PollRequests) -> StepResult:
        """Sum the gradient norm, the losses, the requests and the statistics, with one all-reduce and one host sync."""
        grad_squares = self.optimizer.local_grad_squares()
        counts_zeros = self.config.logging.log_num_zeros_in_grad
        grad_zeros = self.optimizer.local_grad_zeros() if counts_zeros else torch.zeros_like(grad_squares)
        pending = poll_requests()
        # Filled on the device, because a copy from the host would block.
        requests = {request: grad_squares.new_full((1,), request in pending) for request in POLLED_REQUESTS}
        norms = {"squares": grad_squares[None], "zeros": grad_zeros[None], "tokens": local.token_count[None]}
        local_losses = {("loss", name): loss[None] for name, loss in local.losses.items()}
        on_device, totals = _all_reduce_dict(self.mpu.world, {**norms, **local_losses, **requests, **local.stats})

        losses = {name: totals["loss", name][0] for name in local.losses}
        grad_norm = math.sqrt(totals["squares"][0]) / self.loss_scale
        non_finite = None
        spike = None
        if all(map(math.isfinite, [grad_norm, *losses.values()])):
            spike = describe_spike(grad_norm, self.progress, self.config.run.skip_grad_norm_spikes)
        else:
            probes = [probe for stage in self._executor.stages.values() for probe in stage.nan_probes]
            non_finite = locate_non_finite(probes, self.units, self.store, self.mpu.world)
        stats_count = local.microbatches * self.mpu.intra_stage.size
        metrics_by_module = {module: module.stats_to_metrics(totals[module], stats_count) for module in local.stats}
        return StepResult(
            samples=local.microbatches * self.config.run.micro_batch_size * self.mpu.dp.size,
            losses=losses,
            metrics=_mean_by_name(metrics_by_module.values()),
            metrics_by_module=metrics_by_module,
            grad_norm=grad_norm,
            grad_zeros=totals["zeros"][0] if counts_zeros else None,
            has_tokens=totals["tokens"][0] > 0,
            non_finite=non_finite,
            spike=spike,
            requests=frozenset(request for request in POLLED_REQUESTS if totals[request][0]),
            stats={module: on_device[module] for module in local.stats},
        )

    def _advance_progress(self, result: StepResult) -> None:
        """Move the loss scale, the iteration and the data position, whether or not the step was skipped."""
        progress = self.progress
        config = self.config.optimizer
        if result.finite and result.has_tokens and self.config.run.skip_grad_norm_spikes:
            track_grad_norm(result.grad_norm, progress, self.config.run.skip_grad_norm_spikes)
        if progress.loss_scale and result.finite:
            progress.loss_scale = progress.loss_scale.after_good_step(config)
        elif progress.loss_scale:
            progress.loss_scale = progress.loss_scale.after_overflow(config)
        progress.advance(result.samples, self.config.data.seq_length)

    def evaluate(self, batches: Iterable[Sequence[Microbatch]]) -> LossSums:
        """Each batch weighs as much as it has counted tokens."""
        rows = []
        for microbatches in batches:
            local = self._run_pipeline(microbatches, training=False)
            rows.append(torch.stack([local.token_count, *(loss * local.token_count for loss in local.losses.values())]))
        count, *sums = self.mpu.world.all_reduce(torch.stack(rows).sum(0)).wait().tolist()
        tokens = count / self.mpu.world.size  # every rank had the whole count
        return LossSums(tokens, dict(zip(self._loss_names, sums, strict=True)))

    @property
    def rates(self) -> Rates:
        """Those of the next update."""
        return self.scheduler.at(self.progress.scheduled_samples, self.progress.iteration)

    @property
    def loss_scale(self) -> float:
        if self.progress.loss_scale:
            return self.progress.loss_scale.value
        return self.config.optimizer.loss_scale or 1.0

    def initialize_weights(self) -> None:
        for shard in self.store.local_shards("weight"):
            init_shard(shard, self.config.run.seed)
        self.store.copy_main_to_model()

    def unused_parameters(self) -> list[str]:
        """Return the names of this rank's parameters that their unit did not use in its first forward pass."""
        return self.store.trained_names(
            [x for stage in self._executor.stages.values() for x in stage.unused_parameters]
        )

    def weight_norm(self) -> float:
        return math.sqrt(self.mpu.world.all_reduce(self.optimizer.local_weight_squares()).wait().item())

    def _run_pipeline(self, microbatches: Sequence[Microbatch], *, training: bool) -> LocalResult:
        mpu = self.mpu

        # Tokens are counted first, because the output head computes its gradients in the forward pass.
        def count(counter: TokenCounter) -> Tensor:
            local_count = torch.stack([counter(microbatch.tensors) for microbatch in microbatches]).sum()
            return mpu.dp.all_reduce(local_count).wait()

        token_count = count(_counted_tokens)
        # The objective is the mean of `loss_count` losses, one for each microbatch and rank. The next-token loss is a
        # sum over `mean_count`, so that mean is the global batch's token mean. TP ranks return the same loss, and so
        # count in the first number but not in the second.
        loss_count = len(microbatches) * mpu.intra_stage.size
        distinct_losses = len(microbatches) * mpu.data.size * mpu.cp.size
        mean_count = _nonzero(token_count) / distinct_losses
        counters = token_counters_of(self.objective) if training else []
        mean_counts = {counter: _nonzero(count(counter)) / distinct_losses for counter in counters}
        measurements = None
        if training and (self._logs_layer_stats or self.config.run.skip_grad_norm_spikes):
            measurements = Measurements(activations=[] if self._logs_layer_stats else None)

        def make_context(index: int) -> Context:
            return Context(
                batch=microbatches[index].tensors,
                training=training,
                first_sample=microbatches[index].first_sample,
                inputs=self.model.prepare(microbatches[index], training),
                mean_count=mean_count,
                mean_counts=mean_counts,
                loss_gradient=self.loss_scale / loss_count,
                sink=self.store.grad_reducer if training else None,
                measurements=measurements,
            )

        self._kernels.forget_weight_scales()
        if training and self._needs_compile_warm_up:
            self._warm_up_compile(replace(make_context(0), measurements=None))
        results = self._executor.run(self._program(microbatches=len(microbatches), training=training), make_context)

        losses = {}
        for name in self._loss_names:
            terms = [result.losses[name] for result in results if name in result.losses]
            losses[name] = torch.stack([torch.zeros_like(token_count), *terms]).sum() / loss_count
        stats = {}
        if training:
            by_module = {module: [token_count.new_zeros(module.stats_size)] for module in self._stats_modules}
            for result in results:
                for aux in result.aux_outputs:
                    by_module[aux.module].append(aux.stats)
            stats = {module: torch.stack(terms).sum(0) for module, terms in by_module.items()}
        return LocalResult(len(microbatches), token_count, losses, stats, measurements)

    def _warm_up_compile(self, context: Context) -> None:
        """Compile all stages at once. One after another, a deep pipeline would outlast the timeout."""
        self._needs_compile_warm_up = False
        self._executor.warm_up_compile(context)
        self.store.grad_reducer.finalize_grads()
        self.store.grad_reducer.zero_grad()

    def _build_program(self, microbatches: int, training: bool) -> Program:
        schedule = training_schedule if training else forward_schedule
        return add_communication(schedule(self.config.pipeline_shape, microbatches))[self.mpu.pp.index]

    def _message_types(self) -> list[MessageType]:
        model = self.config.model
        tokens = self.config.run.micro_batch_size * self.config.data.seq_length // self.mpu.cp.size
        declared: Any = self.model.hidden_shape or (tokens, model.hidden_size)
        full_shapes = declared if isinstance(declared[0], Sequence) else [declared]
        shapes = [ActivationSharding(self.mpu).local_shape(shape) for shape in full_shapes]
        dtype = self._kernels.dtype
        residual = [(residual_dtype(model, dtype), shape) for shape in shapes]
        types: list[MessageType] = [residual for _ in self.stages[1:]]
        if types and self.config.pipeline.mtp_before_last_stage:  # the normalized outputs of the trunk and each depth
            types[-1] = [(dtype, shapes[0])] * (1 + model.mtp_num_layers)
        return types


def _stats_modules(units: Sequence[Unit]) -> list[StatsModule]:
    modules = dict.fromkeys(module for unit in units for module in unit.modules())
    return [module for module in modules if isinstance(module, StatsModule)]


def _all_reduce_dict(
    group: Group, vectors: Mapping[Any, Tensor]
) -> tuple[dict[Hashable, Tensor], dict[Hashable, list[float]]]:
    """Sum vectors with one collective and one copy to the host. Return the sums on the device, and on the host."""
    total = group.all_reduce(torch.cat(list(vectors.values()))).wait()
    values = total.tolist()
    on_device = {}
    on_host = {}
    start = 0
    for key, vector in vectors.items():
        on_device[key] = total[start : start + len(vector)]
        on_host[key] = values[start : start + len(vector)]
        start += len(vector)
    return on_device, on_host


def _mean_by_name(metrics_by_module: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for metrics in metrics_by_module:
        for name, value in metrics.items():
            values[name].append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}


def _nonzero(count: Tensor) -> Tensor:
    return torch.where(count > 0, count, 1)


def _counted_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """In a batch with no loss mask, samples are counted."""
    if "loss_mask" in batch:
        return batch["loss_mask"].sum(dtype=torch.float64)
    first = next(iter(batch.values()))
    return first.new_full((), len(first), dtype=torch.float64)

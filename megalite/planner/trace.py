"""Finds what each unit and each bucket costs, by running the trainer's own `Stage` and `Bucket` on meta tensors."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from megalite.config.job import Config
from megalite.config.layer_spec import LayerSpec, MoESpec
from megalite.config.parallel import ComputeConfig, ParallelConfig
from megalite.config.param_patterns import ParamSettings
from megalite.core.kernels.fp8 import Fp8Gemm
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU
from megalite.core.optimizer.param_groups import ParamGroupOf
from megalite.core.pipeline.schedules import ActionType, B, F, W
from megalite.core.pipeline.stage import Stage
from megalite.core.sharding import ParamSpec
from megalite.core.tensor_parallel.linear import parallel_linears
from megalite.core.units import Context, Hidden, Unit, tensors_of, token_counters_of, unit_params, unit_specs
from megalite.core.zero.buckets import Bucket, BucketPolicy
from megalite.core.zero.store import BucketInfo, ParameterStore, bucket_contents, choose_policies, main_grad_dtype
from megalite.model.gpt import NextTokenLoss, build_gpt
from megalite.model.setup import ModelSetup
from megalite.planner.hardware import HOST_MEMORY_RATE, CommCost
from megalite.planner.matrix_update import MatrixUpdateCost
from megalite.planner.meter import (
    META,
    Meter,
    MeteredKernels,
    MeteredMPU,
    MeteredSDPA,
    Usage,
    bytes_of,
)


@dataclass(frozen=True, eq=False)
class UnitTrace:
    """What a unit takes for one microbatch. One that was not run has only its parameters."""

    unit: Unit
    specs: Sequence[ParamSpec]
    actions: Mapping[ActionType, Usage] = field(default_factory=lambda: dict.fromkeys(ActionType, Usage()))
    saved_bytes: int = 0  # from F until B, with its output and without its input
    wgrad_bytes: int = 0  # from B until W
    # `actions` of a layer that follows another in its stage. It takes over a residual add, and leaves a wgrad.
    chained_actions: Mapping[ActionType, Usage] | None = None

    def usages(self, *, chained: bool) -> Mapping[ActionType, Usage]:
        return self.chained_actions if chained and self.chained_actions else self.actions


@dataclass(frozen=True, eq=False)
class ModelTrace:
    units: Sequence[UnitTrace]  # in the model's order; layers with equal specs are one object
    hidden_bytes: int = 0  # of the hidden state, which is what stages send
    batch_bytes: int = 0  # of a microbatch's tokens, labels and masks
    context_bytes: int = 0  # of what a stage derives from those for all of its units, such as an attention mask

    @classmethod
    def of_parameters(cls, units: Sequence[Unit]) -> "ModelTrace":
        return cls([UnitTrace(unit, specs) for unit, specs in unit_specs(unit_params(units)).items()])

    @functools.cached_property
    def shared_params(self) -> dict[ParamSpec, int]:
        """The parameters that several units use, such as a tied embedding, with the number of those units."""
        users = Counter(spec for unit in set(self.units) for spec in unit.specs)
        return {spec: count for spec, count in users.items() if count > 1}

    @functools.cached_property
    def unit_seconds(self) -> list[list[float]]:
        """Each unit's least time, for each of F, B and W."""
        usages = [unit.usages(chained=True) for unit in self.units]
        return [[usage[each].seconds + usage[each].stall_seconds for usage in usages] for each in ActionType]

    @functools.cached_property
    def unit_host_seconds(self) -> list[float]:
        return [sum(usage.host_seconds for usage in unit.usages(chained=True).values()) for unit in self.units]


class _LayerKind(NamedTuple):
    spec: LayerSpec
    fp8: bool
    params: tuple[ParamSettings, ...]  # of its parameters, where flags choose some by name


def trace_gpt(config: Config, mpu: MeteredMPU, kernels: MeteredKernels, vocab_size: int) -> ModelTrace:
    """Run the GPT of the flags, with one block for each distinct layer spec, in FP8 and not."""
    meter = mpu.meter
    layer_specs = config.model.layer_specs
    fp8_layers = config.compute.fp8_layers(len(layer_specs)) if kernels.fp8_gemm else ()
    with meter:
        setup = ModelSetup(config.model, config.compute, mpu, vocab_size=vocab_size, seq_length=config.data.seq_length)
        setup.kernels = kernels
        settings = _layer_settings(config, setup)
        kinds = [_LayerKind(spec, number in fp8_layers, settings[number]) for number, spec in enumerate(layer_specs)]
        first_layer_of = {kind: kinds.index(kind) for kind in kinds}
        gpt = build_gpt(setup, first_layer_of.values())
        objective = NextTokenLoss(setup, gpt)
        units = [*gpt.units, objective]
        specs_of = unit_specs(unit_params(units))
        store = ParameterStore([units], mpu, kernels.dtype, ParallelConfig(), gemm=kernels.gemm)
        store.grad_reducer.zero_grad()
        batch = _meta_batch(config)
        count = torch.ones((), dtype=torch.float64, device=META)
        counts = dict.fromkeys(token_counters_of(objective), count)
        context = Context(batch=batch, training=True, mean_count=count, mean_counts=counts, sink=store.grad_reducer)

        kind_of = dict(zip([unit for unit in units if unit.is_layer], first_layer_of, strict=True))
        for block, kind in kind_of.items():
            if kind.fp8:
                _use_fp8(block, kernels)

        traces = []
        hidden: Hidden = None
        hidden_bytes = context_bytes = 0
        for unit in units:
            live_before = meter.live_bytes
            meter.replayed = unit.can_replay() and not config.compute.no_block_replay
            with nullcontext() if kernels.flash_attn else MeteredSDPA(meter):
                actions, hidden, live_after_backward = _run_stage([unit], hidden, store, context, meter, config)
                cached_bytes = meter.live_bytes - live_before  # what outlives the actions is in the context
                wgrad_bytes = live_after_backward - meter.live_bytes
                chained = None
                if unit.is_layer:
                    if isinstance(kind_of[unit].spec.feed_forward, MoESpec):
                        _add_sync_stalls(actions, recomputed="moe" in config.compute.recomputed_modules)
                    pair, _, _ = _run_stage([unit, unit], hidden, store, context, meter, config)
                    chained = {each: _added_by_second(actions[each], pair[each]) for each in ActionType}
            saved_bytes = actions[F].net_bytes - cached_bytes
            traces.append(UnitTrace(unit, specs_of[unit], actions, saved_bytes, wgrad_bytes, chained))
            hidden_bytes = hidden_bytes or bytes_of(hidden)
            context_bytes += cached_bytes

    block_of = {kind_of[trace.unit]: trace for trace in traces if trace.unit.is_layer}
    embedding, *after_blocks = (trace for trace in traces if not trace.unit.is_layer)
    in_order = [embedding, *(block_of[kind] for kind in kinds), *after_blocks]
    return ModelTrace(in_order, hidden_bytes, bytes_of(list(batch.values())), context_bytes)


def _layer_settings(config: Config, setup: ModelSetup) -> list[tuple[ParamSettings, ...]]:
    if not any(config.params.patterns().values()):
        return [()] * config.model.num_layers
    specs_of = unit_specs(unit_params(build_gpt(setup).units))
    layers = [specs for unit, specs in specs_of.items() if unit.is_layer]
    return [tuple(config.params.settings(spec.name) for spec in specs) for specs in layers]


def _use_fp8(block: Unit, kernels: MeteredKernels) -> None:
    gemm = kernels.fp8_gemm
    assert gemm is not None
    for linear in parallel_linears(block):
        linear.use_gemm(gemm)
        if isinstance(gemm, Fp8Gemm):  # only a step's first microbatch computes a weight's scale
            gemm.weight_scales[linear.weight] = torch.empty((), device=META)


def _run_stage(
    units: list[Unit], like_input: Hidden, store: ParameterStore, context: Context, meter: Meter, config: Config
) -> tuple[dict[ActionType, Usage], Hidden, int]:
    """Return the usage of F, B and W, unmetered tensors like the output, and the bytes alive between B and W."""
    delay_wgrad = config.pipeline_shape.splits_backward
    stage = Stage(units, store, ComputeConfig(no_block_replay=True), delay_wgrad=delay_wgrad)
    stage.begin(training=True)
    store.param_gatherer.begin(2 * units)
    with meter.recording():
        unit_input = _empty_like(like_input)
    with meter.measure() as forward:
        for _ in units:
            meter.charge_host("unit")
        output = stage.forward(0, unit_input, context)[0]
    like_output = _empty_like(output)
    with meter.recording():
        output_grad = _empty_like(output)
    del output
    with meter.measure() as backward:
        for _ in units:
            meter.charge_host("unit")
        stage.backward(0, tensors_of(output_grad), last_microbatch=False)
    del unit_input, output_grad
    live_after_backward = meter.live_bytes
    with meter.measure() as wgrad:
        if delay_wgrad:
            stage.wgrad(0, last_microbatch=False)
    stage.nan_probes.clear()
    return {F: forward, B: backward, W: wgrad}, like_output, live_after_backward


def _added_by_second(single: Usage, pair: Usage) -> Usage:
    return replace(single, seconds=pair.seconds - single.seconds, host_seconds=pair.host_seconds - single.host_seconds)


def _add_sync_stalls(actions: Mapping[ActionType, Usage], *, recomputed: bool) -> None:
    """Before an MoE layer sends its tokens, the host waits for their counts, and so loses its lead over the GPU.

    The GPU then idles for as long as the host falls behind at most, until the same point of the next layer.
    """
    forward = actions[F]
    sync = max((forward.dispatch or 0) - 1, 0)
    next_layer = [lag + forward.host_seconds - forward.seconds for lag in forward.lags[: sync + 1]]
    forward.stall_seconds = max(*forward.lags[sync:], *next_layer) - forward.lags[sync]
    for usage in (actions[B], actions[W]):  # these have no sync, but start with no lead
        usage.stall_seconds = max(usage.host_seconds - usage.seconds, 0)
    if recomputed:
        actions[B].stall_seconds = max(actions[B].stall_seconds, forward.stall_seconds)


def _empty_like(hidden: Any) -> Any:
    if isinstance(hidden, tuple):
        return tuple(map(torch.empty_like, hidden))
    return None if hidden is None else torch.empty_like(hidden)


def _meta_batch(config: Config) -> dict[str, Tensor]:
    samples = config.run.micro_batch_size
    tokens = torch.empty(samples, config.data.seq_length, dtype=torch.int64, device=META)
    batch = {name: torch.empty_like(tokens) for name in ("tokens", "labels", "position_ids")}
    batch["loss_mask"] = torch.empty_like(tokens, dtype=torch.bool)
    if config.data.masks_documents:
        batch["document_ids"] = torch.empty_like(tokens)
        batch["document_offsets"] = torch.empty(samples + 1, dtype=torch.int32, device=META)
    return batch


class BucketTrace(NamedTuple):
    """A bucket's bytes on one rank, and what its collectives and its update take."""

    weights: int  # these four stay between steps
    gradients: int
    optimizer: int
    host: int
    unsharded_weights: int  # ZeRO-3: each use all-gathers so many. If 0, `all_gather` comes once a step
    unsharded_grads: int  # ZeRO-2 and 3: each microbatch reduces so many. If 0, `reduction` comes once a step
    tied_grads: int  # all-reduced with the other end of the pipeline
    all_gather: CommCost
    reduction: CommCost
    hsdp_all_reduce: CommCost
    accumulate_seconds: float  # to zero the unsharded gradient, and to add its reduced shard
    update_seconds: float


class StageUnit(NamedTuple):
    trace: UnitTrace
    buckets: tuple[BucketTrace, ...]
    recompute_depth: int  # the units from its activation checkpoint up to and with it; 0 if it is not recomputed


@dataclass(frozen=True, eq=False)
class PipelineRank:
    stages: Sequence[tuple[StageUnit, ...]]  # its virtual stages
    buckets: Sequence[BucketTrace]  # each once, though units may share one
    matrix_update: MatrixUpdateCost


class BucketTracer:
    """Builds the buckets of one layout. Each unit's biases and norms count as a bucket, though the store joins them."""

    def __init__(self, config: Config, meter: Meter, param_group_of: ParamGroupOf) -> None:
        self._meter = meter
        self._mpu = MPU(replace(layout_of(config), pp=1), 0, META, detached=True)
        self._param_group_of = param_group_of
        self._param_dtype = getattr(torch, config.compute.precision)
        self._grad_dtype = main_grad_dtype(self._param_dtype, config.parallel)
        self._contents: dict[UnitTrace, list[tuple[list[ParamSpec], BucketInfo]]] = {}
        self._traces: dict[object, BucketTrace] = {}

    def rank_buckets(
        self, units: Sequence[UnitTrace], model: ModelTrace, parallel: ParallelConfig
    ) -> tuple[list[BucketTrace], list[tuple[BucketTrace, ...]]]:
        """Return the buckets of a PP rank that holds `units`, and those of each unit."""
        shared = model.shared_params
        local_users = Counter(spec for unit in units for spec in unit.specs if spec in shared)
        contents: dict[object, tuple[list[ParamSpec], BucketInfo]] = {}
        keys_by_unit: list[list[object]] = [[] for _ in units]
        for index, unit in enumerate(units):
            for specs, info in self._contents_of(unit, model):
                key: object = index, specs[0]  # equal layers have the same specs here, and share nothing by that
                if specs[0] in shared:
                    key = specs[0]
                    info = info._replace(tied=local_users[specs[0]] < shared[specs[0]])
                contents[key] = specs, info
                keys_by_unit[index].append(key)

        policies = choose_policies([info for _, info in contents.values()], parallel)
        buckets = {}
        for (key, (specs, info)), policy in zip(contents.items(), policies, strict=True):
            cache_key = specs[0].name, policy, info.tied
            if cache_key not in self._traces:
                self._traces[cache_key] = self._trace(specs, policy, tied=info.tied)
            buckets[key] = self._traces[cache_key]
        return list(buckets.values()), [tuple(buckets[key] for key in keys) for keys in keys_by_unit]

    def _contents_of(self, unit: UnitTrace, model: ModelTrace) -> list[tuple[list[ParamSpec], BucketInfo]]:
        if unit not in self._contents:
            shared = set(model.shared_params)
            contents = bucket_contents({unit.unit: unit.specs}, shared, self._mpu, self._param_group_of)
            self._contents[unit] = [(specs, BucketInfo.of(specs, self._mpu, tied=False)) for specs in contents]
        return self._contents[unit]

    def _trace(self, specs: list[ParamSpec], policy: BucketPolicy, *, tied: bool) -> BucketTrace:
        cluster = self._meter.cluster
        host = _MetaHost()
        with self._meter, self._meter.measure() as usage:
            bucket = Bucket(
                specs,
                self._mpu,
                param_dtype=self._param_dtype,
                grad_dtype=self._grad_dtype,
                policy=policy,
                param_group=self._param_group_of(specs[0]),
                streams=cast(Any, host),
            )
        params = bucket.params
        grads = bucket.grads
        state_bytes = bytes_of(list(bucket.state.values()))
        optimizer_bytes = state_bytes
        if params.main.dtype == params.full.dtype and not policy.offload_optimizer:
            optimizer_bytes -= params.main.nbytes  # the main weights are the model's
        pinned_bytes = bytes_of([x for x in host.tensors if x is not params.main])
        weight_shard_bytes = len(params.main) * params.full.itemsize
        full_grad_bytes = len(params.full) * grads.shard.itemsize

        shard_ranks = bucket.replicas.ranks[: len(params.full) // len(params.main)]  # HSDP's replicas are outermost
        all_gather = cluster.collective("all-gather", shard_ranks, params.full.nbytes)
        if policy.offload_params:
            all_gather = all_gather._replace(seconds=all_gather.seconds + weight_shard_bytes / cluster.host_rate)
        reduce_scatter = cluster.collective("reduce-scatter", shard_ranks, full_grad_bytes)
        all_reduce = cluster.collective("all-reduce", bucket.shard_replicas.ranks, grads.shard.nbytes)

        # An update reads and writes the state, reads the gradient and writes the weight; the norm and zeroing add two.
        moved = 2 * state_bytes + 3 * grads.shard.nbytes + weight_shard_bytes
        if policy.offload_optimizer:
            update = max(moved * cluster.gpus_per_node / HOST_MEMORY_RATE, grads.shard.nbytes / cluster.host_rate)
        else:
            update = cluster.kernel(moved) + cluster.kernel(grads.resident.nbytes)
        if bucket.param_group.frozen:
            update = full_grad_bytes = 0
            reduce_scatter = all_reduce = CommCost()
            all_gather = all_gather if params.reshard_after_use else CommCost()
        return BucketTrace(
            weights=usage.net_bytes - grads.resident.nbytes - optimizer_bytes - pinned_bytes,
            gradients=grads.resident.nbytes,
            optimizer=0 if policy.offload_optimizer else optimizer_bytes,
            host=pinned_bytes + optimizer_bytes if policy.offload_optimizer else 0,
            unsharded_weights=params.full.nbytes if params.reshard_after_use else 0,
            unsharded_grads=full_grad_bytes if grads.reduce_each_microbatch else 0,
            tied_grads=grads.shard.nbytes if tied else 0,
            all_gather=all_gather,
            reduction=reduce_scatter if len(shard_ranks) > 1 else all_reduce,
            hsdp_all_reduce=all_reduce if len(shard_ranks) > 1 else CommCost(),
            accumulate_seconds=cluster.kernel(full_grad_bytes + 3 * grads.shard.nbytes),
            update_seconds=update,
        )


class _MetaHost:
    """Stands in for `OffloadStreams`, and notes which tensors would be in pinned host memory."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def host_zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        self.tensors.append(torch.empty(size, dtype=dtype, device=META))
        return self.tensors[-1]

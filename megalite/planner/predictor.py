"""Predicts a job's memory and step time from its flags. Whatever several layouts have in common is cached."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from megalite.config.job import Config
from megalite.core.layout import Layout, layout_of
from megalite.core.optimizer.param_groups import ScriptRuleOf, param_groups
from megalite.core.pipeline.partition import make_stages
from megalite.core.pipeline.stage import is_recomputable, recompute_depths
from megalite.core.units import Unit
from megalite.planner.hardware import INTER_NODE, Cluster
from megalite.planner.matrix_update import matrix_update_cost
from megalite.planner.memory import Memory, peak_memory
from megalite.planner.meter import Meter, MeteredKernels, MeteredMPU
from megalite.planner.timing import (
    P2PTraffic,
    RankTime,
    StepTime,
    estimate_step,
    pipeline_seconds,
    simulate_step,
    time_rank,
)
from megalite.planner.trace import BucketTracer, ModelTrace, PipelineRank, StageUnit, UnitTrace, trace_gpt

T = TypeVar("T")

HOST_MARGIN = 1.5  # layouts are ranked as on a host that is this much slower, since hosts differ by that
NETWORK_PENALTY = 0.1  # for a network that is busy throughout the step. It is about the largest error of a step's time


class Prediction:
    """The figures of one layout. Each is computed when it is first asked for."""

    def __init__(self, config: Config, cluster: Cluster, model: ModelTrace, ranks: Sequence[PipelineRank]) -> None:
        self.config = config
        self.cluster = cluster
        self._model = model
        self._ranks = ranks  # those that hold equal units are one object
        self._last_pp_rank = {rank: pp_rank for pp_rank, rank in enumerate(ranks)}

    def memory_of(self, pp_rank: int) -> Memory:
        return peak_memory(self.config, self._model, self._ranks[pp_rank], pp_rank)

    @functools.cached_property
    def first_memory(self) -> Memory:
        return self.memory_of(0)

    @functools.cached_property
    def _memories(self) -> dict[int, Memory]:
        """Of the PP ranks that hold equal units, either the first or the last needs the most memory."""
        pp_ranks = {*map(self._ranks.index, self._last_pp_rank), *self._last_pp_rank.values()}
        return {pp_rank: self.memory_of(pp_rank) if pp_rank else self.first_memory for pp_rank in sorted(pp_ranks)}

    @property
    def fullest_rank(self) -> int:
        return max(self._memories, key=lambda pp_rank: self._memories[pp_rank].total)

    @property
    def memory(self) -> Memory:
        return self._memories[self.fullest_rank]

    @property
    def fullness(self) -> float:
        """The share of the GPU's or of the host's memory that is used, whichever is larger."""
        host = max(memory.host for memory in self._memories.values())
        return max(self.memory.total / self.cluster.usable_memory, host / self.cluster.host_memory)

    @property
    def fits_gpu(self) -> bool:
        usable = self.cluster.usable_memory
        return self.first_memory.total <= usable and self.memory.total <= usable  # the first rank usually decides

    @property
    def fits(self) -> bool:
        return self.fits_gpu and self.fullness <= 1

    @functools.cached_property
    def rank_times(self) -> list[RankTime]:
        stride = self.config.world_size // len(self._ranks)
        nodes = [pp_rank * stride // self.cluster.gpus_per_node for pp_rank in range(len(self._ranks))]
        peers: list[list[int]] = [[] for _ in self._ranks]
        for earlier, later in itertools.pairwise(self.config.pipeline_shape.stage_ranks):
            if earlier != later:
                peers[earlier].append(later)
                peers[later].append(earlier)  # the gradient
        time_of = functools.cache(functools.partial(time_rank, self.config, self.cluster))
        times = []
        for rank, node, rank_peers in zip(self._ranks, nodes, peers, strict=True):
            remote_peers = [peer for peer in rank_peers if nodes[peer] != node]
            times.append(time_of(rank, P2PTraffic(len(rank_peers), len(remote_peers), self._model.hidden_bytes)))
        return times

    @property
    def latency(self) -> float:
        """The time of a message between stages, over the slowest link that the pipeline has."""
        if len(self._ranks) == 1:
            return 0
        return self.cluster.collective("send", (0, self.config.world_size - 1), self._model.hidden_bytes).seconds

    @property
    def host_seconds(self) -> float:
        """The most time that any rank's Python takes for a step."""
        return max(rank.host_seconds for rank in self.rank_times)

    @property
    def stall_seconds(self) -> float:
        """The longest that any rank's GPU waits for its host in a step."""
        return max(rank.stall_seconds for rank in self.rank_times)

    @property
    def inter_node_bytes(self) -> float:
        return max(rank.traffic[INTER_NODE] for rank in self.rank_times)

    @functools.cached_property
    def _penalty(self) -> float:
        """The factor by which the ranking raises the step's time, for a host or a network with little slack."""
        busy = max(self.config.microbatches * rank.microbatch_seconds + rank.tail_seconds for rank in self.rank_times)
        host_load = self.host_seconds / busy
        network_load = min(self.inter_node_bytes / self.cluster.network_rate / busy, 1)
        return max(HOST_MARGIN * host_load, 1) * (1 + NETWORK_PENALTY * math.sqrt(network_load))

    @property
    def cost(self) -> float:
        """What layouts are ranked by, in seconds."""
        return self.time.seconds * self._penalty

    @functools.cached_property
    def estimated_cost(self) -> float:
        """`cost` without a simulation."""
        return estimate_step(self.config, self.rank_times, self.latency) * self._penalty

    @functools.cached_property
    def time(self) -> StepTime:
        return simulate_step(self.config, self.rank_times, self.latency)


class Predictor:
    """Predicts jobs that differ only in their layout, micro-batch size, ZeRO stage, recomputation and offload.

    The model is the GPT of the flags. If `units` are given in its place, only their parameters are counted.
    """

    def __init__(
        self,
        cluster: Cluster,
        vocab_size: int,
        units: Sequence[Unit] | None = None,
        script_rule_of: ScriptRuleOf | None = None,
    ) -> None:
        self.cluster = cluster
        self._vocab_size = vocab_size
        self._script_rule_of = script_rule_of
        self._meter = Meter(cluster)
        self._bucket_meter = Meter(cluster)  # apart, so that collecting a unit's garbage cannot change a bucket's size
        self._given_model = None if units is None else ModelTrace.of_parameters(units)
        self._cache: dict[Hashable, Any] = {}

    def __call__(self, config: Config) -> Prediction:
        layout = layout_of(config)
        model = self._trace(config)
        stages_by_rank: list[tuple[tuple[UnitTrace, ...], ...]] = [()] * layout.pp
        for stage, pp_rank in zip(self._stages(config, model), config.pipeline_shape.stage_ranks, strict=True):
            stages_by_rank[pp_rank] += (tuple(model.units[stage]),)
        ranks = {stages: self._rank(stages, model, layout, config) for stages in dict.fromkeys(stages_by_rank)}
        return Prediction(config, self.cluster, model, [ranks[stages] for stages in stages_by_rank])

    def least_cost(self, config: Config) -> float:
        """Estimate the cost without ZeRO, recomputation and pipeline messages, which is quick."""
        model = self._trace(config)
        pipeline = config.pipeline_shape
        seconds_by_rank = [0.0] * pipeline.ranks
        host_seconds_by_rank = [0.0] * pipeline.ranks
        for stage, pp_rank in zip(self._stages(config, model), pipeline.stage_ranks, strict=True):
            seconds_by_rank[pp_rank] += sum(sum(seconds[stage]) for seconds in model.unit_seconds)
            host_seconds_by_rank[pp_rank] += sum(model.unit_host_seconds[stage])
        means = [sum(seconds) / pipeline.ranks for seconds in model.unit_seconds]
        busiest = max(seconds_by_rank)
        host_load = max(host_seconds_by_rank) / busiest
        return pipeline_seconds(config, means, busiest, latency=0) * max(HOST_MARGIN * host_load, 1)

    def pipeline_key(self, config: Config) -> Hashable:
        """Return a key that is equal for flags that give the same schedule and stages."""
        return config.pipeline_shape, tuple(stage.stop for stage in self._stages(config, self._trace(config)))

    def _rank(
        self, stages: Sequence[Sequence[UnitTrace]], model: ModelTrace, layout: Layout, config: Config
    ) -> PipelineRank:
        group_of = self._cached("param groups", lambda: param_groups(config, self._script_rule_of))
        tracer = self._cached(("tracer", layout), lambda: BucketTracer(config, self._bucket_meter, group_of))
        units = tuple(itertools.chain(*stages))
        key = "buckets", units, layout, config.parallel
        buckets, buckets_by_unit = self._cached(key, lambda: tracer.rank_buckets(units, model, config.parallel))
        unit_buckets = iter(buckets_by_unit)
        rank_stages = []
        for stage in stages:
            depths = recompute_depths([is_recomputable(trace.unit) for trace in stage], config.compute)
            pairs = zip(stage, depths, strict=True)
            rank_stages.append(tuple(StageUnit(trace, next(unit_buckets), depth) for trace, depth in pairs))
        # Equal layers are one object here, and each has weights of its own. A shared weight counts once.
        specs = [spec for unit in units for spec in unit.specs if spec not in model.shared_params]
        specs += dict.fromkeys(spec for unit in units for spec in unit.specs if spec in model.shared_params)
        matrix_update = self._cached(
            ("matrix update", *key), lambda: matrix_update_cost(specs, group_of, config, self.cluster)
        )
        return PipelineRank(rank_stages, buckets, matrix_update)

    def _stages(self, config: Config, model: ModelTrace) -> list[slice]:
        def partition() -> list[slice]:
            sizes = map(len, make_stages(config, [trace.unit for trace in model.units]))
            return [slice(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]

        return self._cached(("stages", config.pipeline, config.parallel.pipeline_model_parallel_size), partition)

    def _trace(self, config: Config) -> ModelTrace:
        if self._given_model:
            return self._given_model
        layout = layout_of(config)
        layout = replace(layout, pp=1, dp_replicate=1, dp=layout.ep * layout.etp)  # all that a unit's collectives span
        recomputed = tuple(name for name in config.compute.recomputed_modules if name != "core_attn")
        kernels = self._cached(("kernels", recomputed), lambda: MeteredKernels(config, self._meter))
        mpu = self._cached(("mpu", layout), lambda: MeteredMPU(layout, self._meter))
        key = "trace", layout, config.run.micro_batch_size, recomputed, config.pipeline_shape.splits_backward
        return self._cached(key, lambda: trace_gpt(config, mpu, kernels, self._vocab_size))

    def _cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

"""From a job's flags to its memory and step time. It remembers whatever several layouts have in common."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from megalite.config.job import Config
from megalite.core.layout import layout_of
from megalite.core.pipeline.partition import make_stages
from megalite.core.pipeline.schedules import ActionType
from megalite.core.pipeline.stage import recompute_segments
from megalite.core.units import Unit
from megalite.planner.cluster import Cluster
from megalite.planner.memory import Memory, peak_memory
from megalite.planner.meter import Meter
from megalite.planner.probe import Cost, Profile, probe_gpt
from megalite.planner.ranks import Placed, Rank
from megalite.planner.stand_ins import MeteredKernels, MeteredMPU
from megalite.planner.state import Buckets
from megalite.planner.timing import RankTime, StepTime, by_formula, rough_seconds, time_rank, time_step

Value = TypeVar("Value")


class Prediction:
    """Each figure is worked out when it is first asked for."""

    def __init__(self, config: Config, cluster: Cluster, profile: Profile, ranks: Sequence[Rank]) -> None:
        """Ranks that hold the same kinds of units are the same object."""
        self.config, self.cluster, self._profile, self._ranks = config, cluster, profile, ranks

    def memory_of(self, rank: int) -> Memory:
        shape, like = self.config.pipeline_shape, self._ranks[rank]
        numbers = [number for number, owner in enumerate(shape.stage_ranks) if owner == rank]
        own = Rank(dict(zip(numbers, like.stages.values(), strict=True)), like.buckets)
        return peak_memory(self.config, self._profile, own, rank)

    @functools.cached_property
    def memories(self) -> dict[int, Memory]:
        """Of the first and the last of the ranks that are alike, one of which holds the most."""
        places = list(enumerate(map(id, self._ranks)))
        ends = {rank for order in (places, places[::-1]) for rank in {key: rank for rank, key in order}.values()}
        return {rank: self.memory_of(rank) if rank else self.first_memory for rank in sorted(ends)}

    @functools.cached_property
    def first_memory(self) -> Memory:
        return self.memory_of(0)

    @property
    def fits_gpu(self) -> bool:
        """The first rank usually decides, and is asked first."""
        return self.cluster.usable_memory >= self.first_memory.total and self.cluster.usable_memory >= self.memory.total

    @property
    def fits(self) -> bool:
        return self.fits_gpu and self.fullness <= 1

    @property
    def fullest_rank(self) -> int:
        return max(self.memories, key=lambda rank: self.memories[rank].total)

    @property
    def memory(self) -> Memory:
        return self.memories[self.fullest_rank]

    @property
    def fullness(self) -> float:
        """Of the GPU or of the host, whichever is fuller."""
        host = max(memory.host for memory in self.memories.values())
        return max(self.memory.total / self.cluster.usable_memory, host / self.cluster.host_memory)

    @functools.cached_property
    def rank_times(self) -> list[RankTime]:
        distinct = {id(rank): rank for rank in self._ranks}
        times = {key: time_rank(self.config, self.cluster, x, self._profile.message) for key, x in distinct.items()}
        return [times[id(rank)] for rank in self._ranks]

    @property
    def latency(self) -> float:
        """Of a message between stages, over the slowest link that the pipeline has."""
        if len(self._ranks) == 1:
            return 0
        return self.cluster.collective("send", (0, self.config.world_size - 1), self._profile.message)[0]

    @functools.cached_property
    def rough_seconds(self) -> float:
        return rough_seconds(self.config, self.rank_times, self.latency)

    @functools.cached_property
    def time(self) -> StepTime:
        return time_step(self.config, self.rank_times, self.latency)


class Predictor:
    """For jobs that differ only in their layout, micro-batch, sharding, recomputation and offload.

    The model is the GPT of the flags. If `units` are given in its place, only their parameters are counted.
    """

    def __init__(self, cluster: Cluster, vocab_size: int, units: Sequence[Unit] | None = None) -> None:
        self.cluster, self._vocab_size, self._meter = cluster, vocab_size, Meter(cluster)
        self._own = None if units is None else Profile.of_parameters(units)
        self._known: dict[Hashable, Any] = {}

    def __call__(self, config: Config) -> Prediction:
        layout, shape = layout_of(config), config.pipeline_shape
        buckets = self._once(("buckets", layout), lambda: Buckets(MeteredMPU(layout, self._meter), config))
        profile = self._own or self._profile(config)
        shared = self._once(("shared", profile), lambda: _shared_parameters(profile.units))
        held: list[dict[int, tuple[Cost, ...]]] = [{} for _ in range(layout.pp)]
        for number, (part, owner) in enumerate(zip(self._stages(config, profile), shape.stage_ranks, strict=True)):
            held[owner][number] = tuple(profile.units[part])

        def make_rank(stages: dict[int, tuple[Cost, ...]]) -> Rank:
            units = tuple(unit for stage in stages.values() for unit in stage)
            state = self._once(("state", units, layout, config.parallel), lambda: buckets.held(units, shared, config))
            of_unit = iter(state.of_unit)
            placed = {
                number: tuple(Placed(unit, next(of_unit), rerun) for unit, rerun in _reruns(stage, config))
                for number, stage in stages.items()
            }
            return Rank(placed, state.buckets)

        alike = {tuple(stages.values()): stages for stages in held}
        ranks = {key: make_rank(stages) for key, stages in alike.items()}
        return Prediction(config, self.cluster, profile, [ranks[tuple(stages.values())] for stages in held])

    def least_seconds(self, config: Config) -> float:
        """The rough time if nothing were sharded, recomputed or sent between stages, which is quick to find."""
        profile, shape = self._profile(config), config.pipeline_shape
        times = self._once(
            ("times", profile), lambda: [[unit.passes[way].seconds for unit in profile.units] for way in ActionType]
        )
        work = [0.0] * shape.ranks
        for part, owner in zip(self._stages(config, profile), shape.stage_ranks, strict=True):
            work[owner] += sum(sum(each[part]) for each in times)
        return by_formula(config, [sum(each) / shape.ranks for each in times], max(work), 0)

    def pipeline_key(self, config: Config) -> Hashable:
        """Equal for flags that come to the same stages."""
        return config.pipeline_shape, tuple(part.stop for part in self._stages(config, self._profile(config)))

    def _stages(self, config: Config, profile: Profile) -> list[slice]:
        def split() -> list[slice]:
            sizes = map(len, make_stages(config, [cost.unit for cost in profile.units]))
            return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))

        return self._once(("stages", config.pipeline, config.parallel.pipeline_model_parallel_size), split)

    def _profile(self, config: Config) -> Profile:
        layout = replace(layout_of(config), pp=1, dp_replicate=1)
        layout = replace(layout, dp=layout.ep * layout.etp)  # a unit's own collectives need no more data ranks
        modules = tuple(name for name in config.compute.recomputed_modules if name != "core_attn")
        defer = config.pipeline_shape.schedule.startswith("zb")
        kernels = self._once(("kernels", modules), lambda: MeteredKernels(config, self._meter))
        mpu = self._once(("mpu", layout), lambda: MeteredMPU(layout, self._meter))
        key = "profile", layout, config.run.micro_batch_size, modules, defer
        return self._once(key, lambda: probe_gpt(config, mpu, kernels, self._vocab_size, defer=defer))

    def _once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


def _shared_parameters(units: Sequence[Cost]) -> Counter:
    """Blocks of one kind are one object here, and share nothing by that."""
    users = Counter(spec for unit in set(units) for spec in unit.specs)
    return Counter({spec: count for spec, count in users.items() if count > 1})


class _Slot:
    def __init__(self, cost: Cost) -> None:
        self.cost, self.is_layer = cost, cost.is_layer


def _reruns(stage: Sequence[Cost], config: Config) -> list[tuple[Cost, int]]:
    """The trainer tells units apart by identity, so each place gets an object of its own."""
    if config.compute.recompute_granularity != "full":
        return [(unit, 0) for unit in stage]
    segments = recompute_segments(cast(Any, list(map(_Slot, stage))), config.compute)
    return [
        (cast(Cost, slot.cost), place * segment.recomputed)
        for segment in segments
        for place, slot in enumerate(segment.units, 1)
    ]

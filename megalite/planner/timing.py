"""How long a step takes, and what each rank sends in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from megalite.config.job import Config
from megalite.core.pipeline.program import Span, simulate
from megalite.core.pipeline.schedules import Action, ActionType, B, F, Schedule, W, training_schedule
from megalite.planner.cluster import Cluster
from megalite.planner.ranks import Placed, Rank

_MOST_PASSES = 16_000  # that are simulated; each further microbatch adds the busiest rank's time for one


class RankTime(NamedTuple):
    passes: list[dict[ActionType, float]]  # of each of its stages
    closing: float  # the reductions, update and gathers that no pass hides
    traffic: Counter[str]  # bytes sent in a step, by axis

    @property
    def microbatch(self) -> float:
        return sum(sum(stage.values()) for stage in self.passes)


class StepTime(NamedTuple):
    seconds: float
    bubble: float  # the time for which the busiest rank waits for the pipeline, over that for which it works
    traffic: dict[str, float]  # the most that any rank sends


def time_rank(config: Config, cluster: Cluster, rank: Rank, message: int) -> RankTime:
    parallel, traffic = config.parallel, Counter[str]()
    passes = [_time_stage(stage, config, traffic) for stage in rank.stages.values()]
    owners = config.pipeline_shape.stage_ranks
    for number in rank.stages:
        others = (other for other in (number - 1, number + 1) if 0 <= other < len(owners))
        traffic["PP"] += message * sum(owners[other] != owners[number] for other in others)
    traffic = Counter({axis: sent * config.microbatches for axis, sent in traffic.items()})

    reductions = [bucket.reduction for bucket in rank.buckets if not bucket.unreduced]
    gathers = [bucket.gather for bucket in rank.buckets if not bucket.gathered or parallel.keep_gathered_params]
    closing = sum(bucket.update + bucket.across_instances.seconds for bucket in rank.buckets)
    traffic["DP"] += int(
        sum(each.sent for each in (*reductions, *gathers, *(b.across_instances for b in rank.buckets)))
    )
    for transfers, overlaps, cover in (
        (reductions, parallel.overlap_grad_reduce, sum(stage[W] or stage[B] for stage in passes)),
        (gathers, parallel.overlap_param_gather, sum(stage[F] for stage in passes)),
    ):
        seconds = [each.seconds for each in transfers]  # one microbatch hides all but the one at the model's start
        closing += max(sum(seconds) - cover, max(seconds, default=0)) if overlaps else sum(seconds)
    if tied := sum(bucket.tied_gradients for bucket in rank.buckets):
        ends = (0, config.world_size - config.world_size // parallel.pipeline_model_parallel_size)
        closing += cluster.collective("all-reduce", ends, tied)[0]
        traffic["PP"] += tied
    return RankTime(passes, closing, traffic)


def _time_stage(stage: Sequence[Placed], config: Config, traffic: Counter[str]) -> dict[ActionType, float]:
    """Under ZeRO 2 and 3, a pass lasts as long as its kernels or as its buckets' transfers."""
    parallel, kernels, transfers = config.parallel, dict.fromkeys(ActionType, 0.0), dict.fromkeys(ActionType, 0.0)
    writing = W if config.pipeline_shape.schedule.startswith("zb") else B
    for (cost, rerun), count in Counter((unit.cost, bool(unit.rerun)) for unit in stage).items():
        for way, reading in (*cost.passes.items(), *[(B, cost.passes[F])] * rerun):
            kernels[way] += count * reading.seconds
            traffic.update({axis: count * sent for axis, sent in reading.traffic.items()})
    for bucket in (bucket for unit in stage for bucket in unit.buckets):
        if bucket.gathered and not parallel.keep_gathered_params:
            for way in (F, B):
                (transfers if parallel.param_prefetch_depth else kernels)[way] += bucket.gather.seconds
            traffic["DP"] += int(2 * bucket.gather.sent)
        if bucket.unreduced:
            transfers[writing] += bucket.reduction.seconds
            kernels[writing] += bucket.unreduced_seconds
            traffic["DP"] += int(bucket.reduction.sent)
    return {way: max(kernels[way], transfers[way]) for way in ActionType}


def rough_seconds(config: Config, ranks: Sequence[RankTime], latency: float) -> float:
    """It picks the layouts that are worth simulating."""
    means = [sum(stage[way] for rank in ranks for stage in rank.passes) / len(ranks) for way in ActionType]
    busiest, closing = max(rank.microbatch for rank in ranks), max(rank.closing for rank in ranks)
    return by_formula(config, means, busiest, latency) + closing


def by_formula(config: Config, means: Sequence[float], busiest: float, latency: float) -> float:
    """With the published bubbles, from a microbatch's F, B and W on an average rank, and their sum on the busiest."""
    pipeline, (f, b, w) = config.pipeline_shape, means
    idle = {"zb-h1": f + b - w, "zb-v": max(f, f + b - 2 * w) / 2}.get(pipeline.schedule, (f + b) / pipeline.chunks)
    steady = config.microbatches * busiest + (pipeline.ranks - 1) * (idle + 2 * latency)
    return max(steady, pipeline.ranks * (f + b + 2 * pipeline.chunks * latency))  # one microbatch's round trip


def simulate_passes(
    config: Config, ranks: Sequence[RankTime], latency: float, count: int
) -> tuple[Schedule, Mapping[Action, Span]]:
    owners, remaining = config.pipeline_shape.stage_ranks, [iter(rank.passes) for rank in ranks]
    stages, schedule = [next(remaining[owner]) for owner in owners], training_schedule(config.pipeline_shape, count)
    return schedule, simulate(schedule, lambda action: stages[action.stage][action.type], latency)


def time_step(config: Config, ranks: Sequence[RankTime], latency: float) -> StepTime:
    pipeline, count = config.pipeline_shape, config.microbatches
    group = pipeline.group or pipeline.ranks
    count = min(count, group * max(2, _MOST_PASSES // (3 * group * len(pipeline.stage_ranks))))
    schedule, spans = simulate_passes(config, ranks, latency, count)
    busiest = max(rank.microbatch for rank in ranks)
    rest, ends = (config.microbatches - count) * busiest, [spans[actions[-1]].end for actions in schedule]
    # The norm of the gradients makes every rank wait for the last one.
    seconds = rest + max(ends) + max(rank.closing for rank in ranks)
    axes = [axis for axis in ("TP", "CP", "EP", "PP", "DP") if any(rank.traffic[axis] for rank in ranks)]
    traffic = {axis: float(max(rank.traffic[axis] for rank in ranks)) for axis in axes}
    return StepTime(seconds, max((rest + max(ends)) / (config.microbatches * busiest) - 1, 0), traffic)

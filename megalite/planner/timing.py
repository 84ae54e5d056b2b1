"""The time of a step, and what each rank sends in it: by the schedules' published bubbles, or by simulation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from megalite.config.job import Config
from megalite.core.pipeline.program import Span, simulate
from megalite.core.pipeline.schedules import Action, ActionType, B, F, Schedule, W, training_schedule
from megalite.planner.hardware import Cluster, CommCost
from megalite.planner.trace import PipelineRank, StageUnit

_MAX_SIMULATED_ACTIONS = 16_000  # each further microbatch adds the busiest rank's time for one


class RankTime(NamedTuple):
    stages: list[dict[ActionType, float]]  # the seconds of each action, for each of its virtual stages
    tail_seconds: float  # of the reductions, the update and the all-gathers that no action hides
    traffic: Counter[str]  # bytes sent in a step, by axis

    @property
    def microbatch_seconds(self) -> float:
        return sum(sum(stage.values()) for stage in self.stages)


class StepTime(NamedTuple):
    seconds: float
    bubble: float  # the time for which the busiest rank waits for the pipeline, over that for which it works
    traffic: dict[str, float]  # the most that any rank sends


def time_rank(config: Config, cluster: Cluster, rank: PipelineRank, p2p_bytes: int) -> RankTime:
    """`p2p_bytes` are the hidden states and their gradients that the rank sends for a microbatch."""
    parallel = config.parallel
    microbatch_traffic = Counter(PP=p2p_bytes)
    stages = [_time_stage(stage, config, microbatch_traffic) for stage in rank.stages]
    traffic = Counter({axis: sent * config.microbatches for axis, sent in microbatch_traffic.items()})

    # These collectives come once a step.
    reductions = [bucket.reduction for bucket in rank.buckets if not bucket.unsharded_grads]
    all_gathers = [b.all_gather for b in rank.buckets if not b.unsharded_weights or parallel.keep_gathered_params]
    hsdp_all_reduces = [bucket.hsdp_all_reduce for bucket in rank.buckets]
    traffic["DP"] += int(sum(cost.sent for cost in (*reductions, *all_gathers, *hsdp_all_reduces)))
    tail = sum(bucket.update_seconds + bucket.hsdp_all_reduce.seconds for bucket in rank.buckets)
    tail += _exposed_seconds(reductions, parallel.overlap_grad_reduce, sum(stage[W] or stage[B] for stage in stages))
    tail += _exposed_seconds(all_gathers, parallel.overlap_param_gather, sum(stage[F] for stage in stages))
    tied_grads = sum(bucket.tied_grads for bucket in rank.buckets)
    if tied_grads:
        last_stage_rank = config.world_size - config.world_size // parallel.pipeline_model_parallel_size
        tail += cluster.collective("all-reduce", (0, last_stage_rank), tied_grads).seconds
        traffic["PP"] += tied_grads
    return RankTime(stages, tail, traffic)


def _exposed_seconds(collectives: Sequence[CommCost], overlapped: bool, compute_seconds: float) -> float:
    """With overlap, one microbatch's compute hides all but the collective at the model's start."""
    seconds = [cost.seconds for cost in collectives]
    return max(sum(seconds) - compute_seconds, max(seconds, default=0)) if overlapped else sum(seconds)


def _time_stage(stage: Sequence[StageUnit], config: Config, traffic: Counter[str]) -> dict[ActionType, float]:
    """Return each action's time, which is that of its kernels or of ZeRO's collectives, and add to `traffic`."""
    parallel = config.parallel
    compute = dict.fromkeys(ActionType, 0.0)
    overlapped = dict.fromkeys(ActionType, 0.0)
    for (trace, recomputed), count in Counter((unit.trace, unit.recompute_depth > 0) for unit in stage).items():
        usages = list(trace.actions.items())
        if recomputed:
            usages.append((B, trace.actions[F]))
        for action_type, usage in usages:
            compute[action_type] += count * usage.seconds
            for axis, sent in usage.traffic.items():
                traffic[axis] += count * sent

    all_gather_stream = overlapped if parallel.param_prefetch_depth else compute
    wgrad_action = W if config.pipeline_shape.splits_backward else B
    for bucket in (bucket for unit in stage for bucket in unit.buckets):
        if bucket.unsharded_weights and not parallel.keep_gathered_params:
            all_gather_stream[F] += bucket.all_gather.seconds
            all_gather_stream[B] += bucket.all_gather.seconds
            traffic["DP"] += int(2 * bucket.all_gather.sent)
        if bucket.unsharded_grads:
            overlapped[wgrad_action] += bucket.reduction.seconds
            compute[wgrad_action] += bucket.accumulate_seconds
            traffic["DP"] += int(bucket.reduction.sent)
    return {action_type: max(compute[action_type], overlapped[action_type]) for action_type in ActionType}


def pipeline_seconds(config: Config, means: Sequence[float], busiest: float, latency: float) -> float:
    """Estimate the time of all microbatches, with the bubbles of Qi et al., arXiv 2401.10241.

    `means` are the times of a microbatch's F, B and W on an average rank, and `busiest` is their sum on the busiest.
    """
    pipeline = config.pipeline_shape
    f, b, w = means
    if pipeline.schedule == "zb-h1":
        bubble = f + b - w
    elif pipeline.schedule == "zb-v":
        bubble = max(f, f + b - 2 * w) / 2
    else:
        bubble = (f + b) / pipeline.chunks
    steady = config.microbatches * busiest + (pipeline.ranks - 1) * (bubble + 2 * latency)
    round_trip = pipeline.ranks * (f + b + 2 * pipeline.chunks * latency)
    return max(steady, round_trip)


def estimate_step(config: Config, ranks: Sequence[RankTime], latency: float) -> float:
    """Return the step's seconds by formula. The search simulates only the layouts that are best by this."""
    means = [sum(stage[each] for rank in ranks for stage in rank.stages) / len(ranks) for each in ActionType]
    busiest = max(rank.microbatch_seconds for rank in ranks)
    return pipeline_seconds(config, means, busiest, latency) + max(rank.tail_seconds for rank in ranks)


def simulate_pipeline(
    config: Config, ranks: Sequence[RankTime], latency: float, microbatches: int
) -> tuple[Schedule, Mapping[Action, Span]]:
    stages_by_rank = [iter(rank.stages) for rank in ranks]
    stages = [next(stages_by_rank[pp_rank]) for pp_rank in config.pipeline_shape.stage_ranks]
    schedule = training_schedule(config.pipeline_shape, microbatches)
    return schedule, simulate(schedule, lambda action: stages[action.stage][action.type], latency)


def simulate_step(config: Config, ranks: Sequence[RankTime], latency: float) -> StepTime:
    pipeline = config.pipeline_shape
    group_size = pipeline.group or pipeline.ranks
    groups = max(2, _MAX_SIMULATED_ACTIONS // (3 * group_size * len(pipeline.stage_ranks)))
    simulated = min(config.microbatches, groups * group_size)
    schedule, spans = simulate_pipeline(config, ranks, latency, simulated)
    busiest = max(rank.microbatch_seconds for rank in ranks)
    end = (config.microbatches - simulated) * busiest + max(spans[actions[-1]].end for actions in schedule)
    bubble = max(end / (config.microbatches * busiest) - 1, 0)
    traffic = {axis: float(max(rank.traffic[axis] for rank in ranks)) for axis in ("TP", "CP", "EP", "PP", "DP")}
    seconds = end + max(rank.tail_seconds for rank in ranks)  # the gradient norm makes every rank wait for the last
    return StepTime(seconds, bubble, {axis: sent for axis, sent in traffic.items() if sent})

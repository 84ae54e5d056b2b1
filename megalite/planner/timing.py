"""The time of a step, and what each rank sends in it: by the schedules' published bubbles, or by simulation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from megalite.config.job import Config
from megalite.core.pipeline.program import Span, simulate
from megalite.core.pipeline.schedules import Action, ActionType, B, F, Schedule, W, training_schedule
from megalite.planner.hardware import INTER_NODE, Cluster, CommCost
from megalite.planner.trace import PipelineRank, StageUnit

_MAX_SIMULATED_ACTIONS = 16_000  # each further microbatch adds the busiest rank's time for one


class RankTime(NamedTuple):
    stages: list[dict[ActionType, float]]  # the seconds of each action, for each of its virtual stages
    tail_seconds: float  # of the reductions, the update and the all-gathers that no action hides
    traffic: Counter[str]  # bytes sent in a step, by axis
    host_seconds: float  # of a step, as is the next
    stall_seconds: float  # for which the GPU waits for the host. `stages` and `tail_seconds` include it

    @property
    def microbatch_seconds(self) -> float:
        return sum(sum(stage.values()) for stage in self.stages)


class StepTime(NamedTuple):
    seconds: float
    bubble: float  # the time for which the busiest rank waits for the pipeline, over that for which it works
    traffic: dict[str, float]  # the most that any rank sends


class P2PTraffic(NamedTuple):
    """The hidden states and their gradients that a rank sends for a microbatch. It receives as many."""

    messages: int = 0
    inter_node_messages: int = 0
    message_bytes: int = 0


class _StageTime(NamedTuple):
    """Of one microbatch."""

    actions: dict[ActionType, float]
    host_seconds: float
    stall_seconds: float
    traffic: Counter[str]


def time_rank(config: Config, cluster: Cluster, rank: PipelineRank, p2p: P2PTraffic) -> RankTime:
    microbatches = config.microbatches
    stages = [_time_stage(stage, config, cluster) for stage in rank.stages]
    microbatch_traffic = Counter(PP=p2p.messages * p2p.message_bytes)
    microbatch_traffic[INTER_NODE] = p2p.inter_node_messages * p2p.message_bytes
    for stage in stages:
        microbatch_traffic.update(stage.traffic)
    traffic = Counter({axis: sent * microbatches for axis, sent in microbatch_traffic.items()})
    microbatch_host = sum(stage.host_seconds for stage in stages) + 2 * p2p.messages * cluster.host_call("collective")
    tail, tail_host = _time_tail(config, cluster, rank, [stage.actions for stage in stages], traffic)

    # Between syncs the host runs ahead, so the GPU waits only if the host is slower over the whole step.
    host = microbatches * microbatch_host + tail_host
    busy = microbatches * sum(sum(stage.actions.values()) for stage in stages) + tail
    slowdown = max(host / busy, 1)
    stall = microbatches * sum(stage.stall_seconds for stage in stages) + max(host - busy, 0)
    actions = [{each: slowdown * seconds for each, seconds in stage.actions.items()} for stage in stages]
    return RankTime(actions, slowdown * tail, traffic, host, stall)


def _time_tail(
    config: Config, cluster: Cluster, rank: PipelineRank, stages: list[dict[ActionType, float]], traffic: Counter[str]
) -> tuple[float, float]:
    """Return the GPU's exposed time and the host's time for what comes once a step, and add to `traffic`."""
    parallel = config.parallel
    reductions = [bucket.reduction for bucket in rank.buckets if not bucket.unsharded_grads]
    all_gathers = [b.all_gather for b in rank.buckets if not b.unsharded_weights or parallel.keep_gathered_params]
    hsdp_all_reduces = [bucket.hsdp_all_reduce for bucket in rank.buckets]
    collectives = [*reductions, *all_gathers, *hsdp_all_reduces]
    traffic["DP"] += int(sum(cost.sent for cost in collectives))
    traffic[INTER_NODE] += int(sum(cost.inter_node for cost in collectives))
    tail = sum(bucket.update_seconds + bucket.hsdp_all_reduce.seconds for bucket in rank.buckets)
    tail += _exposed_seconds(reductions, parallel.overlap_grad_reduce, sum(stage[W] or stage[B] for stage in stages))
    tail += _exposed_seconds(all_gathers, parallel.overlap_param_gather, sum(stage[F] for stage in stages))
    # Under ZeRO-2 and 3 too, nothing hides a step's last reduction or its first all-gather.
    tail += max((b.reduction.seconds for b in rank.stages[0][0].buckets if b.unsharded_grads), default=0)
    if not parallel.keep_gathered_params:
        tail += max((b.all_gather.seconds for b in rank.stages[0][0].buckets if b.unsharded_weights), default=0)
    tied_grads = sum(bucket.tied_grads for bucket in rank.buckets)
    if tied_grads:
        last_stage_rank = config.world_size - config.world_size // parallel.pipeline_model_parallel_size
        all_reduce = cluster.collective("all-reduce", (0, last_stage_rank), tied_grads)
        tail += all_reduce.seconds
        traffic.update(all_reduce.traffic("PP"))
    matrix_update = rank.matrix_update
    traffic.update(matrix_update.exchange.traffic("Muon"))
    tail += matrix_update.seconds + matrix_update.exchange.seconds
    return tail, len(rank.buckets) * cluster.host_call("update") + matrix_update.host_seconds


def _exposed_seconds(collectives: Sequence[CommCost], overlapped: bool, compute_seconds: float) -> float:
    """With overlap, one microbatch's compute hides all but the collective at the model's start."""
    seconds = [cost.seconds for cost in collectives]
    return max(sum(seconds) - compute_seconds, max(seconds, default=0)) if overlapped else sum(seconds)


def _time_stage(stage: Sequence[StageUnit], config: Config, cluster: Cluster) -> _StageTime:
    """An action's time is that of its kernels, or of the collectives of ZeRO that run beside them."""
    parallel = config.parallel
    compute = dict.fromkeys(ActionType, 0.0)
    overlapped = dict.fromkeys(ActionType, 0.0)
    host = stall = 0.0
    traffic: Counter[str] = Counter()
    follows_layer = [False, *(unit.trace.unit.is_layer for unit in stage[:-1])]
    kinds = Counter(
        (unit.trace, unit.buckets, unit.recompute_depth > 0, chained)
        for unit, chained in zip(stage, follows_layer, strict=True)
    )
    all_gather_stream = overlapped if parallel.param_prefetch_depth else compute
    wgrad_action = W if config.pipeline_shape.splits_backward else B
    for (trace, buckets, recomputed, chained), count in kinds.items():
        usages = list(trace.usages(chained=chained).items())
        if recomputed:
            usages.append((B, trace.actions[F]))
        for action_type, usage in usages:
            compute[action_type] += count * (usage.seconds + usage.stall_seconds)
            host += count * usage.host_seconds
            stall += count * usage.stall_seconds
            for axis, sent in usage.traffic.items():
                traffic[axis] += count * sent
        for bucket in buckets:
            if bucket.unsharded_weights and not parallel.keep_gathered_params:
                all_gather_stream[F] += count * bucket.all_gather.seconds
                all_gather_stream[B] += count * bucket.all_gather.seconds
                host += 2 * count * cluster.host_call("ZeRO collective")
                traffic.update(bucket.all_gather.traffic("DP", 2 * count))
            if bucket.unsharded_grads:
                overlapped[wgrad_action] += count * bucket.reduction.seconds
                compute[wgrad_action] += count * bucket.accumulate_seconds
                host += count * cluster.host_call("ZeRO collective")
                traffic.update(bucket.reduction.traffic("DP", count))
    actions = {action_type: max(compute[action_type], overlapped[action_type]) for action_type in ActionType}
    return _StageTime(actions, host, stall, traffic)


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
    axes = ("TP", "CP", "EP", "PP", "DP", "Muon")
    traffic = {axis: float(max(rank.traffic[axis] for rank in ranks)) for axis in axes}
    seconds = end + max(rank.tail_seconds for rank in ranks)  # the gradient norm makes every rank wait for the last
    return StepTime(seconds, bubble, {axis: sent for axis, sent in traffic.items() if sent})

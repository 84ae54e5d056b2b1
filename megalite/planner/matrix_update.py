"""What Muon, or a script's `MatrixRule`, adds to the busiest rank's optimizer step."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from megalite.config.job import Config
from megalite.core.layout import Layout, expand_axes, layout_of
from megalite.core.optimizer.matrix_plan import ROUND_NUMEL, MatrixKind, cost_of, matrices_of
from megalite.core.optimizer.param_groups import ParamGroupOf
from megalite.core.optimizer.update_rules import MatrixRule
from megalite.core.sharding import ParamSpec
from megalite.core.units import accumulation_dtype
from megalite.core.zero.buckets import zero_shard_axes
from megalite.core.zero.store import main_grad_dtype
from megalite.planner.hardware import Cluster, CommCost

_COPIES = 5  # of a matrix, each read and written: into and out of both all-to-alls, and of the result
_CALLS_PER_BATCH = 25


class MatrixUpdateCost(NamedTuple):
    seconds: float = 0  # of the kernels
    host_seconds: float = 0
    exchange: CommCost = CommCost()  # nothing hides it
    peak_bytes: int = 0


def matrix_update_cost(
    specs: Sequence[ParamSpec], group_of: ParamGroupOf, config: Config, cluster: Cluster
) -> MatrixUpdateCost:
    """`specs` are those of one PP rank."""
    specs_of: dict[MatrixRule, Counter[ParamSpec]] = defaultdict(Counter)
    for spec in specs:
        rule = group_of(spec).rule
        if isinstance(rule, MatrixRule):
            specs_of[rule][spec] += 1
    costs = [_cost_of_rule(rule, counts, config, cluster) for rule, counts in specs_of.items()]
    return MatrixUpdateCost(
        seconds=sum(cost.seconds for cost in costs),
        host_seconds=sum(cost.host_seconds for cost in costs),
        exchange=_total([cost.exchange for cost in costs]),
        peak_bytes=max((cost.peak_bytes for cost in costs), default=0),
    )


def _cost_of_rule(rule: MatrixRule, specs: Counter[ParamSpec], config: Config, cluster: Cluster) -> MatrixUpdateCost:
    layout = layout_of(config)
    param_dtype = getattr(torch, config.compute.precision)
    itemsize = rule.matrix_dtype(accumulation_dtype(param_dtype)).itemsize
    grad_itemsize = main_grad_dtype(param_dtype, config.parallel).itemsize
    stage_ranks = range(layout.size() // layout.pp)
    expert_holders = [rank for rank in stage_ranks if layout.index(rank, ["ep"]) == 0]

    kinds: Counter[MatrixKind] = Counter()
    numel_by_holders: Counter[Sequence[int]] = Counter()
    all_gathered_bytes: Counter[tuple[int, ...]] = Counter()  # by group
    for spec, count in specs.items():
        matrix = next(matrices_of(spec, layout, rule))
        kinds[matrix.kind] += count * spec.box.numel // matrix.kind.numel
        numel_by_holders[stage_ranks if matrix.expert is None else tuple(expert_holders)] += count * spec.box.numel
        replicas, shard_numel = _shard_replicas(spec, layout, config.parallel.sharding_stage)
        all_gathered_bytes[replicas] += count * shard_numel * grad_itemsize

    collectives = [cluster.collective("all-gather", ranks, size) for ranks, size in all_gathered_bytes.items()]
    for holders, numel in numel_by_holders.items():
        collectives += 2 * [cluster.collective("all-to-all", holders, numel * itemsize / len(stage_ranks))]

    own = _busiest_share(kinds, rule, len(stage_ranks))
    own_numel = sum(kind.numel * count for kind, count in own.items())
    flops = sum(cost_of(kind, rule) * count for kind, count in own.items())
    batches = sum(len(kind.parts) * math.ceil(count / max(ROUND_NUMEL // kind.numel, 1)) for kind, count in own.items())
    return MatrixUpdateCost(
        seconds=cluster.kernel(0, flops, itemsize) + cluster.kernel(2 * _COPIES * own_numel * itemsize),
        host_seconds=batches * _CALLS_PER_BATCH * cluster.host_call("operator"),
        exchange=_total(collectives),
        peak_bytes=itemsize * max(_peak_numel(kind, count, own_numel) for kind, count in own.items()),
    )


def _shard_replicas(spec: ParamSpec, layout: Layout, zero_stage: int) -> tuple[tuple[int, ...], int]:
    """Return the ranks that update the same shard of a parameter as rank 0, and its elements."""
    shard_axes = zero_shard_axes(spec, zero_stage)
    replicas = layout.peers(0, expand_axes(spec.replica_axes) - shard_axes)
    return replicas, math.prod(spec.shard_shape(layout)) // layout.size(shard_axes)


def _busiest_share(kinds: Mapping[MatrixKind, int], rule: MatrixRule, ranks: int) -> Counter[MatrixKind]:
    """Estimate what `assign` gives the busiest rank: the dearest matrices, until it has the mean load."""
    costs = {kind: cost_of(kind, rule) for kind in kinds}
    room = sum(costs[kind] * count for kind, count in kinds.items()) / ranks
    own: Counter[MatrixKind] = Counter()
    for kind in sorted(kinds, key=lambda kind: -costs[kind]):
        count = min(math.ceil(kinds[kind] / ranks), max(round(room / max(costs[kind], 1)), 0 if own else 1))
        if count:
            own[kind] = count
            room -= count * costs[kind]
    return own


def _peak_numel(kind: MatrixKind, count: int, own_numel: int) -> int:
    """A round's buffer lives beside one message, or beside the temporaries of one batch's Newton-Schulz step."""
    round_numel = max(min(own_numel, ROUND_NUMEL), kind.numel)
    batch = min(count, round_numel // kind.numel)
    temporaries = max(2 * outputs * inputs + min(outputs, inputs) ** 2 for outputs, inputs in kind.parts)
    return max(2 * round_numel, round_numel + batch * temporaries)


def _total(costs: Sequence[CommCost]) -> CommCost:
    return CommCost(*map(sum, zip(*costs, strict=True)))

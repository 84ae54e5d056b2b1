"""Which rank transforms which matrix for a `MatrixRule`, and in which round. It needs only the specs and the layout."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from megalite.core.layout import Layout
from megalite.core.optimizer.update_rules import MatrixRule
from megalite.core.sharding import ParamSpec

ROUND_NUMEL = 2**26  # that a rank holds at once, unless one matrix is larger


class MatrixKind(NamedTuple):
    """Matrices of one kind are stacked into a batch."""

    shape: tuple[int, ...]  # the last dimension is the inputs, and all others are the outputs
    shard_shape: tuple[int, ...]  # with padding
    sharding: tuple[tuple[str, int], ...]  # (axis, dimension), by dimension
    row_split: tuple[int, ...]  # as in `ParamSpec`

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The outputs and inputs of each matrix that the rule sees."""
        outputs = math.prod(self.shape[:-1])
        split = self.row_split or (outputs,)
        return [(outputs * rows // sum(split), self.shape[-1]) for rows in split]


class Matrix(NamedTuple):
    """A parameter, or one expert's part of it."""

    spec: ParamSpec
    expert: int | None
    kind: MatrixKind


Batch = list[Matrix]
Round = list[Batch]  # what a rank transforms between two all-to-alls


def matrices_of(spec: ParamSpec, layout: Layout, rule: MatrixRule) -> Iterator[Matrix]:
    has_experts = "ep" in spec.sharding
    first = 1 if has_experts else 0  # experts lie along dimension 0
    sharding = [(axis, dim - first) for axis, dim in spec.sharding.items() if axis != "ep"]
    kind = MatrixKind(
        shape=spec.shape[first:],
        shard_shape=spec.shard_shape(layout)[first:],
        sharding=tuple(sorted(sharding, key=lambda pair: pair[1])),
        row_split=spec.row_split if rule.splits_qkv else (),
    )
    if has_experts:
        yield from (Matrix(spec, expert, kind) for expert in range(spec.shape[0]))
    else:
        yield Matrix(spec, None, kind)


def cost_of(kind: MatrixKind, rule: MatrixRule) -> int:
    return sum(rule.flops(outputs, inputs) for outputs, inputs in kind.parts)


def holder_lookup(layout: Layout, ranks: Sequence[int]) -> Callable[[Matrix], Sequence[int]]:
    """Return a function that lists those of a stage's ranks that have a shard of a matrix."""
    by_ep_rank = defaultdict(list)
    for rank in ranks:
        by_ep_rank[layout.index(rank, ["ep"])].append(rank)

    def holders(matrix: Matrix) -> Sequence[int]:
        if matrix.expert is None:
            return ranks
        return by_ep_rank[matrix.expert * layout.ep // matrix.spec.shape[0]]

    return holders


def assign(
    matrices: Sequence[Matrix], rule: MatrixRule, layout: Layout, ranks: Sequence[int]
) -> dict[int, list[Round]]:
    """Return the rounds of each of a stage's ranks. The dearest matrix comes first, and goes to its idlest holder."""
    holders = holder_lookup(layout, ranks)
    costs = {kind: cost_of(kind, rule) for kind in {matrix.kind for matrix in matrices}}
    load = dict.fromkeys(ranks, 0)
    assigned: dict[int, list[Matrix]] = {rank: [] for rank in ranks}
    for matrix in sorted(matrices, key=lambda matrix: (-costs[matrix.kind], matrix.kind)):
        rank = min(holders(matrix), key=load.__getitem__)
        load[rank] += costs[matrix.kind]
        assigned[rank].append(matrix)
    return {rank: _rounds(own) for rank, own in assigned.items()}


def _rounds(matrices: Sequence[Matrix]) -> list[Round]:
    rounds: list[Round] = []
    room = 0
    for matrix in matrices:
        if matrix.kind.numel > room:
            rounds.append([])
            room = ROUND_NUMEL
        room -= matrix.kind.numel
        batches = rounds[-1]
        if batches and batches[-1][0].kind == matrix.kind:
            batches[-1].append(matrix)
        else:
            batches.append([matrix])
    return rounds

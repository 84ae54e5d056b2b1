"""A pipeline rank's share of a model, with its costs."""

from collections.abc import Sequence
from typing import NamedTuple

from megalite.planner.probe import Cost
from megalite.planner.state import BucketCost


class Placed(NamedTuple):
    """A unit on its rank."""

    cost: Cost
    buckets: Sequence[BucketCost]
    rerun: int  # under full recomputation its place in its segment, from 1; otherwise 0


class Rank(NamedTuple):
    stages: dict[int, tuple[Placed, ...]]  # by their numbers in the pipeline
    buckets: Sequence[BucketCost]

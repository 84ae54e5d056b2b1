"""When weights are gathered and released."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence

from megalite.config.parallel import ParallelConfig
from megalite.core.units import Unit
from megalite.core.zero.buckets import Bucket


class Gatherer:
    """Follows the order in which a program will use the units, a bounded number of uses ahead.

    The bound also matters with resident weights: where CUDA has a single hardware queue, a long line of gathers would
    hold up the compute behind it.
    """

    def __init__(self, buckets_of: Mapping[Unit, Sequence[Bucket]], config: ParallelConfig) -> None:
        self._buckets_of, self._config = buckets_of, config
        self._buckets = list(dict.fromkeys(bucket for buckets in buckets_of.values() for bucket in buckets))
        self._upcoming: deque[Unit] = deque()
        self._holders: Counter[Bucket] = Counter()

    def refresh(self) -> None:
        """After new weights were published. With overlap, each is gathered when its first use comes near."""
        if not self._config.overlap_param_gather:
            resident = [bucket for bucket in self._buckets if not bucket.weights.temporary]
            _start(resident)
            _wait(resident)

    def begin(self, uses: Iterable[Unit]) -> None:
        self._upcoming = deque(uses)
        _start(self._ahead())

    def acquire(self, unit: Unit) -> None:
        expected = self._upcoming.popleft()
        assert unit is expected, "units must run in the announced order"
        self._holders.update(self._buckets_of[unit])
        _start([*self._buckets_of[unit], *self._ahead()])
        _wait(self._buckets_of[unit])

    def release(self, unit: Unit) -> None:
        self._holders.subtract(self._buckets_of[unit])
        for bucket in self._buckets_of[unit]:
            if bucket.weights.temporary and not self._config.keep_gathered_params:
                wanted_next = self._upcoming and bucket in self._buckets_of[self._upcoming[0]]
                if not (self._holders[bucket] or wanted_next or bucket in self._ahead()):
                    bucket.weights.release()

    def end(self) -> None:
        """Nothing that was gathered outlives the program, so none of it can be stale after an update."""
        assert not self._upcoming
        for bucket in self._buckets:
            bucket.weights.release()

    def _ahead(self) -> list[Bucket]:
        # A unit with no matrices, such as a final norm, is too brief to hide a gather behind, and is not counted.
        uses = (self._buckets_of[unit] for unit in self._upcoming)
        large = (buckets for buckets in uses if any(bucket.decay for bucket in buckets))
        return [bucket for buckets in itertools.islice(large, self._config.param_prefetch_depth) for bucket in buckets]


def _start(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.weights.start_gather()


def _wait(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.weights.wait()

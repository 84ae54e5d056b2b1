"""Batch-size ramp-up: the global batch size as a function of the samples consumed, as Megatron computes it."""

import bisect
import re
from dataclasses import dataclass
from decimal import Decimal

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


@dataclass(frozen=True)
class BatchSizes:
    """A step that begins after `consumed` samples has the size of the last phase that has started by then."""

    starts: tuple[int, ...]  # in samples, rising from 0
    sizes: tuple[int, ...]

    @classmethod
    def constant(cls, size: int) -> "BatchSizes":
        return cls((0,), (size,))

    @classmethod
    def ramp(cls, words: tuple[int, ...], final: int) -> "BatchSizes":
        """Parse --rampup-batch-size. A mistake raises `ValueError`."""
        if len(words) != 3 or min(words[:2]) < 1 or words[2] < 0:
            raise ValueError("expected START INCREMENT SAMPLES, of which the first two are above 0")
        first, increment, samples = words
        if first > final or (final - first) % increment:
            raise ValueError(f"steps of {increment} do not lead from {first} to --global-batch-size {final}")
        count = (final - first) // increment
        if not count or not samples:
            return cls.constant(final)

        def increments(consumed: int) -> int:  # Megatron divides in floating point, which decides the boundaries
            return count if consumed > samples else int(consumed / (samples / count))

        starts = (bisect.bisect_left(range(samples + 2), number, key=increments) for number in range(count + 1))
        phases = dict(zip(starts, range(first, final + 1, increment), strict=True))  # of equal starts, the last stays
        return cls(tuple(phases), tuple(phases.values()))

    @classmethod
    def steps(cls, text: str, seq_length: int) -> "BatchSizes":
        """Parse --step-batch-size-schedule. A mistake raises `ValueError`."""
        phases = {}
        for word in text.upper().replace(",", " ").split():
            match = re.fullmatch(r"(\d+\.?\d*)([KMBT]?):([1-9]\d*)", word)
            if not match:
                raise ValueError(f"expected TOKENS:BATCH, as in 2.4B:320, not {word}")
            number, unit, size = match.groups()
            start = int(Decimal(number) * _UNITS[unit]) // seq_length
            if start in phases:
                raise ValueError(f"two sizes start at sample {start}")
            phases[start] = int(size)
        if 0 not in phases:
            raise ValueError("the first size must start at 0")
        starts = tuple(sorted(phases))
        return cls(starts, tuple(phases[start] for start in starts))

    def at(self, consumed: int) -> int:
        return self.sizes[bisect.bisect_right(self.starts, consumed) - 1]

    def samples_after(self, steps: int, consumed: int = 0) -> int:
        """Return the samples consumed after `steps` more steps."""
        for size, end in zip(self.sizes, self.starts[1:], strict=False):
            taken = min(steps, _steps_to_reach(end, consumed, size))
            consumed += taken * size
            steps -= taken
        return consumed + steps * self.sizes[-1]

    def steps_within(self, samples: int, consumed: int = 0) -> int:
        """Return how many more steps end at or before `samples`."""
        steps = 0
        for size, end in zip(self.sizes, self.starts[1:], strict=False):
            phase_steps = _steps_to_reach(end, consumed, size)
            if consumed + phase_steps * size > samples:  # the run ends in this phase
                break
            consumed += phase_steps * size
            steps += phase_steps
        else:
            size = self.sizes[-1]
        return steps + max(samples - consumed, 0) // size


def _steps_to_reach(target: int, consumed: int, size: int) -> int:
    return max(target - consumed + size - 1, 0) // size

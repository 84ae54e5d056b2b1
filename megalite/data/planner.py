"""Laying out a split as Megatron does, and carrying a plan on when a resumed job has changed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from megalite.config.data import DataConfig
from megalite.data.changes import REPEATS, changed_cycle, differences, refuse_repeats
from megalite.data.plan import Cycle, Phase, Plan, Stream, derived_seed
from megalite.data.sample_order import count_samples, plan_epochs
from megalite.data.sources import Part, Source, normalized
from megalite.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Arithmetic only: it reads no index, but for what `drawn` does."""

    source: Source
    parts: Sequence[Part]
    config: DataConfig
    seed: int
    cycle: Cycle | None

    def fresh(self) -> Plan:
        return self.with_phase(Plan(), 0, self.source.wanted, ())

    def carry_on(
        self, plan: Plan, consumed: int, needed: int, drawn: Callable[[Phase, int], Sequence[int]], may_repeat: bool
    ) -> tuple[Plan, list[str]]:
        """A plan that keeps the first `consumed` samples and reaches `needed`, and what has changed.

        `drawn(phase, n)` counts what each member gives to the phase's first n samples.
        """
        plan = plan.begun(consumed)
        last, members = plan.phases[-1], self._known_streams(plan)
        changes, repeating = differences(plan, self.parts, members, self.shares(), self.config.seq_length)
        if last.cycle != self.cycle:
            changes.append(changed_cycle(last.cycle, self.cycle))
        streams = list(plan.streams)
        for member, part in zip(members, self.parts, strict=True):
            if member is not None:
                streams[member] = replace(streams[member], prefix=part.place)
        plan = Plan(tuple(streams), plan.phases)

        def followed_at(start: int, taken: int) -> Plan:
            offsets = list(last.offsets)
            for member, count in zip(last.members, drawn(last, taken), strict=False):
                offsets[member] += count
            unit = self.cycle.batch if self.cycle else 1
            return self.with_phase(plan, start, unit * -(-max(needed - start, 1) // unit), offsets)

        if changes:
            taken = consumed - last.start
            if last.cycle and taken:  # what it has read is scattered, so all that it had is passed over
                repeating |= bool(taken % last.cycle.usable(last.size) and set(members) & set(last.members))
                taken = last.size
            refuse_repeats(changes, repeating and not may_repeat)
            return followed_at(consumed, taken), changes + [REPEATS] * repeating
        if last.cycle:
            end = last.cycle_end(consumed)
            # A run that ends within a round of microbatches is laid out to read on into the next cycle.
            if needed <= max(end, last.start + last.wanted):
                return plan, []
            return followed_at(end, last.size), []
        self._check_enough(needed - last.start)
        return Plan(plan.streams, (*plan.phases[:-1], replace(last, size=max(last.size, needed - last.start)))), []

    def with_phase(self, plan: Plan, start: int, wanted: int, offsets: Sequence[int]) -> Plan:
        self._check_enough(wanted)
        asked: Sequence[int | None]
        if self.source.weights is not None:
            targets = [math.ceil(wanted * share) for share in normalized(self.source.weights)]
            margin = 1 + self.config.mid_level_dataset_surplus
            size, asked = sum(targets), [math.ceil(target * margin) for target in targets]
        elif len(self.parts) > 1:
            size, asked = min(wanted, sum(self._epoch_sizes())), [None] * len(self.parts)
        else:
            size, asked = 0, [wanted]

        streams, members = list(plan.streams), []
        for member, part, count in zip(self._known_streams(plan), self.parts, asked, strict=True):
            members.append(len(streams) if member is None else member)
            if member is None:
                streams.append(self.stream(part, count, start))
        offsets = (*offsets, *[0] * (len(streams) - len(offsets)))
        if not size:  # a lone corpus gives all that its epochs hold
            offset = offsets[members[0]]
            size = list(streams[members[0]].passes(offset, offset + wanted))[-1].samples.stop - offset
        check_cycle(self.cycle, size, self.source.name)
        phase = Phase(start=start, wanted=wanted, size=size, cycle=self.cycle)
        phase = replace(phase, members=tuple(members), shares=self.shares(), offsets=offsets)
        return Plan(tuple(streams), (*plan.phases, phase))

    def stream(self, part: Part, asked: int | None, start: int) -> Stream:
        return Stream(
            content=part.corpus.fingerprint,
            prefix=part.place,
            documents=(part.documents.start, part.documents.stop),
            tokens=part.tokens,
            seq_length=self.config.seq_length,
            seed=derived_seed(self.seed, 0, start) if start else self.seed,  # a second beginning is not the first
            groups=plan_epochs(part.tokens, self.config.seq_length, asked),
        )

    def _known_streams(self, plan: Plan) -> list[int | None]:
        """The stream of each part. A corpus that a blend names twice has two."""
        unused: dict[object, list[int]] = {}
        for number, stream in enumerate(plan.streams):
            unused.setdefault((stream.content, *stream.documents, stream.seq_length), []).append(number)
        length = self.config.seq_length
        keys = ((part.corpus.fingerprint, part.documents.start, part.documents.stop, length) for part in self.parts)
        return [unused[key].pop(0) if unused.get(key) else None for key in keys]

    def _epoch_sizes(self) -> list[int]:
        return [count_samples(part.tokens, self.config.seq_length) for part in self.parts]

    def shares(self) -> tuple[float, ...]:
        if self.source.weights is not None:  # twice, as in Megatron: the last bit decides ties
            return tuple(normalized(normalized(self.source.weights)).tolist())
        return tuple(normalized(self._epoch_sizes()).tolist()) if len(self.parts) > 1 else (1.0,)

    def _check_enough(self, wanted: int) -> None:
        if self.source.weights is not None or len(self.parts) == 1:
            return
        counts, name = self._epoch_sizes(), self.source.name
        fix = "put a weight before each prefix, which lets the data repeat"
        if 0 in counts:
            raise UserError(f"{self.parts[counts.index(0)].corpus.prefix} has less than one {name} sample; {fix}")
        if sum(counts) < wanted and not self.cycle:
            raise UserError(
                f"the run needs {wanted:,} {name} samples, and a blend without weights has only "
                f"one epoch, {sum(counts):,} samples; {fix}"
            )


def check_cycle(cycle: Cycle | None, size: int, split: str) -> None:
    if cycle and size < cycle.batch:
        raise UserError(
            f"--dataloader-type cyclic needs a microbatch for each data rank, {cycle.batch} samples, "
            f"but the {split} data has {size}"
        )

"""The data plan, which says what sample a split has at each count of consumed samples.

Each corpus is an endless `SampleStream`. A `BlendPhase` is a stretch of the run that blends some streams with fixed
weights, each from where it was left. A new run has one phase, which gives Megatron's order; resume.py adds others.

Checkpoints store plans in a `DataRecord`, so the fields of these classes, and their order, are a file format.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from megalite.config.batch_sizes import BatchSizes
from megalite.data.gpt_dataset import count_samples, epoch_groups
from megalite.data.splits import CorpusSlice, Split, normalized
from megalite.errors import UserError

RECORD_VERSION = 1


class Epochs(NamedTuple):
    """The epochs of a stream that one `GPTDataset` holds."""

    groups: tuple[int, ...]  # see `epoch_groups`
    seed: int
    samples: range  # their positions in the stream


@dataclass(frozen=True, kw_only=True)
class SampleStream:
    """The samples of one corpus: the epochs that Megatron would build, and then ever more, freshly shuffled."""

    content: str  # the corpus's fingerprint
    prefix: str  # where the corpus was last seen
    documents: tuple[int, ...]  # start, stop
    tokens: int
    seq_length: int
    seed: int
    groups: tuple[int, ...]  # the epochs that Megatron would build

    def overlaps(self, documents: range) -> bool:
        return self.documents[0] < documents.stop and documents.start < self.documents[1]

    def epochs(self, start: int, stop: int) -> Iterator[Epochs]:
        """Yield the epochs that hold the samples [start, stop). After Megatron's they come in lots of 1, 2, 4, ..."""
        groups = self.groups
        seed = self.seed
        first = 0
        for number in itertools.count():
            end = first + count_samples(sum(groups) * self.tokens, self.seq_length)
            if end > max(start, first):
                yield Epochs(groups, seed, range(first, end))
                if end >= stop:
                    return
            groups = (1,) * 2**number
            seed = _derived_seed(self.seed, number)
            first = end


class CyclicLayout(NamedTuple):
    """What the order of --dataloader-type cyclic depends on."""

    dp_size: int
    micro_batch_size: int
    data_sharding: bool

    @property
    def round_size(self) -> int:
        """A round is one microbatch on each DP rank."""
        return self.dp_size * self.micro_batch_size

    def cycle_size(self, samples: int) -> int:
        """Return how many of `samples` one cycle reads: it drops an incomplete last round."""
        return samples - samples % self.round_size


@dataclass(frozen=True, kw_only=True)
class BlendPhase:
    start: int  # the consumed samples at which it begins
    wanted: int  # the samples that it was laid out for
    size: int  # the samples that it has
    cycle: CyclicLayout | None  # None for --dataloader-type single
    members: tuple[int, ...] = ()  # indices into `DataPlan.streams`; empty for a user's dataset
    shares: tuple[float, ...] = ()  # the normalized weight of each member
    offsets: tuple[int, ...] = ()  # for every stream known so far, the samples that it had given before `start`

    def cycle_end(self, consumed: int) -> int:
        """Return the end of the cycle that holds `consumed`, or of the last cycle that the phase was laid out for."""
        assert self.cycle is not None
        samples = max(self.cycle.cycle_size(self.wanted), consumed - self.start, 1)
        return self.start + samples + -samples % self.cycle.cycle_size(self.size)


@dataclass(frozen=True)
class DataPlan:
    streams: tuple[SampleStream, ...] = ()
    phases: tuple[BlendPhase, ...] = ()  # each lasts until the next one starts

    def up_to(self, consumed: int) -> "DataPlan":
        """Drop the phases that have not begun. The last one left holds the sample `consumed`."""
        return DataPlan(self.streams, tuple(phase for phase in self.phases if phase.start <= consumed))

    def phases_from(self, consumed: int) -> tuple[BlendPhase, ...]:
        """Return the phase that holds the sample `consumed`, and those after it."""
        return self.phases[len(self.up_to(consumed).phases) - 1 :]

    def find_streams(self, split: Split) -> list[int | None]:
        """Return the stream of each of the split's corpora, or None for a new one. A corpus named twice has two."""
        unused = defaultdict(list)
        for number, stream in enumerate(self.streams):
            unused[stream.content, range(*stream.documents), stream.seq_length].append(number)
        members: list[int | None] = []
        for corpus_slice in split.slices:
            matches = unused[corpus_slice.corpus.fingerprint, corpus_slice.documents, split.config.seq_length]
            members.append(matches.pop(0) if matches else None)
        return members

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "DataPlan":
        """Invert `dataclasses.asdict`."""

        def fields(entry: dict[str, Any]) -> dict[str, Any]:
            values = {name: tuple(value) if isinstance(value, list) else value for name, value in entry.items()}
            if entry.get("cycle"):
                values["cycle"] = CyclicLayout(*entry["cycle"])
            return values

        streams = tuple(SampleStream(**fields(entry)) for entry in content["streams"])
        return cls(streams, tuple(BlendPhase(**fields(entry)) for entry in content["phases"]))


class BatchSizeChange(NamedTuple):
    """The batch-size schedule from some iteration on."""

    iteration: int
    consumed: int
    sizes: BatchSizes


@dataclass(frozen=True)
class DataRecord:
    """What a checkpoint stores of its data."""

    plans: tuple[DataPlan, ...] = (DataPlan(), DataPlan())  # of training and validation; without phases if unknown
    batch_size_history: tuple[BatchSizeChange, ...] = ()

    def to_json(self) -> dict[str, Any]:
        plans = [asdict(plan) for plan in self.plans]
        history = [[step, consumed, sizes.starts, sizes.sizes] for step, consumed, sizes in self.batch_size_history]
        return {"version": RECORD_VERSION, "plans": plans, "paces": history}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "DataRecord":
        if content["version"] > RECORD_VERSION:
            raise UserError(f"the checkpoint's data record has version {content['version']}; it needs a newer megalite")
        history = tuple(
            BatchSizeChange(step, consumed, BatchSizes(tuple(starts), tuple(sizes)))
            for step, consumed, starts, sizes in content["paces"]
        )
        return cls(tuple(map(DataPlan.from_json, content["plans"])), history)

    def samples_of_step(self, step: int) -> range | None:
        """Return the samples that a step, counted from 1, reads. None means that its batch size is not recorded."""
        for iteration, consumed, sizes in reversed(self.batch_size_history):
            if iteration < step:
                first = sizes.samples_after(step - 1 - iteration, consumed)
                return range(first, first + sizes.at(first))
        return None


def new_plan(split: Split, seed: int, cycle: CyclicLayout | None) -> DataPlan:
    """Lay out a split for a new run, as Megatron's `BlendedMegatronDatasetBuilder` does."""
    return append_phase(DataPlan(), split, seed, cycle, start=0, wanted=split.num_samples)


def unblended_plan(split: Split, seed: int) -> DataPlan:
    """Lay out a split of one corpus, epoch after epoch, in an order that does not depend on the run's length."""
    stream = _new_stream(split.slices[0], split.config.seq_length, seed, num_samples=None)
    size = split.num_samples
    phase = BlendPhase(start=0, wanted=size, size=size, cycle=None, members=(0,), shares=(1.0,), offsets=(0,))
    return DataPlan((stream,), (phase,))


def append_phase(
    plan: DataPlan,
    split: Split,
    seed: int,
    cycle: CyclicLayout | None,
    *,
    start: int,
    wanted: int,
    offsets: Sequence[int] = (),
) -> DataPlan:
    """Add a phase that reads `wanted` samples of the split from `start` on. Known streams go on from `offsets`."""
    if split.is_user_dataset:
        phase = BlendPhase(start=start, wanted=split.num_samples, size=split.num_samples, cycle=cycle)
        _check_cycle(phase, split)
        return DataPlan((), (*plan.phases, phase))

    check_unweighted_blend(split, wanted, cycle)
    requests: Sequence[int | None]  # the samples that each corpus is indexed for; None is one epoch
    if split.weights is not None:
        targets = [math.ceil(wanted * share) for share in normalized(split.weights)]
        requests = [math.ceil(target * (1 + split.config.mid_level_dataset_surplus)) for target in targets]
        size = sum(targets)
    elif len(split.slices) > 1:
        requests = [None] * len(split.slices)
        size = min(wanted, sum(split.samples_per_epoch()))
    else:
        requests = [wanted]
        size = 0  # it is known once the corpus has a stream

    if start:  # a corpus that starts over must not repeat its first order
        seed = _derived_seed(seed, 0, start)
    streams = list(plan.streams)
    members = []
    for member, corpus_slice, request in zip(plan.find_streams(split), split.slices, requests, strict=True):
        if member is None:
            member = len(streams)
            streams.append(_new_stream(corpus_slice, split.config.seq_length, seed, request))
        members.append(member)
    offsets = tuple(offsets) + (0,) * (len(streams) - len(offsets))
    if not size:  # a single corpus gives all that its epochs hold
        offset = offsets[members[0]]
        *_, last_epochs = streams[members[0]].epochs(offset, offset + wanted)
        size = last_epochs.samples.stop - offset
    shares = split.shares()
    phase = BlendPhase(
        start=start, wanted=wanted, size=size, cycle=cycle, members=tuple(members), shares=shares, offsets=offsets
    )
    _check_cycle(phase, split)
    return DataPlan(tuple(streams), (*plan.phases, phase))


def check_unweighted_blend(split: Split, wanted: int, cycle: CyclicLayout | None) -> None:
    """Refuse a blend without weights if its one epoch is too short."""
    if split.weights is not None or len(split.slices) == 1:
        return
    counts = split.samples_per_epoch()
    fix = "put a weight before each prefix, which lets the data repeat"
    if 0 in counts:
        raise UserError(f"{split.slices[counts.index(0)].corpus.prefix} has less than one {split.name} sample; {fix}")
    if sum(counts) < wanted and not cycle:
        raise UserError(
            f"the run needs {wanted:,} {split.name} samples, and a blend without weights has only "
            f"one epoch, {sum(counts):,} samples; {fix}"
        )


def _check_cycle(phase: BlendPhase, split: Split) -> None:
    if phase.cycle and phase.size < phase.cycle.round_size:
        raise UserError(
            f"--dataloader-type cyclic needs a microbatch for each DP rank, {phase.cycle.round_size} samples, "
            f"but the {split.name} data has {phase.size}"
        )


def _new_stream(corpus_slice: CorpusSlice, seq_length: int, seed: int, num_samples: int | None) -> SampleStream:
    return SampleStream(
        content=corpus_slice.corpus.fingerprint,
        prefix=corpus_slice.absolute_prefix,
        documents=(corpus_slice.documents.start, corpus_slice.documents.stop),
        tokens=corpus_slice.tokens,
        seq_length=seq_length,
        seed=seed,
        groups=epoch_groups(corpus_slice.tokens, seq_length, num_samples),
    )


def _derived_seed(seed: int, *keys: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1)[0])

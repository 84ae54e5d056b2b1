"""Decide the data position of a resumed run: where its data continues.

As in Megatron, a run's position in its data is one number for each split: the consumed samples of `TrainState`,
which training/restore.py gives back to the trainer.

The next step reads the samples from there on, in any parallel layout. Megatron then rebuilds the order from the present
flags, so a new run length or blend silently reorders what was consumed. Here a checkpoint also holds a `DataRecord`
with each split's `DataPlan`, and `DataResume` changes only what lies after the consumed samples:

1. Take the checkpoint's plan. Megatron's checkpoints have none, so it is rebuilt from their flags.
2. List how the job's data differs from it, as `DataChange`s. Refuse one that repeats text, unless that is allowed.
3. If a change ends the present phase, start a new one at the consumed samples, with each corpus where it was left.
   Otherwise keep the phase, and lengthen it if the run needs more.

Corpora and a user's dataset take the same steps. Of a user's dataset, only the length is known.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from megalite.config.batch_sizes import BatchSizes
from megalite.config.data import SOURCE_FIELDS
from megalite.config.job import Config
from megalite.core.train_state import TrainState
from megalite.data.blending import samples_per_corpus
from megalite.data.gpt_dataset import Corpus, MockCorpus
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.plan import (
    BatchSizeChange,
    BlendPhase,
    CyclicLayout,
    DataPlan,
    DataRecord,
    append_phase,
    check_unweighted_blend,
    new_plan,
)
from megalite.data.splits import (
    TEST,
    TRAIN,
    VALID,
    Corpora,
    CorpusSlice,
    Split,
    data_folder,
    expand_data_args,
    split_from_flags,
)
from megalite.errors import PeerError, Report, UserError, some_of

if TYPE_CHECKING:
    from megalite.checkpoint.format import RunMetadata

_REPEAT_WARNING = "text that was read before may come again"
_BATCH_FIELDS = ("micro_batch_size", "global_batch_size", "rampup_batch_size", "step_batch_size_schedule")
_LENGTH_FIELDS = (
    "train_iters",
    "train_samples",
    "eval_iters",
    "eval_interval",
    "eval_global_batch_size",
    "start_eval_at_iter",
)
_ORDER_FIELDS = ("seed", "seq_length", "mid_level_dataset_surplus", "dataloader_type", "no_data_sharding")
_MODEL_PARALLEL_FIELDS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


@dataclass(frozen=True)
class DataChange:
    """One way in which a split differs from the checkpoint's."""

    description: str
    ends_phase: bool = True  # the present order cannot go on
    repeats: bool = False  # going on may bring back text that was read


class DataResume:
    """Plans a job's splits, given the run that it resumes, if any. The test split always starts at sample 0."""

    def __init__(self, config: Config, resumed: RunMetadata | None) -> None:
        self._config = config
        self._resumed = resumed
        self._state = resumed.progress if resumed else TrainState()
        # These three have a number of samples for each split.
        self.consumed = (self._state.consumed_train_samples, self._state.consumed_valid_samples, 0)
        self.needed = _consumed_at_end(config, self._state)
        train, valid, test = map(max, config.split_sizes, self.needed)
        self.sizes = (train, valid, test)  # what the datasets are asked for

        self._changes: dict[int, list[DataChange]] = {TRAIN: [], VALID: []}
        self._record = DataRecord()
        self._stored_config: Config | None = None  # only for a checkpoint without a record
        stored_cycle = None
        if resumed and resumed.data:
            self._record = DataRecord.from_json(resumed.data)
            stored_cycle = self._record.plans[TRAIN].phases[-1].cycle
        elif resumed:
            self._stored_config = config_from_checkpoint(resumed, config)
            self._record = DataRecord(batch_size_history=batch_sizes_from_flags(resumed, self._stored_config))
            stored_cycle = _cyclic_layout(self._stored_config)
        self.cycle = _cyclic_layout(config, stored_cycle)

    def plan(self, split: Split, corpora: Corpora | None = None) -> DataPlan:
        """Return a plan that keeps the split's consumed samples in place. A user's dataset has no `corpora`."""
        seed = self._config.run.seed
        consumed = self.consumed[split.index]
        needed = self.needed[split.index]
        if not consumed:
            return new_plan(split, seed, self.cycle)

        plan, changes = self._checkpoint_plan(split, corpora)
        plan = plan.up_to(consumed)
        if split.is_user_dataset:
            changes += _user_dataset_changes(plan.phases[-1], split, self.cycle)
        elif plan.phases:
            changes += _blend_changes(plan, split, self.cycle, consumed)
        self._refuse_repeats(split, changes)
        self._changes[split.index] = changes
        if not plan.phases:  # nothing is known of what was read
            return append_phase(plan, split, seed, self.cycle, start=consumed, wanted=split.num_samples)

        plan = _with_current_prefixes(plan, split)
        phase = plan.phases[-1]
        if any(change.ends_phase for change in changes):
            start = consumed
        elif phase.cycle is None:
            return replace(plan, phases=(*plan.phases[:-1], _resized(phase, split, needed)))
        elif _outgrows_cycles(phase, split, consumed, needed):
            start = phase.cycle_end(consumed)  # a cyclic order depends on its size, so it cannot be lengthened
        else:
            return plan

        wanted = max(needed - start, 1)
        if self.cycle:
            wanted += -wanted % self.cycle.round_size  # round up
        offsets = _offsets_at(start, phase, split, corpora) if corpora else ()
        return append_phase(plan, split, seed, self.cycle, start=start, wanted=wanted, offsets=offsets)

    def record(self, plans: Mapping[int, DataPlan]) -> DataRecord:
        """Return the record for this job's checkpoints. A split that it does not read keeps its plan."""
        history = self._record.batch_size_history
        if not history or history[-1].sizes != self._config.batch_sizes:
            history += (BatchSizeChange(self._state.iteration, self.consumed[TRAIN], self._config.batch_sizes),)
        return DataRecord(tuple(plans.get(index, plan) for index, plan in enumerate(self._record.plans)), history)

    def report_changes(self, report: Report, *, user_dataset: bool) -> None:
        """Say how the data differs from the checkpoint's. Call this after planning every split."""
        config = self._config
        if not self._resumed or config.run.skip_train:
            return
        training = _describe(self._changes[TRAIN])
        validation = [f"in validation, {text}" for text in _describe(self._changes[VALID]) if text not in training]
        descriptions = self._flag_changes(self._resumed, user_dataset) + training + validation
        if user_dataset:
            outcome = "the dataset function must keep earlier items in their places"
        elif any(change.repeats for change in self._changes[TRAIN]):
            outcome = "fresh epochs begin"
        else:
            outcome = "each corpus keeps its order"
        if descriptions:
            report(
                f"the data changed since the checkpoint: {'; '.join(descriptions)}. "
                f"Training carries on after {self.consumed[TRAIN]:,} samples, and {outcome}"
            )
        if self.cycle != _cyclic_layout(config):
            report(f"the data keeps the order that the run began with: {dataloader_flags(self.cycle)}")

    def _checkpoint_plan(self, split: Split, corpora: Corpora | None) -> tuple[DataPlan, list[DataChange]]:
        """Return the plan by which the checkpoint read a split, or else a stand-in and the reason for it."""
        if corpora is None:
            # A user's dataset with no past of its own is taken to have been read from its first item on.
            stand_in = new_plan(split, self._config.run.seed, self.cycle)
            if self._stored_config:
                return DataPlan((), (replace(stand_in.phases[0], cycle=_cyclic_layout(self._stored_config)),)), []
            phases = self._record.plans[split.index].up_to(self.consumed[split.index]).phases
            if phases and phases[-1].members:
                description = f"the dataset function takes the place of the data flags, and {_REPEAT_WARNING}"
                return stand_in, [DataChange(description, ends_phase=False)]
            return DataPlan((), phases or stand_in.phases), []
        if not self._stored_config:
            return self._record.plans[split.index], []
        try:
            return plan_from_flags(self._stored_config, split.index, corpora), []
        except PeerError:  # from a heartbeat
            raise
        except UserError as error:
            return DataPlan(), [DataChange(f"the checkpoint's order is unknown, because {error}", repeats=True)]

    def _refuse_repeats(self, split: Split, changes: Sequence[DataChange]) -> None:
        allowed = split.index != TRAIN or self._config.data.allow_data_repeats or self._config.run.skip_train
        if not allowed and any(change.repeats for change in changes):
            descriptions = "; ".join(change.description for change in changes)
            raise UserError(
                f"the data cannot carry on from the checkpoint without repeating text: {descriptions}. "
                "Undo that, add --allow-data-repeats to go on with fresh epochs, or begin a new run with --branch-from"
            )

    def _flag_changes(self, resumed: RunMetadata, user_dataset: bool) -> list[str]:
        """Describe the changed flags that leave a plan's order as it is."""
        config = self._config
        changes = []
        length = config.run_samples(self._state.iteration, self.consumed[TRAIN])
        if resumed.train_samples != length:
            changes.append(f"the run's length went from {resumed.train_samples:,} to {length:,} samples")
        history = self._record.batch_size_history
        if history and history[-1].sizes != config.batch_sizes:
            old = history[-1].sizes.at(self.consumed[TRAIN])
            new = config.batch_sizes.at(self.consumed[TRAIN])
            changes.append(f"the batch sizes changed (the next step has {new:,} samples, and would have had {old:,})")
        if resumed.flags.get("seed", config.run.seed) != config.run.seed:
            changes.append(f"--seed was {resumed.flags['seed']}")
        if user_dataset and resumed.flags.get("seq_length", config.data.seq_length) != config.data.seq_length:
            changes.append(f"--seq-length was {resumed.flags['seq_length']}")
        return changes


def corpora_read_by(run: RunMetadata, plan: DataPlan) -> list[str]:
    """Return the corpora of a job's training plan that an earlier run has trained on."""
    if not run.progress.consumed_train_samples:
        return []
    if not run.data:  # Megatron's flags tell only the paths
        words = [*(run.flags.get("data_path") or ()), *(run.flags.get("train_data_path") or ())]
        paths = {os.path.abspath(word) for word in words}
        return [stream.prefix for stream in plan.streams if stream.prefix in paths]
    read = defaultdict(list)
    for old in DataRecord.from_json(run.data).plans[TRAIN].streams:
        read[old.content].append(old)
    return [new.prefix for new in plan.streams if any(old.overlaps(range(*new.documents)) for old in read[new.content])]


def _consumed_at_end(config: Config, state: TrainState) -> tuple[int, int, int]:
    """Return the consumed samples of each split at the end of the job."""
    run = config.run
    last = state.iteration
    if not run.skip_train:
        last = max(last, config.last_iteration(state.iteration, state.consumed_train_samples))
    train = config.batch_sizes.samples_after(last - state.iteration, state.consumed_train_samples)
    validations = 1  # the final one
    if run.eval_interval:
        before_first = max(state.iteration, (run.start_eval_at_iter or 0) - 1)
        validations += max(last // run.eval_interval - before_first // run.eval_interval, 0)
    per_evaluation = config.split_sizes[TEST]
    valid = state.consumed_valid_samples + validations * per_evaluation if per_evaluation else 0
    return train, valid, per_evaluation


def _cyclic_layout(config: Config, stored: CyclicLayout | None = None) -> CyclicLayout | None:
    """A resumed run keeps its `stored` DP size and micro-batch size, unless --cyclic-layout gives others."""
    if config.data.dataloader_type != "cyclic":
        return None
    data_sharding = not config.data.no_data_sharding
    if config.data.cyclic_layout:
        dp_size, micro_batch_size = config.data.cyclic_layout
        return CyclicLayout(dp_size, micro_batch_size, data_sharding)
    if stored:
        return stored._replace(data_sharding=data_sharding)
    return CyclicLayout(config.data_parallel_size, config.run.micro_batch_size, data_sharding)


def dataloader_flags(cycle: CyclicLayout | None) -> str:
    if cycle is None:
        return "--dataloader-type single"
    sharding = "" if cycle.data_sharding else " --no-data-sharding"
    return f"--dataloader-type cyclic{sharding} --cyclic-layout {cycle.dp_size} {cycle.micro_batch_size}"


# Comparing a job's split with the last phase of the checkpoint's plan.


def _describe(changes: Sequence[DataChange]) -> list[str]:
    descriptions = [change.description for change in changes]
    if any(change.repeats for change in changes):
        descriptions.append(_REPEAT_WARNING)
    return descriptions


def _describe_new_order(old: CyclicLayout | None, new: CyclicLayout | None) -> str:
    return f"the order was that of {dataloader_flags(old)}, and is that of {dataloader_flags(new)}"


def _user_dataset_changes(phase: BlendPhase, split: Split, cycle: CyclicLayout | None) -> list[DataChange]:
    changes = []
    if split.num_samples != phase.size:
        reshuffled = phase.cycle is not None and split.num_samples < phase.size
        description = f"the dataset has {split.num_samples:,} samples, not {phase.size:,}"
        changes.append(DataChange(description, ends_phase=reshuffled, repeats=reshuffled))
    if cycle != phase.cycle:
        changes.append(DataChange(_describe_new_order(phase.cycle, cycle), repeats=True))
    elif cycle and split.num_samples > phase.size:
        changes.append(DataChange("the new ones join in the next cycle", ends_phase=False))
    return changes


def _blend_changes(plan: DataPlan, split: Split, cycle: CyclicLayout | None, consumed: int) -> list[DataChange]:
    phase = plan.phases[-1]
    members = plan.find_streams(split)
    joined = defaultdict(list)  # the corpora that were not in the phase, by what happened to them
    for member, corpus_slice in zip(members, split.slices, strict=True):
        if member is None:
            joined[_new_stream_change(plan, corpus_slice, split.config.seq_length)].append(corpus_slice.corpus.prefix)
        elif member not in phase.members:
            joined[DataChange("brought back {}")].append(corpus_slice.corpus.prefix)
    changes = [replace(change, description=change.description.format(some_of(joined[change]))) for change in joined]

    fingerprints = {corpus_slice.corpus.fingerprint for corpus_slice in split.slices}
    prefixes = {corpus_slice.absolute_prefix for corpus_slice in split.slices}
    old_streams = [plan.streams[member] for member in phase.members]
    dropped = [old.prefix for old in old_streams if old.content not in fingerprints and old.prefix not in prefixes]
    if dropped:
        changes.append(DataChange(f"dropped {some_of(dropped)}"))
    shares = dict(zip(members, split.shares(), strict=True))
    old_shares = zip(phase.members, phase.shares, strict=True)
    if not changes and not all(math.isclose(share, shares.get(member, 0)) for member, share in old_shares):
        changes.append(DataChange("the blend's weights changed"))
    if cycle != phase.cycle:
        changes.append(DataChange(_describe_new_order(phase.cycle, cycle)))

    # What half a cycle has read is scattered over the phase's corpora, so none has a point to go on from.
    mid_cycle = phase.cycle and (consumed - phase.start) % phase.cycle.cycle_size(phase.size) > 0
    if mid_cycle and set(members) & set(phase.members):
        changes = [replace(change, repeats=True) for change in changes]
    return changes


def _new_stream_change(plan: DataPlan, corpus_slice: CorpusSlice, seq_length: int) -> DataChange:
    """Say why a corpus has no stream in the plan. The description has {} in place of its prefix."""
    same_content = [stream for stream in plan.streams if stream.content == corpus_slice.corpus.fingerprint]
    if not same_content:
        if any(stream.prefix == corpus_slice.absolute_prefix for stream in plan.streams):
            return DataChange("the content of {} changed", repeats=True)  # perhaps documents were only added
        return DataChange("added {}")
    documents = corpus_slice.documents
    overlaps = any(old.overlaps(documents) for old in same_content)
    latest = same_content[-1]
    if latest.seq_length != seq_length:
        return DataChange(f"--seq-length was {latest.seq_length} for {{}}", repeats=overlaps)
    if range(*latest.documents) != documents:
        return DataChange("the split gives other documents of {}", repeats=overlaps)
    return DataChange("a second copy of {} was added", repeats=True)


# Continuing the checkpoint's plan.


def _with_current_prefixes(plan: DataPlan, split: Split) -> DataPlan:
    streams = list(plan.streams)
    for member, corpus_slice in zip(plan.find_streams(split), split.slices, strict=True):
        if member is not None:
            streams[member] = replace(streams[member], prefix=corpus_slice.absolute_prefix)
    return replace(plan, streams=tuple(streams))


def _resized(phase: BlendPhase, split: Split, needed: int) -> BlendPhase:
    """Fit a phase that is read in order to the job. Its samples keep their positions."""
    if split.is_user_dataset:
        return replace(phase, wanted=split.num_samples, size=split.num_samples)
    check_unweighted_blend(split, needed - phase.start, cycle=None)
    return replace(phase, size=max(phase.size, needed - phase.start))


def _outgrows_cycles(phase: BlendPhase, split: Split, consumed: int, needed: int) -> bool:
    if split.is_user_dataset:
        return split.num_samples > phase.size
    # A run that ends within a round of microbatches is laid out to read on into the next cycle.
    return needed > max(phase.cycle_end(consumed), phase.start + phase.wanted)


def _offsets_at(end: int, phase: BlendPhase, split: Split, corpora: Corpora) -> list[int]:
    """Return how many samples each stream has given if the phase ends at `end` consumed samples."""
    count = end - phase.start
    if phase.cycle and count:  # what a cycle has read is scattered, so all that the phase had is skipped
        count = phase.size
    counts = samples_per_corpus(corpora.cache, phase.shares, phase.size, count, data_folder(split.slices[0].corpus))
    offsets = list(phase.offsets)
    for member, samples in zip(phase.members, counts, strict=True):
        offsets[member] += samples
    return offsets


# Rebuilding the record from a checkpoint's flags, for Megatron's checkpoints and others that hold none.


def config_from_checkpoint(run: RunMetadata, config: Config) -> Config:
    """Return `config` with the flags that ordered the checkpoint's data. A flag that it lacks counts as unchanged."""
    flags = run.flags
    names = [*_BATCH_FIELDS, *_LENGTH_FIELDS, *_ORDER_FIELDS]
    if run.origin != "megalite":
        names = [name for name in names if name in flags]
    if any(flags.get(name) for name in SOURCE_FIELDS):
        names += [*SOURCE_FIELDS, "split"]
    defaults = {field.name: field.default for field in dataclasses.fields(config.data) + dataclasses.fields(config.run)}
    values = {name: defaults[name] if flags.get(name) is None else flags[name] for name in names}
    values = {name: value for name, value in values.items() if value is not dataclasses.MISSING}
    if run.train_samples:
        values["train_samples"] = run.train_samples

    # Of the layout, only the DP size orders data.
    model_parallel_size = math.prod(flags.get(name) or 1 for name in _MODEL_PARALLEL_FIELDS)
    dp_size = flags.get("data_parallel_size") or (flags.get("world_size") or 0) // model_parallel_size
    values |= dict.fromkeys(_MODEL_PARALLEL_FIELDS, 1)
    return config.with_flags(**values, world_size=dp_size or config.data_parallel_size, cyclic_layout=())


def batch_sizes_from_flags(run: RunMetadata, stored_config: Config) -> tuple[BatchSizeChange, ...]:
    """Return the batch-size history, which is empty if the flags do not explain the consumed samples."""
    # Megatron ignores --rampup-batch-size from 0.18 on.
    for sizes in (stored_config.batch_sizes, BatchSizes.constant(stored_config.global_batch_size)):
        if sizes.samples_after(run.progress.iteration) == run.progress.consumed_train_samples:
            return (BatchSizeChange(0, 0, sizes),)
    return ()


def plan_from_flags(stored_config: Config, index: int, corpora: Corpora) -> DataPlan:
    """Return the plan that the checkpoint's flags gave to a split. `corpora` are the present job's."""
    try:
        data = expand_data_args(stored_config.data)
    except UserError:  # the file of paths has moved
        data = replace(
            stored_config.data, **{name: getattr(corpora.config, name) for name in (*SOURCE_FIELDS, "split")}
        )
    split = split_from_flags(data, index, stored_config.split_sizes[index])
    if split is None:
        return DataPlan()
    if data.mock_data:
        split = split.with_corpora({"mock": MockCorpus(corpora.tokenizer.vocab_size, corpora.tokenizer.eod)})
    else:
        split = split.with_corpora(_find_old_corpora(split, corpora))
    return new_plan(split, stored_config.run.seed, _cyclic_layout(stored_config))


def _find_old_corpora(old: Split, corpora: Corpora) -> dict[str, Corpus]:
    """Find each corpus by path; or else by file name; or else, in a blend of as many corpora, by its position."""
    found: dict[str, Corpus] = {}
    for prefix in old.prefixes:
        if prefix in corpora.by_prefix:
            found[prefix] = corpora.by_prefix[prefix]
        elif Path(f"{prefix}.idx").is_file():
            found[prefix] = IndexedDataset(prefix, corpora.open_files)
    fingerprints = {corpus.fingerprint for corpus in found.values()}
    new_prefixes = corpora.splits[old.index].prefixes
    lost = [prefix for prefix in dict.fromkeys(old.prefixes) if prefix not in found]
    unmatched = [new for new in dict.fromkeys(new_prefixes) if corpora.by_prefix[new].fingerprint not in fingerprints]

    for prefix in list(lost):
        namesakes = [other for other in lost + unmatched if Path(other).name == Path(prefix).name]
        if len(namesakes) == 2 and namesakes[1] in unmatched:
            found[prefix] = corpora.by_prefix[namesakes[1]]
            lost.remove(prefix)
            unmatched.remove(namesakes[1])

    if lost and (len(old.prefixes) != len(new_prefixes) or len(lost) != len(unmatched)):
        raise UserError(f"{lost[0]} cannot be found")
    for prefix, new in zip(lost, unmatched, strict=False):
        found[prefix] = corpora.by_prefix[new]
        if old.index == TRAIN:
            corpora.report(f"warning: the checkpoint's {prefix} is gone; {new} is taken to be the same data")
    return found

"""Build the datasets that a job's plans stand for, as Megatron's `BlendedMegatronDatasetBuilder` does.

`PlannedCorpora` opens the corpora (splits.py), plans each split (resume.py), and then sizes or builds the indices.
Training, the dry run and `megalite index` all go through it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from megalite.config.flags import refuse
from megalite.config.job import Config
from megalite.config.training import RunConfig
from megalite.data.blending import BlendedDataset, blend_entry, cached_blend_indices
from megalite.data.fim import FillInTheMiddle
from megalite.data.gpt_dataset import ChainedDataset, Corpus, GPTDataset, GPTIndices, build_gpt_indices, gpt_index_bytes
from megalite.data.index_cache import ArraySlice, BuildProgress, CacheEntry, IndexCache, IndexFootprint, entry_name
from megalite.data.plan import BlendPhase, DataPlan, DataRecord, Epochs, SampleStream, new_plan, unblended_plan
from megalite.data.resume import DataResume
from megalite.data.splits import TRAIN, VALID, Corpora, Split, data_folder, short_names
from megalite.data.tokenizer.base import Tokenizer
from megalite.data.whole_corpus import whole_dataset
from megalite.errors import Report, UserError, some_of

if TYPE_CHECKING:
    from megalite.checkpoint.format import RunMetadata

MANY_EPOCHS = 20  # of a training corpus, which the dry run warns of

PhaseDataset = GPTDataset | ChainedDataset | BlendedDataset


class DatasetBuilder:
    """Builds the dataset of a phase of a plan, through the index cache. `corpora` are keyed by fingerprint."""

    def __init__(self, vocab_size: int, cache: IndexCache, packed: bool = False) -> None:
        self._vocab_size = vocab_size
        self._cache = cache
        self._packed = packed
        self._entry_names: dict[tuple[SampleStream, Epochs], str] = {}  # each costs a hash of all document lengths

    def build(self, plan: DataPlan, phase: BlendPhase, corpora: Mapping[str, Corpus]) -> PhaseDataset:
        first = plan.streams[phase.members[0]]
        if len(phase.members) == 1:
            self._cache.progress.begin(f"indexing {corpora[first.content].prefix}")
            return self._build_stream(first, corpora[first.content], phase.offsets[phase.members[0]], phase.size)
        folder = data_folder(corpora[first.content])
        dataset_index, sample_index, counts = cached_blend_indices(self._cache, phase.shares, phase.size, folder)
        datasets = []
        for number, (member, count) in enumerate(zip(phase.members, counts.tolist(), strict=True), 1):
            stream = plan.streams[member]
            corpus = corpora[stream.content]
            self._cache.progress.begin(f"indexing {corpus.prefix}, corpus {number:,} of {len(phase.members):,}")
            datasets.append(self._build_stream(stream, corpus, phase.offsets[member], count))
        return BlendedDataset(datasets, dataset_index, sample_index)

    def entries(self, plan: DataPlan, phase: BlendPhase, corpora: Mapping[str, Corpus]) -> list[CacheEntry]:
        """Return the cache entries that `build` will ask for.

        What each corpus gives to a blend is estimated, so an epoch of which one sample is read may be left out.
        """
        entries = []
        counts = [phase.size]
        if len(phase.members) > 1:
            first = plan.streams[phase.members[0]]
            entries.append(blend_entry(phase.shares, phase.size, data_folder(corpora[first.content])))
            counts = [max(int(share * phase.size) - 1, 0) for share in phase.shares]
        for member, count in zip(phase.members, counts, strict=True):
            stream = plan.streams[member]
            for epochs in stream.epochs(phase.offsets[member], phase.offsets[member] + count):
                entries.append(self._entry(stream, corpora[stream.content], epochs))
        return entries

    def _build_stream(
        self, stream: SampleStream, corpus: Corpus, offset: int, size: int
    ) -> GPTDataset | ChainedDataset:
        """Return the samples [offset, offset + size) of a stream."""
        datasets = []
        starts = []
        for epochs in stream.epochs(offset, offset + size):
            inputs = (range(*stream.documents), epochs.groups, stream.seq_length, epochs.seed)
            build = partial(build_gpt_indices, corpus.lengths, *inputs, self._cache.progress)
            indices = GPTIndices(*self._cache.get(self._entry(stream, corpus, epochs), build))
            datasets.append(GPTDataset(corpus, indices, self._vocab_size, self._packed))
            starts.append(epochs.samples.start - offset)
        if starts[0] == 0 and len(datasets[0]) == size:
            return datasets[0]
        return ChainedDataset(datasets, starts, size)

    def _entry(self, stream: SampleStream, corpus: Corpus, epochs: Epochs) -> CacheEntry:
        documents = range(*stream.documents)
        if (stream, epochs) not in self._entry_names:
            inputs = [ArraySlice(corpus.lengths, documents), documents, epochs.groups, stream.seq_length, epochs.seed]
            self._entry_names[stream, epochs] = entry_name("order", inputs)
        size, scratch = gpt_index_bytes(documents, sum(epochs.groups), len(epochs.samples))
        return CacheEntry(self._entry_names[stream, epochs], data_folder(corpus), size, scratch)


class PlannedCorpora:
    """A job's open corpora and their plans. All splits are checked before any is built, which can take an hour."""

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        vocab_size: int,
        resume: DataResume,
        report: Report,
        *,
        dry: bool = False,
        progress: BuildProgress | None = None,
    ) -> None:
        sizes = list(resume.sizes)
        if config.run.skip_train:
            sizes[TRAIN] = 0
        self.corpora = Corpora(config.data, tokenizer, sizes, vocab_size, report, dry=dry, progress=progress)
        planned = [index for index in self.corpora.splits if index != VALID or config.run.blends_validation]
        self.plans = {index: resume.plan(self.corpora.splits[index], self.corpora) for index in planned}
        self._vocab_size = vocab_size
        self._resume = resume
        self._builder = DatasetBuilder(vocab_size, self.corpora.cache, config.data.dataloader_inter_document_masking)

        valid = self.corpora.splits.get(VALID)
        self._valid_sets = _plan_valid_sets(valid, config.run) if valid else {}

    def footprint(self) -> IndexFootprint:
        entries = []
        for index, plan in self.plans.items():
            for phase in plan.phases_from(self._resume.consumed[index]):
                entries += self._builder.entries(plan, phase, self.corpora.splits[index].by_fingerprint())
        for split, set_plan in self._valid_sets.values():
            if set_plan:
                entries += self._builder.entries(set_plan, set_plan.phases[0], split.by_fingerprint())
        return IndexFootprint(entries, self.corpora.cache)

    def build(self) -> tuple[dict[int, list[PhaseDataset]], dict[str, PhaseDataset]]:
        """Return each split's dataset for each phase still to be read, and the validation sets by name."""
        datasets = {}
        for index, plan in self.plans.items():
            split = self.corpora.splits[index]
            consumed = self._resume.consumed[index]
            self.corpora.report(_describe_split(split, self._resume.needed[index] - consumed if consumed else None))
            phases = plan.phases_from(consumed)
            datasets[index] = [self._builder.build(plan, phase, split.by_fingerprint()) for phase in phases]
        valid_sets: dict[str, PhaseDataset] = {}
        for name, (split, set_plan) in self._valid_sets.items():
            if set_plan:
                valid_sets[name] = self._builder.build(set_plan, set_plan.phases[0], split.by_fingerprint())
            else:
                valid_sets[name] = whole_dataset(split, self._vocab_size)
        for line in self.describe_valid_sets():
            self.corpora.report(line)
        return datasets, valid_sets

    def describe_valid_sets(self) -> Iterator[str]:
        if VALID in self.plans:  # they are then the blend's corpora, which are described with it
            return
        for name, (split, plan) in self._valid_sets.items():
            tokens = sum(corpus_slice.tokens for corpus_slice in split.slices)
            read = "" if plan else ", all of which each validation reads"
            yield f"validation set {name}: {split.entries[0]} gives it {tokens:,} tokens{read}"


def _plan_valid_sets(valid: Split, run: RunConfig) -> dict[str, tuple[Split, DataPlan | None]]:
    """Return the corpora that are validated on alone, by name. One that is read whole has no plan."""
    splits = valid.by_entry()
    if run.blends_validation and not (run.eval_per_corpus and len(splits) > 1):
        return {}
    names = run.set_names(len(splits)) if run.multiple_validation_sets else short_names(valid.entries)

    def plan(split: Split) -> DataPlan | None:
        if run.full_validation:
            return None
        if run.multiple_validation_sets or len(split.slices) > 1:
            return new_plan(split, run.seed, cycle=None)
        return unblended_plan(split, run.seed)

    return {name: (split, plan(split)) for name, split in zip(names, splits, strict=True)}


def _describe_split(split: Split, samples_left: int | None) -> str:
    """`samples_left` is None for a split that is read from its start."""
    samples = split.num_samples if samples_left is None else samples_left
    documents = sum(len(corpus_slice.documents) for corpus_slice in split.slices)
    tokens = sum(corpus_slice.tokens for corpus_slice in split.slices)
    epochs = samples * split.config.seq_length / tokens
    unit = "samples" if samples_left is None else "more samples"
    source = split.slices[0].corpus.prefix if len(split.slices) == 1 else f"a blend of {len(split.slices)} corpora"
    return (
        f"{split.name} data: {samples:,} {unit} from {source}, which gives it "
        f"{documents:,} documents and {tokens:,} tokens ({epochs:,.2f} epochs)"
    )


def describe_data(
    config: Config, tokenizer: Tokenizer, vocab_size: int, resumed: RunMetadata | None, report: Report
) -> DataRecord:
    """Make the checks of `open_data`, and say what each corpus is to give. It writes nothing and builds no index."""
    if config.data.needs_eod:
        _ = tokenizer.eod  # raises if the tokenizer has none
    if config.fim.fim_data:
        FillInTheMiddle(config.fim, tokenizer, config.run.seed)  # raises if the tokenizer lacks a token
    resume = DataResume(config, resumed)
    planned = PlannedCorpora(config, tokenizer, vocab_size, resume, report, dry=True)
    for index in planned.plans:
        consumed = resume.consumed[index]
        samples = resume.needed[index] - consumed
        after = f" after the first {consumed:,}" if consumed else ""
        split = planned.corpora.splits[index]
        report(f"{split.name} data: {samples:,} samples{after}")
        for line in _describe_reading(split, samples):
            report(line)
    for line in planned.describe_valid_sets():
        report(line)
    footprint = planned.footprint()
    report(footprint.describe())
    for problem in footprint.problems(ranks_on_node=1):
        report(f"warning: on this machine, {problem}")  # the job's nodes may be larger
    resume.report_changes(report, user_dataset=False)
    return resume.record(planned.plans)


def _describe_reading(split: Split, samples: int) -> Iterator[str]:
    """Say what each entry of the blend gives to that many samples."""
    shares = iter(split.shares())
    repeated = []
    for entry in split.by_entry():
        share = sum(itertools.islice(shares, len(entry.slices)))
        documents = sum(len(corpus_slice.documents) for corpus_slice in entry.slices)
        tokens = sum(corpus_slice.tokens for corpus_slice in entry.slices)
        read = round(samples * share) * split.config.seq_length
        name = entry.slices[0].corpus.prefix
        if len(entry.slices) > 1:
            name = f"{entry.entries[0]} ({len(entry.slices):,} shards)"
        yield (
            f"  {name}: weight {share:.4g}, {documents:,} documents, {tokens:,} tokens; "
            f"the run reads {read:,} tokens, {read / tokens:,.2f} epochs"
        )
        if read > MANY_EPOCHS * tokens:
            repeated.append(f"{name} {read / tokens:,.0f} times")
    if repeated and split.index == TRAIN and not split.config.mock_data:
        yield f"warning: the run reads {some_of(repeated)}; check the weights, the paths and the run's length"


def build_indices(
    config: Config, tokenizer: Tokenizer, vocab_size: int, resumed: RunMetadata | None, report: Report
) -> None:
    """Fill the cache with what `open_data` would build."""
    resume = DataResume(config, resumed)
    planned = PlannedCorpora(config, tokenizer, vocab_size, resume, report, progress=BuildProgress(report))
    footprint = planned.footprint()
    refuse(footprint.problems(ranks_on_node=1)[:1])
    if not footprint.unstored:
        planned.build()
        footprint = planned.footprint()
    if footprint.missing:
        raise UserError("the sample indices cannot be stored; give the job a folder for them as --data-cache-path")
    report(footprint.describe())

"""Build a job's datasets and loaders, as Megatron's `build_train_valid_test_data_loaders` does.

`open_data` opens the corpora (splits.py), plans each split (resume.py), builds the indices that the plans stand for or
finds them in the cache, and makes the loaders. The dry run and `megalite index` stop part of the way.
"""

from __future__ import annotations

import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megalite.cluster.device import local_rank
from megalite.config.flags import refuse
from megalite.config.job import Config
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.mpu import MPU
from megalite.data.blending import BlendedDataset, blend_entry, cached_blend_indices
from megalite.data.dataloader import BatchLoader, Collator, Dataset, Sampler, prefetch_thread
from megalite.data.gpt_dataset import ChainedDataset, Corpus, GPTDataset, GPTIndices, build_gpt_indices, gpt_index_bytes
from megalite.data.index_cache import (
    REPORT_SECONDS,
    ArraySlice,
    BuildProgress,
    CacheEntry,
    IndexCache,
    IndexFootprint,
    entry_name,
)
from megalite.data.open_files import DataFile
from megalite.data.plan import BlendPhase, DataPlan, Epochs, SampleStream, unblended_plan
from megalite.data.resume import DataResume
from megalite.data.splits import TEST, TRAIN, VALID, Corpora, Split, data_folder
from megalite.data.tokenizer import Tokenizer
from megalite.errors import Report, UserError, some_of

if TYPE_CHECKING:
    from megalite.checkpoint.manifest import RunMetadata


@dataclass(frozen=True, kw_only=True)
class JobData:
    train: BatchLoader
    valid: BatchLoader | None
    test: BatchLoader | None
    valid_by_corpus: dict[str, BatchLoader]  # with --eval-per-corpus
    record: dict[str, Any] | None  # for `RunMetadata.data`
    files: Sequence[DataFile] = ()  # the same on every rank

    def check_files(self, world: Group, report: Report) -> None:
        """All ranks call this before a save. If any has noticed a changed file, all raise the error that names it.

        Every read is checked already. This is for prefetched reads, and for files that were not read lately.
        """

        def check() -> list[tuple[str, str | None]]:
            for file in self.files:
                if file.error:
                    raise UserError(file.error)
            # Each file is checked by one rank, or thousands of ranks would flood the metadata server.
            warnings = [(str(file.path), file.revalidate()) for file in self.files[world.index :: world.size]]
            return [(path, warning) for path, warning in warnings if warning]

        if not self.files:
            return
        paths_by_warning = defaultdict(list)
        for warnings in all_ranks_or_raise(world, check):
            for path, warning in warnings:
                paths_by_warning[warning].append(path)
        for warning, paths in paths_by_warning.items():
            report(f"warning: {some_of(paths)}: {warning}")

    def close(self) -> None:
        for loader in (self.train, self.valid, self.test, *self.valid_by_corpus.values()):
            if loader is not None:
                loader.close()


def open_data(
    config: Config,
    mpu: MPU,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    user_datasets: Callable[[tuple[int, int, int]], Any] | None,
    resumed: RunMetadata | None,
    report: Report,
) -> JobData:
    """`user_datasets(sizes)` replaces the data flags. `resumed` is the run that this one continues."""
    refuse(list(config.data.order_problems()))
    resume = DataResume(config, resumed)
    collate = Collator(config, tokenizer, vocab_size, mpu.row.index)
    files: Sequence[DataFile] = ()
    by_corpus: dict[str, Dataset] = {}
    if user_datasets is not None:
        for note in config.data.notes_for_own_dataset():
            report(note)
        torch.manual_seed(config.run.seed)
        plans, samplers = _user_samplers(user_datasets(resume.sizes), config, resume, report)
    else:
        assert tokenizer is not None
        heartbeat = _Heartbeat(mpu.world, 60 * config.parallel.distributed_timeout_minutes, report)
        progress = BuildProgress(report, heartbeat.beat, heartbeat.interval)
        # The first rank of each node builds the indices. The others then find them in the cache, and share its pages.
        builds = local_rank() == 0
        if not builds:
            heartbeat.barrier()
        planned = _PlannedCorpora(config, tokenizer, vocab_size, resume, report, progress=progress)
        if builds:
            ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            refuse(planned.footprint().problems(ranks_on_node)[:1])
        samplers, by_corpus = planned.build()
        progress.close()
        if builds:
            heartbeat.barrier()
        heartbeat.barrier()  # the others have to read the indices too
        _check_same_data(planned.corpora, mpu.world)
        plans = planned.plans
        files = planned.corpora.files
    resume.report_changes(report, user_dataset=user_datasets is not None)
    if config.run.eval_per_corpus and not by_corpus:
        report("--eval-per-corpus has no effect, since the validation data is not a blend")

    loader = partial(BatchLoader, collate=collate, config=config, mpu=mpu)
    thread = prefetch_thread(mpu.device)  # shared, since there may be thousands of corpora
    return JobData(
        train=loader(samplers.get(TRAIN, ()), sizes=config.batch_sizes),  # empty with --skip-train
        valid=loader(samplers[VALID]) if VALID in samplers else None,
        test=loader(samplers[TEST]) if TEST in samplers else None,
        valid_by_corpus={name: loader(dataset, thread=thread) for name, dataset in by_corpus.items()},
        record=resume.record(plans).to_json(),
        files=files,
    )


def describe_data(
    config: Config, tokenizer: Tokenizer, vocab_size: int, resumed: RunMetadata | None, report: Report
) -> None:
    """Make the checks of `open_data`, and say what each corpus is to give. It writes nothing and builds no index."""
    Collator(config, tokenizer)  # for its checks
    resume = DataResume(config, resumed)
    planned = _PlannedCorpora(config, tokenizer, vocab_size, resume, report, dry=True)
    for index, split in planned.corpora.splits.items():
        consumed = resume.consumed[index]
        samples = resume.needed[index] - consumed
        after = f" after the first {consumed:,}" if consumed else ""
        report(f"{split.name} data: {samples:,} samples{after}")
        for corpus_slice, share in zip(split.slices, split.shares(), strict=True):
            tokens = round(samples * share) * config.data.seq_length
            report(
                f"  {corpus_slice.corpus.prefix}: weight {share:.4g}, {len(corpus_slice.documents):,} documents, "
                f"{corpus_slice.tokens:,} tokens; the run reads {tokens:,} tokens, "
                f"{tokens / corpus_slice.tokens:,.2f} epochs"
            )
    footprint = planned.footprint()
    report(footprint.describe())
    for problem in footprint.problems(ranks_on_node=1):
        report(f"warning: on this machine, {problem}")  # the job's nodes may be larger
    resume.report_changes(report, user_dataset=False)


def build_indices(
    config: Config, tokenizer: Tokenizer, vocab_size: int, resumed: RunMetadata | None, report: Report
) -> None:
    """Fill the cache with what `open_data` would build."""
    resume = DataResume(config, resumed)
    planned = _PlannedCorpora(config, tokenizer, vocab_size, resume, report, progress=BuildProgress(report))
    footprint = planned.footprint()
    refuse(footprint.problems(ranks_on_node=1)[:1])
    if not footprint.unstored:
        planned.build()
        footprint = planned.footprint()
    if footprint.missing:
        raise UserError("the sample indices cannot be stored; give the job a folder for them as --data-cache-path")
    report(footprint.describe())


class DatasetBuilder:
    """Builds the dataset of a phase of a plan, through the index cache. `corpora` are keyed by fingerprint."""

    def __init__(self, vocab_size: int, cache: IndexCache, packed: bool = False) -> None:
        self._vocab_size = vocab_size
        self._cache = cache
        self._packed = packed
        self._entry_names: dict[tuple[SampleStream, Epochs], str] = {}  # each costs a hash of all document lengths

    def build(
        self, plan: DataPlan, phase: BlendPhase, corpora: Mapping[str, Corpus]
    ) -> GPTDataset | ChainedDataset | BlendedDataset:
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


class _PlannedCorpora:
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
        self.plans = {index: resume.plan(split, self.corpora) for index, split in self.corpora.splits.items()}
        self._resume = resume
        self._builder = DatasetBuilder(vocab_size, self.corpora.cache, config.data.dataloader_inter_document_masking)

        self._per_corpus: dict[str, tuple[Split, DataPlan]] = {}  # for --eval-per-corpus, by name
        valid = self.corpora.splits.get(VALID)
        if config.run.eval_per_corpus and valid and len(valid.slices) > 1:
            names = _short_names([corpus_slice.corpus.prefix for corpus_slice in valid.slices])
            for name, corpus_slice in zip(names, valid.slices, strict=True):
                alone = replace(valid, slices=[corpus_slice])
                self._per_corpus[name] = (alone, unblended_plan(alone, config.run.seed))

    def footprint(self) -> IndexFootprint:
        entries = []
        for index, plan in self.plans.items():
            for phase in plan.phases_from(self._resume.consumed[index]):
                entries += self._builder.entries(plan, phase, self.corpora.splits[index].by_fingerprint())
        for split, plan in self._per_corpus.values():
            entries += self._builder.entries(plan, plan.phases[0], split.by_fingerprint())
        return IndexFootprint(entries, self.corpora.cache)

    def build(self) -> tuple[dict[int, Dataset], dict[str, Dataset]]:
        """Return the sampler of each split, and the datasets of --eval-per-corpus by name."""
        samplers: dict[int, Dataset] = {}
        for index, plan in self.plans.items():
            split = self.corpora.splits[index]
            self.corpora.report(_describe_split(split))
            phases = plan.phases_from(self._resume.consumed[index])
            datasets = [self._builder.build(plan, phase, split.by_fingerprint()) for phase in phases]
            samplers[index] = Sampler(phases, datasets, self._resume.needed[index])
        by_corpus: dict[str, Dataset] = {}
        for name, (split, plan) in self._per_corpus.items():
            by_corpus[name] = self._builder.build(plan, plan.phases[0], split.by_fingerprint())
        return samplers, by_corpus


def _describe_split(split: Split) -> str:
    documents = sum(len(corpus_slice.documents) for corpus_slice in split.slices)
    tokens = sum(corpus_slice.tokens for corpus_slice in split.slices)
    epochs = split.num_samples * split.config.seq_length / tokens
    source = split.slices[0].corpus.prefix if len(split.slices) == 1 else f"a blend of {len(split.slices)} corpora"
    return (
        f"{split.name} data: {split.num_samples:,} samples from {source}, which gives it "
        f"{documents:,} documents and {tokens:,} tokens ({epochs:,.2f} epochs)"
    )


def _short_names(prefixes: Sequence[str]) -> list[str]:
    """Name each corpus by the fewest last components of its path that tell them all apart."""
    paths = [Path(prefix.removesuffix("_text_document")).parts for prefix in prefixes]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*path[-depth:])) for path in paths]
        if len(set(names)) == len(set(prefixes)):
            return names
    return list(prefixes)


def _user_samplers(
    datasets: Any, config: Config, resume: DataResume, report: Report
) -> tuple[dict[int, DataPlan], dict[int, Dataset]]:
    """Return the plan and the sampler of each split, given what the user's dataset function returned."""
    if not isinstance(datasets, tuple | list) or len(datasets) != 3 or datasets[TRAIN] is None:
        raise UserError("the dataset function must return (train, valid, test), of which the last two may be None")
    plans = {}
    samplers: dict[int, Dataset] = {}
    for index, dataset in enumerate(datasets):
        if index != TRAIN and (not resume.sizes[index] or dataset is None or len(dataset) == 0):
            continue
        plans[index] = resume.plan(Split(index, config.data, len(dataset)))
        phases = plans[index].phases_from(resume.consumed[index])
        samplers[index] = Sampler(phases, [dataset] * len(phases), resume.needed[index])
    if resume.cycle:
        return plans, samplers

    needed = resume.needed[TRAIN] - plans[TRAIN].phases[-1].start
    if len(datasets[TRAIN]) < needed:
        raise UserError(
            f"the run needs {needed} training samples, but the dataset has {len(datasets[TRAIN])}; "
            "--dataloader-type cyclic would repeat them"
        )
    if VALID in plans and len(datasets[VALID]) < resume.needed[VALID]:
        report(
            f"the validations read {resume.needed[VALID]:,} samples, so the dataset's {len(datasets[VALID]):,} repeat"
        )
    return plans, samplers


def _check_same_data(corpora: Corpora, world: Group) -> None:
    """Without a shared file system each node has a copy of its own, and a stale one would give other samples."""
    fingerprints = [corpus.fingerprint for corpus in corpora.by_prefix.values()]
    checksums = world.gather_json(zlib.crc32("".join(fingerprints).encode()))  # short, for thousands of ranks
    if len(set(checksums)) == 1:
        return
    rank = next(rank for rank, checksum in enumerate(checksums) if checksum != checksums[0])
    gathered = world.gather_json([list(corpora.by_prefix), fingerprints])
    prefixes, expected = gathered[0]
    _, actual = gathered[rank]
    differing = [prefix for prefix, ours, theirs in zip(prefixes, expected, actual, strict=False) if ours != theirs]
    name = differing[0] if differing else "the blend"
    raise UserError(f"{name} has other content on rank {rank} than on rank 0; give every node the same copy")


class _Heartbeat:
    """A barrier that outlasts --distributed-timeout-minutes for as long as the ranks at work make progress.

    Ranks at the barrier keep an all-reduce open, and a rank at work joins it now and then with `beat`. So no collective
    is open for long. If a rank dies or is stuck, the usual timeout ends the job, and the watchdog shows where it is.
    """

    def __init__(self, world: Group, timeout: float, report: Report) -> None:
        self._world = world
        self._report = report
        self.interval = min(timeout / 10, REPORT_SECONDS)  # seconds between beats

    def beat(self) -> None:
        self._count_working_ranks(working=1.0)

    def barrier(self) -> None:
        started = time.monotonic()
        while working := self._count_working_ranks(working=0.0):
            seconds = time.monotonic() - started
            self._report(f"  waiting for {working:,} of the ranks to prepare their data ({seconds:,.0f} s so far)")

    def _count_working_ranks(self, working: float) -> int:
        if self._world.size == 1:
            return 0
        flag = torch.full((1,), working, device=self._world.device)
        return int(self._world.all_reduce(flag).wait().item())


class SampleBuilder(DatasetBuilder):  # SHIM: use DatasetBuilder(vocab_size, cache).build
    def __init__(self, vocab_size: int, cache: IndexCache, progress: BuildProgress) -> None:
        super().__init__(vocab_size, cache)

    def phase(self, plan: DataPlan, phase: BlendPhase, corpora: Mapping[str, Corpus]) -> Any:
        return self.build(plan, phase, corpora)

"""A job's data: its three loaders, and what a checkpoint keeps of them."""

from __future__ import annotations

import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megalite.cluster.device import local_rank
from megalite.config.flags import refuse
from megalite.config.job import Config
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.mpu import MPU
from megalite.data.batches import BatchLoader, Collator, Dataset, reader_thread
from megalite.data.heartbeat import Heartbeat
from megalite.data.index_size import IndexSize
from megalite.data.open_files import DataFile
from megalite.data.plan import Plan
from megalite.data.progress import BuildProgress
from megalite.data.resume import Position
from megalite.data.samples import WithDocumentStarts
from megalite.data.sources import Part
from megalite.data.splits import Corpora
from megalite.data.timeline import Timeline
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

        Every read is checked already. This is for the reads ahead, and for files that were not read lately.
        """

        def check() -> list[tuple[str, str]]:
            for file in self.files:
                if file.error:
                    raise UserError(file.error)
            # Each file is looked at by one rank, or thousands of ranks would flood the metadata server.
            own = self.files[world.index :: world.size]
            return [(str(file.path), event) for file in own if (event := file.revalidate())]

        if not self.files:
            return
        paths_by_event = defaultdict(list)
        for events in all_ranks_or_raise(world, check):
            for path, event in events:
                paths_by_event[event].append(path)
        for event, paths in paths_by_event.items():
            report(f"warning: {some_of(paths)}: {event}")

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
    position = Position(config, resumed)
    collate = Collator(config, tokenizer, vocab_size, mpu.row.index)
    files: Sequence[DataFile] = ()
    by_corpus: dict[str, Dataset] = {}
    if user_datasets is not None:
        for note in config.data.notes_for_own_dataset():
            report(note)
        torch.manual_seed(config.run.seed)
        plans, datasets = _own_splits(user_datasets(position.sizes), position, report)
    else:
        assert tokenizer is not None
        heartbeat = Heartbeat(mpu.world, 60 * config.parallel.distributed_timeout_minutes, report)
        progress = BuildProgress(report, heartbeat.beat, heartbeat.interval)
        # The first rank of each node builds the indices. The others then find them in the cache, and share its pages.
        if local_rank():
            heartbeat.wait_for_all()
        corpora = Corpora(config.data, tokenizer, position.corpus_sizes, vocab_size, report, progress=progress)
        plans = _plan_splits(corpora, position)
        if not local_rank():
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            refuse(_index_size(config, corpora, position, plans).problems(ranks)[:1])
        datasets, by_corpus = _read_splits(config, corpora, position, plans)
        progress.close()
        if not local_rank():
            heartbeat.wait_for_all()
        heartbeat.wait_for_all()  # the others have to read the indices too
        _check_same_data(corpora, mpu.world)
        files = corpora.files
    position.announce(report, own_data=user_datasets is not None)
    if config.run.eval_per_corpus and not by_corpus:
        report("--eval-per-corpus has no effect, since the validation data is not a blend")

    train = BatchLoader(datasets[0] or (), collate, config, mpu, config.batch_sizes)  # empty with --skip-train
    valid, test = (None if dataset is None else BatchLoader(dataset, collate, config, mpu) for dataset in datasets[1:])
    thread = reader_thread(mpu.device)  # one, since there may be thousands of corpora
    loaders = {name: BatchLoader(dataset, collate, config, mpu, thread=thread) for name, dataset in by_corpus.items()}
    record = position.record(plans).to_json()
    return JobData(train=train, valid=valid, test=test, valid_by_corpus=loaders, record=record, files=files)


def describe_data(
    config: Config, tokenizer: Tokenizer, vocab_size: int, resumed: RunMetadata | None, report: Report
) -> None:
    """Make the checks of `open_data`, and say what each corpus is to give. It writes nothing and builds no index."""
    Collator(config, tokenizer)
    position = Position(config, resumed)
    corpora = Corpora(config.data, tokenizer, position.corpus_sizes, vocab_size, report, dry=True)
    plans = _plan_splits(corpora, position)
    for split, source in enumerate(corpora.sources):
        if source is None:
            continue
        shares = corpora.planner(split, config.run.seed, None).shares()
        consumed, parts = position.consumed[split], corpora.parts[split]
        samples = position.needed[split] - consumed
        report(f"{source.name} data: {samples:,} samples" + (f" after the first {consumed:,}" if consumed else ""))
        for part, share in zip(parts, shares, strict=True):
            tokens = round(samples * share) * config.data.seq_length
            report(
                f"  {part.corpus.prefix}: weight {share:.4g}, {len(part.documents):,} documents, "
                f"{part.tokens:,} tokens; the run reads {tokens:,} tokens, {tokens / part.tokens:,.2f} epochs"
            )
    size = _index_size(config, corpora, position, plans)
    report(size.describe())
    for problem in size.problems(ranks_on_node=1):
        report(f"warning: on this machine, {problem}")  # the job's nodes may be larger
    position.announce(report, own_data=False)


def build_indices(
    config: Config, tokenizer: Tokenizer, vocab_size: int, resumed: RunMetadata | None, report: Report
) -> None:
    """Fill the cache with what `open_data` would build."""
    position, progress = Position(config, resumed), BuildProgress(report)
    corpora = Corpora(config.data, tokenizer, position.corpus_sizes, vocab_size, report, progress=progress)
    plans = _plan_splits(corpora, position)
    size = _index_size(config, corpora, position, plans)
    refuse(size.problems(ranks_on_node=1)[:1])
    if not size.has_no_folder:
        _read_splits(config, corpora, position, plans)
        size = _index_size(config, corpora, position, plans)
    if size.missing:
        raise UserError("the sample indices cannot be stored; give the job a folder for them as --data-cache-path")
    report(size.describe())


def _check_same_data(corpora: Corpora, world: Group) -> None:
    """Without a shared file system each node has a copy of its own, and a stale one would give other samples."""
    contents = [corpus.fingerprint for corpus in corpora.opened.values()]
    if len(set(world.gather_json(zlib.crc32("".join(contents).encode())))) == 1:  # short, for thousands of ranks
        return
    first, *others = world.gather_json([list(corpora.opened), contents])
    rank, theirs = next((rank, theirs) for rank, (_, theirs) in enumerate(others, 1) if theirs != first[1])
    name = next((name for name, ours, other in zip(*first, theirs, strict=False) if ours != other), "the blend")
    raise UserError(f"{name} has other content on rank {rank} than on rank 0; give every node the same copy")


def _plan_splits(corpora: Corpora, position: Position) -> list[Plan | None]:
    """Every split is checked before any is built, since building can take an hour."""
    return [position.plan(split, corpora) if source else None for split, source in enumerate(corpora.sources)]


def _validated_alone(config: Config, corpora: Corpora) -> list[Part]:
    parts = corpora.parts[1]
    return parts if config.run.eval_per_corpus and len(parts) > 1 else []


def _index_size(config: Config, corpora: Corpora, position: Position, plans: Sequence[Plan | None]) -> IndexSize:
    entries = []
    for split, plan in enumerate(plans):
        if plan is not None:
            entries += corpora.entries(split, plan, plan.ahead(position.consumed[split]))
    for part in _validated_alone(config, corpora):
        entries += corpora.entries_alone(part, config.run.seed, position.sizes[1])
    return IndexSize(entries, corpora.builder.cache)


def _read_splits(
    config: Config, corpora: Corpora, position: Position, plans: Sequence[Plan | None]
) -> tuple[list[Dataset | None], dict[str, Dataset]]:
    """Each split's samples, and the validation samples by corpus."""

    def prepared(samples: Any) -> Dataset:
        return WithDocumentStarts(samples) if config.data.dataloader_inter_document_masking else samples

    datasets: list[Dataset | None] = [None] * len(plans)
    for split, plan in enumerate(plans):
        if plan is not None:
            phases = plan.ahead(position.consumed[split])
            windows = [prepared(samples) for samples in corpora.build(split, plan, phases)]
            datasets[split] = Timeline(phases, windows, position.needed[split])

    by_corpus = {}
    if parts := _validated_alone(config, corpora):
        for name, part in zip(_short_names([part.corpus.prefix for part in parts]), parts, strict=True):
            by_corpus[name] = prepared(corpora.alone(part, config.run.seed, position.sizes[1]))
    return datasets, by_corpus


def _own_splits(splits: Any, position: Position, report: Report) -> tuple[list[Plan | None], list[Dataset | None]]:
    if not isinstance(splits, tuple | list) or len(splits) != 3 or splits[0] is None:
        raise UserError("the dataset function must return (train, valid, test), of which the last two may be None")
    plans: list[Plan | None] = [None] * 3
    datasets: list[Dataset | None] = [None] * 3
    for split, dataset in enumerate(splits):
        if split == 0 or (position.sizes[split] and dataset is not None and len(dataset)):
            plans[split] = plan = position.own_plan(split, len(dataset))
            phases = plan.ahead(position.consumed[split])
            datasets[split] = Timeline(phases, [dataset] * len(phases), position.needed[split])
    if plans[1] and not position.cycle and len(splits[1]) < position.needed[1]:
        report(f"the validations read {position.needed[1]:,} samples, so the dataset's {len(splits[1]):,} repeat")
    return plans, datasets


def _short_names(prefixes: Sequence[str]) -> list[str]:
    """As few of each path's last parts as tell them apart. A corpus that is named twice has one name."""
    paths = [Path(prefix.removesuffix("_text_document")).parts for prefix in prefixes]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*path[-depth:])) for path in paths]
        if len(set(names)) == len(set(prefixes)):
            return names
    return list(prefixes)

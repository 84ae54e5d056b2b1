"""The data loaders of a job, which turn each split's samples into one rank's microbatches.

`open_data` is Megatron's `build_train_valid_test_data_loaders`. Each `BatchLoader` that it returns takes samples from a
`Sampler`, stacks them with a `Collator`, and prefetches on another thread.
"""

from __future__ import annotations

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from megalite import launcher_env
from megalite.config.batch_sizes import BatchSizes
from megalite.config.flags import refuse
from megalite.config.job import Config
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.mpu import MPU
from megalite.core.sharding import round_up
from megalite.core.units import Microbatch
from megalite.data.builder import PlannedCorpora
from megalite.data.collator import ON_HOST, Collator
from megalite.data.fim import FillInTheMiddle, FIMDataset
from megalite.data.index_cache import REPORT_SECONDS, BuildProgress
from megalite.data.open_files import DataFile
from megalite.data.plan import DataPlan
from megalite.data.resume import DataResume
from megalite.data.sampler import Dataset, Sampler
from megalite.data.splits import TEST, TRAIN, VALID, Corpora, Split
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import Report, UserError, some_of
from megalite.launcher_env import local_rank

if TYPE_CHECKING:
    from megalite.checkpoint.format import RunMetadata

PREFETCH_STEPS = 2


def _prefetch_thread(device: torch.device) -> ThreadPoolExecutor:
    # A thread that pins memory would otherwise open a context on GPU 0.
    set_device = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    return ThreadPoolExecutor(1, "batches", set_device)


class BatchLoader:
    """A step reads the samples [consumed, consumed + global batch) in every layout, so there is no state to save."""

    def __init__(
        self,
        samples: Dataset,
        collate: Collator,
        config: Config,
        mpu: MPU,
        sizes: BatchSizes | None = None,
        thread: ThreadPoolExecutor | None = None,
    ) -> None:
        """Without `sizes`, its batches are those of an evaluation. Loaders may share a `thread`."""
        self._samples = samples
        self._collate = collate
        self._micro_batch_size = config.run.micro_batch_size
        self._mpu = mpu
        self._round_size = self._micro_batch_size * mpu.dp.size  # one microbatch on each DP rank
        self._sizes = sizes or BatchSizes.constant(round_up(config.eval_batch_size, self._round_size))
        self._thread = thread or _prefetch_thread(mpu.device)
        self._prefetched: dict[int, Future[list[Microbatch]]] = {}  # by consumed samples

    def __len__(self) -> int:
        return len(self._samples)

    def load(self, consumed: int) -> list[Microbatch]:
        """Return this rank's microbatches of the step that follows `consumed` samples, on the device."""
        starts = [self._sizes.samples_after(steps, consumed) for steps in range(1 + PREFETCH_STEPS)]
        self._prefetched = {
            start: self._prefetched.get(start) or self._thread.submit(self._read, start) for start in starts
        }
        microbatches = []
        for batch in self._prefetched.pop(consumed).result():
            tensors = {
                name: x if name == ON_HOST else x.to(self._mpu.device, non_blocking=True)
                for name, x in batch.tensors.items()
            }
            microbatches.append(Microbatch(tensors, batch.first_sample))
        return microbatches

    def load_range(self, samples: range) -> Iterator[list[Microbatch]]:
        """Yield batches that cover these samples. The last is filled up with others, which are given no loss."""
        size = self._sizes.at(samples.start)
        for start in samples[::size]:
            rounds = math.ceil((samples.stop - start) / self._round_size)
            yield [_without_loss_from(microbatch, samples.stop) for microbatch in self.load(start)[:rounds]]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, consumed: int) -> list[Microbatch]:
        size = self._micro_batch_size
        dp = self._mpu.dp
        microbatches = []
        for number in range(self._sizes.at(consumed) // (size * dp.size)):
            first = consumed + (number * dp.size + dp.index) * size
            # Only prefetching, and what fills up an evaluation's last batch, get past the end.
            tensors = self._collate([self._samples[index % len(self)] for index in range(first, first + size)])
            if self._mpu.device.type == "cuda":
                tensors = {name: x.pin_memory() for name, x in tensors.items()}
            microbatches.append(Microbatch(tensors, first))
        return microbatches


def _without_loss_from(microbatch: Microbatch, first_unwanted: int) -> Microbatch:
    wanted = max(first_unwanted - microbatch.first_sample, 0)
    loss_mask = microbatch.tensors.get("loss_mask")
    if loss_mask is None or wanted >= len(loss_mask):  # `_check_eval_padding` has refused what cannot be masked
        return microbatch
    loss_mask = loss_mask.clone()
    loss_mask[wanted:] = 0
    return Microbatch({**microbatch.tensors, "loss_mask": loss_mask}, microbatch.first_sample)


@dataclass(frozen=True, kw_only=True)
class JobData:
    train: BatchLoader
    valid: BatchLoader | None  # the blend; None also with --full-validation or --multiple-validation-sets
    test: BatchLoader | None
    valid_sets: dict[str, BatchLoader]  # each corpus alone, by name: with those flags, or with --eval-per-corpus
    corpus_of: Callable[[int], str | None]  # names the corpus of a training sample, given its number in the run
    record: dict[str, Any] | None  # for `RunMetadata.data`
    files: Sequence[DataFile] = ()  # the same on every rank

    @property
    def validates(self) -> bool:
        return self.valid is not None or bool(self.valid_sets)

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
        for loader in (self.train, self.valid, self.test, *self.valid_sets.values()):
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
    corpus_names: Mapping[str, str] = {}  # by prefix
    valid_sets: Mapping[str, Dataset]
    fim = None
    datasets: Mapping[int, Sequence[Dataset]]  # for each split, one for each phase that is still to be read
    if user_datasets is not None:
        for note in config.data.notes_for_own_dataset():
            report(note)
        torch.manual_seed(config.run.seed)
        returned, valid_sets = _check_user_datasets(user_datasets(resume.sizes), config)
        plans = _plan_user_datasets(returned, config, resume, report)
        datasets = {
            index: [returned[index]] * len(plan.phases_from(resume.consumed[index])) for index, plan in plans.items()
        }
    else:
        assert tokenizer is not None
        if config.fim.fim_data:
            fim = FillInTheMiddle(config.fim, tokenizer, config.run.seed)
        heartbeat = _Heartbeat(mpu.world, 60 * config.parallel.distributed_timeout_minutes, report)
        progress = BuildProgress(report, heartbeat.beat, heartbeat.interval)
        # The first rank of each node builds the indices. The others then find them in the cache, and share its pages.
        builds = local_rank() == 0
        if not builds:
            heartbeat.barrier()
        planned = PlannedCorpora(config, tokenizer, vocab_size, resume, report, progress=progress)
        if builds:
            ranks_on_node = launcher_env.local_world_size()
            refuse(planned.footprint().problems(ranks_on_node)[:1])
        datasets, valid_sets = planned.build()
        progress.close()
        if builds:
            heartbeat.barrier()
        heartbeat.barrier()  # the others have to read the indices too
        check_same_data(planned.corpora, mpu.world)
        plans = planned.plans
        files = planned.corpora.files
        if TRAIN in plans:
            corpus_names = planned.corpora.splits[TRAIN].names_by_prefix()
    resume.report_changes(report, user_dataset=user_datasets is not None)
    if config.run.eval_per_corpus and len(valid_sets) < 2:
        report("--eval-per-corpus has no effect, since the validation data is not a blend")
    if not valid_sets and not config.run.blends_validation:
        report("warning: there is no validation data for --full-validation or --multiple-validation-sets")

    samplers = {
        index: Sampler(plan.phases_from(resume.consumed[index]), datasets[index], resume.needed[index])
        for index, plan in plans.items()
    }

    def loader(samples: Dataset, split: int, **options: Any) -> BatchLoader:
        if fim and not (split == VALID and config.run.full_validation):  # whole sets are scored as they are
            samples = FIMDataset(samples, fim, split)
        return BatchLoader(samples, collate, config, mpu, **options)

    def corpus_of(consumed: int) -> str | None:
        if not corpus_names:
            return None
        dataset, index = samplers[TRAIN].find(consumed)
        return corpus_names[dataset.locate(index)[0].corpus.prefix]

    thread = _prefetch_thread(mpu.device)  # shared, since there may be thousands of corpora
    return JobData(
        train=loader(samplers.get(TRAIN, ()), TRAIN, sizes=config.batch_sizes),  # empty with --skip-train
        valid=loader(samplers[VALID], VALID) if VALID in samplers else None,
        test=loader(samplers[TEST], TEST) if TEST in samplers else None,
        valid_sets={name: loader(dataset, VALID, thread=thread) for name, dataset in valid_sets.items()},
        corpus_of=corpus_of,
        record=resume.record(plans).to_json(),
        files=files,
    )


def _check_user_datasets(returned: Any, config: Config) -> tuple[Sequence[Any], dict[str, Dataset]]:
    """Return the three datasets of the user's function, and apart from them the validation sets that need no plan."""
    if not isinstance(returned, tuple | list) or len(returned) != 3 or returned[TRAIN] is None:
        raise UserError("the dataset function must return (train, valid, test), of which the last two may be None")
    train, valid, test = returned
    run = config.run
    sets = {} if valid is None or not config.split_sizes[VALID] else {"validation": valid}
    if sets and run.multiple_validation_sets:
        if not isinstance(valid, Mapping) or not all(map(len, valid.values())):
            raise UserError("with --multiple-validation-sets, valid must be a dict of datasets by name, none empty")
        sets = dict(zip(run.set_names(len(valid)) if run.validation_set_names else valid, valid.values(), strict=True))
    sets = {name: dataset for name, dataset in sets.items() if len(dataset)}
    for dataset in sets.values():
        _check_eval_padding(dataset, len(dataset) if run.full_validation else config.eval_samples, config)
    if test is not None and len(test):
        _check_eval_padding(test, config.eval_samples, config)
    return (returned, {}) if run.blends_validation else ((train, None, test), sets)


def _check_eval_padding(dataset: Dataset, samples: int, config: Config) -> None:
    round_size = config.run.micro_batch_size * config.data_parallel_size
    if samples % round_size and isinstance(dataset[0], Mapping) and "loss_mask" not in dataset[0]:
        raise UserError(
            f"an evaluation has {samples:,} samples, which micro-batch x DP = {round_size} does not divide, and the "
            "dataset's items have no loss_mask to leave others out with; add one, or change a size"
        )


def _plan_user_datasets(
    datasets: Sequence[Any], config: Config, resume: DataResume, report: Report
) -> dict[int, DataPlan]:
    """Plan each split that is read."""
    plans = {}
    for index, dataset in enumerate(datasets):
        if index == TRAIN or (resume.sizes[index] and dataset is not None and len(dataset)):
            plans[index] = resume.plan(Split(index, config.data, len(dataset)))
    if resume.cycle:
        return plans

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
    return plans


def check_same_data(corpora: Corpora, world: Group) -> None:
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

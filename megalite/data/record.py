"""What a checkpoint keeps of its data, and the same worked out from its flags where it keeps nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megalite.config.batch_sizes import BatchSizes
from megalite.config.data import SOURCE_FIELDS
from megalite.config.job import Config
from megalite.core.train_state import TrainState
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.plan import Cycle, Plan
from megalite.data.planner import Planner
from megalite.data.samples import Corpus
from megalite.data.sources import cut_parts, find_source, with_listed_paths
from megalite.data.splits import Corpora
from megalite.errors import UserError

if TYPE_CHECKING:
    from megalite.checkpoint.manifest import RunMetadata

VERSION = 1
_BATCH_FIELDS = ("micro_batch_size", "global_batch_size", "rampup_batch_size", "step_batch_size_schedule")
_LENGTH_FIELDS = ("train_iters", "train_samples", "eval_iters", "eval_interval")
_ORDER_FIELDS = ("seed", "seq_length", "mid_level_dataset_surplus", "dataloader_type", "no_data_sharding")
_SPREAD_FIELDS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


class Pace(NamedTuple):
    """The batch sizes from some step on."""

    iteration: int
    consumed: int
    sizes: BatchSizes


@dataclass(frozen=True)
class DataRecord:
    plans: tuple[Plan, ...] = (Plan(), Plan())  # of training and validation; without phases if unknown
    paces: tuple[Pace, ...] = ()

    def to_json(self) -> dict[str, Any]:
        paces = [[iteration, consumed, sizes.starts, sizes.sizes] for iteration, consumed, sizes in self.paces]
        return {"version": VERSION, "plans": [dataclasses.asdict(plan) for plan in self.plans], "paces": paces}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> DataRecord:
        if content["version"] > VERSION:
            raise UserError(f"the checkpoint's data record has version {content['version']}; it needs a newer megalite")
        paces = (Pace(step, consumed, BatchSizes(*map(tuple, sizes))) for step, consumed, *sizes in content["paces"])
        return cls(tuple(map(Plan.from_json, content["plans"])), tuple(paces))

    def paces_with(self, progress: TrainState, sizes: BatchSizes) -> tuple[Pace, ...]:
        if self.paces and self.paces[-1].sizes == sizes:
            return self.paces
        return (*self.paces, Pace(progress.iteration, progress.consumed_train_samples, sizes))

    def samples_of_step(self, step: int) -> range | None:
        for iteration, consumed, sizes in reversed(self.paces):
            if iteration < step:
                first = sizes.samples_after(step - 1 - iteration, consumed)
                return range(first, first + sizes.at(first))
        return None


def cycle_of(config: Config, begun: Cycle | None = None) -> Cycle | None:
    """A run keeps the sizes that it has `begun` with."""
    data = config.data
    if data.dataloader_type != "cyclic":
        return None
    sizes = data.cyclic_layout or (begun[:2] if begun else (config.data_parallel_size, config.run.micro_batch_size))
    return Cycle(sizes[0], sizes[1], not data.no_data_sharding)


def earlier_config(run: RunMetadata, config: Config) -> Config:
    """`config` with the flags that ordered the checkpoint's data. One that it does not name is taken as unchanged."""
    flags, fields = run.flags, (*dataclasses.fields(config.data), *dataclasses.fields(config.run))
    defaults = {field.name: field.default for field in fields}
    names = [n for n in (*_BATCH_FIELDS, *_LENGTH_FIELDS, *_ORDER_FIELDS) if n in flags or run.origin == "megalite"]
    if any(flags.get(name) for name in SOURCE_FIELDS):
        names += [*SOURCE_FIELDS, "split"]
    values = {name: defaults[name] if flags.get(name) is None else flags[name] for name in names}
    values = {name: value for name, value in values.items() if value is not dataclasses.MISSING}
    ranks = flags.get("world_size") or 0
    for name in _SPREAD_FIELDS:
        ranks //= flags.get(name) or 1
    ranks = flags.get("data_parallel_size") or ranks or config.data_parallel_size
    layout = {"world_size": ranks} | dict.fromkeys(config.flags().keys() & _SPREAD_FIELDS, 1)
    length = {"train_samples": run.train_samples} if run.train_samples else {}
    return config.with_flags(**values | layout | length, cyclic_layout=())


def earlier_paces(run: RunMetadata, earlier: Config) -> tuple[Pace, ...]:
    """Empty if the flags do not explain the samples consumed. Megatron ignores --rampup-batch-size from 0.18 on."""
    for sizes in (earlier.batch_sizes, BatchSizes.constant(earlier.global_batch_size)):
        if sizes.samples_after(run.progress.iteration) == run.progress.consumed_train_samples:
            return (Pace(0, 0, sizes),)
    return ()


def earlier_plan(earlier: Config, split: int, corpora: Corpora) -> Plan:
    """The layout that those flags gave. `corpora` are the present job's."""
    try:
        data = with_listed_paths(earlier.data)
    except UserError:  # the file of paths has moved
        names = (*SOURCE_FIELDS, "split")
        data = dataclasses.replace(earlier.data, **{name: getattr(corpora.config, name) for name in names})
    if (source := find_source(data, split, earlier.split_sizes[split])) is None:
        return Plan()
    if data.mock_data:
        found = {source.prefixes[0]: corpora.mock()}
    else:
        now = corpora.sources[split]
        found = _recognise(source.prefixes, now.prefixes if now else [], corpora, announce=split == 0)
    parts = cut_parts(source, found, data)
    return Planner(source=source, parts=parts, config=data, seed=earlier.run.seed, cycle=cycle_of(earlier)).fresh()


def _recognise(old: Sequence[str], new: Sequence[str], corpora: Corpora, *, announce: bool) -> dict[str, Corpus]:
    """By path; or else by file name; or else, in a blend of as many corpora as before, by place in the blend."""
    found: dict[str, Corpus] = {}
    for prefix in old:
        if prefix in corpora.opened:
            found[prefix] = corpora.opened[prefix]
        elif Path(f"{prefix}.idx").is_file():
            found[prefix] = IndexedDataset(prefix, corpora.open_files)
    taken = {corpus.fingerprint for corpus in found.values()}
    lost = [prefix for prefix in dict.fromkeys(old) if prefix not in found]
    free = [prefix for prefix in dict.fromkeys(new) if corpora.opened[prefix].fingerprint not in taken]
    for prefix in list(lost):
        namesakes = [other for other in (*lost, *free) if Path(other).name == Path(prefix).name]
        if len(namesakes) == 2 and namesakes[1] in free:
            found[prefix] = corpora.opened[namesakes[1]]
            lost.remove(prefix)
            free.remove(namesakes[1])
    if lost and (len(old) != len(new) or len(lost) != len(free)):
        raise UserError(f"{lost[0]} cannot be found")
    for prefix, other in zip(lost, free, strict=False):
        found[prefix] = corpora.opened[other]
        if announce:
            corpora.report(f"warning: the checkpoint's {prefix} is gone; {other} is taken to be the same data")
    return found

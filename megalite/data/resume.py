"""The plans of a job's three splits, given how far the run that it resumes had come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from megalite.config.job import Config
from megalite.core.train_state import TrainState
from megalite.data.changes import REPEATS, changed_cycle, cycle_flags, refuse_repeats
from megalite.data.plan import Phase, Plan
from megalite.data.planner import check_cycle
from megalite.data.record import DataRecord, cycle_of, earlier_config, earlier_paces, earlier_plan
from megalite.data.sources import SPLIT_NAMES, folder_of
from megalite.data.splits import Corpora
from megalite.errors import PeerError, UserError

if TYPE_CHECKING:
    from megalite.checkpoint.manifest import RunMetadata


class Position:
    """Where each split stands and how far it must reach. The test always starts at 0, so it has no past."""

    def __init__(self, config: Config, resumed: RunMetadata | None) -> None:
        self._config, self._resumed = config, resumed
        self._progress = progress = resumed.progress if resumed else TrainState()
        self.consumed = (progress.consumed_train_samples, progress.consumed_valid_samples, 0)
        self.needed = _needed(config, progress)
        train, valid, test = map(max, config.split_sizes, self.needed)
        self.sizes = (train, valid, test)
        self.corpus_sizes = (0 if config.run.skip_train else train, valid, test)  # 0 leaves a split unopened
        self._changes: list[list[str]] = [[], [], []]

        self._record, self._earlier = DataRecord(), None
        if resumed and resumed.data:
            self._record = DataRecord.from_json(resumed.data)
            begun = self._record.plans[0].phases[-1].cycle
        elif resumed:
            self._earlier = earlier_config(resumed, config)
            self._record, begun = DataRecord(paces=earlier_paces(resumed, self._earlier)), cycle_of(self._earlier)
        self.cycle = cycle_of(config, begun if resumed else None)

    def plan(self, split: int, corpora: Corpora) -> Plan:
        planner, consumed = corpora.planner(split, self._config.run.seed, self.cycle), self.consumed[split]
        if not consumed:
            return planner.fresh()
        plan = self._record.plans[split]
        if self._earlier:
            try:
                plan = earlier_plan(self._earlier, split, corpora)
            except PeerError:  # from a heartbeat
                raise
            except UserError as error:
                unknown = f"the checkpoint's order is unknown, because {error}"
                refuse_repeats([unknown], not self._may_repeat(split))
                self._changes[split] = [unknown, REPEATS]
        if not plan.phases:
            return planner.with_phase(plan, consumed, self.sizes[split], ())

        def drawn(phase: Phase, count: int) -> Sequence[int]:
            return corpora.builder.drawn(phase, count, folder_of(planner.parts[0].corpus))

        needed, may_repeat = self.needed[split], self._may_repeat(split)
        plan, self._changes[split] = planner.carry_on(plan, consumed, needed, drawn, may_repeat)
        return plan

    def own_plan(self, split: int, length: int) -> Plan:
        """For a user's dataset, of which only the length is known."""
        consumed, name, changes = self.consumed[split], SPLIT_NAMES[split], self._changes[split]
        check_cycle(self.cycle, length, name)
        whole = Phase(start=0, wanted=length, size=length, cycle=self.cycle)
        phases = self._record.plans[split].begun(consumed).phases if consumed else ()
        if consumed and self._earlier:
            phases = (replace(whole, cycle=cycle_of(self._earlier)),)
        *past, last = phases or (whole,)
        if last.members:
            past, last = [], whole
            changes.append(f"the dataset function takes the place of the data flags, and {REPEATS}")
        if last.size != length:
            changes.append(f"the dataset has {length:,} samples, not {last.size:,}")
        if last.cycle != self.cycle:
            changes.append(changed_cycle(last.cycle, self.cycle))

        if last.cycle != self.cycle or (last.cycle and length < last.size):
            refuse_repeats(changes, not self._may_repeat(split))
            changes.append(REPEATS)
            past, last = [*past, last], replace(whole, start=consumed)
        elif last.cycle and length > last.size:
            changes.append("the new ones join in the next cycle")
            past, last = [*past, last], replace(whole, start=last.cycle_end(consumed))
        last = replace(last, wanted=length, size=length)
        if split == 0 and not last.cycle and length < (needed := self.needed[0] - last.start):
            raise UserError(
                f"the run needs {needed} training samples, but the dataset has {length}; "
                "--dataloader-type cyclic would repeat them"
            )
        return Plan((), (*past, last))

    def record(self, plans: Sequence[Plan | None]) -> DataRecord:
        """A split that this job does not read keeps its plan for a later one."""
        kept = tuple(plan or earlier for plan, earlier in zip(plans, self._record.plans, strict=False))
        return DataRecord(kept, self._record.paces_with(self._progress, self._config.batch_sizes))

    def announce(self, report: Callable[[str], None], *, own_data: bool) -> None:
        config, resumed, (training, validation, _) = self._config, self._resumed, self._changes
        if not resumed or config.run.skip_train:
            return
        changes = []
        if resumed.train_samples != config.train_samples:
            changes.append(f"the run's length went from {resumed.train_samples:,} to {config.train_samples:,} samples")
        if self._record.paces and (sizes := self._record.paces[-1].sizes) != config.batch_sizes:
            was, now = sizes.at(self.consumed[0]), config.batch_sizes.at(self.consumed[0])
            changes.append(f"the batch sizes changed (the next step has {now:,} samples, and would have had {was:,})")
        if (seed := resumed.flags.get("seed", config.run.seed)) != config.run.seed:
            changes.append(f"--seed was {seed}")
        if own_data and (length := resumed.flags.get("seq_length", config.data.seq_length)) != config.data.seq_length:
            changes.append(f"--seq-length was {length}")
        changes += [*training, *(f"in validation, {change}" for change in validation if change not in training)]
        if changes:
            outcome = "the dataset function must keep earlier items in their places" if own_data else None
            outcome = outcome or ("fresh epochs begin" if REPEATS in training else "each corpus keeps its order")
            report(
                f"the data changed since the checkpoint: {'; '.join(changes)}. "
                f"Training carries on after {self.consumed[0]:,} samples, and {outcome}"
            )
        if self.cycle != cycle_of(config):
            report(f"the data keeps the order that the run began with: {cycle_flags(self.cycle)}")

    def _may_repeat(self, split: int) -> bool:
        return split > 0 or self._config.data.allow_data_repeats or self._config.run.skip_train


def _needed(config: Config, progress: TrainState) -> tuple[int, int, int]:
    """The samples of each split that will have been read at the end of the job."""
    run, sizes, consumed = config.run, config.batch_sizes, progress.consumed_train_samples
    last = config.last_iteration(progress.iteration, consumed)
    last = progress.iteration if run.skip_train else max(last, progress.iteration)
    validations = 1 + (last // run.eval_interval - progress.iteration // run.eval_interval if run.eval_interval else 0)
    evaluation = config.split_sizes[2]
    validation = progress.consumed_valid_samples + validations * evaluation if evaluation else 0
    return sizes.samples_after(last - progress.iteration, consumed), validation, evaluation

"""The comparison in fp64, where rounding is far too small to hide a fault."""

import dataclasses
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.resume import ResolvedJob, find_resume_source
from megalite.checkpoint.save import CheckpointSaver
from megalite.config.job import Config
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.sharding import LocalShard
from megalite.core.units import Unit
from megalite.core.zero.replica_check import first_bad_weight
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.training.restore import load_or_initialize
from megalite.training.startup import Session, start
from megalite.verify.ledger import Ledger
from megalite.verify.sides import compute_gradients, error_of, in_fp64, start_one_process, unscaled, whole_tensors

LIMIT = 1e-9
# A gradient is measured against its tensor's largest element, but no less than this share of the model's largest: the
# true gradient of a key's bias is zero, and what is computed for it is rounding alone.
GRADIENT_FLOOR = 1e-4


def check_structure(config: Config, recipe: Recipe, mpu: MPU, ledger: Ledger) -> Kernels:
    """Return the kernels of the layout's side."""
    scratch = config.checkpoint.save
    config = in_fp64(config).with_flags(save=None)
    spread = start(config, mpu, recipe, quiet=True)
    alone = start_one_process(config, recipe, spread)
    if spread.trainer.objective.spans_data_ranks and mpu.rank == 0:
        print_line(
            f"The objective spans data ranks, so one process takes the microbatches of all {mpu.dp.size} joined."
        )
    comparison = _Comparison(spread, alone, ledger)
    if comparison.initial_weights() and all(comparison.step(number + 1) for number in range(config.train_iters)):
        comparison.resharding(scratch)
    spread.close()
    alone.close()
    return spread.kernels


class _Comparison:
    """Each method returns whether all has held so far."""

    def __init__(self, spread: Session, alone: Session, ledger: Ledger) -> None:
        self._spread, self._alone, self._ledger, self._store = spread, alone, ledger, spread.trainer.store
        self._order = {name: index for index, name in enumerate(self._store.specs)}

    def initial_weights(self) -> bool:
        ours, theirs = (
            {n: s.shape for n, s in side.trainer.store.specs.items()} for side in (self._spread, self._alone)
        )
        for name, _ in sorted(ours.items() ^ theirs.items()):
            self._ledger.add("parameters", 0, math.inf, f"{name} has another shape in one process")
        return self._ledger.settle("At the start") and self._state("At the start", "initial weights", 0, "weight")

    def step(self, number: int) -> bool:
        when, ledger = f"Step {number}", self._ledger
        if not self._samples(when):
            return False
        weights = whole_tensors(self._alone, "weight")
        hooks = [unit.register_forward_pre_hook(self._watcher(weights)) for unit in self._store.units]
        ours, theirs = compute_gradients(self._spread), compute_gradients(self._alone)
        for hook in hooks:
            hook.remove()
        if not ledger.settle(when):
            return False
        if theirs.non_finite:
            self._alone.trainer.clip_and_update(theirs)  # which says that the job itself is not finite

        for name, loss in theirs.logged.items():
            subject = f"{name} ({ours.non_finite})" if ours.non_finite else name
            ledger.add("loss", LIMIT, abs(ours.logged[name] - loss) / max(abs(loss), 1), subject, shared=True)
        if not (ledger.settle(when) and self._gradients(when)):
            return False
        difference = abs(ours.grad_norm - theirs.grad_norm) / (theirs.grad_norm or 1)
        ledger.add("gradient norm", LIMIT, difference, "the norm", shared=True)
        if not ledger.settle(when):
            return False

        self._spread.trainer.clip_and_update(ours)
        self._alone.trainer.clip_and_update(theirs)
        return self._state(when, "updated weights", LIMIT, "weight")

    def resharding(self, scratch: str | None) -> bool:
        """The layout saves and one process loads; then the reverse."""
        world, when = self._spread.trainer.mpu.world, "After the last step"
        problem = first_bad_weight(self._store.buckets, world)
        self._ledger.add("copies of a weight", 0, math.inf if problem else 0, problem or "", shared=True)
        if not self._ledger.settle(when):
            return False
        if world.index == 0 and scratch:
            Path(scratch).mkdir(parents=True, exist_ok=True)
        made = tempfile.mkdtemp(prefix="megalite-verify-", dir=scratch) if world.index == 0 else None
        folder = world.gather_json(made)[0]
        try:
            for name, saver, loader in (("to", self._spread, self._alone), ("from", self._alone, self._spread)):
                if saver is self._spread or world.index == 0:
                    job = _job(saver, save=f"{folder}/{name}", async_save=False)
                    other = CheckpointSaver(job, saver.trainer.store, saver.trainer.mpu.world, _unsaid)
                    dataclasses.replace(saver, saver=other).save()
                world.barrier()
                states = ("weight", *loader.trainer.store.optimizer_states)
                for piece in (piece for state in states for piece in loader.trainer.store.local_shards(state)):
                    piece.values.fill_(torch.nan)
                load_or_initialize(loader.trainer, _job(loader, load=f"{folder}/{name}"), _unsaid)
                if not all(self._state(when, "save and reshard", 0, state) for state in states):
                    return False
        finally:
            if made:
                shutil.rmtree(made, ignore_errors=True)
        return True

    def _samples(self, when: str) -> bool:
        consumed = self._spread.trainer.progress.consumed_train_samples
        ours, theirs = self._spread.data.train.load(consumed), self._alone.data.train.load(consumed)
        size = self._spread.trainer.config.run.micro_batch_size
        for name in ours[0].tensors.keys() - {"document_offsets"}:  # which follow from the ids, and are not by sample
            expected = torch.cat([microbatch.tensors[name] for microbatch in theirs])
            for microbatch in ours:
                first = microbatch.first_sample
                same = torch.equal(microbatch.tensors[name], expected[first - consumed :][:size])
                subject = f"{name} of samples {first} to {first + size - 1}"
                self._ledger.add("samples", 0, 0 if same else math.inf, subject, first)
        return self._ledger.settle(when)

    def _watcher(self, weights: dict[str, Tensor]) -> Callable[[Unit, object], None]:
        def watch(unit: Unit, _: object) -> None:
            self._compare("weights that layers read", LIMIT, self._store.model_shards(unit), weights)

        return watch

    def _gradients(self, when: str) -> bool:
        expected = whole_tensors(self._alone, "gradient")
        sizes = {name: gradient.abs().max().item() for name, gradient in expected.items()}
        floor = GRADIENT_FLOOR * max(sizes.values()) or 1
        for piece in unscaled(self._spread, "gradient"):
            name = piece.spec.name
            difference = error_of(piece, expected).abs().max().item() / max(sizes[name], floor)
            # A fault spoils everything that backward reaches after it, so the last tensor is the telling one.
            self._ledger.add("gradients before clipping", LIMIT, difference, name, -self._order[name])
        return self._ledger.settle(when)

    def _state(self, when: str, check: str, limit: float, state: str) -> bool:
        self._compare(check, limit, self._store.local_shards(state), whole_tensors(self._alone, state), state)
        return self._ledger.settle(when)

    def _compare(
        self, check: str, limit: float, pieces: Iterable[LocalShard], expected: dict[str, Tensor], state: str = "weight"
    ) -> None:
        for piece in pieces:
            name = piece.spec.name
            subject = name if state == "weight" else f"{name} ({state})"
            self._ledger.add(check, limit, error_of(piece, expected).abs().max().item(), subject, self._order[name])


def _job(session: Session, **flags: object) -> ResolvedJob:
    config = session.job.config.with_flags(**flags)
    return dataclasses.replace(session.job, config=config, source=find_resume_source(config.checkpoint))


def _unsaid(line: str) -> None:
    pass

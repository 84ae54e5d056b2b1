"""Validation and the test during a run: which samples each reads, and Megatron's line for a result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from megalite.data.dataloader import BatchLoader
from megalite.training.startup import Session
from megalite.training.trainer import LossSums


class Evaluation(NamedTuple):
    sums: LossSums
    set_name: str | None = None  # with --multiple-validation-sets
    corpus: str | None = None  # with --eval-per-corpus

    def line(self, place: str) -> str:
        """A corpus's line is worded so that a script that looks for Megatron's does not match it."""
        suffix = "" if self.set_name is None else f"-{self.set_name}"
        subject = f"validation loss of {self.corpus}" if self.corpus else f"validation{suffix} loss"
        losses = self.sums.means
        fields = [f"{name} value: {x:.6E} | {name} PPL: {perplexity(x):.6E} | " for name, x in losses.items()]
        return f" {subject} at {place} | {''.join(fields)}"

    def tag(self, split: str) -> str:
        """Return what follows a loss's name in the dashboards."""
        if self.set_name is not None:
            return f"{split}-{self.set_name}"
        return f"{split} {self.corpus}" if self.corpus else split


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


def framed(line: str) -> str:
    rule = "-" * (len(line) + 1)
    return f"{rule}\n{line}\n{rule}"


def validate(session: Session) -> Iterator[Evaluation]:
    """Yield the results of one validation, which reads whole sets or else the next samples of the validation data."""
    config = session.trainer.config
    run = config.run
    data = session.data
    consumed = session.trainer.progress.consumed_valid_samples

    def sum_losses(loader: BatchLoader) -> LossSums:
        samples = range(len(loader)) if run.full_validation else range(consumed, consumed + config.eval_samples)
        return session.trainer.evaluate(loader.load_range(samples))

    if data.valid is not None:
        yield Evaluation(sum_losses(data.valid))
    by_name = {name: sum_losses(loader) for name, loader in data.valid_sets.items()}
    if run.multiple_validation_sets:
        yield from (Evaluation(sums, set_name=name) for name, sums in by_name.items())
        return
    if run.full_validation and by_name:
        yield Evaluation(LossSums.total(list(by_name.values())))
    if run.eval_per_corpus and len(by_name) > 1:
        yield from (Evaluation(sums, corpus=name) for name, sums in by_name.items())


def evaluate_test_data(session: Session) -> Iterator[Evaluation]:
    if session.data.test is not None:
        batches = session.data.test.load_range(range(session.trainer.config.eval_samples))
        yield Evaluation(session.trainer.evaluate(batches))

"""Gives a trainer its first weights or a checkpoint's state, and checks beforehand that the two fit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megalite.checkpoint.compatibility import changed_joined_samples, check_modifications, check_update_rules
from megalite.checkpoint.folder import check_writable
from megalite.checkpoint.format import Checkpoint
from megalite.checkpoint.load import load_checkpoint
from megalite.checkpoint.resume import ResolvedJob
from megalite.checkpoint.vocabulary import with_vocab_size
from megalite.config.flags import build
from megalite.config.param_patterns import ParamPatternConfig
from megalite.config.training import OptimizerConfig
from megalite.core.optimizer.param_groups import check_param_patterns, optimizer_states, param_settings
from megalite.core.sharding import ParamSpec
from megalite.core.units import Objective
from megalite.data.plan import DataRecord
from megalite.data.resume import corpora_read_by
from megalite.data.splits import TRAIN
from megalite.errors import Report, UserError, some_of
from megalite.training.trainer import Trainer


def check_save_folder(job: ResolvedJob, report: Report, *, dry: bool = False) -> None:
    """One rank calls this, before anything slow happens."""
    save = job.config.checkpoint.save
    if not save or job.config.run.skip_train:
        return
    start = job.resumed.progress.iteration if job.resumed else 0
    later = check_writable(Path(save), start, dry=dry)
    if later:
        message = (
            f"warning: this run starts at iteration {start}, but --save has checkpoints up to {later[-1]}; "
            "each that a save meets is kept as iter_N.replaced-K"
        )
        if not job.source or Path(job.source.folder).resolve() != Path(save).resolve():
            message += f". To go on from those, give --load {save}"
        report(message)


def resumes_optimizer(job: ResolvedJob) -> bool:
    run = job.resumed
    if not (job.source and run) or job.config.run.skip_train:
        return False
    # With --finetune or --branch-from, --no-load-optim applies to the base, and not to a requeued job's own checkpoint.
    flags = job.config.checkpoint
    has_base = flags.finetune or (flags.branch_from and not job.branches)
    requeued = has_base and run.origin == "megalite" and bool(run.flags.get("no_load_optim"))
    return (requeued and _has_optimizer(job.source.checkpoint)) or not flags.no_load_optim


def _has_optimizer(checkpoint: Checkpoint) -> bool:
    """A script's rules may have no state to save."""
    run = checkpoint.run
    return len(checkpoint.states) > 1 or bool(run.update_rules and not run.flags.get("no_save_optim"))


def _fits_optimizer(checkpoint: Checkpoint, flags: OptimizerConfig) -> bool:
    run = checkpoint.run
    if run.origin == "megalite":  # which states it has depends on what was frozen, and on a script's rules
        return run.flags.get("optimizer", "adam") == flags.optimizer and _has_optimizer(checkpoint)
    return set(optimizer_states(flags)) <= set(checkpoint.states)


def check_optimizer(job: ResolvedJob, report: Report) -> None:
    name = job.config.optimizer.optimizer
    if job.source and resumes_optimizer(job):
        if not _fits_optimizer(job.source.checkpoint, job.config.optimizer):
            raise UserError(f"the checkpoint has no state for --optimizer {name}; add --no-load-optim or --finetune")
    elif job.resumed and not job.config.run.skip_train:
        report("--no-load-optim: the moments, the loss scale and the learning-rate schedule start afresh")


def check_rereading(job: ResolvedJob, record: dict[str, Any] | None, report: Report) -> None:
    """Warn if a run that takes only the weights begins on corpora that they were trained on. `record` is the job's."""
    if job.source is None or job.resumed or record is None or job.config.run.skip_train:
        return
    parent = job.source.checkpoint.run
    prefixes = corpora_read_by(parent, DataRecord.from_json(record).plans[TRAIN])
    if prefixes:
        report(
            f"warning: this run reads {some_of(prefixes)} from the start, but its weights have been trained on "
            f"{parent.progress.consumed_train_samples:,} samples that include that data; "
            "--branch-from goes on where they stopped"
        )


def check_parameters(job: ResolvedJob, specs: Sequence[ParamSpec], report: Report) -> None:
    """Check the name patterns, and that the checkpoint fits what they freeze. `specs` are the whole model's."""
    check_param_patterns(job.config, specs, report)
    if job.source is None or job.config.run.skip_train:
        return
    run = job.source.checkpoint.run
    frozen = {spec for spec in specs if param_settings(job.config, spec).frozen}
    frozen_tables = [spec.name for spec in specs if spec in frozen and spec.kind == "embedding"]
    if frozen_tables and job.vocab_size > run.vocab_size:
        report(f"warning: the new rows of {some_of(frozen_tables)} are frozen, so the new tokens will all stay alike")
    if resumes_optimizer(job):
        earlier = build(ParamPatternConfig, run.flags)
        trained = [spec for spec in specs if spec not in frozen and spec.kind != "statistic"]
        thawed = [spec.name for spec in trained if earlier.settings(spec.name).frozen]
        if thawed:
            raise UserError(
                f"the checkpoint has no optimizer state for {some_of(thawed)}, which it had frozen; "
                "keep them frozen, or begin a run with --branch-from and --no-load-optim"
            )


def check_model(
    job: ResolvedJob, modifications: Sequence[str], rules: Mapping[str, str], objective: Objective, report: Report
) -> None:
    if job.source:
        allowed = job.config.checkpoint.allow_model_mismatch
        finetunes = not job.resumed
        check_modifications(job.source.checkpoint, modifications, report, allow_mismatch=allowed, finetunes=finetunes)
        if resumes_optimizer(job):
            check_update_rules(job.source.checkpoint, rules, report, allow_mismatch=allowed)
    if job.resumed and objective.spans_data_ranks:
        change = changed_joined_samples(job.config, job.resumed)
        if change:
            report(f"warning: {change}")


def load_or_initialize(trainer: Trainer, job: ResolvedJob, report: Report) -> None:
    """Give the trainer its first weights, and its state if the run is resumed."""
    if job.source is None:
        if job.config.checkpoint.load:
            report(f"{job.config.checkpoint.load} holds no checkpoint yet; starting from random weights")
        if job.config.checkpoint.finetune:
            report("warning: --finetune has no weights to start from; --pretrained-checkpoint names another folder")
        trainer.initialize_weights()
        return
    source = with_vocab_size(job.source.checkpoint, trainer.store.specs.values(), job.vocab_size)
    states = ["weight"]
    progress = trainer.progress
    stored = source.run.progress
    unshared = sorted(trainer.store.specs.keys() ^ source.shapes.keys())
    if job.resumed:  # the data position; data/resume.py has laid out the samples from there on
        progress.iteration = stored.iteration
        progress.consumed_train_samples = stored.consumed_train_samples
        progress.consumed_train_tokens = job.resumed.consumed_tokens
        progress.consumed_valid_samples = stored.consumed_valid_samples
    elif unshared:  # as with another objective
        if not trainer.store.specs.keys() & source.shapes.keys():
            raise UserError(f"{source.path} has none of this model's weights")
        report(f"not in both the checkpoint and the model, so not loaded: {', '.join(unshared)}")
        trainer.initialize_weights()
    if resumes_optimizer(job):
        states += trainer.store.optimizer_states
        progress.updates = stored.updates
        progress.scheduled_samples = stored.scheduled_samples
        progress.mean_grad_norm = stored.mean_grad_norm
        progress.grad_norms_seen = stored.grad_norms_seen
        progress.skipped_in_a_row = stored.skipped_in_a_row
        if progress.loss_scale and stored.loss_scale:
            progress.loss_scale = stored.loss_scale
    load_checkpoint(source, trainer.store, states, trainer.mpu.world, partial=not job.resumed)
    report(f"  successfully loaded checkpoint from {job.source.folder} at iteration {progress.iteration}")
    if job.branches:
        report(f"a new run branches from {source.path}")

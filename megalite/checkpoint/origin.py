"""What a job inherits from its checkpoint before any model exists."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.changed_flags import changed_flags
from megalite.checkpoint.compatibility import check_supported
from megalite.checkpoint.manifest import RunMetadata
from megalite.checkpoint.search import ResumeSource, find_resume_source
from megalite.checkpoint.tokenizer_flags import load_tokenizer, original_paths, stored_tokenizer_flags
from megalite.config.checkpoint import CheckpointConfig
from megalite.config.flags import build, refuse
from megalite.config.job import Config
from megalite.config.model import ModelConfig
from megalite.config.rules import layout_problems
from megalite.config.tokenizer import TokenizerConfig
from megalite.core.comm import Group
from megalite.data.tokenizer import Tokenizer
from megalite.errors import Report, UserError

_LAYOUT_FLAGS = ("tensor_model_parallel_size", "pipeline_model_parallel_size")


@dataclass(frozen=True, kw_only=True)
class ResolvedJob:
    """A job as its checkpoint completes it."""

    config: Config
    source: ResumeSource | None
    tokenizer: Tokenizer | None
    tokenizer_files: Mapping[str, bytes]
    vocab_size: int

    @property
    def resumed(self) -> RunMetadata | None:
        return self.source.checkpoint.run if self.source and self.source.resumes else None


def resolve_job(
    config: Config, origin: ResumeSource | None, report: Report, *, own_data: bool, world: Group | None = None
) -> ResolvedJob:
    """A checkpoint's vocabulary and end-of-document id stand, unless flags name others. All of `world` call this."""
    checkpoint = origin.checkpoint if origin else None
    if origin and origin.damaged and config.checkpoint.use_checkpoint_args:
        config = _inherit_again(config, origin.checkpoint)
    if checkpoint:
        check_supported(checkpoint, report, allow_mismatch=config.checkpoint.allow_model_mismatch)
        config = _inherit_end_id(config, checkpoint.run, report)

    flags = config.tokenizer
    tokenizer, files = None, dict[str, bytes]()
    # With a dataset of the user's own, the default tokenizer is not missed.
    if not (own_data and flags == TokenizerConfig(vocab_size=flags.vocab_size)):
        tokenizer, files = load_tokenizer(flags, checkpoint, world)
    if checkpoint and files:
        config = config.with_flags(**original_paths(flags, checkpoint))
    ids = tokenizer.vocab_size if tokenizer else flags.vocab_size or 0
    if checkpoint and checkpoint.run.vocab_size > ids and config.model.padded_vocab_size is None:
        stored_size = checkpoint.run.vocab_size
        report(f"the vocabulary is the checkpoint's {stored_size:,} ids, of which the tokenizer has {ids:,}")
        config = config.with_flags(padded_vocab_size=stored_size)
    vocab_size = config.model.padded_vocab_size or ids
    if checkpoint and checkpoint.run.vocab_size == vocab_size < ids:
        raise UserError(
            f"the tokenizer has {ids:,} ids, but the checkpoint's embedding only {vocab_size:,}; "
            "give the tokenizer that it was trained with, or resize the embedding in transformers and import that model"
        )
    if vocab_size < ids:
        raise UserError(f"--padded-vocab-size {vocab_size} is less than the tokenizer's {ids} ids")
    job = ResolvedJob(config=config, source=origin, tokenizer=tokenizer, tokenizer_files=files, vocab_size=vocab_size)
    if checkpoint:
        _check_fits(job, checkpoint.run, report)
    return job


def _inherit_end_id(config: Config, run: RunMetadata, report: Report) -> Config:
    """Releases of Megatron give the same tokenizer flags different end-of-document ids."""
    flags, stored = config.tokenizer, build(TokenizerConfig, run.flags)
    if flags.tokenizer_type != stored.tokenizer_type:
        return config
    if flags.tokenizer_type == "NullTokenizer":
        if flags.null_tokenizer_eod_id is None and stored.vocab_size == flags.vocab_size:
            return config.with_flags(null_tokenizer_eod_id=stored.null_tokenizer_eod_id)
    elif stored.legacy_tokenizer and not flags.legacy_tokenizer:
        report("the checkpoint was trained with the tokenizer of --legacy-tokenizer, so that flag holds")
        return config.with_flags(legacy_tokenizer=True)
    return config


def flags_from_checkpoint(given: Mapping[str, Any]) -> dict[str, Any]:
    """What --use-checkpoint-args adds to the flags that were given."""
    if not (origin := find_resume_source(build(CheckpointConfig, given))):
        raise UserError("--use-checkpoint-args needs a checkpoint in --load or --pretrained-checkpoint")
    return {name: value for name, value in _inherited(origin.checkpoint, given).items() if value is not None}


def _inherited(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    flags = build(CheckpointConfig, given)
    names = [*(field.name for field in dataclasses.fields(ModelConfig)), "seq_length"]
    if flags.use_mp_args_from_checkpoint_args:
        names += _LAYOUT_FLAGS
    stored = {name: value for name, value in checkpoint.run.flags.items() if name in names}
    if not flags.no_use_tokenizer_model_from_checkpoint_args:
        stored |= stored_tokenizer_flags(checkpoint, given)
    return {name: value for name, value in stored.items() if name not in given}


def _inherit_again(config: Config, checkpoint: Checkpoint) -> Config:
    """The flags were completed from a checkpoint that has proved damaged. The ranks have formed their layout since."""
    stored = _inherited(checkpoint, {name: value for name, value in config.flags().items() if name in config.given})
    config = config.with_flags(**{name: value for name, value in stored.items() if name not in _LAYOUT_FLAGS})
    refuse(list(layout_problems(config)))
    return config


def _check_fits(job: ResolvedJob, run: RunMetadata, report: Report) -> None:
    model, stored_model = job.config.model, build(ModelConfig, run.flags)
    stored = stored_model.architecture() | {"the vocabulary": run.vocab_size}
    given = model.architecture() | {"the vocabulary": job.vocab_size}
    differing = [name for name in given if stored[name] != given[name]]
    refuse([f"{name} is {stored[name]} in the checkpoint, but {given[name]} here" for name in differing])
    for name, value in stored_model.settings().items():
        if value != (now := model.settings()[name]):
            report(f"warning: {name} is {value} in the checkpoint, but {now} here, so the model computes otherwise")
    for change in changed_flags(job.config, run) if job.resumed else ():
        report(f"warning: {change}")
    if job.tokenizer and run.tokenizer and run.tokenizer != job.tokenizer.identity:
        if job.resumed:
            raise UserError(
                f"the checkpoint was trained with another tokenizer than {job.tokenizer.name}; "
                "give that one, or add --finetune to start a new run from its weights"
            )
        report("warning: the checkpoint was trained with another tokenizer")
    batch = run.flags.get("global_batch_size")
    if job.resumed and batch and batch != job.config.global_batch_size:
        if job.config.run.global_batch_size is None and job.config.run.step_batch_size_schedule is None:
            raise UserError(  # it is the layout that changed it
                f"the checkpoint's global batch is {batch}, but these ranks make it "
                f"{job.config.global_batch_size}; add --global-batch-size {batch}"
            )
        report(f"warning: --global-batch-size was {batch} in the checkpoint")

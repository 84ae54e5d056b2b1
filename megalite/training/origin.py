"""What a job inherits from its checkpoint before any model exists."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.compatibility import check_supported
from megalite.checkpoint.manifest import RunRecord
from megalite.config.checkpoint import CheckpointConfig
from megalite.config.flags import build, refuse
from megalite.config.job import Config
from megalite.config.model import ModelConfig
from megalite.config.rules import layout_problems
from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer import Tokenizer, build_tokenizer
from megalite.errors import Report, UserError
from megalite.training.changed_flags import changed_flags
from megalite.training.search import Origin, find_origin

_LAYOUT_FLAGS = ("tensor_model_parallel_size", "pipeline_model_parallel_size")


@dataclass(frozen=True, kw_only=True)
class Beginning:
    """A job as its checkpoint completes it."""

    config: Config
    origin: Origin | None
    tokenizer: Tokenizer | None
    vocab_size: int

    @property
    def resumed(self) -> RunRecord | None:
        return self.origin.checkpoint.run if self.origin and self.origin.resumes else None


def begin(config: Config, origin: Origin | None, report: Report, *, own_data: bool) -> Beginning:
    """A checkpoint's vocabulary and end-of-document id stand, unless flags name others."""
    if origin and origin.damaged and config.checkpoint.use_checkpoint_args:
        config = _inherit_again(config, origin.checkpoint)
    if origin:
        check_supported(origin.checkpoint, report, allow_mismatch=config.checkpoint.allow_model_mismatch)
    run = origin.checkpoint.run if origin else None
    flags = config.tokenizer
    if run and flags.tokenizer_type == "NullTokenizer" and flags.null_tokenizer_eod_id is None:
        stored = build(TokenizerConfig, run.flags)
        if (stored.tokenizer_type, stored.vocab_size) == (flags.tokenizer_type, flags.vocab_size):
            config = config.with_flags(null_tokenizer_eod_id=stored.null_tokenizer_eod_id)
    # With a dataset of the user's own, the default tokenizer is not missed.
    unwanted = own_data and flags == TokenizerConfig(vocab_size=flags.vocab_size)
    tokenizer = None if unwanted else build_tokenizer(config.tokenizer)
    ids = tokenizer.vocab_size if tokenizer else flags.vocab_size or 0
    if run and run.vocab_size > ids and config.model.padded_vocab_size is None:
        report(f"the vocabulary is the checkpoint's {run.vocab_size:,} ids, of which the tokenizer has {ids:,}")
        config = config.with_flags(padded_vocab_size=run.vocab_size)
    vocab_size = config.model.padded_vocab_size or ids
    if vocab_size < ids:
        raise UserError(f"--padded-vocab-size {vocab_size} is less than the tokenizer's {ids} ids")
    beginning = Beginning(config=config, origin=origin, tokenizer=tokenizer, vocab_size=vocab_size)
    if run:
        _check_fits(beginning, run, report)
    return beginning


def flags_from_checkpoint(given: Mapping[str, Any]) -> dict[str, Any]:
    """What --use-checkpoint-args adds to the flags that were given."""
    if not (origin := find_origin(build(CheckpointConfig, given))):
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


def stored_tokenizer_flags(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """None of them, if `given` names another type of tokenizer."""
    names = {field.name for field in dataclasses.fields(TokenizerConfig)} - {"trust_remote_code"}  # not its to grant
    stored = {name: value for name, value in checkpoint.run.flags.items() if name in names}
    if given.get("tokenizer_type", stored.get("tokenizer_type")) != stored.get("tokenizer_type"):
        return {}
    beside = checkpoint.path.parent / "tokenizer"  # where an import put it, if the folder has moved since
    if stored.get("tokenizer_model") and not Path(stored["tokenizer_model"]).exists() and beside.is_dir():
        stored["tokenizer_model"] = str(beside.resolve())
    return stored


def _check_fits(job: Beginning, run: RunRecord, report: Report) -> None:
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

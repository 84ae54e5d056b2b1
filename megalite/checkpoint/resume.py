"""Which checkpoint a job starts from, and which flags, tokenizer and vocabulary it inherits from that checkpoint.

`find_resume_source` is the one place that says what --load, --branch-from, --finetune, --pretrained-checkpoint and
--ckpt-step mean.
"""

import dataclasses
import enum
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.checkpoint.compatibility import check_config, check_supported, check_tokenizer
from megalite.checkpoint.folder import check_is_checkpoint, checkpoint_path, resume_candidates, saved_iterations
from megalite.checkpoint.format import Checkpoint, RunMetadata, try_read_run
from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.tokenizer import load_tokenizer, original_tokenizer_paths, stored_tokenizer_flags
from megalite.checkpoint.vocabulary import adds_tokens, fit_vocab_size
from megalite.config.data import TokenizerConfig
from megalite.config.flags import build, listed, refuse
from megalite.config.job import Config
from megalite.config.model import ModelConfig
from megalite.config.rules import layout_problems
from megalite.config.training import CheckpointConfig
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import CorruptCheckpointError, Report, UserError
from megalite.fs import FileSystemError, is_folder, retry_until_visible

_LAYOUT_FLAGS = ("tensor_model_parallel_size", "pipeline_model_parallel_size")


@dataclass(frozen=True)
class ResumeSource:
    """The checkpoint that a job starts from."""

    checkpoint: Checkpoint
    folder: str  # as the flag named it
    resumes: bool  # or else only the weights are taken
    damaged: Mapping[str, str]  # the newer checkpoints, by path, with what is wrong with each
    branches: bool = False  # it is resumed, but as a new run


class _LoadMode(enum.Enum):
    RESUME = enum.auto()
    BRANCH = enum.auto()
    WEIGHTS_ONLY = enum.auto()
    # --finetune with one folder for --load and --save. It holds the base, whose steps may be higher, and after a
    # requeue also the fine-tuning's own checkpoints, which are resumed.
    FINETUNE_IN_PLACE = enum.auto()

    def resumes(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.run.origin == "huggingface" or checkpoint.path.name == "release":  # these have only weights
            return False
        if self is _LoadMode.FINETUNE_IN_PLACE:
            return bool(checkpoint.run.flags.get("finetune"))
        return self is not _LoadMode.WEIGHTS_ONLY

    def prefers(self, path: Path) -> bool:
        if self is not _LoadMode.FINETUNE_IN_PLACE:
            return True
        run = try_read_run(path)
        return bool(run and run.flags.get("finetune"))


def find_resume_source(
    flags: CheckpointConfig, damaged: Mapping[str, str] | None = None, warn: Report = lambda line: None
) -> ResumeSource | None:
    """Return the checkpoint to start from, or None for random weights. `damaged` are those that have failed to load."""
    search = functools.partial(_search_folder, known_damage=damaged or {}, warn=warn)
    in_place = bool(flags.load and flags.save and os.path.realpath(flags.load) == os.path.realpath(flags.save))
    if flags.branch_from:
        _check_branch_folders(flags)

    if flags.load:
        if not flags.finetune:
            mode = _LoadMode.RESUME
        elif in_place:
            mode = _LoadMode.FINETUNE_IN_PLACE
        else:
            mode = _LoadMode.WEIGHTS_ONLY
        # For a run that began from a base and is now requeued, --ckpt-step is a step of that base.
        step = flags.ckpt_step
        has_base = in_place if flags.finetune else bool(flags.pretrained_checkpoint or flags.branch_from)
        if step is not None and has_base and _began_from_step(Path(flags.load), step):
            warn(f"--ckpt-step {step} chose the weights that this run began from; it goes on from its own checkpoint")
            step = None
        source = search(flags.load, step, mode)
        if source and flags.branch_from:
            _check_is_branch(source, flags, warn)
        if source:
            return source

    if flags.branch_from:
        source = search(flags.branch_from, flags.ckpt_step, _LoadMode.BRANCH)
        if not source:
            steps = saved_iterations(Path(flags.branch_from).parent)
            others = f"; its run has only the steps {steps}" if steps else ""
            raise UserError(f"--branch-from {flags.branch_from} holds no checkpoint{others}")
        if not source.resumes:
            raise UserError(f"--branch-from {flags.branch_from} has only weights; give it as --pretrained-checkpoint")
        return source

    if flags.pretrained_checkpoint:
        source = search(flags.pretrained_checkpoint, flags.ckpt_step, _LoadMode.WEIGHTS_ONLY)
        if not source:
            raise UserError(f"--pretrained-checkpoint {flags.pretrained_checkpoint} holds no checkpoint")
        return source

    if flags.load and not in_place:
        raise UserError(f"--load {flags.load} holds no checkpoint; to start afresh, drop it or give it as --save")
    if flags.exit_on_missing_checkpoint:
        raise UserError(f"--load {flags.load} holds no checkpoint, and --exit-on-missing-checkpoint is given")
    if flags.ckpt_step is not None:
        raise UserError(f"--ckpt-step {flags.ckpt_step} needs a --load folder that holds that checkpoint")
    return None


def _check_branch_folders(flags: CheckpointConfig) -> None:
    parent = Path(str(flags.branch_from)).resolve()
    for name, folder in (("--save", flags.save), ("--load", flags.load)):
        if folder and Path(folder).resolve() in (parent, parent.parent if parent.name.startswith("iter_") else parent):
            raise UserError(f"{name} {folder} is the run that --branch-from names; give the branch its own folder")


def _check_is_branch(source: ResumeSource, flags: CheckpointConfig, warn: Report) -> None:
    """--load wins over --branch-from, which is right only for the branch's own checkpoints."""
    run = source.checkpoint.run
    if not run.is_branch:
        raise UserError(
            f"--load {flags.load} holds a run that is no branch, so --branch-from would be ignored; "
            "give the branch a new folder as --load and --save"
        )
    if run.flags["branch_from"] != flags.branch_from:
        parent = run.parent
        warn(
            f"warning: --branch-from {flags.branch_from} is not read: --load holds a branch of {parent}, which goes on"
        )


def _began_from_step(root: Path, step: int) -> bool:
    """Return whether the folder holds a run that took its first weights from that step of a base."""
    for path in resume_candidates(root, warn=lambda line: None):
        run = try_read_run(path)
        flags = run.flags if run else {}
        has_base = any(flags.get(name) for name in ("finetune", "pretrained_checkpoint", "branch_from"))
        if has_base and flags.get("ckpt_step") == step:
            return True
    return False


def _search_folder(
    folder: str, step: int | None, mode: _LoadMode, known_damage: Mapping[str, str], warn: Report
) -> ResumeSource | None:
    """Open the checkpoint of `step`, or else the latest sound one. Return None only if the folder never held any."""
    root = Path(folder)
    notes: list[str] = []  # about the tracker
    paths = resume_candidates(root, notes.append, mode.prefers)
    if not paths and not any(Path(path).is_relative_to(root) for path in known_damage):
        return None
    if paths and step is not None:
        if paths == [root]:
            advice = "drop the flag, or give the folder that holds it"
            raise UserError(f"--ckpt-step {step}: {folder} is one checkpoint; {advice}")
        paths = [checkpoint_path(root, step)]
        notes.clear()
        if not is_folder(paths[0]):
            raise UserError(f"--ckpt-step {step}: {folder} has only {saved_iterations(root)}")

    damaged = dict(known_damage)
    branches = mode is _LoadMode.BRANCH
    for path in paths:
        if str(path) in known_damage:
            continue
        try:
            checkpoint = _open_candidate(path)
        except UserError as error:
            # During a fallback, any checkpoint that cannot be opened is skipped. An I/O error never counts as damage.
            if isinstance(error, FileSystemError) or not (damaged or isinstance(error, CorruptCheckpointError)):
                raise
            damaged[str(path)] = str(error)
            continue
        # A run gets back to where it was from an earlier step of its own. Anything else would be another run.
        if damaged and (branches or not (mode.resumes(checkpoint) and _may_be_same_run(checkpoint, paths[0]))):
            continue
        notes += [f"{problem}; falling back to {path.name}" for problem in damaged.values()]
        for note in notes:
            warn(f"warning: {note}")
        return ResumeSource(checkpoint, folder, mode.resumes(checkpoint), damaged, branches)

    problems = listed([*notes, *damaged.values()])
    if step is not None or branches:
        raise UserError(f"{problems}\nrestore it, or choose another --ckpt-step")
    raise UserError(f"{problems}\n{folder} has no earlier checkpoint to resume from: restore it")


def _open_candidate(path: Path) -> Checkpoint:
    check_is_checkpoint(path)
    return open_checkpoint(path)


def _may_be_same_run(earlier: Checkpoint, latest: Path) -> bool:
    """Compare run ids where both are known: Megatron's checkpoints have none, and a corrupt manifest tells none."""
    run = try_read_run(latest)
    return run is None or earlier.run.origin != "megalite" or earlier.run.lineage == run.lineage


def agree_on_resume_source(
    flags: CheckpointConfig, world: Group, damaged: Mapping[str, str], warn: Report
) -> ResumeSource | None:
    """Let rank 0 choose for all ranks, since nodes can see a folder as it was at different times."""
    if not flags.names_a_source and flags.ckpt_step is None:
        return None
    source = None

    def choose_on_rank_0() -> tuple[Any, ...] | None:
        nonlocal source
        if world.index == 0:
            source = find_resume_source(flags, damaged, warn)
        if source is None:
            return None
        return str(source.checkpoint.path), source.folder, source.resumes, source.damaged, source.branches

    def open_on_other_ranks(path: Path, *fields: Any) -> None:
        nonlocal source
        if world.index != 0:
            source = ResumeSource(retry_until_visible(lambda: _open_candidate(path), path), *fields)

    choice = all_ranks_or_raise(world, choose_on_rank_0)[0]
    if choice:
        all_ranks_or_raise(world, lambda: open_on_other_ranks(Path(choice[0]), *choice[1:]))
    return source


@dataclass(frozen=True, kw_only=True)
class ResolvedJob:
    """A job's config, completed by what it inherits from its checkpoint."""

    config: Config
    source: ResumeSource | None
    tokenizer: Tokenizer | None
    tokenizer_files: Mapping[str, bytes]
    vocab_size: int

    @property
    def resumed(self) -> RunMetadata | None:
        """The run that this job continues. It is None for random weights and for fine-tuning."""
        return self.source.checkpoint.run if self.source and self.source.resumes else None

    @property
    def branches(self) -> bool:
        """Whether this is the first start of a branch, so that `resumed` is its parent."""
        return bool(self.source and self.source.branches)

    @property
    def data_config(self) -> Config:
        """The config that lays out the data. A branch is for changes, also those that bring text back."""
        return self.config.with_flags(allow_data_repeats=True) if self.branches else self.config

    @property
    def branches_from_latest(self) -> bool:
        """Whether the flags name no step of the parent, which may still be training."""
        if not (self.source and self.branches):
            return False
        return self.config.checkpoint.ckpt_step is None and self.source.checkpoint.path != Path(self.source.folder)


def resolve_job(
    config: Config, source: ResumeSource | None, report: Report, *, own_data: bool, world: Group | None = None
) -> ResolvedJob:
    """Load the tokenizer, complete the config from the checkpoint, and check that they fit. All ranks call this."""
    checkpoint = source.checkpoint if source else None
    if source:
        if source.damaged and config.checkpoint.use_checkpoint_args:
            config = _inherit_flags_after_fallback(config, source.checkpoint)
        check_supported(source.checkpoint, report, allow_mismatch=config.checkpoint.allow_model_mismatch)
        config = _inherit_eod_id(config, source.checkpoint.run, report)
    if config.schedule.cooldown_iters:
        config = config.with_flags(
            train_iters=_cooldown_start(source) + config.schedule.cooldown_iters, train_samples=None
        )

    tokenizer = None
    files: dict[str, bytes] = {}
    names_no_tokenizer = config.tokenizer == TokenizerConfig(vocab_size=config.tokenizer.vocab_size)
    if not (own_data and names_no_tokenizer):  # a script's own dataset needs none
        tokenizer, files = load_tokenizer(config.tokenizer, checkpoint, world)
    if checkpoint and files:
        config = config.with_flags(**original_tokenizer_paths(config.tokenizer, checkpoint))

    num_ids = tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size or 0
    extended = bool(checkpoint and tokenizer and adds_tokens(tokenizer, checkpoint, world))
    if checkpoint:
        config = fit_vocab_size(config, checkpoint, num_ids, extended, report)
    vocab_size = config.model.padded_vocab_size or num_ids
    if vocab_size < num_ids:
        raise UserError(f"--padded-vocab-size {vocab_size} is less than the tokenizer's {num_ids} ids")
    if source:
        run = source.checkpoint.run
        grows = num_ids > run.vocab_size
        check_config(config, run.vocab_size if grows else vocab_size, run, report, resumes=source.resumes)
        if extended:
            report("the tokenizer is the checkpoint's, with added tokens")
        elif tokenizer:
            check_tokenizer(tokenizer, run, report, resumes=source.resumes)
    return ResolvedJob(config=config, source=source, tokenizer=tokenizer, tokenizer_files=files, vocab_size=vocab_size)


def _cooldown_start(source: ResumeSource | None) -> int:
    """Return the step after which the cool-down begins: the checkpoint's, unless that is of this very cool-down."""
    if not (source and source.resumes and source.checkpoint.run.schedule):
        raise UserError("--cooldown-iters needs a checkpoint with a learning rate to go on from; give --branch-from")
    run = source.checkpoint.run
    if run.schedule.get("cooldown_iters") and not source.branches:
        return run.schedule["cooldown_start"]
    return run.progress.iteration


def _inherit_eod_id(config: Config, run: RunMetadata, report: Report) -> Config:
    """Keep the checkpoint's end-of-document id: releases of Megatron derive different ones from the same flags."""
    flags = config.tokenizer
    stored = build(TokenizerConfig, run.flags)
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
    """Return what --use-checkpoint-args adds to the flags that were given."""
    source = find_resume_source(build(CheckpointConfig, given))
    if not source:
        raise UserError("--use-checkpoint-args needs a checkpoint in --load or --pretrained-checkpoint")
    return {name: value for name, value in _inherited_flags(source.checkpoint, given).items() if value is not None}


def _inherited_flags(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    flags = build(CheckpointConfig, given)
    names = [*(field.name for field in dataclasses.fields(ModelConfig)), "seq_length"]
    if flags.use_mp_args_from_checkpoint_args:
        names += _LAYOUT_FLAGS
    stored = {name: value for name, value in checkpoint.run.flags.items() if name in names}
    if not flags.no_use_tokenizer_model_from_checkpoint_args:
        stored |= stored_tokenizer_flags(checkpoint, given)
    return {name: value for name, value in stored.items() if name not in given}


def _inherit_flags_after_fallback(config: Config, checkpoint: Checkpoint) -> Config:
    """Replace the flags that came from a damaged checkpoint. The layout stays, since the process groups exist."""
    given = {name: value for name, value in config.builtin_flags().items() if name in config.given}
    stored = _inherited_flags(checkpoint, given)
    config = config.with_flags(**{name: value for name, value in stored.items() if name not in _LAYOUT_FLAGS})
    refuse(list(layout_problems(config)))
    return config

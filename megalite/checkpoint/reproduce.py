"""What it takes to repeat a run: its flags as a command line, and the versions of the code that ran it."""

import dataclasses
import functools
import secrets
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megalite import __version__
from megalite.checkpoint.format import RunMetadata
from megalite.checkpoint.resume import ResolvedJob
from megalite.config.flag_files import FLAG
from megalite.config.flags import flag_name, on_resume
from megalite.config.job import FIELDS, SECTIONS, Config, as_json
from megalite.data.plan import DataRecord

_GIT_SECONDS = 20
_OUTPUT_FLAGS = ("save", "tensorboard_dir", "wandb_save_dir", "status_file", "trigger_path")
_INHERITING_FLAGS = (
    "use_checkpoint_args",
    "use_mp_args_from_checkpoint_args",
    "no_use_tokenizer_model_from_checkpoint_args",
)
_SOURCE_FLAGS = ("load", "branch_from", "pretrained_checkpoint", "finetune", "ckpt_step", "exit_on_missing_checkpoint")


@functools.cache
def software() -> dict[str, str]:
    """Return the versions, and the script and its commit if git tracks it."""
    versions = {"megalite": __version__, "torch": str(torch.__version__)}
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:
        return versions
    path = Path(script).resolve()
    try:
        _git(path.parent, "ls-files", "--error-unmatch", path.name)
        commit = _git(path.parent, "rev-parse", "HEAD")
        changed_files = _git(path.parent, "status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.SubprocessError):
        return versions
    return versions | {"script": str(path), "commit": f"{commit}-dirty" if changed_files else commit}


def _git(folder: Path, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_GIT_SECONDS).stdout.strip()


def describe_software(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in versions.items()) or "not recorded"


def flag_words(flags: Mapping[str, Any], names: Iterable[str], *, with_defaults: bool = False) -> list[str]:
    """Return stored flags as words of a command line."""
    words = []
    for name in names:
        value = flags.get(name)
        is_default = name in FIELDS and value == as_json(FIELDS[name].default)
        has_no_words = value is False or value == []
        if value is None or (is_default and (has_no_words or not with_defaults)):
            continue
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag_name(name), *map(str, value)]
        elif FLAG.match(str(value)):
            words.append(f"{flag_name(name)}={value}")
        else:
            words += [flag_name(name), str(value)]
    return words


def resolved_flags(config: Config) -> list[str]:
    """Return a job's command line, with the content of its flag files and what it took from a checkpoint."""
    return [*flag_words(config.stored_flags(), _names_without(["world_size"])), *config.script_arguments]


def flags_to_repeat(run: RunMetadata) -> list[str]:
    """Return the flags that start a run again, on any number of ranks that fits, less those of where it writes."""
    flags = dict(run.flags)
    if flags.get("cooldown_iters"):
        del flags["train_iters"]
    cycle = DataRecord.from_json(run.data).plans[0].phases[-1].cycle if run.data else None
    if cycle:
        flags["cyclic_layout"] = [cycle.dp_size, cycle.micro_batch_size]
    left_out = ["world_size", *_OUTPUT_FLAGS, *_INHERITING_FLAGS]
    if run.parent is not None:  # which names the very checkpoint, where the flags may have named a folder
        left_out += _SOURCE_FLAGS
        if not run.is_branch:  # it would then apply to every requeue
            left_out.append("no_load_optim")
    elif flags.get("load") == flags.get("save") and not flags.get("finetune"):
        left_out += ["load", "exit_on_missing_checkpoint"]
    return [*flag_words(flags, _names_without(left_out)), *parent_words(run), *_script_words(run)]


def parent_words(run: RunMetadata) -> list[str]:
    if not run.parent:
        return []
    return ["--branch-from" if run.is_branch else "--pretrained-checkpoint", run.parent]


def _script_words(run: RunMetadata) -> list[str]:
    """Before format 4, only the values are stored, and a flag is taken to be named after its dest."""
    if run.script_arguments is not None:
        return run.script_arguments
    return flag_words(run.script_flags, [name for name, value in run.script_flags.items() if value is not False])


def _names_without(left_out: Collection[str]) -> list[str]:
    return [name for name in FIELDS if name not in left_out]


class RunHistory(NamedTuple):
    """The fields of `RunMetadata` that a run's checkpoints hand on. Only rank 0's are written, so ids may differ."""

    lineage: str
    parent: str | None
    is_branch: bool
    flags_changed_at: list[int]

    @classmethod
    def of(cls, job: ResolvedJob) -> "RunHistory":
        run = job.resumed
        source = str(job.source.checkpoint.path.resolve()) if job.source else ""
        if not run or run.origin != "megalite" or job.branches:
            return cls(secrets.token_hex(8), source, is_branch=bool(run), flags_changed_at=[])
        # What begins at this resume could not be repeated from the run's start, so it is recorded as a branch.
        flags = job.config.checkpoint
        begins_cooldown = job.config.schedule.cooldown_iters and not run.schedule.get("cooldown_iters")
        drops_optimizer = flags.no_load_optim and not (flags.finetune or flags.branch_from)
        if begins_cooldown or drops_optimizer:
            return cls(run.lineage, source, is_branch=True, flags_changed_at=[])
        changed_at = [run.progress.iteration] if _changes_the_run(job.config, run) else []
        return cls(run.lineage, run.parent, run.is_branch, run.flags_changed_at + changed_at)


def _changes_the_run(config: Config, run: RunMetadata) -> bool:
    """Whether a resume has other flags than the checkpoint, of those that are not free to change."""
    flags = config.stored_flags()
    fields = [(section, field) for section in SECTIONS.values() for field in dataclasses.fields(section)]
    names = {field.name for section, field in fields if on_resume(section, field) != "free"} - {"micro_batch_size"}
    differs = any(run.flags[name] != flags[name] for name in names & run.flags.keys())
    return differs or run.script_flags != config.stored_script_flags()

"""Which checkpoint a job starts from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.checkpoint import folder
from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.faults import is_folder, patiently
from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.manifest import stored_run
from megalite.config.checkpoint import CheckpointConfig
from megalite.config.flags import listed
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.errors import CorruptCheckpointError, UserError
from megalite.fs import FileSystemError

Warn = Callable[[str], None]


@dataclass(frozen=True)
class ResumeSource:
    checkpoint: Checkpoint
    folder: str  # as the flag named it
    resumes: bool  # or else only the weights are taken
    damaged: Mapping[str, str]  # the newer checkpoints, by path, with what is wrong with each


def agree_on_resume_source(
    flags: CheckpointConfig, world: Group, damaged: Mapping[str, str], warn: Warn
) -> ResumeSource | None:
    """The first rank chooses, since nodes can see a folder as it was at different times."""
    origin = None

    def choose() -> Any:
        nonlocal origin
        origin = None if world.index else find_resume_source(flags, damaged, warn)
        return origin and (str(origin.checkpoint.path), origin.folder, origin.resumes, origin.damaged)

    def follow() -> None:
        nonlocal origin
        path = Path(choice[0])
        origin = origin or ResumeSource(patiently(lambda: open_checkpoint(folder.recognised(path)), path), *choice[1:])

    wanted = flags.load or flags.pretrained_checkpoint or flags.ckpt_step is not None
    if wanted and (choice := all_ranks_or_raise(world, choose)[0]):
        all_ranks_or_raise(world, follow)
    return origin


def find_resume_source(
    flags: CheckpointConfig, damaged: Mapping[str, str] | None = None, warn: Warn = lambda line: None
) -> ResumeSource | None:
    """`damaged` are the checkpoints that have failed to load so far."""
    same_folder = bool(flags.load and flags.save and os.path.realpath(flags.load) == os.path.realpath(flags.save))

    def resumes(checkpoint: Checkpoint) -> bool:
        has_history = checkpoint.run.origin != "huggingface" and checkpoint.path.name != "release"
        # A requeued fine-tuning job finds its own later checkpoints, and must not start over.
        requeued = same_folder and bool(checkpoint.run.flags.get("finetune"))
        return has_history and (requeued or not flags.finetune)

    def own(path: Path) -> bool:
        """Fine-tuning shares its folder with its base, whose steps may be higher."""
        if not (flags.finetune and same_folder):
            return True
        return bool((run := stored_run(path)) and run.flags.get("finetune"))

    if flags.load:
        step = flags.ckpt_step
        has_base = same_folder if flags.finetune else bool(flags.pretrained_checkpoint)
        if step is not None and has_base and _began_from(Path(flags.load), step):
            warn(f"--ckpt-step {step} chose the weights that this run began from; it goes on from its own checkpoint")
            step = None
        if origin := _search(flags.load, step, resumes, damaged or {}, warn, own):
            return origin
    if root := flags.pretrained_checkpoint:
        if not (origin := _search(root, flags.ckpt_step, lambda _: False, damaged or {}, warn, lambda _: True)):
            raise UserError(f"--pretrained-checkpoint {root} holds no checkpoint")
        return origin
    if flags.load and not same_folder:
        raise UserError(f"--load {flags.load} holds no checkpoint; to start afresh, drop it or give it as --save")
    if flags.exit_on_missing_checkpoint:
        raise UserError(f"--load {flags.load} holds no checkpoint, and --exit-on-missing-checkpoint is given")
    if flags.ckpt_step is not None:
        raise UserError(f"--ckpt-step {flags.ckpt_step} needs a --load folder that holds that checkpoint")
    return None


def _began_from(root: Path, step: int) -> bool:
    runs = filter(None, map(stored_run, folder.resume_order(root, lambda line: None)))
    starters = (run.flags for run in runs if run.flags.get("finetune") or run.flags.get("pretrained_checkpoint"))
    return any(flags.get("ckpt_step") == step for flags in starters)


def _search(
    root: str,
    step: int | None,
    resumes: Callable[[Checkpoint], bool],
    known: Mapping[str, str],
    warn: Warn,
    preferred: Callable[[Path], bool],
) -> ResumeSource | None:
    """None only if `root` has never held a checkpoint."""
    notes: list[str] = []
    paths, damaged = folder.resume_order(Path(root), notes.append, preferred), dict(known)
    if not paths and not any(Path(path).is_relative_to(root) for path in known):
        return None
    if paths == [Path(root)] and step is not None:
        raise UserError(
            f"--ckpt-step {step}: {root} is one checkpoint; drop the flag, or give the folder that holds it"
        )
    if paths and step is not None:
        paths, notes = [folder.checkpoint_path(Path(root), step)], []
        if not is_folder(paths[0]):
            raise UserError(f"--ckpt-step {step}: {root} has only {folder.saved_iterations(Path(root))}")
    for path in (path for path in paths if str(path) not in known):
        try:
            checkpoint = open_checkpoint(folder.recognised(path))
        except FileSystemError:
            raise
        except UserError as error:
            if not (damaged or isinstance(error, CorruptCheckpointError)):
                raise
            damaged[str(path)] = str(error)
            continue
        # A run gets back to where it was from an earlier step of its own. Anything else would be another run.
        if damaged and not (resumes(checkpoint) and _may_precede(checkpoint, paths[0])):
            continue
        for note in [*notes, *(f"{problem}; falling back to {path.name}" for problem in damaged.values())]:
            warn(f"warning: {note}")
        return ResumeSource(checkpoint, root, resumes(checkpoint), damaged)
    advice = "restore it" + (", or choose another --ckpt-step" if step is not None else "")
    reason = "" if step is not None else f"{root} has no earlier checkpoint to resume from: "
    raise UserError(f"{listed([*notes, *damaged.values()])}\n{reason}{advice}")


def _may_precede(earlier: Checkpoint, latest: Path) -> bool:
    """Megatron's checkpoints have no lineage, and a damaged manifest tells none."""
    run = stored_run(latest)
    return run is None or earlier.run.origin != "megalite" or earlier.run.lineage == run.lineage

"""The disk space that a job's checkpoints will take."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from megalite.checkpoint.folder import saved_iterations
from megalite.checkpoint.resume import ResolvedJob
from megalite.core.optimizer.param_groups import ParamGroupOf
from megalite.core.sharding import ParamSpec
from megalite.fs import nearest_existing


class CheckpointDisk(NamedTuple):
    each: int  # bytes
    saves: int
    most: int  # that exist at once, with the one that is being written
    free: int | None  # bytes; some FUSE mounts report no sizes

    @property
    def fits(self) -> bool:
        return self.free is None or self.most * self.each <= self.free

    def describe(self) -> str:
        text = f"checkpoints: {self.saves:,} saves of {_size(self.each)}; "
        text += f"at most {self.most:,} exist at once and take {_size(self.most * self.each)}"
        if self.free is not None:
            text += f", of {_size(self.free)} free"
        if not self.fits and self.most == self.saves > 2:
            text += "; --keep-last-checkpoints and --save-retain-interval remove old ones"
        return text


def checkpoint_disk(
    job: ResolvedJob, specs: Iterable[ParamSpec], group_of: ParamGroupOf, steps: range
) -> CheckpointDisk:
    """Count the saves after `steps`, those that the job has left. Saves on a signal or a time limit are not known."""
    config = job.config
    flags = config.checkpoint
    elements = 0
    for spec in specs:
        states = 0 if flags.no_save_optim else len(group_of(spec).rule.states)
        elements += spec.box.numel * (1 + states)

    saved = set(steps[-1:])
    for interval in filter(None, (flags.save_interval, config.run.exit_interval)):
        saved.update(steps[-steps.start % interval :: interval])
    most = len(saved)
    if flags.keep_last_checkpoints or flags.save_retain_interval:
        *earlier, _ = sorted(saved) or [0]
        kept = set(earlier[-(flags.keep_last_checkpoints or 1) :])
        kept |= {step for step in earlier if flags.save_retain_interval and step % flags.save_retain_interval == 0}
        most = min(len(kept) + 1, most)

    each = elements * (8 if config.compute.fp64 else 4)
    folder = Path(str(flags.save))
    usage = shutil.disk_usage(nearest_existing(folder))
    free = usage.free
    if job.resumed and flags.keep_last_checkpoints:  # those that it has now will make room for new ones
        free += each * min(len(saved_iterations(folder)), flags.keep_last_checkpoints)
    return CheckpointDisk(each, len(saved), most, free if usage.total else None)


def _size(count: int) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 10**6:,.1f} MB"

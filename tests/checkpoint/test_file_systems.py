"""I/O errors that pass or stay, and mounts that cannot do what a save needs."""

import errno
import io
import itertools
import os
import time
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megalite import fs
from megalite.checkpoint.folder import TRACKER, WriterLease, find_checkpoint
from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.resume import find_resume_source
from megalite.checkpoint.save import save_full_tensors
from megalite.config.training import CheckpointConfig
from megalite.core.sharding import Box
from megalite.errors import CorruptCheckpointError, UserError
from tests.support.checkpoints import contents, flip_a_bit, kept
from tests.support.jobs import logged

CALLS = ("stat", "listdir", "open", "mkdir", "fsync", "rename", "replace", "unlink")


def plant(patch, error_of):
    """Before each call on a file, `error_of(call, path)` may give an errno to fail with. Retries do not sleep."""

    def check(call, file):
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fspath(file)
        if number := error_of(call, path):
            raise OSError(number, os.strerror(number), path)

    def wrap(name, call):
        def wrapped(file, *args, **options):
            check(name, file)
            return call(file, *args, **options)

        return wrapped

    class Reader(io.BufferedReader):
        stale = False

        def readinto(self, buffer):
            if self.stale:
                raise OSError(errno.ESTALE, "Stale file handle")
            self.stale = True  # for good, if this fails
            check("read", self.name)
            self.stale = False
            return super().readinto(buffer)

    def open_file(file, mode="r", *args, real=io.open, **options):
        return Reader(io.FileIO(file)) if mode == "rb" else real(file, mode, *args, **options)

    for name in CALLS:
        patch.setattr(os, name, wrap(name, getattr(os, name)))
    patch.setattr(io, "open", wrap("open", open_file))
    patch.setattr(fs, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None))


def once_at_each_place(root, failed):
    """A place is a call, with the lines of megalite that lead to it."""
    numbers = itertools.cycle([errno.ESTALE, errno.EIO])

    def error_of(call, path):
        if not path.startswith(str(root)):
            return None
        frames = [(Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(None)]
        own = [(file.name, line) for file, line in frames if Path(fs.__file__).parent in file.parents]
        cleans_up = any(file.name in ("shutil.py", "posixpath.py") for file, _ in frames)  # these pass over errors
        if not own or cleans_up or (call, *own) in failed:
            return None
        failed.add((call, *own))
        return next(numbers)

    return error_of


def resume_on_a_flaky_mount(mpu, job, root):
    failed = set()
    plant(pytest.MonkeyPatch(), once_at_each_place(root, failed))
    session = job.start(mpu, quiet=True)
    first, trainer = session.trainer.progress.iteration, session.trainer
    while trainer.progress.iteration < 6:
        trainer.train_step(session.data.train.load)
    session.save()
    session.close()
    return first, {place[0] for place in failed}


def test_a_passing_error_at_any_call_of_a_load_or_a_save_costs_nothing(six_steps, root, uninterrupted):
    (root / TRACKER).write_text("4")
    WriterLease.acquire(root)  # as a killed job leaves it
    (first, calls), (second, _) = six_steps.plus(f"--load {root} --save {root}").run(resume_on_a_flaky_mount, root)
    assert (first, second, kept(root), (root / TRACKER).read_text()) == (4, 4, ["2", "4", "6", "6.replaced-1"], "6")
    assert calls >= {"stat", "listdir", "open", "read", "mkdir", "fsync", "rename", "replace"}
    assert contents(root / "iter_0000006") == contents(uninterrupted / "iter_0000006")


def test_a_passing_error_does_not_change_which_run_a_finetuning_resumes(six_steps, root, monkeypatch):
    six_steps.plus(f"--load {root} --save {root} --finetune --exit-interval 1", dp=1).train()
    (root / TRACKER).unlink()
    plant(monkeypatch, once_at_each_place(root, set()))
    source = find_resume_source(CheckpointConfig(load=str(root), save=str(root), finetune=True))
    assert (source.checkpoint.path.name, source.resumes) == ("iter_0000001", True)


def test_megatrons_checkpoints_are_retried_too(megatron_runs, monkeypatch):
    def first_moments(root):
        source = open_checkpoint(find_checkpoint(root))
        name, shape = next(iter(source.shapes.items()))
        return source.read("exp_avg", name, Box((0,) * len(shape), shape))

    root = min(megatron_runs.rglob(TRACKER)).parent
    expected, failed = first_moments(root), set()
    plant(monkeypatch, once_at_each_place(root, failed))
    assert torch.equal(first_moments(root), expected)
    assert failed


def fail_for_good(mpu, job, name):
    def error_of(call, path):
        return errno.EIO if path.endswith(name) and call in ("open", "listdir") else None

    fs.RETRY_SECONDS = 0.05
    plant(pytest.MonkeyPatch(), error_of)
    with pytest.raises(UserError, match=f"{name}: Input/output error, for") as error:
        job.start(mpu, quiet=True)
    assert not isinstance(error.value, CorruptCheckpointError)


@pytest.mark.parametrize("name", ["checkpoints", TRACKER, "4/manifest.json", "4/rank_00001.safetensors"])
def test_an_error_that_stays_ends_the_job_and_rolls_nothing_back(six_steps, root, name):
    flip_a_bit(root / "iter_0000006" / "manifest.json")  # nor does a search that has met real damage go further back
    six_steps.plus(f"--load {root} --save {root}", dp=1).run(fail_for_good, name)


def test_running_out_of_descriptors_is_no_damage(root, monkeypatch):
    plant(monkeypatch, lambda call, path: errno.EMFILE if path.endswith("6/manifest.json") and call == "open" else None)
    with pytest.raises(OSError, match="Too many open files"):
        find_resume_source(CheckpointConfig(load=str(root), save=str(root)))


def lose_the_answers_to_renames(mpu):
    replace = os.replace

    def unanswered(source, target):
        replace(source, target)
        if "megalite-job-" in str(source):
            raise OSError(errno.EIO, "Input/output error")

    os.replace = unanswered


def test_a_rename_that_took_place_but_reported_an_error_is_not_repeated(six_steps, tmp_path):
    log = six_steps.plus(f"--save {tmp_path} --exit-interval 1", dp=1).train(before=lose_the_answers_to_renames)
    assert (list(logged(log, "lm loss")), kept(tmp_path), (tmp_path / TRACKER).read_text()) == ([1], ["1"], "1")


def start_on_object_storage(mpu, job, root):
    def error_of(call, path):  # as gcsfuse does
        return errno.EMFILE if call in ("rename", "replace") and os.path.isdir(path) and os.listdir(path) else None

    plant(pytest.MonkeyPatch(), error_of)
    as_in_convert = partial(save_full_tensors, root, run=None, shards=[], make=None, tokenizer_files={})
    for start in (lambda: job.start(mpu, quiet=True), as_in_convert):
        with pytest.raises(UserError, match="cannot rename folders"):
            start()


def test_a_mount_that_cannot_rename_folders_is_found_before_the_data_is_opened(six_steps, tmp_path):
    six_steps.plus(f"--save {tmp_path} --data-path missing", dp=1).run(start_on_object_storage, tmp_path)
    assert os.listdir(tmp_path) == []

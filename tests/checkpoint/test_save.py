"""Background saves, failed writes, slow file systems and rival jobs."""

import itertools
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

from megalite import fs
from megalite.checkpoint import save
from megalite.checkpoint.folder import TRACKER
from megalite.checkpoint.format import read_manifest
from megalite.core.comm import Group
from megalite.errors import UserError
from megalite.training.trainer import Trainer
from tests.support.checkpoints import contents, kept
from tests.support.jobs import logged


def step(session, count=1):
    for _ in range(count):
        session.trainer.train_step(session.data.train.load)
        session.saver.poll()


def hold_writes():
    """Until the event is set."""
    gate, write = threading.Event(), save.write_shard
    save.write_shard = lambda *args: gate.wait() and write(*args)
    return gate


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def train_past_a_held_save(mpu, job, root):
    session, gate, threads, launch = job.start(mpu, quiet=True), hold_writes(), [], Group._start
    Group._start = lambda *args: threads.append(threading.current_thread()) or launch(*args)
    step(session, 2)
    session.save()
    step(session, 2)
    assert kept(root) == []
    mpu.world.barrier()
    gate.set()
    wait_for((root / TRACKER).exists)  # with no call from the training thread
    session.saver.finish()
    assert set(threads) == {threading.current_thread()}
    threads.clear()
    session.saver.poll()
    assert threads == []
    session.save()  # into the same host memory
    session.close()


def test_a_background_save_holds_its_own_step_and_commits_itself(six_steps, uninterrupted, tmp_path):
    six_steps.plus(f"--async-save --save {tmp_path}").run(train_past_a_held_save, tmp_path)
    for name in ("iter_0000002", "iter_0000004"):
        assert contents(tmp_path / name) == contents(uninterrupted / name)
        assert read_manifest(tmp_path / name).run.progress == read_manifest(uninterrupted / name).run.progress


def fail_during_a_save(mpu):
    gate, take_step = hold_writes(), Trainer.train_step

    def failing(trainer, *args):
        if trainer.progress.iteration == 2:
            threading.Timer(0.3 * (1 - mpu.rank), gate.set).start()  # the committing rank is last
            raise UserError("a planted failure")
        return take_step(trainer, *args)

    Trainer.train_step = failing


def test_a_failing_job_waits_for_its_save(six_steps, uninterrupted, tmp_path):
    with pytest.raises(UserError, match="planted"):
        six_steps.plus(f"--async-save --save {tmp_path}").train(before=fail_during_a_save)
    assert contents(tmp_path / "iter_0000002") == contents(uninterrupted / "iter_0000002")


def fail_writes(mpu, job):
    session, messages, limits = job.start(mpu, quiet=True), [], resource.getrlimit(resource.RLIMIT_FSIZE)
    step(session)
    for rank in mpu.world.ranks:
        if rank == mpu.rank:  # the kernel then refuses the write half way, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        with pytest.raises(UserError) as error:
            session.save()
            while True:
                session.saver.poll()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        messages.append(str(error.value))
        mpu.world.barrier()
        assert not list(Path(job.config.checkpoint.save).glob("megalite-job-*/iter_*"))
        mpu.world.barrier()
    session.close()
    return messages


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_failed_write_is_reported_by_all_ranks_and_costs_no_earlier_save(six_steps, uninterrupted, root, mode):
    job = six_steps.plus(f"{mode} --load {root} --ckpt-step 4 --save {root} --keep-last-checkpoints 1")
    first, second = job.run(fail_writes)
    assert first == second
    for rank, message in enumerate(first):
        assert f"cannot save iteration 5: {root}: File too large" in message and f"(rank {rank})" in message
    assert (kept(root), (root / TRACKER).read_text()) == (["2", "4", "6"], "6")
    assert contents(root / "iter_0000006") == contents(uninterrupted / "iter_0000006")


def killed_at_a_file_call(mpu, job, number):
    session, calls = job.start(mpu, quiet=True), itertools.count()
    step(session)

    def wrap(call):
        return lambda *args, **options: (
            os.kill(os.getpid(), signal.SIGKILL) if next(calls) == number else call(*args, **options)
        )

    for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, wrap(getattr(os, name)))
    session.save()


@pytest.mark.slow
def test_a_kill_at_each_phase_of_a_save_leaves_a_whole_checkpoint_in_force(six_steps, uninterrupted, tmp_path):
    seen = []
    for number in itertools.count():
        root = tmp_path / str(number)
        shutil.copytree(uninterrupted / "iter_0000002", root / "iter_0000002")
        (root / TRACKER).write_text("2")
        job = six_steps.plus(f"--load {root} --save {root} --keep-last-checkpoints 1", dp=1)
        try:
            job.run(killed_at_a_file_call, number)
            break
        except UserError as error:
            assert "status -9" in str(error)
        seen.append((root / TRACKER).read_text())
        assert seen[-1] in kept(root)
        assert all(map(contents, root.glob("iter_*")))
    assert (seen, set(seen), kept(root)) == (sorted(seen), {"2", "3"}, ["3"])


def overtaken(mpu, job):
    older, gate = job.start(mpu, quiet=True), hold_writes()
    step(older, 2)
    job.plus("--skip-train --eval-iters 1").start(mpu, quiet=True).close()
    older.saver.acquire_lease().check()  # an evaluation takes nothing over
    older.save()
    newer = job.start(mpu, quiet=True)
    gate.set()
    step(newer, 4)
    newer.save()
    with pytest.raises(UserError, match="another job has taken over"):
        older.saver.finish()
    newer.close()
    older.close()


def test_of_two_jobs_on_one_folder_only_the_later_can_save(six_steps, uninterrupted, tmp_path):
    six_steps.plus(f"--save {tmp_path} --async-save").run(overtaken)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["iter_0000004", TRACKER]
    assert contents(tmp_path / "iter_0000004") == contents(uninterrupted / "iter_0000004")


def show_files_late(mpu):
    """Rank 0 sees a done marker late and in part; rank 1, the checkpoint and the folder of the writer lease."""
    read, stat, looks = Path.read_bytes, Path.stat, {}

    def late(path):
        looks[path] = looks.get(path, 0) + 1
        return looks[path] <= 2

    def read_late(path):
        if path.match(["rank_00001.json", "manifest.json"][mpu.rank]) and late(path):
            if looks[path] == 1:
                raise FileNotFoundError(2, "No such file or directory", str(path))
            return read(path)[:20]
        return read(path)

    def stat_late(path, **options):
        if mpu.rank and path.match("megalite-job-*") and late(path):
            raise FileNotFoundError(2, "No such file or directory", str(path))
        return stat(path, **options)

    Path.read_bytes, Path.stat = read_late, stat_late


def test_files_that_show_late_are_waited_for(six_steps, uninterrupted, tmp_path):
    job = six_steps.plus(f"--load {uninterrupted} --ckpt-step 4 --save {tmp_path}")
    assert list(logged(job.train(before=show_files_late), "lm loss")) == [5, 6]
    assert contents(tmp_path / "iter_0000006") == contents(uninterrupted / "iter_0000006")


def start_on_separate_disks(mpu, job, folder):
    fs.VISIBILITY_SECONDS = 0.2
    with pytest.raises(UserError, match=r"all ranks must see .* \(rank 1\)"):
        job.plus(f"--save {folder}/{mpu.rank}").start(mpu, quiet=True)


def test_a_folder_that_a_rank_does_not_see_fails_before_the_first_step(six_steps, tmp_path):
    six_steps.run(start_on_separate_disks, tmp_path)

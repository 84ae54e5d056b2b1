"""Starting and connecting ranks: on this machine, from LSF's variables, and under the real mpirun and torchrun."""

import multiprocessing
import os
import re
import signal
import tempfile
import time
from functools import partial

import pytest

from examples.demo import free_port
from megalite.cluster.launch import LocalRanks, launch
from megalite.core.layout import Layout
from megalite.errors import UserError
from tests.support.cluster import (
    DEADLINE,
    RANK,
    alive,
    assert_same_checkpoint,
    needs,
    run_forked,
    run_to_end,
    saves,
    started,
    torchrun_environments,
    wait_for,
)
from tests.support.jobs import logged
from tests.support.ranks import run_ranks


def fail_on_rank_2(mpu, action):
    """The other ranks then lose a peer inside a collective."""
    if mpu.rank == 2:
        action()
    mpu.world.barrier()


def refuse():
    raise UserError("the real cause")


def raise_a_local_class():
    class Unpicklable(Exception):
        pass

    raise Unpicklable("the real cause")


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (refuse, UserError, "^the real cause"),
        (raise_a_local_class, RuntimeError, "Unpicklable: the real cause"),
        (partial(signal.raise_signal, signal.SIGKILL), UserError, "^rank 2 ended with status -9$"),
    ],
    ids=["error", "unpicklable error", "killed"],
)
def test_local_ranks_raise_the_first_error_and_print_nothing(action, error, message, capfd, caplog):
    with pytest.raises(error, match=message):
        run_ranks(Layout(dp=3), fail_on_rank_2, action)
    assert capfd.readouterr().err == caplog.text == ""


def sleep_and_ignore_sigint(folder, mpu):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    (folder / f"{os.getpid()}.pid").touch()
    time.sleep(DEADLINE + 60)


def start_sleeping_ranks(folder):
    tempfile.tempdir = str(folder)  # a killed parent leaves its temporary folder behind
    LocalRanks().run(Layout(dp=2), partial(sleep_and_ignore_sigint, folder))


def test_no_local_rank_outlives_its_parent(tmp_path):
    parent = multiprocessing.get_context("forkserver").Process(target=start_sleeping_ranks, args=(tmp_path,))
    parent.start()
    wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert all(map(alive, pids))
    parent.kill()
    parent.join()
    wait_for(lambda: not any(map(alive, pids)))


def test_a_rank_outside_the_job_is_refused(gpt2, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(UserError, match="RANK is 1, but the job has 1"), launch(gpt2.config):
        pass


def test_a_rank_that_never_starts_is_named(job, tmp_path):
    argv = ["pretrain", *job.plus("--distributed-timeout-minutes 0.02").argv]
    statuses, log = run_forked(argv, torchrun_environments(2)[:1], tmp_path / "log")
    assert statuses == [1]
    assert "did not meet the others" in log
    assert "Traceback" not in log


def test_ranks_train_from_lsfs_variables(job, uninterrupted, tmp_path):
    shared = {"LSB_JOBID": "5", "LSB_MCPU_HOSTS": "127.0.0.1 1 other 1 ", "MASTER_PORT": str(free_port())}
    environments = [shared | {"LSF_PM_TASKID": task} for task in "12"]
    argv = ["pretrain", *job.argv, "--save", str(tmp_path), "--local-rank", "0"]
    statuses, log = run_forked(argv, environments, tmp_path / "log")
    assert statuses == [0, 0], log
    assert "--local-rank" not in log  # among the flags with no effect
    assert_same_checkpoint(tmp_path, uninterrupted)


@pytest.mark.slow
@needs("mpirun")
def test_mpirun(job, uninterrupted, tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    run_to_end([*mpirun, "python", "-m", "megalite", "pretrain", *job.argv, "--save", tmp_path], tmp_path / "log")
    assert_same_checkpoint(tmp_path, uninterrupted)


def held(folder):
    wait_for(lambda: len(list(folder.glob("held.*"))) == 2, folder / "log")
    return [int((folder / f"held.{rank}").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_save_and_passes_a_signal_on(job, uninterrupted, tmp_path):
    flags = job.plus(f"--save {tmp_path} --load {tmp_path} --save-interval 2 --exit-signal-handler")
    torchrun = ["torchrun", "--nproc-per-node", 2, "--max-restarts", 1, "--master-port", free_port(), "--no-python"]
    with started([*torchrun, *RANK, *flags.argv], tmp_path / "log") as launcher:
        pids = held(tmp_path)
        for rank in range(2):
            (tmp_path / f"held.{rank}").unlink()
        os.kill(pids[1], signal.SIGKILL)
        pids += held(tmp_path)
        os.killpg(launcher.pid, signal.SIGTERM)
        launcher.wait(DEADLINE)
    log = (tmp_path / "log").read_text()
    assert (saves(tmp_path), list(filter(alive, pids))) == ([2, 3], []), log
    assert "at iteration 2" in log
    flags.train()
    assert_same_checkpoint(tmp_path, uninterrupted)


@pytest.mark.slow
def test_a_job_that_loses_a_node_carries_on_with_the_rest_and_leaves_no_orphan(job, tmp_path):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-conf"]
    timing = "keep_alive_interval=2,last_call_timeout=15,is_host="
    rank = ["--nnodes", "1:2", "--max-restarts", 3, "--no-python", *RANK, *job.argv]
    rank += ["--fp64", "--save", tmp_path, "--load", tmp_path, "--save-interval", 2]
    with (
        started(["torchrun", *rendezvous, f"{timing}1", *rank], tmp_path / "log") as kept,
        started(["torchrun", *rendezvous, f"{timing}0", *rank], tmp_path / "log") as lost,
    ):
        pids = held(tmp_path)
        lost.kill()
        wait_for(lambda: not all(map(alive, pids)), tmp_path / "log")
        (tmp_path / "save").touch()  # ends the hold
        assert kept.wait(DEADLINE) == 0, (tmp_path / "log").read_text()
    log = (tmp_path / "log").read_text()
    assert "because its launcher has ended" in log
    assert re.findall(r"on (\d) x cpu", log) == ["2", "1"]
    assert logged(log, "lm loss") == logged(job.plus("--fp64").train(), "lm loss")
    assert not any(map(alive, pids))

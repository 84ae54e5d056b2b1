"""A request at any rank gives one complete save at a step that all agree on. A lost rank ends the job."""

import os
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from megalite.checkpoint.saver import CheckpointSaver
from megalite.cluster.watchdog import format_hang_report
from megalite.errors import UserError
from tests.support.cluster import assert_same_checkpoint, by_hand, run_forked, saves
from tests.support.jobs import PP3, logged


def in_step_3(ranks, action, trainer):
    if trainer.progress.iteration == 2 and trainer.mpu.rank in ranks:
        action()


def send(number):
    return partial(signal.raise_signal, number)


def pretrain(job, tmp_path, flags="", hook=None, **options):
    flags = f"--save {tmp_path}/run --load {tmp_path}/run --status-file {tmp_path}/status {flags}"
    return run_forked(["pretrain", *job.plus(flags).argv], by_hand(job.world_size), tmp_path / "log", hook, **options)


def status(tmp_path):
    return (tmp_path / "status").read_text().strip()


@pytest.mark.parametrize(
    ("flags", "ranks", "number", "reason", "wording"),
    [
        ("--exit-signal-handler", [1], signal.SIGTERM, "signal", "after receiving SIGTERM."),
        ("--exit-signal-handler --exit-signal usr1 --async-save", [0, 1], signal.SIGUSR1, "signal", "SIGUSR1."),
        ("", [1], signal.SIGINT, "interrupt", "after Ctrl-C"),
        ("", [0], signal.SIGHUP, "hangup", "the reader of its log has gone"),
    ],
)
def test_a_signal_to_any_rank_saves_once_and_loses_nothing(
    job, uninterrupted, tmp_path, flags, ranks, number, reason, wording
):
    statuses, log = pretrain(job, tmp_path, flags, partial(in_step_3, ranks, send(number)))
    assert (statuses, saves(tmp_path / "run"), status(tmp_path)) == ([0, 0], [3], f"stopped: {reason}"), log
    assert log.count(f"{wording}] datetime") == log.count("successfully saved") == 1
    resumed = job.plus(f"--save {tmp_path}/run --load {tmp_path}/run --status-file {tmp_path}/status").train()
    assert status(tmp_path) == "finished"
    assert_same_checkpoint(tmp_path / "run", uninterrupted)
    assert validations(resumed) == validations(job.train())[1:]


def validations(log):
    return re.findall(r"validation loss at .*", log)


def signal_inside_the_first_save(trainer):
    if trainer.progress.iteration == 0 and trainer.mpu.rank == 1:
        finish = CheckpointSaver.finish

        def signalled(saver):
            if saver._in_flight:
                signal.raise_signal(signal.SIGTERM)
            finish(saver)

        CheckpointSaver.finish = signalled


def test_signals_during_saves_leave_them_whole(job, uninterrupted, tmp_path):
    statuses, log = pretrain(job, tmp_path, "--exit-signal-handler --save-interval 2", signal_inside_the_first_save)
    assert (statuses, saves(tmp_path / "run")) == ([0, 0], [2, 3]), log
    job.plus(f"--save {tmp_path}/run --load {tmp_path}/run --ckpt-step 2").train()
    assert_same_checkpoint(tmp_path / "run", uninterrupted)


def interrupt(times):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("times", "saved"), [(1, [3]), (2, [])])
def test_ctrl_c_saves_and_a_second_one_does_not_wait(gpt2, tmp_path, times, saved):
    statuses, log = pretrain(gpt2, tmp_path, "--train-iters 6", partial(in_step_3, [0], partial(interrupt, times)))
    assert (statuses, saves(tmp_path / "run")) == ([130], saved)
    assert "Traceback" not in log


def touch_triggers(folder, trainer):
    if trainer.mpu.rank == 0 and (name := {1: "save", 3: "exit"}.get(trainer.progress.iteration)):
        Path(folder, name).touch()


def test_trigger_files_are_obeyed_and_removed(job, tmp_path):
    statuses, log = pretrain(job, tmp_path, "--async-save", partial(touch_triggers, tmp_path / "run"))
    assert (statuses, saves(tmp_path / "run"), status(tmp_path)) == ([0, 0], [2, 4], "stopped: trigger"), log
    assert not {"save", "exit"} & set(os.listdir(tmp_path / "run"))


@pytest.mark.parametrize(
    ("flags", "saved", "expected"),
    [
        ("--exit-duration-in-mins 1e-9", [1], "stopped: duration"),
        ("--exit-duration-in-mins 600 --exit-interval 2", [2], "stopped: interval"),
        ("--exit-duration-in-mins 600 --train-iters 2", [2], "finished"),
    ],
)
def test_the_status_file_tells_finished_from_stopped(job, tmp_path, flags, saved, expected):
    job.plus(f"{flags} --save {tmp_path} --status-file {tmp_path}/status").train()
    assert (saves(tmp_path), status(tmp_path)) == (saved, expected)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGNONE", "0"])
def test_a_signal_that_cannot_be_caught_is_refused(gpt2, name):
    with pytest.raises(UserError, match=f"--exit-signal {name} is not"):
        _ = gpt2.plus(f"--exit-signal-handler --exit-signal {name}").config


TIMEOUT = "--distributed-timeout-minutes 0.1"


def test_the_survivors_of_a_dead_rank_name_it_and_fail(job, tmp_path):
    statuses, log = pretrain(job.plus(dp=3), tmp_path, "", partial(in_step_3, [1], send(signal.SIGKILL)))
    assert (statuses, status(tmp_path), saves(tmp_path / "run")) == ([1, -9, 1], "running", [])
    assert log.count("rank 1: no answer, so dead or frozen") == 1
    assert re.search(r"waiting for ranks? 1.*, at\n(    .*\n)+    .*comm.py:\d+ in wait", log)
    assert "Traceback" not in log


def stuck_in_the_data():
    time.sleep(3600)


@pytest.mark.slow
def test_a_stuck_rank_is_shown_with_those_who_wait_and_ends_itself(job, tmp_path):
    hook = partial(in_step_3, [0], stuck_in_the_data)
    statuses, log = pretrain(job.plus(PP3, dp=1), tmp_path, TIMEOUT, hook)
    assert (statuses, list(logged(log, "lm loss"))) == ([1, 1, 1], [1, 2]), log
    assert re.search(r"rank 0 on \S+: waiting for no rank, at\n(    .*\n)+    .* in stuck_in_the_data", log)
    assert re.search(r"rank 1 on \S+: waiting for rank 0, at", log)
    assert re.search(r"rank 2 on \S+: waiting for rank 1, at", log)


@pytest.mark.slow
def test_a_job_ends_when_all_ranks_are_stuck_and_none_waits(job, tmp_path):
    statuses, log = pretrain(job, tmp_path, TIMEOUT, partial(in_step_3, [0, 1], stuck_in_the_data))
    assert statuses == [1, 1], log
    assert re.search(r"twice --distributed-timeout-minutes.*\n(    .*\n)+    .* in stuck_in_the_data", log)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "message"), [(1, "rank 1: no answer"), (0, "no answer from the first node")])
def test_a_frozen_rank_fails_the_others(job, tmp_path, rank, message):
    statuses, log = pretrain(job, tmp_path, TIMEOUT, partial(in_step_3, [rank], send(signal.SIGSTOP)), frozen=[rank])
    assert statuses[1 - rank] == 1
    assert message in log


def test_a_rank_that_never_starts_is_named(job, tmp_path):
    argv = ["pretrain", *job.plus("--distributed-timeout-minutes 0.02").argv]
    statuses, log = run_forked(argv, by_hand(2)[:1], tmp_path / "log")
    assert statuses == [1]
    assert "did not meet the others" in log
    assert "Traceback" not in log


def test_alike_ranks_are_reported_together():
    def account(rank):
        return {"host": f"n{rank // 8}", "stack": "here", "calls": [[0, range(64), None, 8 if rank == 9 else 9]]}

    assert format_hang_report({rank: account(rank) for rank in range(63)}, 64).splitlines()[1:] == [
        "rank 63: no answer, so dead or frozen",
        "rank 9 on n1: waiting for rank 63, at",
        "here",
        "ranks 0-8, 10-62 on n0, n1, n2, n3, ...: waiting for ranks 9, 63, at",
        "here",
    ]

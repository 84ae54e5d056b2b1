"""A request to stop, on any rank, gives one complete checkpoint at a step that all ranks agree on."""

import os
import re
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from megalite.checkpoint.save import CheckpointSaver
from megalite.cluster.signals import RequestMonitor, compilers_shielded_from
from megalite.errors import UserError
from tests.support.cluster import (
    assert_same_checkpoint,
    before_step_3,
    pretrain,
    read_status,
    saves,
)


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
    statuses, log = pretrain(job, tmp_path, flags, before_step_3(ranks, signal.raise_signal, number))
    assert (statuses, saves(tmp_path / "run"), read_status(tmp_path)) == ([0, 0], [3], f"stopped: {reason}"), log
    assert log.count(f"{wording}] datetime") == log.count("successfully saved") == 1
    resumed = job.plus(f"--save {tmp_path}/run --load {tmp_path}/run --status-file {tmp_path}/status").train()
    assert read_status(tmp_path) == "finished"
    assert_same_checkpoint(tmp_path / "run", uninterrupted)
    assert validations(resumed) == validations((uninterrupted / "log").read_text())[1:]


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


def test_signals_during_saves_leave_them_complete(job, uninterrupted, tmp_path):
    statuses, log = pretrain(job, tmp_path, "--exit-signal-handler --save-interval 2", signal_inside_the_first_save)
    assert (statuses, saves(tmp_path / "run")) == ([0, 0], [2, 3]), log
    job.plus(f"--save {tmp_path}/run --load {tmp_path}/run --ckpt-step 2").train()
    assert_same_checkpoint(tmp_path / "run", uninterrupted)


def interrupt(times):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("times", "saved"), [(1, [3]), (2, [])])
def test_ctrl_c_saves_and_a_second_one_does_not_wait(job, tmp_path, times, saved):
    statuses, log = pretrain(job.plus(dp=1), tmp_path, "", before_step_3([0], interrupt, times))
    assert (statuses, saves(tmp_path / "run")) == ([130], saved)
    assert "Traceback" not in log


def touch_triggers(folder, trainer):
    name = {1: "save", 3: "exit"}.get(trainer.progress.iteration)
    if name and trainer.mpu.rank == 0:
        Path(folder, name).touch()


def test_trigger_files_are_obeyed_and_removed(job, tmp_path):
    statuses, log = pretrain(job, tmp_path, "--async-save", partial(touch_triggers, tmp_path / "run"))
    assert (statuses, saves(tmp_path / "run"), read_status(tmp_path)) == ([0, 0], [2, 4], "stopped: trigger"), log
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
    assert (saves(tmp_path), read_status(tmp_path)) == (saved, expected)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGNONE", "0"])
def test_a_signal_that_cannot_be_caught_is_refused(gpt2, name):
    with pytest.raises(UserError, match=f"--exit-signal {name} is not"):
        _ = gpt2.plus(f"--exit-signal-handler --exit-signal {name}").config


def test_a_compiler_outlives_a_signal_that_the_rank_catches():
    statuses = []

    def run_a_compiler():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            child.send_signal(signal.SIGTERM)
        statuses.append(child.returncode)

    def backend(graph, inputs):
        run_a_compiler()
        return graph

    with compilers_shielded_from({signal.SIGTERM}):
        torch.compile(lambda x: x + 2, backend=backend)(torch.zeros(1))
        run_a_compiler()  # any other child is as it was
    assert statuses == [0, -signal.SIGTERM]


def test_a_step_that_a_signal_has_broken_ends_in_one_line(gpt2):
    requests = RequestMonitor(gpt2.plus("--exit-signal-handler").config, first=True)
    with pytest.raises(RuntimeError), requests.catching_exit_signal():
        raise RuntimeError("a bug")
    message = "stopping on SIGTERM: RuntimeError: its worker was killed$"
    with pytest.raises(UserError, match=message), requests.catching_exit_signal():
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("its worker was killed\nand more")

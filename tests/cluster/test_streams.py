"""Logs that are closed, lose their reader or fill their disk."""

import os
import signal
import subprocess
import sys

import pytest

from megalite.errors import reported_errors
from tests.support.cluster import (
    DEADLINE,
    ENVIRONMENT,
    before_step_3,
    pretrain,
    read_status,
    saves,
)
from tests.support.jobs import logged

needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it stands in for a full disk")


def dead_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def lose_the_reader(*signals):
    for descriptor in (1, 2):
        os.dup2(dead_pipe(), descriptor)
    for number in signals:
        signal.raise_signal(number)
    print("a line of the user's own", flush=True)
    print("and another", file=sys.stderr, flush=True)


@pytest.mark.parametrize(
    ("dp", "ranks", "signals", "expected", "reason"),
    [
        (2, [0], (), [0, 0], "hangup"),
        (2, [0, 1], (signal.SIGINT,), [0, 0], "interrupt"),  # Ctrl-C ends tee too
        (1, [0], (), [141], "hangup"),
        (1, [0], (signal.SIGINT,), [130], "interrupt"),
    ],
)
def test_a_job_whose_reader_dies_saves_and_stops(job, tmp_path, dp, ranks, signals, expected, reason):
    hook = before_step_3(ranks, lose_the_reader, *signals)
    statuses, log = pretrain(job.plus(dp=dp), tmp_path, "", hook)
    assert (statuses, saves(tmp_path / "run"), read_status(tmp_path)) == (expected, [3], f"stopped: {reason}"), log


def fill_the_disk_for_two_steps(trainer):
    if trainer.progress.iteration == 2:
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    if trainer.progress.iteration == 4:
        os.dup2(2, 1)


@needs_dev_full
def test_a_job_trains_on_while_its_log_cannot_be_written(job, tmp_path):
    statuses, log = pretrain(job.plus(dp=1), tmp_path, "", fill_the_disk_for_two_steps)
    assert (statuses, saves(tmp_path / "run"), read_status(tmp_path)) == ([0], [6], "finished"), log
    assert log.count("the log cannot be written (No space left on device)") == 1
    assert logged(log, "lm loss").keys() >= {1, 2, 5, 6}


def run_python(arguments, redirections="", **streams):
    command = ["bash", "-c", f'exec "$@" {redirections}', "bash", sys.executable, *arguments]
    environment = os.environ | ENVIRONMENT | {"PYTHONUNBUFFERED": ""}
    result = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=DEADLINE, **streams)
    return result.returncode, result.stderr


@pytest.mark.parametrize("command", ["--help", "merge --help"])
def test_a_short_command_ends_quietly_when_its_reader_has_left(command):
    pipe = dead_pipe()
    assert run_python(["-m", "megalite", *command.split()], stdout=pipe) == (141, "")
    os.close(pipe)


@needs_dev_full
@pytest.mark.parametrize(
    ("command", "redirections", "expected", "message"),
    [
        ("--help", ">&-", 0, ""),
        ("merge", ">&- 2>&-", 1, ""),
        ("merge", "2>/dev/full", 1, ""),
        ("--help", ">/dev/full", 1, "megalite: error: [Errno 28] No space left on device\n"),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(command, redirections, expected, message):
    assert run_python(["-m", "megalite", command], redirections) == (expected, message)


def test_no_file_takes_the_place_of_a_closed_stream(tmp_path):
    script = f"""if True:
        import os
        from megalite.errors import reported_errors
        with reported_errors(), open("{tmp_path}/a", "w"), open("{tmp_path}/b", "w"), open("{tmp_path}/c", "w"):
            os.write(1, b"from a C library"), os.write(2, b"from a C library")
    """
    assert run_python(["-c", script], "<&- >&- 2>&-") == (0, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == [""] * 3


def test_an_interrupt_that_a_library_turns_into_an_error_is_an_interrupt(capsys):
    with pytest.raises(SystemExit, match="130"), reported_errors():
        try:
            raise KeyboardInterrupt
        except BaseException as error:
            raise ImportError("half imported") from error
    assert capsys.readouterr().err == "megalite: error: interrupted\n"

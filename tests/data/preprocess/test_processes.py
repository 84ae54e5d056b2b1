"""The tools as separate processes: from any folder, interrupted, and losing a worker."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest

from megalite.data.preprocess.workers import TASKS_PER_WORKER, parallel_map
from megalite.errors import UserError
from tests.support.data import NULL, ROOT, snapshot, stored

LINES = b'{"text": "1 2 3"}%s\n' % (b" " * 500) * 2000  # four batches
PREPROCESS = [sys.executable, ROOT / "tools/preprocess_data.py", *map(str, NULL), "--workers", "2"]


def test_the_tools_work_from_any_folder_without_torch(tmp_path):
    (tmp_path / "in").write_bytes(LINES)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}, "check": True, "timeout": 120}
    subprocess.run([*PREPROCESS, "--input", "in", "--output-prefix", "parts/a"], **options)
    merge = [sys.executable, ROOT / "tools/merge_datasets.py"]
    subprocess.run([*merge, "--input", "parts", "--output-prefix", "all"], **options)
    assert stored(tmp_path / "all") == [[1, 2, 3]] * 2000


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_dataset_and_no_workers(tmp_path, stop):
    process = subprocess.Popen(
        [*PREPROCESS, "--input", "/dev/stdin", "--output-prefix", tmp_path / "out"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs start with it ignored
    )
    try:
        process.stdin.write(LINES * 3)  # returns once the workers are at work; the input stays open
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)  # Ctrl-C goes to the whole group
        errors = process.communicate(timeout=120)[1].decode()  # ends when no worker holds stderr any more
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode != 0 and "Traceback" not in errors
    assert all(stop == signal.SIGKILL and name.endswith(".partial") for name in snapshot(tmp_path))


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "in").write_bytes(LINES)
    result = subprocess.run(
        [*PREPROCESS, "--input", "in", "--output-prefix", "out"],
        cwd=tmp_path,
        capture_output=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    assert result.returncode == 1 and b"cannot write out_text_document" in result.stderr
    assert list(snapshot(tmp_path)) == ["in"]


DIE = "import os; os.kill(os.getpid(), 9)"
# The worker announces a message of 1,000 bytes, and sends none of them.
DIE_WHILE_SENDING = f"""
from multiprocessing.connection import Connection
Connection._send_bytes = lambda self, message: (self._send((1000).to_bytes(4, "big")), exec({DIE!r}))
"""


@pytest.mark.parametrize("death", [DIE, DIE_WHILE_SENDING], ids=["in a task", "while sending a result"])
def test_a_dead_worker_is_an_error_and_not_a_hang(death):
    large_task = "pass".ljust(300_000)  # more than a pipe holds, like a batch
    with pytest.raises(UserError, match="a worker process died"):
        list(parallel_map(exec, iter([large_task] * 3 + [death] + [large_task] * 9), 2))
    assert not multiprocessing.active_children()


def test_a_slow_task_holds_back_the_input():
    taken = itertools.count()
    tasks = (0.5 if next(taken) == 0 else 0 for _ in range(1000))
    with closing(parallel_map(time.sleep, tasks, 2)) as results:
        next(results)
    assert next(taken) <= 2 * TASKS_PER_WORKER + 1


def test_there_are_no_more_workers_than_tasks():
    assert list(parallel_map(abs, iter([-1, -2]), 3_000_000_000)) == [1, 2]


def test_without_shared_memory_the_error_names_a_fix(monkeypatch):
    def no_semaphores(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("_multiprocessing.SemLock", no_semaphores)
    with pytest.raises(UserError, match=r"/dev/shm \(Read-only file system\); or give --workers 1"):
        list(parallel_map(abs, iter([-1, -2]), 2))

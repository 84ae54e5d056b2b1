"""Jobs that run the whole command, as forked ranks or under a real launcher."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from examples.demo import free_port
from megalite.commands import main
from tests.support.commands import REPOSITORY
from tests.support.rank import before_step

DEADLINE = 300
RANK = [sys.executable, str(Path(__file__).with_name("rank.py"))]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
    "PYTHONPATH": str(REPOSITORY),
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
}


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name, path=ENVIRONMENT["PATH"])]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def wait_for(condition, log=None):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, log.read_text() if log and log.exists() else "timed out"
        time.sleep(0.1)
    return result


def saves(folder):
    """Return the iterations that have a checkpoint."""
    return sorted(int(path.name[5:]) for path in Path(folder).glob("iter_???????"))


def assert_same_checkpoint(folder, expected):
    """Compare the weights and optimizer state of the last checkpoints, bit for bit."""
    assert saves(folder)[-1] == saves(expected)[-1]
    pattern = f"iter_{saves(folder)[-1]:07}/rank*.safetensors"
    ours = sorted(Path(folder).glob(pattern))
    theirs = sorted(Path(expected).glob(pattern))
    assert len(ours) == len(theirs) > 0
    for tensors, others in zip(map(load_file, ours), map(load_file, theirs), strict=True):
        assert tensors.keys() == others.keys()
        assert [name for name in tensors if not torch.equal(tensors[name], others[name])] == []


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except OSError:
        return False


def torchrun_environments(size):
    """Return each rank's variables, as a user would set them without a launcher."""
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


@contextmanager
def forked(argv, environments, log, hook=None):
    """Start `megalite ARGV` once in each environment. `hook(trainer)` runs before each step.

    Yield a function that waits for the ranks, except the frozen ones, and returns their exit statuses and the log.
    """
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=_forked, args=(argv, environment, str(log), hook)) for environment in environments]
    log.write_text("")

    def finish(frozen=()):
        for rank, process in enumerate(ranks):
            if rank not in frozen:
                process.join(DEADLINE)
                assert process.exitcode is not None, log.read_text()
        return [process.exitcode for process in ranks], log.read_text()

    try:
        for process in ranks:
            process.start()
        yield finish
    finally:
        for process in ranks:
            process.kill()
            process.join()


def run_forked(argv, environments, log, hook=None):
    with forked(argv, environments, log, hook) as finish:
        return finish()


def start_pretrain(job, folder, flags="", hook=None):
    """Fork a job's ranks. `folder` gets the checkpoints in run/, the status file and the log."""
    job = job.plus(f"--save {folder}/run --load {folder}/run --status-file {folder}/status {flags}")
    return forked(["pretrain", *job.argv], torchrun_environments(job.world_size), folder / "log", hook)


def pretrain(job, folder, flags="", hook=None):
    with start_pretrain(job, folder, flags, hook) as finish:
        return finish()


def read_status(folder):
    return (folder / "status").read_text().strip()


def before_step_3(ranks, action, *args):
    """Return a hook that calls `action(*args)` on these ranks."""
    return partial(_before_step_3, ranks, partial(action, *args))


def _before_step_3(ranks, action, trainer):
    if trainer.progress.iteration == 2 and trainer.mpu.rank in ranks:
        action()


def _forked(argv, environment, log, hook):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(ENVIRONMENT | environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup ignores this
    torch.set_num_threads(1)
    if hook:
        before_step(hook)
    main(argv)


@contextmanager
def started(command, log, **environment):
    """Run a command in its own session, in the log's folder, and kill its process group at the end."""
    with log.open("a") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | ENVIRONMENT | {name: str(value) for name, value in environment.items()},
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_to_end(command, log, status=0, **environment):
    with started(command, log, **environment) as process:
        assert process.wait(DEADLINE) == status, log.read_text()
    return log.read_text()

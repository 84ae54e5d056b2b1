"""Jobs that run the whole command, as forked ranks or under a real launcher."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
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
    return sorted(int(path.name[5:]) for path in Path(folder).glob("iter_???????"))


def assert_same_checkpoint(folder, expected):
    """The last weights and moments, bit for bit."""
    assert saves(folder)[-1] == saves(expected)[-1]
    ours, theirs = (
        sorted(Path(root).glob(f"iter_{saves(root)[-1]:07}/rank*.safetensors")) for root in (folder, expected)
    )
    assert len(ours) == len(theirs) > 0
    for tensors, others in zip(map(load_file, ours), map(load_file, theirs), strict=True):
        assert tensors.keys() == others.keys()
        assert [name for name in tensors if not torch.equal(tensors[name], others[name])] == []


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except OSError:
        return False


def by_hand(size):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def run_forked(argv, environments, log, hook=None, *, frozen=()):
    """Return each rank's status, and what all printed. `hook(trainer)` runs before each step."""
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=_forked, args=(argv, own, str(log), hook)) for own in environments]
    log.write_text("")
    try:
        for rank in ranks:
            rank.start()
        wait_for(lambda: all(rank.exitcode is not None for n, rank in enumerate(ranks) if n not in frozen), log)
        return [rank.exitcode for rank in ranks], log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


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

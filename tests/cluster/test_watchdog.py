"""A dead, stuck or frozen rank ends the job, with a report that names it."""

import re
import signal
import time
from contextlib import ExitStack

import pytest

from megalite.cluster.watchdog import format_hang_report
from tests.support.cluster import (
    before_step_3,
    pretrain,
    read_status,
    saves,
    start_pretrain,
)
from tests.support.jobs import PP3, logged


def test_the_survivors_of_a_dead_rank_name_it_and_fail(job, tmp_path):
    statuses, log = pretrain(
        job.plus("--global-batch-size 6", dp=3), tmp_path, "", before_step_3([1], signal.raise_signal, signal.SIGKILL)
    )
    assert (statuses, read_status(tmp_path), saves(tmp_path / "run")) == ([1, -9, 1], "running", [])
    assert log.count("rank 1: no answer, so dead or frozen") == 1
    assert re.search(r"waiting for ranks? 1.*, at\n(    .*\n)+    .*comm.py:\d+ in wait", log)
    assert "Traceback" not in log


def stuck_in_the_data():
    time.sleep(3600)


@pytest.fixture(scope="module")
def hangs(job, tmp_path_factory):
    """For each kind of hang, the function that waits for its job. They all run at once, since they mostly sleep."""
    jobs = {
        "first stage stuck": (job.plus(f"{PP3} --num-layers 3", dp=1), before_step_3([0], stuck_in_the_data)),
        "all stuck": (job, before_step_3([0, 1], stuck_in_the_data)),
        "rank 0 frozen": (job, before_step_3([0], signal.raise_signal, signal.SIGSTOP)),
        "rank 1 frozen": (job, before_step_3([1], signal.raise_signal, signal.SIGSTOP)),
    }
    with ExitStack() as stack:
        finishers = {}
        for name, (hanging_job, hook) in jobs.items():
            ranks = start_pretrain(
                hanging_job, tmp_path_factory.mktemp("hang"), "--distributed-timeout-minutes 0.1", hook
            )
            finishers[name] = stack.enter_context(ranks)
        yield finishers


@pytest.mark.slow
def test_a_stuck_rank_is_shown_with_those_who_wait_and_ends_itself(hangs):
    statuses, log = hangs["first stage stuck"]()
    assert (statuses, list(logged(log, "lm loss"))) == ([1, 1, 1], [1, 2]), log
    assert re.search(r"rank 0 on \S+: waiting for no rank, at\n(    .*\n)+    .* in stuck_in_the_data", log)
    assert re.search(r"rank 1 on \S+: waiting for rank 0, at", log)
    assert re.search(r"rank 2 on \S+: waiting for rank 1, at", log)


@pytest.mark.slow
def test_a_job_ends_when_all_ranks_are_stuck_and_none_waits(hangs):
    statuses, log = hangs["all stuck"]()
    assert statuses == [1, 1], log
    assert re.search(r"twice --distributed-timeout-minutes.*\n(    .*\n)+    .* in stuck_in_the_data", log)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "message"), [(1, "rank 1: no answer"), (0, "no answer from the first node")])
def test_a_frozen_rank_fails_the_others(hangs, rank, message):
    statuses, log = hangs[f"rank {rank} frozen"](frozen=[rank])
    assert statuses[1 - rank] == 1
    assert message in log


def test_ranks_with_the_same_stack_are_reported_together():
    def dump(rank):
        return {"host": f"n{rank // 8}", "stack": "here", "calls": [[0, range(64), None, 8 if rank == 9 else 9]]}

    assert format_hang_report({rank: dump(rank) for rank in range(63)}, 64).splitlines()[1:] == [
        "rank 63: no answer, so dead or frozen",
        "rank 9 on n1: waiting for rank 63, at",
        "here",
        "ranks 0-8, 10-62 on n0, n1, n2, n3, ...: waiting for ranks 9, 63, at",
        "here",
    ]

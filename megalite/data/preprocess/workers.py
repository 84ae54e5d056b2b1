"""An ordered map over worker processes, with bounded work in flight.

Each worker has a pipe of its own, so the death of either end reaches the other as end-of-file. The standard
pools share their pipes, and can wait for ever when a worker is killed.
"""

import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from megalite.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

TASKS_PER_WORKER = 4  # how far the others may run ahead of a slow task


def ordered_map(
    function: Callable[[Task], Result], tasks: Iterator[Task], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, also in which `UserError` of `function` comes first. Close the generator to end the workers."""
    first = list(itertools.islice(tasks, workers))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, tasks))
        return
    with _started(function, len(first)) as pipes:
        for result in _dispatch(itertools.chain(first, tasks), pipes):
            if isinstance(result, UserError):
                raise result
            yield result


def _dispatch(tasks: Iterator[Task], idle: list[Connection]) -> Iterator[Any]:
    window = TASKS_PER_WORKER * len(idle)
    busy: dict[Any, int] = {}  # pipe -> number of its task; one task each, so the two ends never both send
    results: dict[int, Any] = {}
    sent = delivered = 0
    task = next(tasks, None)
    while task is not None or delivered < sent:
        if task is not None and idle and sent < delivered + window:
            pipe = idle.pop()
            with _noticing_death():
                pipe.send(task)
            busy[pipe], sent = sent, sent + 1
            task = next(tasks, None)
        elif delivered in results:
            yield results.pop(delivered)
            delivered += 1
        else:
            ready: list[Any] = wait(busy)
            with _noticing_death():
                results |= {busy.pop(pipe): pipe.recv() for pipe in ready}
            idle += ready


@contextmanager
def _noticing_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise UserError("a worker process died; if memory ran out, lower --workers") from None


@contextmanager
def _started(function: Callable[[Any], Any], count: int) -> Iterator[list[Connection]]:
    from megalite.fs import handling  # not above, where it would load numpy before `_serve` runs

    context = multiprocessing.get_context("spawn")  # a fork would inherit the other pipes, and locks held by threads
    pipes, processes = [], []
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            process = context.Process(target=_serve, args=(function, theirs), daemon=True)
            with handling(signal.SIG_IGN, signal.SIGINT), theirs:  # inherited: only the parent answers Ctrl-C
                process.start()
                processes.append(process)
        yield list(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or loading numpy would start a thread for each core in each worker
    while True:
        try:
            task = pipe.recv()
        except (EOFError, OSError):  # the parent has gone
            return
        try:
            result = function(task)
        except UserError as error:
            result = error
        with suppress(OSError):
            pipe.send(result)

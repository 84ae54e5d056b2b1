"""Standard output and error that are closed, have lost their reader, or lie on a full disk."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


def open_closed_streams() -> None:
    """Put /dev/null on each of descriptors 0 to 2 that is closed.

    Otherwise the next file to be opened would take that number, and what a C library prints would land in it.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)  # always the lowest number that is free
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


def write_to_stderr(text: str) -> None:
    """One write that takes no lock and never fails, so a signal handler may call it."""
    with suppress(OSError):
        os.write(2, text.encode(errors="replace"))


def flush_or_discard(stream: TextIO) -> None:
    """If it cannot be written, redirect it to /dev/null. Python would fail on it again as it exits."""
    try:
        stream.flush()
    except OSError:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, stream.fileno())
        os.close(null)


@contextmanager
def dropping_failed_writes(on_stdout_error: Callable[[OSError], None]) -> Iterator[None]:
    """Within this, no `print` raises an `OSError`, whoever calls it."""
    stdout = cast(TextIO, _LossyStream(sys.stdout, on_stdout_error))
    stderr = cast(TextIO, _LossyStream(sys.stderr, lambda error: None))
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        flush_or_discard(sys.stdout)
        flush_or_discard(sys.stderr)


class _LossyStream:
    """Every write is tried, so a log goes on once its disk has room again."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream, self._on_error = stream, on_error

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._on_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_error(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_line(line: str) -> None:
    """Print with one write, so that ranks do not cut into each other's lines."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()

"""Writing to stdout and stderr, which may be closed, a broken pipe, or a file on a full disk."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


def print_line(line: str) -> None:
    """Print with one write, so that the lines of different ranks do not interleave."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def write_to_stderr(text: str) -> None:
    """Write without taking a lock or raising an error, as a signal handler or the watchdog must."""
    with suppress(OSError):
        os.write(2, text.encode(errors="replace"))


def open_closed_streams() -> None:
    """Open /dev/null on any closed descriptor from 0 to 2, or a file would get it and a C library's output with it."""
    descriptor = os.open(os.devnull, os.O_RDWR)  # always the lowest number that is free
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


def flush_or_discard(stream: TextIO) -> None:
    """Flush the stream. If that fails, redirect it to /dev/null, or Python would fail on it again at exit."""
    try:
        stream.flush()
    except OSError:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, stream.fileno())
        os.close(null)


@contextmanager
def dropping_failed_writes(on_stdout_error: Callable[[OSError], None]) -> Iterator[None]:
    """Keep every `print` in this context, a user's too, from raising an `OSError`."""
    stdout = cast(TextIO, _LossyStream(sys.stdout, on_stdout_error))
    stderr = cast(TextIO, _LossyStream(sys.stderr, lambda error: None))
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        flush_or_discard(sys.stdout)
        flush_or_discard(sys.stderr)


class _LossyStream:
    """A stream that passes its errors to a callback. It tries every write, so a log resumes once its disk has room."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_error = on_error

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

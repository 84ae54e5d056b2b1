"""Errors that a user can fix, and how a command reports them."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from megalite.streams import flush_or_discard, open_closed_streams

LAUNCHER = "MEGALITE_LAUNCHER"  # the variable that names a launcher other than torchrun

Report = Callable[[str], None]  # takes a line for the user


class UserError(Exception):
    """Bad flags, files or surroundings. The message names the cause and, where there is one, a fix."""


class PeerError(UserError):
    """Communication failed. Usually another rank has ended, and that rank knows the cause."""


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)


def some_of(names: Sequence[str], most: int = 3) -> str:
    """For a message: "a, b, c and 7 more"."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def under_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or LAUNCHER in os.environ


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn the errors of a command into one message and a failing exit status."""
    open_closed_streams()
    try:
        with _flushed_output():
            yield
    except UserError as error:
        _fail(str(error), second_hand=isinstance(error, PeerError))
    except BrokenPipeError:  # the reader of our output has left, as `head` does
        os._exit(141)
    except OSError as error:
        _fail(describe(error))
    except KeyboardInterrupt:
        _fail("interrupted", status=130)
    except Exception as error:
        if not _follows_ctrl_c(error):
            raise
        _fail("interrupted", status=130)


@contextmanager
def _flushed_output() -> Iterator[None]:
    """Left to the interpreter's exit, a failure to write would be printed as an exception."""
    try:
        yield
    except SystemExit:  # as after --help
        sys.stdout.flush()
        raise
    sys.stdout.flush()


def _follows_ctrl_c(error: BaseException | None) -> bool:
    """An import or a compilation may turn an interrupt into an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _fail(message: str, *, status: int = 1, second_hand: bool = False) -> None:
    if under_launcher():
        # A launcher ends every rank as soon as one exits. Ranks take turns, so a node prints one message
        # whether all of its ranks met the error or only one did.
        turn = int(os.environ.get("LOCAL_RANK", 0))
        if second_hand:
            turn += int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        time.sleep(2 * turn)
    flush_or_discard(sys.stdout)
    with suppress(OSError):
        sys.stderr.write(f"megalite: error: {message}\n")  # one write
    flush_or_discard(sys.stderr)
    if under_launcher():
        os._exit(status)  # an orderly exit could wait for ranks that are stuck in a collective
    sys.exit(status)


class CorruptCheckpointError(UserError):
    """A checkpoint's file is missing, or is not what was written. An earlier checkpoint may serve."""


def explain(error: BaseException) -> str:
    return describe(error) if isinstance(error, OSError) else str(error)

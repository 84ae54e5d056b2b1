"""Errors that a user can fix, and how a command reports them: one message, a failing exit status, no traceback."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from megalite import launcher_env
from megalite.streams import flush_or_discard, open_closed_streams

Report = Callable[[str], None]  # logs one line for the user


class UserError(Exception):
    """A flag, a file or the environment is wrong. The message names the cause and, where there is one, a fix."""


class PeerError(UserError):
    """Communication failed. Usually another rank has exited, and that rank knows the cause."""


class CorruptCheckpointError(UserError):
    """A checkpoint's file is missing or damaged. An earlier checkpoint may still load."""


def error_message(error: BaseException) -> str:
    """Return the error's text, which for a file error is "PATH: reason"."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Shorten a list for a message, as in "a, b, c and 7 more"."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn the errors of a command into one message and a failing exit status. A bug keeps its traceback."""
    open_closed_streams()
    try:
        # Flush here, because a write that fails during the interpreter's exit is printed as an exception.
        try:
            yield
        except SystemExit:  # as after --help
            sys.stdout.flush()
            raise
        sys.stdout.flush()
    except BrokenPipeError:  # the reader of stdout has exited, as `head` does
        os._exit(141)
    except (UserError, OSError) as error:
        _exit_with_message(error_message(error), status=1, peer_failed=isinstance(error, PeerError))
    except (KeyboardInterrupt, Exception) as error:
        if not _caused_by_ctrl_c(error):
            raise
        _exit_with_message("interrupted", status=130)


def _caused_by_ctrl_c(error: BaseException | None) -> bool:
    """Search the chain of exceptions, since an import or a compilation may wrap a KeyboardInterrupt."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _exit_with_message(message: str, *, status: int, peer_failed: bool = False) -> None:
    if launcher_env.under_launcher():
        # A launcher kills every rank as soon as one exits. Ranks take turns, so a node prints one message whether
        # all of its ranks hit the error or only one did. Ranks that only lost a peer go last.
        turn = launcher_env.local_rank()
        if peer_failed:
            turn += launcher_env.local_world_size()
        time.sleep(2 * turn)
    flush_or_discard(sys.stdout)
    with suppress(OSError):
        sys.stderr.write(f"megalite: error: {message}\n")  # one write, so that ranks do not interleave
    flush_or_discard(sys.stderr)
    if launcher_env.under_launcher():
        os._exit(status)  # a normal exit could wait for ranks that are stuck in a collective
    sys.exit(status)

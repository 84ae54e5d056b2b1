"""Requests to stop or to save. Any rank may get one; the step's all-reduce tells all ranks of it."""

import enum
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from megalite.config.job import Config
from megalite.errors import UserError
from megalite.streams import dropping_failed_writes, write_to_stderr


class ControlRequest(enum.Enum):
    """All but SAVE stop the run, and their values are what --status-file gives as the reason."""

    INTERRUPT = "interrupt"
    TRIGGER = "trigger"
    SIGNAL = "signal"
    DURATION = "duration"
    HANGUP = "hangup"  # the terminal was closed, or the reader of the log has ended
    SAVE = "save"


class RequestMonitor:
    """Those of one rank. Only the first rank looks at the clock and at files."""

    def __init__(self, config: Config, first: bool) -> None:
        self._flags, self._first, self._started = config.run, first, time.monotonic()
        self._signalled: set[ControlRequest] = set()
        self.caught_signals: set[int] = set()  # those that are requests at present
        self._saves = bool(config.checkpoint.save)
        self._triggers: dict[ControlRequest, Path] = {}
        if first and (folder := config.run.trigger_path or config.checkpoint.save):
            self._triggers = {ControlRequest.TRIGGER: Path(folder, "exit"), ControlRequest.SAVE: Path(folder, "save")}

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self._started) / 60

    def pending(self) -> set[ControlRequest]:
        requests = self._signalled | {request for request, path in self._triggers.items() if os.path.isfile(path)}
        if self._first and (limit := self._flags.exit_duration_in_mins) and self.minutes > limit:
            requests.add(ControlRequest.DURATION)
        return requests

    def wording(self, stop: ControlRequest | None) -> str | None:
        """Megatron's, where it has one."""
        if stop is ControlRequest.SIGNAL and self._flags.stop_signal:
            return f"after receiving {self._flags.stop_signal.name}."
        if stop is ControlRequest.DURATION:
            return f"after {self.minutes:.1f} minutes"
        wordings = {
            ControlRequest.INTERRUPT: "after Ctrl-C",
            ControlRequest.TRIGGER: "because of the file exit",
            ControlRequest.HANGUP: "because its terminal or the reader of its log has gone",
        }
        return wordings.get(stop) if stop else None

    def remove_triggers(self, served: Collection[ControlRequest]) -> None:
        for request in self._triggers.keys() & served:
            self._triggers[request].unlink(missing_ok=True)

    def write_status(self, status: str) -> None:
        if self._first and self._flags.status_file:
            Path(self._flags.status_file).parent.mkdir(parents=True, exist_ok=True)
            Path(self._flags.status_file).write_text(status + "\n")

    @contextmanager
    def catching_exit_signal(self) -> Iterator[None]:
        with self._catching(
            self._flags.stop_signal if self._flags.exit_signal_handler else None, ControlRequest.SIGNAL
        ):
            yield

    @contextmanager
    def surviving_log_errors(self) -> Iterator[None]:
        """A pipe never gets its reader back, so that is a request to stop. A full disk may get room."""
        warned = False

        def note(error: OSError) -> None:
            nonlocal warned
            if isinstance(error, ConnectionError):
                self._signalled.add(ControlRequest.HANGUP)
            elif not warned:
                warned = True
                write_to_stderr(f"megalite: warning: the log cannot be written ({error.strerror}); training goes on\n")

        with dropping_failed_writes(note):
            yield

    @contextmanager
    def catching_terminal_signals(self) -> Iterator[None]:
        """Where there is something to save, and the signal is neither ignored, as under nohup, nor the exit signal."""
        ctrl_c = self._saves and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        hangup = self._saves and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL
        with (
            self._catching(signal.SIGINT if ctrl_c else None, ControlRequest.INTERRUPT),
            self._catching(signal.SIGHUP if hangup else None, ControlRequest.HANGUP),
        ):
            yield

    @contextmanager
    def _catching(self, number: int | None, request: ControlRequest) -> Iterator[None]:
        if number is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        received = False

        def note(*_: object) -> None:
            nonlocal received
            if request is ControlRequest.INTERRUPT:
                if received:
                    raise KeyboardInterrupt
                if self._first:
                    write_to_stderr("megalite: saving after this step; Ctrl-C again ends the run at once\n")
            received = True
            self._signalled.add(request)

        previous = signal.signal(number, note)
        signal.siginterrupt(number, False)  # C libraries see no EINTR
        self.caught_signals.add(number)
        try:
            yield
        except (UserError, OSError):
            raise
        except Exception as error:
            if not received:
                raise
            # The signal has probably killed a child process that the step needed, such as a dataset's worker.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            name = signal.Signals(number).name
            raise UserError(f"the job failed while it was stopping on {name}: {cause}") from error
        finally:
            self.caught_signals.remove(number)
            signal.signal(number, previous)

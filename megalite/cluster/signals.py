"""Requests to stop or to save: signals, Ctrl-C, trigger files, the time limit, and a log whose reader has exited.

A handler only records its request. The training step's all-reduce shares it, so all ranks act on it at the same step.
"""

import enum
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from megalite.config.job import Config
from megalite.errors import UserError
from megalite.streams import dropping_failed_writes, write_to_stderr


class ControlRequest(enum.Enum):
    """All but SAVE stop the run. The value is the reason that --status-file gives.

    Of several, the first here is given. A callback's comes before those after which a job script requeues.
    """

    INTERRUPT = "interrupt"
    CALLBACK = "callback"
    TRIGGER = "trigger"
    SIGNAL = "signal"
    DURATION = "duration"
    HANGUP = "hangup"  # the terminal was closed, or the reader of the log has exited
    SAVE = "save"


POLLED_REQUESTS = tuple(request for request in ControlRequest if request is not ControlRequest.CALLBACK)


class RequestMonitor:
    """Collects the requests that reach this rank. Only rank 0 (`first`) checks the clock and the trigger files."""

    def __init__(self, config: Config, first: bool) -> None:
        self._run_config = config.run
        self._is_rank_0 = first
        self._can_save = bool(config.checkpoint.save)
        self._start_time = time.monotonic()
        self._received: set[ControlRequest] = set()
        self.caught_signals: set[int] = set()  # the signals for which a handler is installed now
        self._trigger_files: dict[ControlRequest, Path] = {}
        trigger_folder = config.run.trigger_path or config.checkpoint.save
        if first and trigger_folder:
            self._trigger_files[ControlRequest.TRIGGER] = Path(trigger_folder, "exit")
            self._trigger_files[ControlRequest.SAVE] = Path(trigger_folder, "save")

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self._start_time) / 60

    def pending(self) -> set[ControlRequest]:
        """Return this rank's requests so far."""
        triggered = {request for request, path in self._trigger_files.items() if os.path.isfile(path)}
        requests = self._received | triggered
        time_limit = self._run_config.exit_duration_in_mins
        if self._is_rank_0 and time_limit and self.minutes > time_limit:
            requests.add(ControlRequest.DURATION)
        return requests

    def wording(self, stop: ControlRequest | None) -> str | None:
        """Return the end of the log line "exiting program ...", in Megatron's words where it has any."""
        if stop is ControlRequest.SIGNAL and self._run_config.stop_signal:
            return f"after receiving {self._run_config.stop_signal.name}."
        wordings = {
            ControlRequest.DURATION: f"after {self.minutes:.1f} minutes",
            ControlRequest.INTERRUPT: "after Ctrl-C",
            ControlRequest.TRIGGER: "because of the file exit",
            ControlRequest.CALLBACK: "at the request of a callback",
            ControlRequest.HANGUP: "because its terminal or the reader of its log has gone",
        }
        return wordings.get(stop) if stop else None

    def remove_triggers(self, served: Collection[ControlRequest]) -> None:
        for request, path in self._trigger_files.items():
            if request in served:
                path.unlink(missing_ok=True)

    def write_status(self, status: str) -> None:
        if self._is_rank_0 and self._run_config.status_file:
            path = Path(self._run_config.status_file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(status + "\n")

    def surviving_log_errors(self) -> AbstractContextManager[None]:
        """Treat a broken pipe on stdout as a request to stop. Only warn of other errors: a full disk may get room."""
        warned = False

        def on_error(error: OSError) -> None:
            nonlocal warned
            if isinstance(error, ConnectionError):
                self._received.add(ControlRequest.HANGUP)
            elif not warned:
                warned = True
                write_to_stderr(f"megalite: warning: the log cannot be written ({error.strerror}); training goes on\n")

        return dropping_failed_writes(on_error)

    def catching_exit_signal(self) -> AbstractContextManager[None]:
        """Catch --exit-signal, if --exit-signal-handler is given."""
        if self._run_config.exit_signal_handler and self._run_config.stop_signal:
            return self._catching(self._run_config.stop_signal, ControlRequest.SIGNAL)
        return nullcontext()

    @contextmanager
    def catching_terminal_signals(self) -> Iterator[None]:
        """Catch Ctrl-C and SIGHUP in a job that saves, unless they are ignored (as by nohup) or already handled."""
        with ExitStack() as handlers:
            if self._can_save and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                handlers.enter_context(self._catching(signal.SIGINT, ControlRequest.INTERRUPT))
            if self._can_save and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
                handlers.enter_context(self._catching(signal.SIGHUP, ControlRequest.HANGUP))
            yield

    @contextmanager
    def _catching(self, signum: signal.Signals, request: ControlRequest) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that thread may install a handler
            yield
            return
        signalled = False

        def handler(*_: object) -> None:
            nonlocal signalled
            if request is ControlRequest.INTERRUPT:
                if signalled:
                    raise KeyboardInterrupt
                if self._is_rank_0:
                    write_to_stderr("megalite: saving after this step; Ctrl-C again ends the run at once\n")
            signalled = True
            self._received.add(request)

        previous_handler = signal.signal(signum, handler)
        signal.siginterrupt(signum, False)  # restart system calls, so that C libraries see no EINTR
        self.caught_signals.add(signum)
        try:
            yield
        except Exception as error:
            if not signalled or isinstance(error, UserError | OSError):
                raise
            # The signal has probably killed a child process that the step needed, such as a dataset's worker.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UserError(f"the job failed while it was stopping on {signum.name}: {cause}") from error
        finally:
            self.caught_signals.remove(signum)
            signal.signal(signum, previous_handler)


@contextmanager
def compilers_shielded_from(signals: Collection[int]) -> Iterator[None]:
    """Keep these signals from killing the compilers that torch.compile runs, which would lose the step.

    A terminal, torchrun and SLURM signal a rank's child processes too. A child inherits the signal mask of the thread
    that starts it, so that thread blocks the signals while it compiles. The rank still gets them, on another thread
    or after the compilation.
    """
    from torch._dynamo import callback_handler  # a slow import, which a job with --no-compile does not need

    def block(_: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def unblock(_: object) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    callback_handler.register_start_callback(block)
    callback_handler.register_end_callback(unblock)
    try:
        yield
    finally:
        if block in callback_handler.start_callbacks:  # torch.compiler.reset() clears them
            callback_handler.remove_start_callback(block)
            callback_handler.remove_end_callback(unblock)

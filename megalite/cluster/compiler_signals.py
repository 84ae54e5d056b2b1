"""Keeps a request to stop from killing the compilers that torch.compile runs."""

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager


@contextmanager
def compilers_shielded_from(signals: Collection[int]) -> Iterator[None]:
    """A terminal, torchrun and SLURM signal a rank's child processes too, and a step whose compiler dies is lost.

    A child inherits the blocked signals of the thread that starts it, so they are blocked while that thread compiles.
    The rank still gets them, through another thread or once the compilation is over.
    """
    from torch._dynamo import callback_handler  # a slow import, which an uncompiled job is spared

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

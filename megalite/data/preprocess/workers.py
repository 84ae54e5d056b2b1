"""The pool of worker processes, and what each does: parse the records of a batch and tokenize their texts.

Every worker imports this module, so it imports neither numpy nor the file readers.
"""

import itertools
import json
import multiprocessing.connection
import os
import reprlib
import signal
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from megalite.config.data import TokenizerConfig
from megalite.data.preprocess.chat import ChatEncoder, conversation_of
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

TASKS_PER_WORKER = 4  # how far the other workers may run ahead of a slow task
JSON_TOO_COMPLEX = "the JSON is nested too deeply or holds too long a number"


@dataclass(frozen=True)
class Batch:
    """A worker's task: consecutive records of one file."""

    location: str  # precedes a record's number in messages: "a.jsonl, line"
    numbers: Sequence[int]
    records: bytes | list[Any]  # bytes are lines that are not yet split or parsed

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        records = self.records
        if isinstance(records, bytes):
            records = [line.decode() for line in records.split(b"\n")]
        return zip(self.numbers, records, strict=True)

    def fields(self, keys: Sequence[str], read: Callable[[dict, str], Any]) -> Iterator[tuple[int, list[Any]]]:
        """Yield each record's number and `read(record, key)` of each key, or None for null. Blank lines are skipped."""
        for number, record in self:
            try:
                if isinstance(self.records, bytes):
                    line = record.removeprefix("\ufeff")  # on any line, since `cat` keeps each file's BOM
                    if not line or line.isspace():
                        continue
                    record = _parse_json_line(line)
                yield number, [_field(record, key, read) for key in keys]
            except UserError as error:
                raise UserError(f"{self.location} {number}: {error}") from None


def _parse_json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        hint = "each line must be one object" if line.lstrip()[0] in '{["' else "for plain text, give --plain-text"
        raise UserError(f"broken JSON ({error.msg}: column {error.colno}); {hint}") from None
    except (ValueError, RecursionError):
        raise UserError(JSON_TOO_COMPLEX) from None


def _field(record: Any, key: str, read: Callable[[dict, str], Any]) -> Any:
    if not isinstance(record, dict):
        raise UserError(f"each record must be one JSON object, not {_excerpt(record)}")
    if key not in record:
        raise UserError(missing_key_message(key, record))
    return None if record[key] is None else read(record, key)


def texts_of_field(record: dict, key: str) -> list[str]:
    value = record[key]
    texts = value if isinstance(value, list) else [value]
    for text in texts:
        if not isinstance(text, str):
            hint = "; for conversations, add --chat" if isinstance(text, dict) and "role" in text else ""
            raise UserError(f"{key!r} must be a string or a list of strings, not {_excerpt(value)}{hint}")
        try:
            if not text.isascii():
                text.encode()  # fails on a surrogate, which JSON can hold as an escape
        except UnicodeEncodeError as error:
            raise UserError(f"{key!r} holds the lone surrogate {text[error.start]!a}, which is no character") from None
    return texts


def missing_key_message(key: str, present: Iterable[str]) -> str:
    names = ", ".join(map(repr, list(present)[:30]))
    return f"no key {key!r}; --json-keys can name {names or 'nothing here'}"


def _excerpt(value: object) -> str:
    text = reprlib.repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass
class EncodedDocuments:
    """The documents of one key in one batch, as `DatasetWriter.add` takes them."""

    tokens: array = field(default_factory=lambda: array("I"))  # fills several times faster than a signed type
    sequence_lengths: list[int] = field(default_factory=list)
    sequences_per_document: list[int] = field(default_factory=list)
    num_null: int = 0
    loss_mask: bytearray = field(default_factory=bytearray)  # only of conversations
    num_without_loss: int = 0

    def append(self, sequences: Iterable[Any], eod: int | None) -> None:
        """Add a document. Empty sequences are dropped; a document with none left stays, without an end token."""
        count = 0
        for sequence in filter(len, sequences):
            if isinstance(sequence, list):
                self.tokens.fromlist(sequence)
            else:
                self.tokens.frombytes(sequence.tobytes())
            self.sequence_lengths.append(len(sequence))
            count += 1
        self.sequences_per_document.append(count)
        if count and eod is not None:
            self.tokens.append(eod)
            self.sequence_lengths[-1] += 1

    def append_conversation(self, ids: list[int], has_loss: list[int], eod: int | None) -> None:
        """An appended end token is not the assistant's, and has no loss."""
        self.append([ids], eod)
        if ids and not any(has_loss):
            self.num_without_loss += 1
        self.loss_mask += bytes(has_loss).ljust(len(self.tokens) - len(self.loss_mask), b"\0")


@dataclass
class BatchEncoder:
    """Tokenizes batches. Each worker gets a copy, and loads the tokenizer at its first batch."""

    tokenizer_config: TokenizerConfig
    keys: Sequence[str]
    eod: int | None  # appended to each document
    chat: bool = False
    chat_template: str | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return build_tokenizer(self.tokenizer_config)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.chat_template)

    def __call__(self, batch: Batch) -> list[EncodedDocuments]:
        encode = self.tokenizer.encode_array or self.tokenizer.encode
        outputs = [EncodedDocuments() for _ in self.keys]
        read = conversation_of if self.chat else texts_of_field
        records = list(batch.fields(self.keys, read))  # parsing all first is measurably faster than taking turns
        for number, fields in records:
            try:
                for value, output in zip(fields, outputs, strict=True):
                    if value is None:
                        output.num_null += 1
                    elif self.chat:
                        output.append_conversation(*self._chat_encoder(*value), self.eod)
                    else:
                        output.append(map(encode, value), self.eod)
            except UserError as error:
                raise UserError(f"{batch.location} {number}: {error}") from None
        return outputs


def parallel_map(
    function: Callable[[Task], Result], tasks: Iterator[Task], num_workers: int
) -> Generator[Result, None, None]:
    """Like `map`, in worker processes and with a bounded number of tasks in flight. Closing it ends the workers."""
    from megalite.fs import signal_handler  # not at the top, where each worker would load numpy with it

    first_tasks = list(itertools.islice(tasks, num_workers))
    if len(first_tasks) < 2:
        yield from map(function, itertools.chain(first_tasks, tasks))
        return
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks that other threads hold
    try:
        pool = ProcessPoolExecutor(len(first_tasks), context, initializer=_init_worker, initargs=(function,))
    except OSError as error:
        raise UserError(f"worker processes need a writable /dev/shm ({error.strerror}); or give --workers 1") from None
    try:
        # These tasks start the workers, which inherit the handler: only the parent answers Ctrl-C.
        with signal_handler(signal.SIG_IGN, signal.SIGINT):
            in_flight = deque(pool.submit(_run_task, task) for task in first_tasks)
        for task in tasks:
            in_flight.append(pool.submit(_run_task, task))
            if len(in_flight) >= TASKS_PER_WORKER * num_workers:
                yield _wait_for_result(pool, in_flight.popleft())
        while in_flight:
            yield _wait_for_result(pool, in_flight.popleft())
    except BrokenExecutor:
        raise UserError("a worker process died; if memory ran out, lower --workers") from None
    finally:
        _kill_pool(pool)


def _wait_for_result(pool: ProcessPoolExecutor, future: Future) -> Any:
    """Wait for a task. The pool itself would hang on a worker that dies halfway through sending a result."""
    while not wait([future], timeout=1).done:
        if multiprocessing.connection.wait([worker.sentinel for worker in pool._processes.values()], timeout=0):
            raise BrokenExecutor
    return future.result()


def _kill_pool(pool: Any) -> None:
    """Stop the workers at once, and keep the pool's threads from waiting for a half-sent message."""
    pool._call_queue.cancel_join_thread()  # before Python 3.11.5, it stays blocked in sending a task
    pool._result_queue._writer.close()  # the reader sees the end of the pipe only when every writer has closed it
    for worker in pool._processes.values():
        worker.kill()
    pool.shutdown()


_worker_function: Callable[[Any], Any]  # set once in each worker, so that the function keeps its state between tasks


def _init_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the pool may start a worker later than the others
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or loading numpy would start a thread for each core in each worker
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_task(task: Any) -> Any:
    return _worker_function(task)


def _exit_with_parent() -> None:
    """End this worker if the parent is killed. The pool would leave it waiting for tasks."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

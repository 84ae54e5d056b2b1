"""Preprocessing against the bare tokenizer, and indices at real size: python -m benchmarks.data [--help]

The sides take turns, so a drift in the machine's speed hits both alike. Memory is read from /proc, so it needs Linux.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import sysconfig
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import numpy as np
import sentencepiece

from megalite.config.data import DataConfig, TokenizerConfig
from megalite.data.builder import DatasetBuilder
from megalite.data.index_cache import BuildProgress, read_entry
from megalite.data.indexed_dataset import HEADER, MAGIC
from megalite.data.plan import new_plan
from megalite.data.splits import TRAIN, Corpora, normalized
from megalite.data.tokenizer import build_tokenizer

SPAWN = multiprocessing.get_context("spawn")
SEQ_LENGTH = 2048
VOCAB = 50_000
CORPORA = 300
LONG_RUN_SAMPLES = 500_000 * 4096
LONG_RUN_DOCUMENTS = 10**9
SAMPLES_READ = 2000


@dataclass
class Cost:
    seconds: float = 0
    cpu_seconds: float = 0
    peak_mib: float = 0  # of private memory: mapped files are shared, and the kernel can drop them


def private_mib(pid: int | str) -> float:
    """Return the private memory of a process and its children."""
    with suppress(OSError, IndexError):  # it has ended
        own = int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024
        return own + sum(map(private_mib, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


@contextmanager
def measured(pid: int) -> Iterator[Cost]:
    cost = Cost()
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            cost.peak_mib = max(cost.peak_mib, private_mib(pid))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    cpu = sum(os.times()[:4])
    yield cost
    cost.seconds = time.perf_counter() - started
    cost.cpu_seconds = sum(os.times()[:4]) - cpu
    cost.peak_mib = max(cost.peak_mib, private_mib(pid))
    done.set()


@cache
def documents() -> list[str]:
    """Return Python's own source, about 5 MB, in pieces of 200 to 8,000 characters."""
    text = "".join(path.read_text(errors="ignore") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    cuts = [0]
    lengths = random.Random(0)
    while cuts[-1] < len(text):
        cuts.append(cuts[-1] + lengths.randint(200, 8000))
    return [text[start:stop] for start, stop in itertools.pairwise(cuts)]


def tokenize_share(model: str, copies: int, worker: int, workers: int, together: Any) -> tuple[float, float]:
    """Time the bare tokenizer: the texts are in memory, the ids are dropped, and start-up is not timed."""
    encode = sentencepiece.SentencePieceProcessor(model_file=model).encode
    texts = documents() * copies
    together.wait()
    started = time.perf_counter()
    cpu = time.process_time()
    for text in texts[worker::workers]:
        encode(text)
    return time.perf_counter() - started, time.process_time() - cpu


def bare(model: str, copies: int, workers: int) -> Cost:
    with SPAWN.Manager() as manager, SPAWN.Pool(workers) as pool:
        together = manager.Barrier(workers)
        times = pool.starmap(tokenize_share, [(model, copies, n, workers, together) for n in range(workers)], 1)
    # The mean, as if the work had been balanced perfectly.
    return Cost(statistics.mean(wall for wall, _ in times), sum(cpu for _, cpu in times))


def command(path: Path, model: str, workers: int) -> Cost:
    """Time all of `megalite preprocess`, from starting Python to the synced files."""
    flags = ["--input", str(path), "--output-prefix", str(path), "--workers", str(workers), "--append-eod"]
    flags += ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model]
    process = Popen([sys.executable, "-m", "megalite", "preprocess", *flags], stdout=PIPE, stderr=PIPE)
    with measured(process.pid) as cost:
        errors = process.communicate()[1]
    if process.returncode:
        raise SystemExit(errors.decode())
    return cost


def preprocessing(folder: Path, megabytes: float, workers: int, rounds: int) -> None:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents()[::4]), model_prefix=folder / "bpe", model_type="bpe", vocab_size=2000,
        minloglevel=2,
    )  # fmt: skip
    model = str(folder / "bpe.model")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents())
    copies = max(round(megabytes * 1e5 / len(lines)), 1)
    for name, count in (("small", copies), ("large", 10 * copies)):
        (folder / name).write_text(lines * count)
    size = (folder / "large").stat().st_size / 1e6
    sides: dict[str, Callable[[], Cost]] = {
        f"megalite, {size / 10:.0f} MB": lambda: command(folder / "small", model, workers),
        f"megalite, {size:.0f} MB": lambda: command(folder / "large", model, workers),
        f"bare tokenizer, {size:.0f} MB": lambda: bare(model, 10 * copies, workers),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            costs[name].append(side())
    small, large, alone = costs.values()
    print(f"preprocessing with {workers} workers, medians of {rounds} rounds")
    for name, runs in costs.items():
        show(name, Cost(*map(statistics.median, zip(*map(astuple, runs), strict=True))))
    for name, field, these, those in [
        ("share of the bare tokenizer's speed", "seconds", alone, large),
        ("the same, by processor time", "cpu_seconds", alone, large),
        ("time at ten times the input", "seconds", large, small),
        ("memory at ten times the input", "peak_mib", large, small),
    ]:
        ratios = sorted(getattr(a, field) / getattr(b, field) for a, b in zip(these, those, strict=True))
        print(f"  {name:<44}{statistics.median(ratios):7.3f}   ({ratios[0]:.3f} to {ratios[-1]:.3f})")
    shares = [0.9 * c.seconds / (b.seconds - a.seconds) for a, b, c in zip(small, large, alone, strict=True)]
    print(f"  {'share of its speed, leaving out start-up':<44}{statistics.median(shares):7.3f}")


def show(name: str, cost: Cost, remark: str = "") -> None:
    memory = f"{cost.peak_mib:7,.0f} MiB" if cost.peak_mib else ""
    print(f"  {name:<44}{cost.seconds:7.1f} s {cost.cpu_seconds:7.1f} s of processor {memory}  {remark}", flush=True)


def invent_corpus(prefix: Path, count: int, seed: int) -> None:
    """Write a real .idx, for documents of 1 to 2,000 tokens, and a sparse .bin."""
    prefix.parent.mkdir(exist_ok=True)
    lengths = np.random.default_rng(seed).integers(1, 2001, count, np.int32)
    ends = 2 * np.cumsum(lengths, dtype=np.int64)
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as tokens:
        index.write(HEADER.pack(MAGIC, 1, 8, count, count + 1))
        for table in (lengths, ends - 2 * lengths, np.arange(count + 1)):
            table.tofile(index)
        tokens.truncate(ends[-1])


def start_rank(words: tuple[str, ...], samples: int) -> tuple[Cost, str]:
    """Time a rank's start-up with --train-data-path, and describe its heartbeats, memory and reading speed."""
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCAB - 1))
    config = DataConfig(seq_length=SEQ_LENGTH, train_data_path=words)
    beats = [time.thread_time()]
    progress = BuildProgress(heartbeat=lambda: beats.append(time.thread_time()), interval=0.01)
    with measured(os.getpid()) as cost:
        corpora = Corpora(config, tokenizer, (samples, 0, 0), VOCAB, lambda line: None, progress=progress)
        split = corpora.splits[TRAIN]
        plan = new_plan(split, seed=1, cycle=None)
        train = DatasetBuilder(VOCAB, corpora.cache).build(plan, plan.phases[0], split.by_fingerprint())
        assert len(train[samples - 1]) == SEQ_LENGTH + 1
    beats.append(time.thread_time())
    progress.close()
    kept = private_mib(os.getpid())
    for _ in range(2):  # the second time from the page cache
        started = time.thread_time()
        for index in range(SAMPLES_READ):
            train[index % samples]
        microseconds = 1e6 * (time.thread_time() - started) / SAMPLES_READ
    silence = np.diff(beats).max()
    return cost, f"keeps {kept:,.0f} MiB; at most {silence:.1f} s without progress; {microseconds:.0f} us a sample"


def start_node(title: str, data: Path, words: tuple[str, ...], samples: int) -> None:
    print(title)
    for rank in ("the first rank, which builds", "each other rank, which maps"):
        show(rank, *in_new_process(start_rank, words, samples))
    size = sum(entry.stat().st_size for entry in data.glob("megalite-cache/*"))
    print(f"  the index has {size / 2**20:,.0f} MiB")


def compare_blend(entry: Path, weights: np.ndarray) -> tuple[Cost, bool]:
    """Compare the cached blend indices with those of Megatron's C++."""
    warnings.simplefilter("ignore")  # about its missing GPU libraries
    from megatron.core.datasets.helpers import build_blending_indices

    ours = read_entry(entry, on_progress=lambda fraction: None)
    shares = normalized(normalized(weights))
    assert ours is not None
    corpora = np.zeros(len(ours[0]), np.int16)
    items = np.zeros(len(ours[0]), np.int64)
    with measured(0) as cost:
        build_blending_indices(corpora, items, shares, len(shares), len(corpora), False)
    return cost, np.array_equal(ours[0], corpora) and np.array_equal(ours[1], items)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def indices(folder: Path, count: int) -> None:
    weights = 10 ** np.random.default_rng(0).uniform(0, 4, CORPORA)
    one = folder / "one"
    blend = folder / "blend"

    invent_corpus(one / "a", count, 0)
    for number in range(CORPORA):
        invent_corpus(blend / str(number), count // CORPORA // 10, number)
    words = tuple(word for number, weight in enumerate(weights) for word in (str(weight), str(blend / str(number))))
    start_node(f"one epoch of {count:,} documents", one, (str(one / "a"),), count * 990 // SEQ_LENGTH)
    start_node(f"{count:,} samples from a blend of {CORPORA} corpora", blend, words, count)
    cost, same = in_new_process(compare_blend, next(blend.glob("megalite-cache/blend-*")), weights)
    show("Megatron's C++, interleaving only", cost, "the same order" if same else "ANOTHER ORDER")
    if not same:
        raise SystemExit(1)


def long_run(folder: Path, share: float) -> None:
    """Index one corpus, which is the worst case for memory: a blend's corpora are indexed one at a time."""
    samples = round(share * LONG_RUN_SAMPLES)
    count = round(share * LONG_RUN_DOCUMENTS)
    in_new_process(invent_corpus, folder / "a", count, 0)
    start_node(f"{samples:,} samples from {count:,} documents", folder, (str(folder / "a"),), samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--megabytes", type=float, help="of the larger input (125 for each worker)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--indices", type=float, nargs="?", const=1e8, help="instead, index this many (1e8)")
    parser.add_argument(
        "--long-run",
        type=float,
        nargs="?",
        const=0.1,
        help="instead, index this share of 500,000 x 4,096 samples (0.1)",
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.indices:
            indices(Path(folder), int(flags.indices))
        elif flags.long_run:
            long_run(Path(folder), flags.long_run)
        else:
            preprocessing(Path(folder), flags.megabytes or 125 * flags.workers, flags.workers, flags.rounds)


if __name__ == "__main__":
    main()

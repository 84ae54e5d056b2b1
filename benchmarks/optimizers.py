"""Muon against AdamW, each with its learning rate swept: python -m benchmarks.optimizers

A small Llama makes one pass over the source of Python's standard library. A loss falls most while the learning rate
decays, so one run's curve cannot say how many tokens a loss needs. Muon's best rate is therefore also run on shorter
schedules, and the tokens at which it equals AdamW's best final loss are interpolated between those.
"""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import random
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import sentencepiece
import torch

from benchmarks.curves import Curve, plot
from megalite.config.parsing import parse_job
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.training.recipe import Recipe
from megalite.training.startup import start

VOCABULARY = 4096
SEQUENCE = 128
BATCH = 32
VALIDATION_BATCHES = 16
MODEL = f"""--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length {SEQUENCE} --vocab-size {VOCABULARY}
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --qk-layernorm
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --micro-batch-size {BATCH}
    --lr-decay-style linear --lr-warmup-fraction 0.1 --adam-beta2 0.95 --weight-decay 0.1 --bf16"""
OPTIMIZERS = {"AdamW": "", "Muon": "--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2"}
RATES = (0.002, 0.004, 0.008, 0.016, 0.032)
SHORTER = (0.9, 0.75, 0.6, 0.45)  # of one pass
EVALUATIONS = 10


@dataclass
class Run:
    optimizer: str
    lr: float
    steps: int
    tokens: list[int] = field(default_factory=list)  # at each evaluation, as are the next two
    seconds: list[float] = field(default_factory=list)  # of training steps, without the first, which compiles
    losses: list[float] = field(default_factory=list)


def tokenized_samples(most_files: int | None) -> np.ndarray:
    """Return [samples, SEQUENCE + 1] in a seeded order. The first are for validation, and come from other files."""
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"test", "tests", "idle_test", "site-packages", "encodings"}  # the last is mostly tables
    paths = [path for path in sorted(library.rglob("*.py")) if not skipped & set(path.relative_to(library).parts)]
    random.Random(0).shuffle(paths)
    texts = [path.read_text(errors="replace") for path in paths[:most_files]]
    lines = [" ".join(line.split()) for text in texts for line in text.splitlines() if line.strip()]
    with tempfile.TemporaryFile() as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=VOCABULARY, minloglevel=2
        )
        model.seek(0)
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.read())
    ids = np.array([token for line in tokenizer.encode(lines, add_eos=True) for token in line])
    samples = ids[: len(ids) - len(ids) % (SEQUENCE + 1)].reshape(-1, SEQUENCE + 1)
    np.random.default_rng(0).shuffle(samples[VALIDATION_BATCHES * BATCH :])
    return samples


def train(run: Run, samples: np.ndarray, flags: str) -> Run:
    torch.set_num_threads(1)
    valid, training = np.split(samples, [VALIDATION_BATCHES * BATCH])
    own = f"{OPTIMIZERS[run.optimizer]} --lr {run.lr} --train-iters {run.steps} --eval-iters {VALIDATION_BATCHES}"
    config = parse_job(f"{MODEL} {own} {flags}".split(), 1, own_data=True)
    recipe = Recipe(dataset=lambda *_: (training, valid, None))
    with contextlib.closing(start(config, MPU(Layout(), 0, torch.device("cpu")), recipe, quiet=True)) as session:
        assert session.data.valid is not None
        evaluated_steps = {math.ceil(run.steps * number / EVALUATIONS) for number in range(1, EVALUATIONS + 1)}
        seconds = 0.0
        for step in range(1, run.steps + 1):
            started = time.perf_counter()
            session.trainer.train_step(session.data.train.load)
            if step > 1:
                seconds += time.perf_counter() - started
            if step in evaluated_steps:
                losses = session.trainer.evaluate(map(session.data.valid.load, range(0, len(valid), BATCH))).means
                run.tokens.append(step * BATCH * SEQUENCE)
                run.seconds.append(round(seconds, 2))
                run.losses.append(round(losses["lm loss"], 4))
    print(
        f"{run.optimizer:<6} lr {run.lr:<6} {run.tokens[-1]:>10,} tokens {seconds:6.1f} s  loss {run.losses[-1]}",
        flush=True,
    )
    return run


def needed_for(loss: float, runs: Sequence[Run]) -> tuple[float, float] | None:
    """Return the tokens and seconds of a whole run that ends at this loss, if two of the runs lie around it."""
    for shorter, longer in itertools.pairwise(sorted(runs, key=lambda run: run.steps)):
        if longer.losses[-1] <= loss < shorter.losses[-1]:
            share = (shorter.losses[-1] - loss) / (shorter.losses[-1] - longer.losses[-1])
            tokens = shorter.tokens[-1] + share * (longer.tokens[-1] - shorter.tokens[-1])
            return tokens, shorter.seconds[-1] + share * (longer.seconds[-1] - shorter.seconds[-1])
    return None


def chart(adamw: Run, muon_runs: Sequence[Run]) -> str:
    def curves(axis: str, unit: float) -> list[Curve]:
        result = []
        for run in (adamw, *muon_runs):
            points = [(x / unit, loss) for x, loss in zip(getattr(run, axis), run.losses, strict=True)]
            result.append(Curve(f"{run.optimizer}, lr {run.lr}", points[len(points) // 3 :]))
        return result

    panels = {"million tokens": curves("tokens", 1e6), "seconds on one core": curves("seconds", 1)}
    return plot(panels, "validation loss", level=adamw.losses[-1])


def main(argv: Sequence[str] | None = None) -> list[Run]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--shorter", type=float, nargs="+", default=SHORTER, help="Muon's further runs, in passes")
    parser.add_argument("--files", type=int, help="use only so many files of the library")
    parser.add_argument("--flags", default="", help="more flags for all runs, as in --flags='--seed 1'")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, on one core each")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args(argv)
    samples = tokenized_samples(args.files)
    steps = len(samples) // BATCH - VALIDATION_BATCHES

    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:

        def train_all(runs: list[Run]) -> list[Run]:
            return list(pool.map(train, runs, itertools.repeat(samples), itertools.repeat(args.flags)))

        sweep = train_all([Run(optimizer, lr, steps) for lr in args.rates for optimizer in OPTIMIZERS])
        by_loss = sorted(sweep, key=lambda run: run.losses[-1])
        adamw, muon = (next(run for run in by_loss if run.optimizer == name) for name in OPTIMIZERS)
        shorter = train_all([Run("Muon", muon.lr, round(share * steps)) for share in args.shorter])

    for best in (adamw, muon):
        if best.lr in (min(args.rates), max(args.rates)):
            print(f"warning: {best.optimizer}'s best rate, {best.lr}, is at an end of the sweep")
    needed = needed_for(adamw.losses[-1], [muon, *shorter])
    if needed:
        shares = f"{needed[0] / adamw.tokens[-1]:.2f} of its tokens and {needed[1] / adamw.seconds[-1]:.2f} of its time"
        print(f"Muon reaches AdamW's best final loss, {adamw.losses[-1]}, in {shares}")
    else:
        print(f"no two of Muon's runs end on either side of AdamW's best final loss, {adamw.losses[-1]}")
    runs = [*sweep, *shorter]
    if args.json:
        args.json.write_text("[\n" + ",\n".join(json.dumps(asdict(run)) for run in runs) + "\n]\n")
    if args.chart:
        args.chart.write_text(chart(adamw, [muon, *shorter]))
    return runs


if __name__ == "__main__":
    main()

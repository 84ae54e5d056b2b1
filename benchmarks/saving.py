"""How long a save stalls training, with and without --async-save: python -m benchmarks.saving [--folder DIR]

The stall is the time that the training thread spends starting a save and polling it. A background write also competes
with the steps for the host, so the time of the steps is shown too.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

from megalite.cluster.device import choose_device
from megalite.config.parsing import parse_job
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.training.recipe import Recipe
from megalite.training.startup import Session, start

MODEL = """--num-attention-heads 8 --seq-length 32 --max-position-embeddings 32 --tokenizer-type NullTokenizer
    --vocab-size 8191 --mock-data --micro-batch-size 1 --train-iters 10000 --lr 1e-4 --eval-iters 0 --no-compile"""


def _timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _step(session: Session) -> None:
    session.trainer.train_step(session.data.train.load)


def _save(session: Session) -> tuple[float, float]:
    """Return the stall, and the mean time of the steps until the save is committed (at least one step)."""
    stall = _timed(session.save)
    steps: list[float] = []
    while not steps or session.saver.busy:
        steps.append(_timed(lambda: _step(session)))
        stall += _timed(session.saver.poll)
    return stall, statistics.fmean(steps)


def measure(flags: str, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory(prefix="megalite-saving-", dir=options.folder) as folder:
        words = f"{MODEL} {flags} --num-layers {options.num_layers} --hidden-size {options.hidden_size}".split()
        config = parse_job([*words, "--save", folder, "--data-cache-path", folder], 1)
        session = start(config, MPU(Layout(), 0, choose_device()), Recipe(), quiet=True)
        _step(session)
        stalls, steps = zip(*(_save(session) for _ in range(options.saves + 1)), strict=True)
        session.close()
    stall = statistics.median(stalls[1:])
    parameters = sum(spec.box.numel for spec in session.trainer.store.specs.values())
    print(
        f"{flags or 'synchronous':<14}{12 * parameters / 1e6:>7,.0f} MB: stall {stall:.3f} s "
        f"({min(stalls[1:]):.3f} to {max(stalls[1:]):.3f}; the first save {stalls[0]:.3f}), "
        f"a step after it {statistics.median(steps[1:]):.3f} s"
    )
    return stall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the file system to measure")
    parser.add_argument("--num-layers", type=int, default=8)
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--saves", type=int, default=5, help="after the first, which also allocates the host's copy")
    options = parser.parse_args()
    synchronous = measure("", options)
    asynchronous = measure("--async-save", options)
    print(f"an asynchronous save stalls training for {asynchronous / synchronous:.1%} of a synchronous one's time")


if __name__ == "__main__":
    main()

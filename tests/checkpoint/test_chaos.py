"""Ranks are killed at random moments, and the run ends as if none had been.

MEGALITE_CHAOS_KILLS=50 pytest tests/checkpoint/test_chaos.py is the full form.
"""

import functools
import itertools
import os
import random
import signal
from collections import Counter

import pytest

from megalite.checkpoint.format import read_manifest
from megalite.core.comm import Group
from megalite.errors import UserError
from megalite.training.trainer import Trainer
from tests.support.checkpoints import contents, kept
from tests.support.jobs import PP2, SHARDED

KILLS = int(os.environ.get("MEGALITE_CHAOS_KILLS", 8))
FILE_CALLS = ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir")


def arm(victim, kind, iteration, count, note, mpu):
    """Kill `victim` at its `count`th call of a kind, from `iteration` on; or 3 steps later, if it makes too few."""
    if mpu.rank != victim:
        return
    calls, take_step, armed = itertools.count(), Trainer.train_step, kind == "start-up"

    def die(where):
        note.write_text(where)
        os.kill(os.getpid(), signal.SIGKILL)

    def wrap(call):
        return lambda *args, **options: die(kind) if armed and next(calls) == count else call(*args, **options)

    def step(trainer, *args):
        nonlocal armed
        if trainer.progress.iteration >= iteration + 3:
            die("between steps")
        armed = armed or trainer.progress.iteration >= iteration
        return take_step(trainer, *args)

    Trainer.train_step = step
    if kind == "saving":
        for name in FILE_CALLS:
            setattr(os, name, wrap(getattr(os, name)))
    else:
        Group._start, Group.gather_json = wrap(Group._start), wrap(Group.gather_json)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(gpt2, tmp_path):
    steps, generator, moments = 2 * KILLS + 4, random.Random(0), Counter()
    job = gpt2.plus(
        f"""{PP2} {SHARDED} --num-layers 2 --global-batch-size 8 --train-iters {steps} --eval-interval 5 --eval-iters 1
        --fp16 --initial-loss-scale 2097152 --loss-scale-window 3 --lr-decay-style cosine""",
        dp=2,
        strict=False,
    )
    job.plus(f"--save {tmp_path}/calm").train()

    root, note = tmp_path / "chaos", tmp_path / "moment"
    job = job.plus(f"--save {root} --load {root} --save-interval 2 --keep-last-checkpoints 2")
    for number in range(KILLS):
        kind = generator.choice(["saving", "saving", "training", "training", "start-up"])
        victim = generator.choice([0, generator.randrange(4)] if kind == "saving" else range(4))  # 0 also commits
        most = {"saving": 2 if victim else 20, "training": 40, "start-up": 6}[kind]
        before = functools.partial(arm, victim, kind, 2 * number + 1, generator.randrange(most), note)
        with pytest.raises(UserError, match=f"rank {victim} ended with status -9"):
            job.plus(generator.choice(["", "--async-save"])).train(before=before)
        moments[note.read_text()] += 1
        assert all(map(contents, root.glob("iter_*")))  # a kill never leaves damage to fall back from
    assert moments["saving"] and moments["training"] and kept(root)
    job.plus("--async-save").train()

    calm, chaos = (folder / f"iter_{steps:07d}" for folder in (tmp_path / "calm", root))
    assert contents(chaos) == contents(calm)
    assert read_manifest(chaos).run.progress == read_manifest(calm).run.progress
    assert 0 < read_manifest(calm).run.progress.updates < steps  # some steps overflowed
    assert not list(root.glob("megalite-job-*"))
    print(f"kills: {dict(moments)}")

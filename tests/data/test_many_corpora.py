"""No number of corpora runs into the limits on descriptors, mappings or threads."""

import contextlib
import io
import os
import resource
import threading
from pathlib import Path
from unittest import mock

import pytest

from megalite.core.layout import Layout
from megalite.data import index_cache
from megalite.training.trainer import Trainer
from tests.support.data import run, stored, write_dataset
from tests.support.jobs import logged
from tests.support.ranks import run_ranks
from tests.support.reading import TINY

CORPORA, FILE_LIMIT, MAPPINGS = 70, 64, 20


def use_under_a_hard_limit(mpu, folder):
    """In a process of its own, since a hard limit cannot be raised again. Return the outputs, and what was in use."""
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder)
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
    blend = " ".join(f"1 parts/{number:02}" for number in range(CORPORA))
    job = f"pretrain {TINY} --data-path {blend} --split 2,1,1 --train-iters 8 --eval-iters 1 --micro-batch-size 12"
    evaluate, mappings, threads = Trainer.evaluate, [], []

    def counting(trainer, batches):
        mappings.append(Path("/proc/self/maps").read_text().count(f"{folder}/parts"))
        threads.append(threading.active_count())
        return evaluate(trainer, batches)

    def output(words):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            run(*words.split())
        return text.getvalue()

    with mock.patch.object(index_cache, "MAX_MAPPINGS", MAPPINGS), mock.patch("os.fsync"):
        with mock.patch.object(Trainer, "evaluate", counting):
            whole = output(f"{job} --eval-per-corpus")
        resumed = output(f"{job} --save run --exit-interval 3") + output(f"{job} --save run --load run")
        shown = output("inspect run --step 8")
        output("merge --input parts --output-prefix all")
    return whole, resumed, shown, max(mappings), max(threads)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_more_corpora_than_descriptors_train_resume_inspect_and_merge(tmp_path):
    documents = [[[number + 1] * (9 + number)] * 4 for number in range(CORPORA)]
    with mock.patch("os.fsync"):
        for number, own in enumerate(documents):
            write_dataset(tmp_path / f"parts/{number:02}", own, 1500)
    ((whole, resumed, shown, mappings, threads),) = run_ranks(Layout(), use_under_a_hard_limit, tmp_path)
    assert len(logged(whole, "lm loss")) == 8 and logged(resumed, "lm loss") == logged(whole, "lm loss")
    assert shown.count("--- sample") == 12
    assert stored(tmp_path / "all") == [document for own in documents for document in own]
    assert mappings == MAPPINGS and threads < 10

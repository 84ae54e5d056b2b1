"""Opening a job's data on several nodes, with a slow index build, and with more corpora than descriptors."""

import contextlib
import io
import os
import re
import resource
import shutil
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed.distributed_c10d import _set_pg_timeout

from megalite.core.layout import Layout
from megalite.data import builder, dataloader, index_cache
from megalite.data.tokenizer import build_tokenizer
from megalite.errors import PeerError, UserError
from megalite.training.trainer import Trainer
from tests.support.data import run, stored, write_dataset
from tests.support.jobs import Job, logged
from tests.support.ranks import run_ranks
from tests.support.reading import TINY, counting_corpus, read

CORPORA = 70
FILE_LIMIT = 64
MAPPINGS = 20


def open_on_node(mpu, job, root):
    """Return the rank's samples of the first step, how many indices it built, and the cache entries that it maps."""
    node = root / f"node{mpu.rank // 2}"
    config = job.config.with_flags(data_path=("1", str(node / "a"), "2", str(node / "b")))
    with (
        mock.patch.object(dataloader, "local_rank", lambda: mpu.rank % 2),
        mock.patch.object(builder, "build_gpt_indices", wraps=builder.build_gpt_indices) as build,
    ):
        opened = dataloader.open_data(
            config, mpu, build_tokenizer(config.tokenizer), 1500, None, None, lambda line: None
        )
    samples = [tuple(row) for batch in opened.train.load(0) for row in batch.tensors["tokens"].tolist()]
    maps = Path("/proc/self/maps").read_text().splitlines()
    opened.close()
    return samples, build.call_count, {line.split(maxsplit=5)[-1] for line in maps if f"{node}/megalite-cache" in line}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_each_node_builds_once_and_a_stale_copy_is_named(tmp_path):
    """Two nodes of two ranks. Each node has its own copy of the data, and its own cache."""
    for name, first in (("a", 0), ("b", 500)):
        counting_corpus(tmp_path / "node0" / name, first)
    for copy in ("node1", "alone"):
        shutil.copytree(tmp_path / "node0", tmp_path / copy)
    flags = f"--data-path 1 {tmp_path}/alone/a 2 {tmp_path}/alone/b --train-iters 3 --global-batch-size 8"
    job = Job(f"{TINY} {flags}", 4)
    samples, builds, mapped = zip(*job.run(open_on_node, tmp_path), strict=True)
    assert [sample for own in samples for sample in own] == read(flags, 1).samples
    assert builds == (2, 0, 2, 0)
    for rank, paths in enumerate(mapped):
        assert paths == set(map(str, tmp_path.glob(f"node{rank // 2}/megalite-cache/*"))) and len(paths) == 3

    counting_corpus(tmp_path / "node1/b", 501)
    with pytest.raises(UserError, match="node0/b has other content on rank 2 than on rank 0"):
        job.run(open_on_node, tmp_path)


def open_with_a_slow_shuffle(mpu, job, stuck):
    """Rank 0 shuffles twice. Unless it is stuck, that takes 1.2 times the timeout."""
    timeout = 60 * job.config.parallel.distributed_timeout_minutes
    said = []

    def slow_shuffle(values, random, on_progress):
        for piece in range(12):
            time.sleep(60 if stuck else timeout / 20)
            on_progress(piece / 12)
        random.shuffle(values)

    tokenizer = build_tokenizer(job.config.tokenizer)
    mpu.world.barrier()
    if mpu.rank == 1:  # the rank that waits; and only now, since the ranks may be slow to start
        _set_pg_timeout(timedelta(seconds=timeout))
    with mock.patch("megalite.data.gpt_dataset.shuffle", slow_shuffle), mock.patch("os.fsync"):
        dataloader.open_data(job.config, mpu, tokenizer, 1500, None, None, said.append).close()
    return "\n".join(said)


def job_with_timeout(folder, seconds):
    corpus = counting_corpus(folder / "a", 0)
    return Job(f"{TINY} --train-data-path {corpus} --train-iters 1 --distributed-timeout-minutes {seconds / 60}", 2)


def test_ranks_wait_past_the_timeout_for_a_builder_that_makes_progress(tmp_path):
    building, waiting = job_with_timeout(tmp_path, 4).run(open_with_a_slow_shuffle, False)
    assert re.search(r"indexing \S+/a: shuffling samples, \d+%", building)
    assert "waiting for 1 of the ranks" in waiting


def test_ranks_do_not_wait_for_a_builder_that_is_stuck(tmp_path):
    with pytest.raises(PeerError, match="rank 1 lost contact"):
        job_with_timeout(tmp_path, 1).run(open_with_a_slow_shuffle, True)


def use_under_a_hard_limit(mpu, folder):
    """In a process of its own, since a hard limit cannot be raised again. Return the outputs, and what was in use."""
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder)
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
    blend = " ".join(f"1 parts/{number:02}" for number in range(CORPORA))
    job = f"pretrain {TINY} --data-path {blend} --split 2,1,1 --train-iters 8 --eval-iters 1 --micro-batch-size 12"
    evaluate = Trainer.evaluate
    mappings = []
    threads = []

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
    for number, own in enumerate(documents):
        write_dataset(tmp_path / f"parts/{number:02}", own, 1500)
    ((whole, resumed, shown, mappings, threads),) = run_ranks(Layout(), use_under_a_hard_limit, tmp_path)
    assert len(logged(whole, "lm loss")) == 8 and logged(resumed, "lm loss") == logged(whole, "lm loss")
    assert shown.count("--- sample") == 12
    assert stored(tmp_path / "all") == [document for own in documents for document in own]
    assert mappings == MAPPINGS and threads < 10

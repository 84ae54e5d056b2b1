"""Two nodes of two ranks, each node with its own copy of the data and its own cache."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megalite.data import builder
from megalite.data.tokenizer import build_tokenizer
from megalite.errors import UserError
from megalite.training.recipe import Setup
from tests.support.jobs import Job
from tests.support.reading import TINY, counting_corpus, read


def open_on_node(mpu, job, root):
    """The rank's samples of the first step, the orders that it built, and the cache entries that it maps."""
    node, config = root / f"node{mpu.rank // 2}", job.config
    config = config.with_flags(data_path=("1", str(node / "a"), "2", str(node / "b")))
    with (
        mock.patch.object(builder, "local_rank", lambda: mpu.rank % 2),
        mock.patch.object(builder, "build_gpt_indices", wraps=builder.build_gpt_indices) as build,
    ):
        setup = Setup(config, mpu, build_tokenizer(config.tokenizer), 1500)
        opened = builder.open_data(config, mpu, setup.tokenizer, 1500, None, None, lambda line: None)
    samples = [tuple(row) for batch in opened.train.load(0) for row in batch.tensors["tokens"].tolist()]
    maps = Path("/proc/self/maps").read_text().splitlines()
    opened.close()
    return samples, build.call_count, {line.split(maxsplit=5)[-1] for line in maps if f"{node}/megalite-cache" in line}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_each_node_builds_once_and_a_stale_copy_is_named(tmp_path):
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

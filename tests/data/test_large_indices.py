"""An index that is slow to build keeps the job alive, and one that cannot fit is refused before any work."""

import errno
import hashlib
import os
import re
import resource
import shutil
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from torch.distributed.distributed_c10d import _set_pg_timeout

from megalite.data import gpt_dataset, index_cache
from megalite.data.builder import open_data
from megalite.data.tokenizer import build_tokenizer
from megalite.errors import PeerError
from megalite.training.recipe import Setup
from tests.support.data import VOCAB, failure, forbid_building, listed, snapshot, splits_of, write_dataset
from tests.support.jobs import Job
from tests.support.reading import TINY, command

GIB = 1 << 30
LONG = f"pretrain {TINY} --train-data-path a --train-samples 120000000".split()  # an index of 1.5 GiB
TIMEOUT = 6.0
needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
pytestmark = pytest.mark.usefixtures("two_corpora")


@pytest.mark.parametrize(("block", "tail"), [(1, 1), (8, 8), (64, 100), (1024, 1024)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_shuffle_in_blocks_is_numpys(monkeypatch, block, tail, dtype):
    monkeypatch.setattr(gpt_dataset, "SHUFFLE_BLOCK", block)
    monkeypatch.setattr(gpt_dataset, "SHUFFLE_TAIL", tail)
    ours, theirs, shares = np.random.RandomState(3), np.random.RandomState(3), []
    for size in (0, 1, 2, tail + 1, 40 * block + 3):  # one stream, so its state after each must be right too
        values = np.arange(size, dtype=dtype) % 1001
        expected = values.copy()
        gpt_dataset.shuffle(values, ours, shares.append)
        theirs.shuffle(expected)
        np.testing.assert_array_equal(values, expected)
    assert len(shares) >= 40 and shares[-1] > 0.9


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_the_shuffle_draws_as_numpy_does_on_both_sides_of_2_to_the_32(monkeypatch):
    size, theirs = 2**32 + gpt_dataset.SHUFFLE_BLOCK // 2, []

    class Places:
        """numpy reads the partner and then the place of each swap."""

        def __len__(self):
            return size

        def __getitem__(self, place):
            if len(theirs) == 2 * gpt_dataset.SHUFFLE_BLOCK:
                raise StopIteration
            theirs.append(place)

        def __setitem__(self, place, value):
            pass

    swap = mock.Mock(side_effect=StopIteration)
    monkeypatch.setattr(gpt_dataset, "_swap", swap)
    with pytest.raises(StopIteration):
        np.random.RandomState(5).shuffle(Places())
    with pytest.raises(StopIteration):
        gpt_dataset.shuffle(Places(), np.random.RandomState(5), pytest.fail)
    _, places, partners = swap.call_args.args
    assert (partners.tolist(), places.tolist()) == (theirs[::2], theirs[1::2])


def test_the_cache_has_the_names_and_bytes_of_format_1(tmp_path, monkeypatch):
    """The hash is of the files that the first release writes."""
    monkeypatch.setattr(index_cache, "IO_BYTES", 256)
    write_dataset("a", [range(n % 7) for n in range(20)], VOCAB)
    write_dataset("b", [range(n % 11) for n in range(25)], VOCAB)
    splits_of((90, 5, 0), data_path=("1", "a", "2", "b"), split="3,1")
    files = sorted(snapshot(tmp_path / "megalite-cache").items())
    assert hashlib.sha256(repr(files).encode()).hexdigest()[:16] == "d234bd0d3ecb5a4a"


def open_slowly(mpu, job, stuck):
    """Rank 0 shuffles twice, which together takes longer than the timeout."""
    said = []

    def slow_shuffle(values, random, advance):
        for piece in range(12):
            time.sleep(60 if stuck else TIMEOUT / 20)
            advance(piece / 12)
        random.shuffle(values)

    setup = Setup(job.config, mpu, build_tokenizer(job.config.tokenizer), 1500)
    mpu.world.barrier()
    _set_pg_timeout(timedelta(seconds=TIMEOUT))  # only now, since the ranks may be slow to start
    with mock.patch("megalite.data.gpt_dataset.shuffle", slow_shuffle):
        open_data(job.config, mpu, setup.tokenizer, 1500, None, None, said.append).close()
    return "\n".join(said)


def test_ranks_wait_past_the_timeout_for_a_builder_that_makes_progress_and_for_no_other(tmp_path):
    job = Job(f"{TINY} --train-data-path {tmp_path}/a --train-iters 1 --distributed-timeout-minutes {TIMEOUT / 60}", 2)
    building, waiting = job.run(open_slowly, False)
    assert re.search(r"indexing \S+/a: shuffling samples, \d+%", building)
    assert "waiting for 1 of the ranks" in waiting
    with pytest.raises(PeerError, match="rank 1 lost contact"):
        job.plus("--seed 1").run(open_slowly, True)


@pytest.mark.parametrize("data", ["a", "1 a 3 b --eval-per-corpus --dataloader-type cyclic"])
def test_a_login_node_builds_all_that_the_job_needs_and_the_dry_run_says_so(capsys, tmp_path, monkeypatch, data):
    job = f"{TINY} --data-path {data} --split 3,1,1 --train-iters 3000 --eval-iters 1"
    job += " --exit-interval 1 --save run --load run"
    for flags in (job, f"{job} --train-iters 9000 --lr-decay-iters 3000 --override-opt_param-scheduler"):
        before = command(capsys, "pretrain", flags, "--dry-run")
        assert "not cached yet" in before
        assert "all cached" in command(capsys, "index", flags)
        assert "all cached" in command(capsys, "pretrain", flags, "--dry-run")
        if flags == job:
            estimate = float(re.search(r"sample indices: (\S+) KiB in megalite-cache", before)[1])
            stored = sum(map(len, snapshot(tmp_path / "megalite-cache").values())) / 1024
            assert estimate == pytest.approx(stored, rel=0.02)  # the files have headers
            assert not os.path.exists("run")
        with monkeypatch.context() as patches:
            forbid_building(patches)
            command(capsys, "pretrain", flags)


def test_an_index_that_would_not_be_kept_is_not_built_beforehand(capsys, monkeypatch):
    forbid_building(monkeypatch)
    assert "--data-cache-path" in failure(capsys, "index", *TINY.split(), "--mock-data", "--train-iters", 1)


def test_a_run_too_long_for_any_index_is_refused(capsys):
    assert "more than an index can hold" in failure(
        capsys, "index", *TINY.split(), "--mock-data", "--train-iters", 2**62
    )


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"proc/meminfo": "MemAvailable:  1048576 kB\nSwapFree: 0 kB\n"}, "the machine has 1.0 GiB free"),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "cgroup/job/step/memory.max": "max",
                "cgroup/job/memory.max": 4 * GIB,
                "cgroup/job/memory.current": 4 * GIB,
                "cgroup/job/memory.stat": f"anon 5\ninactive_file {GIB}\n",
            },
            "the cgroup's limit leaves 1.0 GiB free",
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/job\n",
                "cgroup/memory/job/memory.limit_in_bytes": 2 * GIB,
                "cgroup/memory/job/memory.usage_in_bytes": GIB,
            },
            "the cgroup's limit leaves 1.0 GiB free",
        ),
    ],
)
def test_too_little_memory_is_refused_in_one_line(capsys, tmp_path, monkeypatch, files, message):
    write_files(tmp_path, files)
    monkeypatch.setattr(index_cache, "PROC", tmp_path / "proc")
    monkeypatch.setattr(index_cache, "CGROUPS", tmp_path / "cgroup")
    forbid_building(monkeypatch)
    (line,) = failure(capsys, *LONG).splitlines()
    assert "building the sample indices (1.5 GiB) needs 1.6 GiB of memory" in line and message in line
    assert "warning: on this machine, building the sample indices" in command(capsys, *LONG, "--dry-run")


@needs_proc
@pytest.mark.parametrize("foreseen", [True, False])
def test_an_index_beyond_ulimit_is_refused_in_one_line(capsys, monkeypatch, foreseen):
    size = 1024 * int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    if not foreseen:
        monkeypatch.setattr(index_cache, "PROC", Path("absent"))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size + GIB // 8, limits[1]))
    try:
        (line,) = failure(capsys, *LONG).splitlines()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert "1.5 GiB" in line and "memory" in line
    assert "ulimit -v leaves" in line or not foreseen


def test_ranks_that_cannot_share_an_index_need_room_for_a_copy_each(capsys, tmp_path, monkeypatch):
    write_files(tmp_path, {"proc/meminfo": "MemAvailable: 8388608 kB\nSwapFree: 0 kB\n", "megalite-cache": ""})
    monkeypatch.setattr(index_cache, "PROC", tmp_path / "proc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "megalite-cache"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    forbid_building(monkeypatch)
    assert "for each rank needs 12.2 GiB of memory" in failure(capsys, *LONG)


def test_a_full_disk_is_refused_in_one_line_unless_the_index_is_small(capsys, monkeypatch):
    expected = listed(splits_of((50, 0, 0), train_data_path=("a",), data_cache_path="other")[0])
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=512))
    assert listed(splits_of((50, 0, 0), train_data_path=("a",))[0]) == expected
    assert not os.path.exists("megalite-cache")
    forbid_building(monkeypatch)
    (line,) = failure(capsys, *LONG).splitlines()
    assert "indices (1.5 GiB) do not fit in megalite-cache, which has 0.5 KiB free" in line


def test_a_quota_is_refused_in_one_line_and_leaves_no_file(capsys, tmp_path, user_cache, monkeypatch):
    monkeypatch.setattr(index_cache, "MAX_UNSTORED_BYTES", 0)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.EDQUOT, "Disk quota exceeded")))
    (line,) = failure(capsys, *LONG, "--train-samples", 120).splitlines()
    assert "does not fit in megalite-cache (Disk quota exceeded)" in line
    assert snapshot(tmp_path / "megalite-cache") == snapshot(user_cache / "megalite/indices") == {}

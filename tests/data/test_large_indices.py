"""Indices can be sized and built before the job, and one that cannot fit is refused before any work."""

import errno
import os
import re
import resource
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megalite.data import index_cache
from tests.support.data import failure, forbid_building, listed, snapshot, splits_of
from tests.support.reading import TINY, command

GIB = 1 << 30
LONG = f"pretrain {TINY} --train-data-path a --train-samples 120000000".split()  # an index of 1.5 GiB
needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
pytestmark = pytest.mark.usefixtures("two_corpora")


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

"""Retention and the writer lease."""

import dataclasses

import pytest

from megalite.checkpoint.folder import TRACKER, Retention, WriterLease
from megalite.checkpoint.format import read_manifest
from megalite.config.training import CheckpointConfig
from megalite.core.train_state import TrainState
from tests.support.checkpoints import flip_a_bit, kept


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("--keep-last-checkpoints 2 --async-save", "56"),
        ("--save-retain-interval 4", "46"),
        ("--save-retain-interval 2 --keep-last-checkpoints 3", "2456"),
    ],
)
def test_retention_keeps_what_the_flags_say(six_steps, tmp_path, flags, left):
    six_steps.plus(f"--save {tmp_path} --save-interval 1 {flags}", dp=1).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == [*(f"iter_000000{n}" for n in left), TRACKER]


def test_retention_leaves_what_is_not_its_own_and_counts_only_good_checkpoints(root, tmp_path):
    own = read_manifest(root / "iter_0000006").run

    def expired(committed=8, damaged=(), run_id=own.lineage, **flags):
        run = dataclasses.replace(own, progress=TrainState(iteration=committed), lineage=run_id)
        return [int(path.name[5:]) for path in Retention(CheckpointConfig(**flags), damaged).expired(root, run)]

    assert expired() == expired(save_retain_interval=100) == expired(keep_last_checkpoints=1, run_id="another") == []
    assert expired(keep_last_checkpoints=1) == [6, 4, 2]
    assert expired(committed=4, keep_last_checkpoints=1) == [2]
    assert expired(keep_last_checkpoints=2, damaged={(root / "iter_0000006").resolve()}) == [2]
    (root / "iter_0000001").mkdir()
    (root / "iter_0000001" / "common.pt").touch()
    (root / "iter_0000002" / "notes.txt").touch()
    (root / "iter_0000004").rename(tmp_path / "elsewhere")
    (root / "iter_0000004").symlink_to(tmp_path / "elsewhere")
    flip_a_bit(root / "iter_0000006" / "manifest.json")
    assert expired(keep_last_checkpoints=1) == []


def test_retention_reads_a_kept_manifest_once_and_again_before_it_goes(root, monkeypatch):
    reads = []
    own = read_manifest(root / "iter_0000006").run
    monkeypatch.setattr(
        "megalite.checkpoint.folder.read_manifest", lambda path: reads.append(path.name[-1]) or read_manifest(path)
    )
    keeper = Retention(CheckpointConfig(keep_last_checkpoints=3), ())
    assert [list(keeper.expired(root, own)) for _ in range(3)] == [[], [], []]
    assert reads == ["4", "2"]
    (root / "iter_0000002" / "notes.txt").touch()
    assert list(keeper.expired(root, dataclasses.replace(own, progress=TrainState(iteration=8)))) == []
    assert reads == ["4", "2", "6", "2"]


def test_a_job_that_was_taken_over_can_neither_commit_nor_remove(root):
    older = WriterLease.acquire(root)
    older.temporary_folder(2).mkdir()
    WriterLease.acquire(root)
    with pytest.raises(FileNotFoundError):
        older.commit(2)
    with pytest.raises(FileNotFoundError):
        older.remove(root / "iter_0000006")
    assert (kept(root), (root / TRACKER).read_text()) == (["2", "4", "6"], "6")

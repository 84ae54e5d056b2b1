"""The index cache never changes the result."""

import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megalite.data import index_cache
from megalite.data.index_cache import CacheEntry, IndexCache
from tests.support.data import VOCAB, forbid_building, listed, random_corpus, snapshot, splits_of, write_dataset


def train_samples(folder, wanted=90, weight="2", **options):
    blend = ("1", str(folder / "a"), weight, str(folder / "b"))
    return listed(splits_of((wanted, 0, 0), data_path=blend, **options)[0])


@pytest.fixture
def data(tmp_path):
    random_corpus(tmp_path / "data/a", 20)
    random_corpus(tmp_path / "data/b", 25, seed=1)
    return tmp_path / "data"


def test_indices_are_built_once_even_if_the_data_moves(data, tmp_path, monkeypatch):
    expected = train_samples(data)
    shutil.move(data, tmp_path / "moved")
    forbid_building(monkeypatch)
    assert train_samples(tmp_path / "moved") == expected


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"seq_length": 6}, {"wanted": 500}, {"weight": "3"}, {"split": "1,1"}], ids=str
)
def test_a_changed_setting_meets_no_stale_entry(data, tmp_path, change):
    before = train_samples(data)
    assert train_samples(data, **change) == train_samples(data, data_cache_path=str(tmp_path / "new"), **change)
    assert train_samples(data, **change) != before


def test_new_data_at_the_old_path_meets_no_stale_entry(data, tmp_path):
    for lengths in ([3, 20, 9], [20, 3, 9]):  # the files keep their sizes
        write_dataset(data / "a", [range(length) for length in lengths], VOCAB)
        assert train_samples(data) == train_samples(data, data_cache_path=str(tmp_path / str(lengths)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-9],
        lambda data, other: data[:130] + bytes([data[130] ^ 1]) + data[131:],
        lambda data, other: other,
    ],
    ids=["empty", "truncated", "altered", "swapped"],
)
def test_a_damaged_entry_is_rebuilt(data, damage):
    expected, entries = train_samples(data), snapshot(data / "megalite-cache")
    names = list(entries)
    for name, other in zip(names, [*names[1:], names[0]], strict=True):
        (data / "megalite-cache" / name).write_bytes(damage(entries[name], entries[other]))
    assert train_samples(data) == expected
    assert snapshot(data / "megalite-cache") == entries


def test_an_unwritable_folder_gives_way_to_the_user_cache_and_then_to_memory(data, tmp_path, user_cache, monkeypatch):
    expected = train_samples(data, data_cache_path=str(tmp_path / "chosen"))
    (data / "megalite-cache").touch()  # a file in the folder's place stops root too, which permissions do not
    lines = []
    assert train_samples(data, report=lines.append) == expected
    assert snapshot(user_cache / "megalite/indices") == snapshot(tmp_path / "chosen")
    assert sum("cannot store" in line for line in lines) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "megalite-cache"))
    assert train_samples(data, report=lines.append) == expected
    assert "in memory" in lines[-1]


def test_builders_that_race_agree_and_leave_one_file(tmp_path):
    together = threading.Barrier(4, timeout=60)

    def build():
        together.wait()
        return [np.arange(500_001, dtype=np.int16), np.arange(6).reshape(3, 2)]

    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: IndexCache(str(tmp_path), pytest.fail).get(CacheEntry("x", None), build), range(4))
        )
    for first, second in results:
        np.testing.assert_array_equal(first, np.arange(500_001, dtype=np.int16))
        assert second.tolist() == [[0, 1], [2, 3], [4, 5]]
        assert not first.flags.writeable  # mapped from the file
    assert len(snapshot(tmp_path)) == 1


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_slower_builder_leaves_the_file_that_another_has_mapped(tmp_path, monkeypatch, hard_links):
    """The other finishes at the worst moment, just as this one begins to write."""
    write, inodes = index_cache._write_entry, []

    def after_the_other(path, *arguments):
        write(path, *arguments)
        inodes.append(path.stat().st_ino)
        write(path, *arguments)

    def unsupported(*_):
        raise PermissionError

    monkeypatch.setattr(index_cache, "_write_entry", after_the_other)
    if not hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    (array,) = IndexCache(str(tmp_path), pytest.fail).get(CacheEntry("x", None), lambda: [np.arange(3)])
    assert array.tolist() == [0, 1, 2] and [path.stat().st_ino for path in tmp_path.iterdir()] == inodes


def test_the_cache_has_the_names_and_bytes_of_format_1(tmp_path, monkeypatch):
    """The hash is of the files that the first release writes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(index_cache, "IO_BYTES", 256)
    write_dataset("a", [range(n % 7) for n in range(20)], VOCAB)
    write_dataset("b", [range(n % 11) for n in range(25)], VOCAB)
    splits_of((90, 5, 0), data_path=("1", "a", "2", "b"), split="3,1")
    files = sorted(snapshot(tmp_path / "megalite-cache").items())
    assert hashlib.sha256(repr(files).encode()).hexdigest()[:16] == "d234bd0d3ecb5a4a"

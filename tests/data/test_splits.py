"""Every planned sample exists and is sound, or start-up says why not."""

import re
import resource

import numpy as np
import pytest

from megalite.config.data import DataConfig
from megalite.data import checks, splits
from megalite.errors import UserError
from tests.support.data import VOCAB, listed, random_corpus, splits_of, write_dataset


def test_a_sample_depends_only_on_its_index(tmp_path):
    blend = ("1", random_corpus(tmp_path / "a", 30), "2", random_corpus(tmp_path / "b", 30, seed=1))
    train, _, _ = splits_of((100, 0, 0), data_path=blend)
    expected = listed(train)
    for index in [*reversed(range(100)), *range(100)]:
        sample = train[index]
        assert (sample.dtype, sample.shape, sample.tolist()) == (np.int64, (8,), expected[index])
        sample[:] = -1


def test_an_empty_split_is_refused_only_if_it_is_wanted(tmp_path):
    write_dataset(tmp_path / "a", [[1, 2, 3]] * 5, VOCAB)
    flags = {"data_path": (str(tmp_path / "a"),), "split": "9999,1,0"}
    with pytest.raises(UserError, match=r"--split 9999,1,0 leaves no validation tokens in .*/a \(0 of its 5 doc"):
        splits_of((10, 2, 2), **flags)
    train, valid, test = splits_of((10, 0, 2), **flags)
    assert len(train) >= 10 and valid is None and test is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data_path": ("a",), "split": "0,1,1"}, "no training data: the first share"),
        ({"valid_data_path": ("a",)}, "no training data: give --train-data-path"),
        ({"train_data_path": ("a", "a")}, "needs 1,000 training samples.*put a weight before each prefix"),
        ({"train_data_path": ("a", "short")}, "short has less than one training sample"),
        ({"train_data_path": ("1", "a", "1", "empty")}, "empty holds no tokens"),
        ({"data_path": ("absent",)}, "cannot find absent.bin and absent.idx"),
    ],
)
def test_too_little_data_is_refused(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    random_corpus("a", 30)
    write_dataset("short", [[1, 2]], VOCAB)
    write_dataset("empty", [], VOCAB)
    with pytest.raises(UserError, match=message):
        splits_of((1000, 0, 0), **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "no data"),
        ({"data_path": ("a",), "mock_data": True}, "--data-path and --mock-data exclude"),
        ({"data_path": ("a",), "valid_data_path": ("b",)}, "--data-path and --valid-data-path exclude"),
        ({"train_data_path": ("a",), "split": "1"}, "--split divides only --data-path"),
        ({"data_path": ("1", "a", "b")}, "a weight before every prefix"),
        ({"data_path": ("1", "a", "b", "c")}, "a weight before every prefix"),
        *(({"data_path": ("1", "a", weight, "b")}, "above 0") for weight in ("0", "-1", "nan", "inf")),
        *(({"data_path": ("a",), "split": text}, "three numbers") for text in ("", "0,0", "1,1,1,1", "1.2.3")),
    ],
)
def test_each_broken_rule_between_flags_is_one_problem(flags, message):
    (problem,) = DataConfig(seq_length=4, **flags).problems()
    assert message in problem


@pytest.mark.parametrize("wanted", [1, 999, 1000, 3001])
def test_a_lopsided_blend_has_every_sample_and_its_splits_are_disjoint(tmp_path, wanted):
    for name, first in (("a", 0), ("b", 500)):
        write_dataset(tmp_path / name, np.arange(first, first + 90).reshape(10, 9), VOCAB)
    blend = ("0.001", str(tmp_path / "a"), "0.999", str(tmp_path / "b"))
    samples = [np.array(listed(split)) for split in splits_of((wanted,) * 3, data_path=blend, split="8,1,1")]
    for split, documents in zip(samples, (range(8), [8], [9]), strict=True):
        assert len(split) >= wanted and split.shape[1] == 8
        assert set((split % 500 // 9).flat) <= set(documents)
        assert abs((split[:, 0] < 500).sum() - 0.001 * len(split)) <= 1


def test_a_short_blend_of_many_corpora_has_every_sample_under_a_low_file_limit(tmp_path):
    write_dataset(tmp_path / "a", [[1] * 4, [2] * 4], VOCAB)  # an epoch is about one sample
    words = ["10000", str(tmp_path / "a")]
    for number in range(60):
        write_dataset(tmp_path / str(number), [[3] * 8], VOCAB)
        words += ["1", str(tmp_path / str(number))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        train, _, _ = splits_of((10, 0, 0), train_data_path=tuple(words))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.shape(listed(train)) == (70, 8)


@pytest.mark.parametrize(("token", "width"), [(VOCAB, VOCAB), (-1, 100_000), (70_000, 100_000)])
def test_an_invalid_id_is_named_before_training(tmp_path, token, width):
    write_dataset(tmp_path / "a", [[1] * 9, [], [token, 2], [3] * 9], width)
    with pytest.raises(UserError, match=re.escape(f"{tmp_path}/a.bin, document 2: token id {token} is outside")):
        splits_of((1, 0, 0), train_data_path=(str(tmp_path / "a"),))


def test_an_invalid_id_that_the_scan_steps_over_is_named_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "SCAN_BYTES", 32)
    monkeypatch.setattr(checks, "SCAN_BLOCK_BYTES", 16)
    documents, flags = [[1] * 5 for _ in range(20)], {"train_data_path": (str(tmp_path / "a"),)}
    documents[9][2] = VOCAB
    write_dataset(tmp_path / "a", documents, VOCAB)
    train, _, _ = splits_of((30, 0, 0), **flags)
    with pytest.raises(UserError, match=f"a.bin, document 9: token id {VOCAB}"):
        listed(train)
    documents[19][4] = VOCAB
    write_dataset(tmp_path / "a", documents, VOCAB)
    with pytest.raises(UserError, match="document 19"):
        splits_of((30, 0, 0), **flags)


def test_a_passed_scan_is_not_repeated_for_the_same_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "SCAN_BLOCK_BYTES", 16)
    flags = {"train_data_path": (random_corpus(tmp_path / "a", 30),)}
    splits_of((1, 0, 0), **flags)
    with pytest.raises(UserError, match="outside the model's vocabulary of 500"):
        splits_of((1, 0, 0), vocab_size=500, **flags)
    monkeypatch.setattr(checks, "first_invalid_token", lambda *_: pytest.fail("scanned again"))
    splits_of((1, 0, 0), **flags)

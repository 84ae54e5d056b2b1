"""The order of samples, of one corpus and of a blend, is Megatron's."""

from unittest import mock

import numpy as np
import pytest
from megatron.core.datasets.helpers import build_blending_indices

from megalite.config.data import DataConfig
from megalite.data import blending, gpt_dataset
from megalite.data.gpt_dataset import build_gpt_indices, epoch_groups
from megalite.data.index_cache import BuildProgress
from tests.support import megatron_oracle as oracle
from tests.support.data import VOCAB, listed, random_corpus, splits_of


def both(sizes, seed=1234, seq_length=7, **flags):
    tokenizer = oracle.tokenizer("null", vocab_size=VOCAB - 1)
    theirs = oracle.splits(DataConfig(seq_length=seq_length, **flags), tokenizer, seed, sizes)
    return zip(splits_of(sizes, seed=seed, seq_length=seq_length, **flags), theirs, strict=True)


def assert_same_samples(pairs):
    for ours, theirs in pairs:
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert listed(ours) == [oracle.tokens(theirs[index]) for index in range(len(theirs))]


def assert_same_indices(ours, theirs):
    for name, index in ours.indices._asdict().items():
        np.testing.assert_array_equal(index, getattr(theirs, name), name)


@pytest.mark.parametrize(("epochs", "groups"), [(0.4, (1,)), (2.3, (2, 1)), (2.9, (3,))])
def test_one_corpus_in_each_case_of_epochs(tmp_path, monkeypatch, epochs, groups):
    monkeypatch.setattr(gpt_dataset, "CHUNK", 13)
    prefix = random_corpus(tmp_path / "a", 101)
    (first_try, _, _) = splits_of((1, 0, 0), data_path=(prefix,), split="80,13,7")
    tokens = int(first_try.corpus.lengths[:81].sum())
    sizes = (int(epochs * tokens / 7), 71, 3)
    assert epoch_groups(tokens, 7, sizes[0]) == groups
    pairs = list(both(sizes, data_path=(prefix,), split="80,13,7"))
    assert_same_samples(pairs)
    for ours, theirs in pairs:
        assert_same_indices(ours, theirs)


@pytest.mark.parametrize("seq_length", [2, 5, 31])
def test_every_run_length_over_three_epochs(tmp_path, seq_length):
    prefix = random_corpus(tmp_path / "a", 12, longest=2 * seq_length + 2)
    for wanted in range(1, 36):
        ours, theirs = next(both((wanted, 0, 0), wanted, seq_length, data_path=(prefix,), split="1"))
        assert_same_indices(ours, theirs)


@pytest.mark.parametrize("split", [None, "'949/50/1'", "1,0,0", "3,0,1", "0.5,0.25,0.25"])
def test_splits_are_cut_where_megatron_cuts_them(tmp_path, split):
    prefix = random_corpus(tmp_path / "a", 4002, longest=6)
    seen = []
    for ours, theirs in both((20, 5, 5), data_path=(prefix,), split=split):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_same_indices(ours, theirs)
            seen += np.unique(ours.indices.document_index).tolist()
    assert seen == list(range(4002))


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ({"data_path": "0.3 A 0.45 B 0.1 C", "split": "7,2,1"}, (701, 53, 11)),
        ({"data_path": "0.001 A 0.999 B", "split": "7,2,1"}, (1103, 9, 2)),
        ({"data_path": "1 A 1 B 1e0 A", "split": "9,1"}, (400, 31, 7)),
        ({"data_path": "2 A", "split": "1"}, (136, 1, 1)),
        ({"data_path": "A B C", "split": "7,2,1"}, (333, 41, 13)),
        ({"train_data_path": "3 A 7 B", "valid_data_path": "5 C", "test_data_path": "B C"}, (503, 301, 99)),
        ({"train_data_path": "A", "test_data_path": "B"}, (211, 5, 5)),
    ],
)
def test_blends_and_per_split_paths(tmp_path, process_group, flags, sizes):
    paths = {name: random_corpus(tmp_path / name, n, seed=n) for name, n in {"A": 53, "B": 131, "C": 67}.items()}
    words = {name: tuple(paths.get(word, word) for word in text.split()) for name, text in flags.items()}
    assert_same_samples(both(sizes, **words | {"split": flags.get("split")}))


def test_mock_data():
    for ours, theirs in both((50, 20, 10), seq_length=1531, mock_data=True):
        assert_same_indices(ours, theirs)
        assert [ours[i].tolist() for i in range(50)] == [oracle.tokens(theirs[i]) for i in range(50)]


def interleave(weights, size):
    return blending.build_blend_indices(weights, size, on_progress=lambda fraction: None)


WEIGHTS = {
    "one": [1],
    "ties": [1] * 7,
    "round": [0.3, 0.5, 0.2],
    "one tiny": [1, 2.3, 1e-4],
    "many and uneven": 10 ** np.random.default_rng(0).uniform(0, 5, 300),
}


@pytest.mark.parametrize("size", [1, 2, 1024, 50_021])
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_interleaving(weights, size):
    weights = np.array(weights) / np.sum(weights)
    corpora, items = np.zeros(size, np.int16), np.zeros(size, np.int64)
    build_blending_indices(corpora, items, weights, len(weights), size, False)
    np.testing.assert_equal(interleave(weights, size), (corpora, items, np.bincount(corpora, minlength=len(weights))))


def test_interleaving_does_not_rest_on_its_guesses(monkeypatch):
    weights = np.array([0.61, 0.29, 0.1])
    expected = interleave(weights, 5000)
    monkeypatch.setattr(blending, "_guess_counts", lambda weights, positions: np.outer(positions, [0.0, 0.0, 2.0]))
    np.testing.assert_equal(interleave(weights, 5000), expected)


def test_positions_in_a_stream_of_a_trillion_tokens():
    lengths = np.random.default_rng(0).integers(2**30, 2**31, 700).astype(np.int32)
    seq_length = 2**27 + 1
    order = build_gpt_indices(lengths, range(700), (2,), seq_length, seed=1, progress=BuildProgress())
    starts = [0]
    for document in order.document_index:
        starts.append(starts[-1] + int(lengths[document]))
    positions = [starts[place] + offset for place, offset in order.sample_index.tolist()]
    assert positions == list(range(0, starts[-1], seq_length))
    assert positions[-1] > 10**12


@pytest.mark.usefixtures("process_group")
def test_the_mid_level_surplus_is_megatrons(tmp_path):
    blend = ("1", random_corpus(tmp_path / "a", 20), "2", random_corpus(tmp_path / "b", 20, seed=1))
    pairs = list(both((60, 0, 0), train_data_path=blend, mid_level_dataset_surplus=2.0))
    assert_same_samples(pairs)
    assert listed(pairs[0][0]) != listed(splits_of((60, 0, 0), train_data_path=blend)[0])


@pytest.mark.parametrize(("block", "tail"), [(1, 1), (8, 8), (64, 100), (1024, 1024)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_shuffle_in_blocks_is_numpys(monkeypatch, block, tail, dtype):
    monkeypatch.setattr(gpt_dataset, "SHUFFLE_BLOCK", block)
    monkeypatch.setattr(gpt_dataset, "SHUFFLE_TAIL", tail)
    ours, theirs = np.random.RandomState(3), np.random.RandomState(3)
    fractions = []
    for size in (0, 1, 2, tail + 1, 40 * block + 3):  # one stream, so its state after each must be right too
        values = np.arange(size, dtype=dtype) % 1001
        expected = values.copy()
        gpt_dataset.shuffle(values, ours, fractions.append)
        theirs.shuffle(expected)
        np.testing.assert_array_equal(values, expected)
    assert len(fractions) >= 40 and fractions[-1] > 0.9


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_the_shuffle_draws_as_numpy_does_on_both_sides_of_2_to_the_32(monkeypatch):
    size = 2**32 + gpt_dataset.SHUFFLE_BLOCK // 2
    theirs = []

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

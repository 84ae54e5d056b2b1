"""Writing small corpora, reading their samples, and running commands on them."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from megalite.commands import main
from megalite.config.data import DataConfig, TokenizerConfig
from megalite.data import blending, builder
from megalite.data.indexed_dataset import IndexedDataset, open_writers, token_type
from megalite.data.plan import new_plan
from megalite.data.splits import Corpora
from megalite.data.tokenizer import build_tokenizer

ROOT = Path(__file__).resolve().parents[2]
VOCAB = 1000
NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", VOCAB - 1]


def write_dataset(prefix, documents, vocab_size):
    """Write each document as one sequence, without waiting for the disk."""
    with mock.patch("os.fsync"), open_writers([prefix], token_type(vocab_size)) as (writer,):
        for document in documents:
            writer.add(document, [len(document)], [1])


def random_corpus(prefix, documents, seed=0, longest=40):
    """About one document in eight is empty, and so are the first and the last."""
    random = np.random.default_rng(seed)
    lengths = random.integers(1, longest, documents) * (random.random(documents) > 0.125)
    lengths[[0, -1]] = 0
    write_dataset(prefix, (random.integers(0, VOCAB, length) for length in lengths), VOCAB)
    return str(prefix)


def build_splits(config, tokenizer, *, seed, sizes, vocab_size, report):
    """Each split has at least `sizes` samples, or is None because its size is 0 or the flags give it no data."""
    corpora = Corpora(config, tokenizer, sizes, vocab_size, report)
    dataset_builder = builder.DatasetBuilder(vocab_size, corpora.cache)
    datasets = [None, None, None]
    for index, split in corpora.splits.items():
        plan = new_plan(split, seed, cycle=None)
        datasets[index] = dataset_builder.build(plan, plan.phases[0], split.by_fingerprint())
    return tuple(datasets)


def forbid_building(monkeypatch):
    for module, name in ((builder, "build_gpt_indices"), (blending, "build_blend_indices")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("an index was built"))


def splits_of(sizes, *, seed=1234, vocab_size=VOCAB, report=lambda line: None, seq_length=7, **flags):
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCAB - 1))
    config = DataConfig(seq_length=seq_length, **flags)
    return build_splits(config, tokenizer, seed=seed, sizes=sizes, vocab_size=vocab_size, report=report)


def listed(samples):
    return [samples[index].tolist() for index in range(len(samples))]


def stored(prefix):
    return listed(IndexedDataset(prefix))


def file_bytes(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def snapshot(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def run(*words):
    main([str(word) for word in words])


def failure(capsys, *words):
    """Return the message of a command that must fail."""
    with pytest.raises(SystemExit) as stop:
        run(*words)
    assert stop.value.code == 1
    return capsys.readouterr().err

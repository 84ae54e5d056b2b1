import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.data import write_dataset
from tests.support.jobs import GPT2, LLAMA, Job
from tests.support.reading import counting_corpus

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Skewed ids below 96, in documents of 0 to 13 tokens that 96 ends."""
    generator = np.random.default_rng(0)
    frequencies = 1 / np.arange(2, 98)
    ids, frequencies = generator.permutation(96), frequencies / frequencies.sum()
    documents = [[*generator.choice(ids, generator.integers(14), p=frequencies), 96] for _ in range(400)]
    prefix = str(tmp_path_factory.mktemp("corpus") / "corpus")
    write_dataset(prefix, documents, 97)
    return prefix


@pytest.fixture
def two_corpora(tmp_path, monkeypatch):
    """The prefixes a and b, in the working folder."""
    monkeypatch.chdir(tmp_path)
    counting_corpus("a", 0)
    counting_corpus("b", 500)


@pytest.fixture(scope="session")
def gpt2(corpus):
    return Job(f"{GPT2} --data-path {corpus}")


@pytest.fixture(scope="session")
def llama(corpus):
    return Job(f"{LLAMA} --data-path {corpus}")


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def megatron_runs(tmp_path_factory):
    """Runs of Megatron-LM 0.16.1, read-only. Each has its flags, its whole log and its checkpoint of iteration 4."""
    root = tmp_path_factory.mktemp("megatron")
    with tarfile.open(Path(__file__).parent / "checkpoint" / "megatron_runs.tar.xz") as archive:
        archive.extractall(root, filter="data")
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    yield root
    for path in paths:
        path.chmod(0o755)

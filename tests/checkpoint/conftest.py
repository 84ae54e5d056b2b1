import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def megatron_runs(tmp_path_factory):
    """Runs of Megatron-LM 0.16.1, read-only. Each has its flags, its whole log and its checkpoint of iteration 4."""
    root = tmp_path_factory.mktemp("megatron")
    with tarfile.open(Path(__file__).with_name("megatron_runs.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    yield root
    for path in paths:
        path.chmod(0o755)


@pytest.fixture(scope="session")
def six_steps(gpt2):
    return gpt2.plus("--train-iters 6 --eval-iters 0 --num-layers 1 --global-batch-size 4 --save-interval 2", dp=2)


@pytest.fixture(scope="session")
def uninterrupted(six_steps, tmp_path_factory):
    """Checkpoints of iterations 2, 4 and 6."""
    root = tmp_path_factory.mktemp("uninterrupted")
    six_steps.plus(f"--save {root}").train()
    return root


@pytest.fixture
def root(uninterrupted, tmp_path):
    """A copy of those checkpoints that a test may change."""
    return shutil.copytree(uninterrupted, tmp_path / "checkpoints")

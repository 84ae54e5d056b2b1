import shutil

import pytest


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

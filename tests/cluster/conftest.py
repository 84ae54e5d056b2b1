import pytest

from tests.support.jobs import SHARDED


@pytest.fixture(scope="session")
def job(gpt2):
    """Two ranks, with dropout."""
    return gpt2.plus(f"{SHARDED} --train-iters 6 --eval-interval 3 --eval-iters 1", dp=2, strict=False)


@pytest.fixture(scope="session")
def uninterrupted(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    job.plus(f"--save {folder}").train()
    return folder

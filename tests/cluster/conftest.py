import pytest

from tests.support.jobs import SHARDED


@pytest.fixture(scope="session")
def job(gpt2):
    """Two ranks with dropout and a sharded optimizer. The model does not matter here, so it is as small as can be."""
    flags = f"{SHARDED} --num-layers 1 --global-batch-size 4 --train-iters 6 --eval-interval 3 --eval-iters 1"
    return gpt2.plus(flags, dp=2, strict=False)


@pytest.fixture(scope="session")
def uninterrupted(job, tmp_path_factory):
    """The folder with the checkpoint and the log of the job, run to its end."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    log = job.plus(f"--save {folder}").train()
    (folder / "log").write_text(log)
    return folder

import pytest
import torch

from tests.null_gpu import Machine


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """All ranks, those on the CPU too, come from one server, which must start with the null GPU's driver in it."""
    if not torch.backends.cuda.is_built():
        pytest.exit("these tests need torch's CUDA build: run `make test-gpu-path`")
    Machine().call(int)


def aligned(job):
    """Sizes that the fused kernels take, and few passes: each operator runs twice."""
    return job.plus("""--num-layers 2 --hidden-size 24 --ffn-hidden-size 40 --kv-channels 8 --seq-length 12
        --max-position-embeddings 12 --global-batch-size 4 --train-iters 2 --eval-iters 1""")


@pytest.fixture(scope="session")
def small_gpt2(gpt2):
    return aligned(gpt2)


@pytest.fixture(scope="session")
def small_llama(llama):
    return aligned(llama)

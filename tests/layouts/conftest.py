import pytest

from examples import demo


@pytest.fixture(scope="session")
def gpt2(gpt2):
    """One validation batch is enough to compare layouts. A test of how batches are weighted asks for two."""
    return gpt2.plus("--eval-iters 1")


@pytest.fixture(scope="session")
def llama(llama):
    return llama.plus("--eval-iters 1")


@pytest.fixture(scope="session")
def real_text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    demo.prepare_data(folder)
    return folder

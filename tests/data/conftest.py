import pytest
import sentencepiece

from tests.support.text import TEXTS


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("user-cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def train_sentencepiece(tmp_path_factory):
    def train(**ids):
        prefix = tmp_path_factory.mktemp("sentencepiece") / "tiny"
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_prefix=prefix, model_type="bpe", vocab_size=60, minloglevel=2, **ids
        )
        return f"{prefix}.model"

    return train

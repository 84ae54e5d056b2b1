"""A tokenizer's files can be stored elsewhere, as in a checkpoint, and give the same tokenizer there."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest

from megalite.config.data import TokenizerConfig
from megalite.data.tokenizer import build_tokenizer, with_files_in
from megalite.errors import UserError
from tests.support.text import TEXTS, byte_level_bpe, byte_ranks, huggingface_folder

OWN_TOKENIZER = """
from transformers import PreTrainedTokenizer

from .letters import read_letters


class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "own.letters"}

    def __init__(self, vocab_file, **options):
        self.letters = read_letters(vocab_file)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.letters)

    def get_vocab(self):
        return {letter: index for index, letter in enumerate(self.letters)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return max(self.letters.find(token), 0)
"""


def huggingface(model, **flags):
    return TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(model), **flags)


def behaviour(tokenizer):
    return tokenizer.identity, tokenizer.stop_ids, tokenizer.pad_id, [tokenizer.encode(text) for text in TEXTS]


def assert_stored(config, source, target):
    """Return the names of the files."""
    tokenizer = build_tokenizer(config)
    expected = behaviour(tokenizer)
    files = tokenizer.read_files()
    shutil.rmtree(source)
    target.mkdir()
    for name, content in files.items():
        (target / name).write_bytes(content)
    stored = build_tokenizer(with_files_in(config, target))
    assert behaviour(stored) == expected
    assert stored.read_files() == files
    return set(files)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def test_the_files_that_flags_name_are_stored(tmp_path, source, train_sentencepiece):
    model = shutil.copy(train_sentencepiece(), source)
    assert_stored(TokenizerConfig(tokenizer_type="Llama2Tokenizer", tokenizer_model=model), source, tmp_path / "a")

    source.mkdir()
    vocab, merges = byte_level_bpe("<|endoftext|>").model.save(str(source), "gpt2")
    assert_stored(TokenizerConfig(vocab_file=vocab, merge_file=merges), source, tmp_path / "b")

    source.mkdir()
    config = TokenizerConfig(tokenizer_type="TikTokenizer", tokenizer_model=byte_ranks(source), vocab_size=1256)
    assert_stored(config, source, tmp_path / "c")

    null = TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=9)
    assert (build_tokenizer(null).read_files(), with_files_in(null, tmp_path)) == ({}, null)


def test_a_name_on_the_hub_is_stored_with_its_settings_and_without_weights(tmp_path, source, monkeypatch):
    huggingface_folder(source, eos_token="</s>", pad_token="<pad>")
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    for name in ("chat_template.jinja", "model.safetensors", "modeling.py"):
        (source / name).write_text("content")
    download = mock.Mock(return_value=str(source))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    names = assert_stored(huggingface("owner/model"), source, tmp_path / "target")
    download.assert_called_once()
    assert names == {"tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"}


def test_a_named_file_is_stored_in_place_of_the_tokenizer_json_beside_it(tmp_path, source):
    huggingface_folder(source, eos_token="</s>")
    byte_level_bpe("<s>", "</s>").save(str(source / "mine.json"))
    assert_stored(huggingface(source / "mine.json"), source, tmp_path / "target")


def test_trusted_code_is_stored_with_the_files_that_it_reads(tmp_path, source, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (source / "own.py").write_text(OWN_TOKENIZER)
    (source / "letters.py").write_text(
        "def read_letters(path):\n    with open(path) as file:\n        return file.read()"
    )
    (source / "own.letters").write_text("?$ethaio ")
    (source / "model.py").write_text("from transformers import PretrainedConfig\n\nclass Own(PretrainedConfig): ...")
    (source / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "model.Own"}}')
    settings = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "eos_token": "$"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    names = assert_stored(huggingface(source, trust_remote_code=True), source, tmp_path / "target")
    assert names >= {"own.py", "letters.py", "own.letters", "tokenizer_config.json"}
    with pytest.raises(UserError, match="custom code"):
        build_tokenizer(huggingface(tmp_path / "target"))


@pytest.mark.parametrize("name", ["base/tokenizer", "runs/base/tokenizer", "tokenizer.model"])
def test_a_missing_relative_path_is_called_one(tmp_path, monkeypatch, name):
    def offline(name, allow_patterns):
        raise OSError("offline")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(UserError, match=f"^--tokenizer-model {name}: no such file or folder in {tmp_path}") as error:
        build_tokenizer(huggingface(name))
    assert ("Hub" in str(error.value)) == (name == "base/tokenizer")


def test_a_cached_tokenizer_json_serves_when_the_hub_cannot_be_reached(source, monkeypatch):
    cached = huggingface_folder(source, eos_token="</s>") / "tokenizer.json"
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=OSError("offline")))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: str(cached))
    assert behaviour(build_tokenizer(huggingface("owner/model"))) == behaviour(build_tokenizer(huggingface(source)))


@pytest.mark.parametrize(
    ("generation", "model", "expected"),
    [
        (None, None, (0,)),
        (None, [2, 0], (0, 2)),
        (2, None, (0, 2)),
        ([70, 9999], 1, (0, 70, 1)),
        (0, 70, (0,)),  # an ordinary token, which transformers does not stop at either
    ],
)
def test_stop_ids_are_the_end_token_and_those_of_both_configs(source, generation, model, expected):
    huggingface_folder(source, eos_token="</s>")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    (source / "config.json").write_text(json.dumps({"eos_token_id": model}))
    assert build_tokenizer(huggingface(source)).stop_ids == expected

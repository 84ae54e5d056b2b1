"""Each type of tokenizer gives Megatron's ids, or a message."""

import json
import shutil
import sys

import pytest
import tokenizers

from megalite.config.data import SENTENCEPIECE_TYPES
from megalite.errors import UserError
from tests.support import megatron_oracle as oracle
from tests.support.data import NULL, failure, run, stored
from tests.support.text import TEXTS, assert_same_ids, byte_level_bpe, byte_ranks, huggingface_folder, load


@pytest.mark.parametrize("kind", SENTENCEPIECE_TYPES)
def test_sentencepiece_gives_megatrons_ids(train_sentencepiece, kind):
    model = train_sentencepiece()
    tokenizer = load(kind, model)
    assert_same_ids(tokenizer, oracle.tokenizer("sentencepiece", model))
    assert tokenizer.pad is None
    assert tokenizer.decode([*tokenizer.encode(TEXTS[0]), tokenizer.eod, tokenizer.vocab_size + 3]) == TEXTS[0]
    assert tokenizer.decode([]) == ""


@pytest.mark.parametrize("with_specials", [True, False])
@pytest.mark.parametrize("through_transformers", [True, False])
def test_huggingface_gives_megatrons_ids(tmp_path, with_specials, through_transformers):
    folder = huggingface_folder(tmp_path, eos_token="</s>", pad_token="<new pad>")
    flags = {"tokenizer_hf_no_include_special_tokens": not with_specials}
    tokenizer = load("HuggingFaceTokenizer", folder, tokenizer_hf_no_use_fast=through_transformers, **flags)
    megatron = oracle.tokenizer("huggingface", folder, include_special_tokens=with_specials)
    assert_same_ids(tokenizer, megatron)
    assert (tokenizer.pad, tokenizer.vocab_size) == (megatron.pad, 282)
    assert tokenizer.encode(TEXTS[0]).count(1) == with_specials
    assert tokenizer.decode(tokenizer.encode(TEXTS[2])) == TEXTS[2]


def test_gpt2_bpe_gives_megatrons_ids(tmp_path):
    vocab_file, merge_file = byte_level_bpe("<|endoftext|>").model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    tokenizer = load("GPT2BPETokenizer", vocab_file=vocab_file, merge_file=merge_file)
    assert_same_ids(
        tokenizer, oracle.tokenizer("huggingface", tmp_path)
    )  # the class behind Megatron's GPT2BPETokenizer
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_null_tokenizer():
    tokenizer, megatron = load("NullTokenizer", vocab_size=50), oracle.tokenizer("null", vocab_size=50)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.encode("3 50")) == (
        megatron.vocab_size,
        megatron.eod,
        megatron.tokenize("3 50"),
    )
    for eod, size in [(0, 50), (49, 50), (60, 61)]:
        other = load("NullTokenizer", vocab_size=50, null_tokenizer_eod_id=eod)
        assert (other.vocab_size, other.eod) == (size, eod)
        assert other.identity != tokenizer.identity


def test_padding_counts_only_if_it_has_an_id_of_its_own(tmp_path, train_sentencepiece):
    shared = load("HuggingFaceTokenizer", huggingface_folder(tmp_path, eos_token="</s>", pad_token="</s>"))
    assert (shared.eod, shared.pad) == (0, None)
    assert load("HuggingFaceTokenizer", huggingface_folder(tmp_path, eos_token="</s>", pad_token="<pad>")).pad == 2
    assert load("Llama2Tokenizer", train_sentencepiece(pad_id=0, unk_id=3)).pad == 0


def test_a_lone_tokenizer_json_needs_no_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    byte_level_bpe("<s>", "<|endoftext|>").save(str(tmp_path / "mine.json"))
    assert load("HuggingFaceTokenizer", tmp_path / "mine.json").eod == 1
    with pytest.raises(UserError, match="needs transformers"):
        load("HuggingFaceTokenizer", tmp_path)


def test_a_missing_end_token_matters_only_when_it_is_needed(tmp_path, capsys, train_sentencepiece):
    model = train_sentencepiece(eos_id=-1)
    (tmp_path / "in.jsonl").write_text('{"text": "the fox"}')
    command = ["preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out"]
    command += ["--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", model]
    assert "has no end-of-document token" in failure(capsys, *command, "--append-eod")
    run(*command)
    assert stored(tmp_path / "out_text_document") == [load("Llama2Tokenizer", model).encode("the fox")]


def test_identity_follows_content_and_not_the_path(tmp_path, train_sentencepiece):
    model = train_sentencepiece()
    identity = load("Llama2Tokenizer", model).identity
    assert load("SentencePieceTokenizer", shutil.copy(model, tmp_path / "copy")).identity == identity
    shutil.copy(train_sentencepiece(pad_id=3), tmp_path / "copy")
    assert load("Llama2Tokenizer", tmp_path / "copy").identity != identity


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "GPT2BPETokenizer needs --vocab-file and --merge-file"),
        (["--vocab-file", "junk", "--merge-file", "junk"], "not a vocab.json and its merges.txt"),
        (["--vocab-file", "junk", "--merge-file", "absent"], "--merge-file absent: no such file"),
        (["--tokenizer-type", "BertWordPieceCase"], "not supported; choose from"),
        (["--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", "junk"], "junk is not a SentencePiece model"),
        (["--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", "absent"], "absent: no such file"),
        (["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "junk"], "not a Hugging Face tokenizer"),
        (["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "./absent"], "no such file or folder"),
        ([*NULL, "--tokenizer-hf-use-fast", "--tokenizer-hf-no-use-fast"], "contradicts"),
    ],
)
def test_bad_tokenizers_are_named(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_text('{"text": "1"}')
    assert message in failure(capsys, "preprocess", "--input", "junk", "--output-prefix", "out", *flags)


@pytest.mark.parametrize("template", ["<s> $A", "$A <s>"])
def test_a_marker_outside_the_vocabulary_is_refused(tmp_path, template):
    backend = byte_level_bpe("</s>", "<s>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 280)])
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="adds the id 280 to every text, but has only 280 ids"):
        load("HuggingFaceTokenizer", tmp_path)
    assert load("HuggingFaceTokenizer", tmp_path, tokenizer_hf_no_include_special_tokens=True).encode("") == []


def test_a_text_that_the_tokenizer_fails_on_is_named(tmp_path, capsys):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "absent")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n' + json.dumps({"text": " " * 1_100_000 + "a"}))
    command = ["preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out", "--workers", 1]
    for flags in (
        ["TikTokenizer", "--tokenizer-model", byte_ranks(tmp_path), "--vocab-size", 1256],
        ["HuggingFaceTokenizer", "--tokenizer-model", tmp_path],
    ):
        message = failure(capsys, *command, "--tokenizer-type", *flags)
        assert "in.jsonl, line 2: the tokenizer fails on this text of 1,100,001 characters" in message
        assert not list(tmp_path.glob("out*"))

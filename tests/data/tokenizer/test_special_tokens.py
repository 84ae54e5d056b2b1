"""Special tokens are not confused, and data is trained on with the tokenizer that made it."""

import base64
import json
from pathlib import Path

import pytest

from megalite.data.collator import Collator
from megalite.data.indexed_dataset import IndexedDataset, read_provenance
from megalite.errors import UserError
from tests.support import megatron_oracle as oracle
from tests.support.data import failure, run, stored, write_dataset
from tests.support.jobs import Job
from tests.support.reading import TINY
from tests.support.text import TEXTS, assert_same_ids, huggingface_folder, load

MODEL = [*TINY.split(), "--train-iters", "1", "--train-data-path", "out_text_document"]
TEXT = "the quick <extra> fox"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(f"{json.dumps({'text': TEXT})}\n" * 9)


def huggingface(folder, **settings):
    folder.mkdir()
    return ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", huggingface_folder(folder, **settings)]


def preprocess(*flags, name="out"):
    run("preprocess", "--input", "in.jsonl", "--output-prefix", name, "--workers", 1, *flags)


def test_markers_come_once_and_endings_keep_their_loss_when_pad_and_end_are_zero(tmp_path, capsys):
    flags = huggingface(tmp_path / "t", eos_token="</s>", pad_token="</s>")
    preprocess(*flags, "--append-eod")
    document, tokenizer = stored("out_text_document")[0], load("HuggingFaceTokenizer", tmp_path / "t")
    assert (document[0], document[-1]) == (1, 0)
    assert [document.count(token) for token in (1, tokenizer.vocab_size - 1, 0)] == [1, 1, 1]  # <s> <extra> </s>
    config = Job(f"{TINY} --mock-data --train-iters 1").config.with_flags(seq_length=len(document))
    batch = Collator(config, tokenizer)([[*document, 1]])
    assert batch["labels"][0, -2] == 0 and batch["loss_mask"].all()

    run("pretrain", *MODEL, *flags, "--seq-length", 8, "--save", "run")
    run("inspect", "out_text_document")
    assert "the ids [1] added by the tokenizer, and an end token appended" in capsys.readouterr().out
    run("inspect", "run", "--step", 1)
    assert "fox<end of document>the" in capsys.readouterr().out


def test_a_tokenizer_without_an_end_token_trains_unless_a_flag_looks_for_one(capsys, train_sentencepiece):
    flags = ["--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", train_sentencepiece(eos_id=-1)]
    preprocess(*flags)
    run("pretrain", *MODEL, *flags)
    for dry in ([], ["--dry-run"]):
        assert "has no end-of-document token" in failure(capsys, "pretrain", *MODEL, *flags, "--eod-mask-loss", *dry)


@pytest.mark.parametrize(
    "other", [{"eos_token": "<pad>", "mask_token": "<mask>"}, {"eos_token": "</s>", "pad_token": "<added>"}]
)
def test_another_tokenizer_is_refused_by_the_data_and_by_the_checkpoint(tmp_path, capsys, other):
    first = huggingface(tmp_path / "first", eos_token="</s>", mask_token="<mask>")
    second = huggingface(tmp_path / "second", **other)
    job = ["pretrain", *MODEL, "--padded-vocab-size", 300]
    preprocess(*first, "--append-eod")
    assert "out_text_document was made by another tokenizer" in failure(capsys, *job, *second)
    run(*job, *second, "--allow-tokenizer-mismatch", "--save", "run")
    assert "warning: out_text_document was made by another tokenizer" in capsys.readouterr().out
    assert "checkpoint was trained with another tokenizer" in failure(capsys, *job, *first, "--load", "run")

    preprocess(*second, name="second")
    assert "different tokenizers" in failure(capsys, "merge", "--input", ".", "--output-prefix", "first/both")
    write_dataset("out_text_document", [IndexedDataset("second_text_document")[0].copy()], 300)
    run(*job, *second, "--dry-run")  # the record is of what the files held before


def test_mixed_and_missing_markers_are_pointed_out(tmp_path, capsys):
    flags = huggingface(tmp_path / "t", eos_token="</s>")
    preprocess(*flags, "--append-eod")
    preprocess(*flags, "--tokenizer-hf-no-include-special-tokens", name="bare")
    run("pretrain", *MODEL, "bare_text_document", *flags, "--eod-mask-loss", "--dry-run")
    output = capsys.readouterr().out
    assert "bare_text_document has nothing added by the tokenizer, and no end token" in output
    assert "look for end tokens, and bare_text_document was given none" in output


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_tiktoken_gives_megatrons_ids(tmp_path, pattern):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" q", b"12", b"  ", b"aB", b"./", b"\n/", b"ox"]
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    (path := tmp_path / "vocabulary.json").write_text(json.dumps(entries))
    tokenizer = load("TikTokenizer", path, vocab_size=274, tiktoken_num_special_tokens=10, tiktoken_pattern=pattern)
    megatron = oracle.tokenizer("tiktoken", path, vocab_size=274, num_special_tokens=10, pattern=pattern)
    assert_same_ids(tokenizer, megatron)
    assert tokenizer.encode("aB .\n/<SPECIAL_9>") == megatron.tokenize("aB .\n/<SPECIAL_9>")
    assert tokenizer.pad == megatron.pad
    assert [tokenizer.decode([*tokenizer.encode(text), tokenizer.eod]) for text in TEXTS] == TEXTS
    with pytest.raises(UserError, match="give --vocab-size 1265"):
        load("TikTokenizer", path)
    with pytest.raises(UserError, match="not a TikTokenizer vocabulary"):
        load("TikTokenizer", tmp_path / "in.jsonl")


def test_a_tokenizer_record_of_version_1_is_read():
    record = read_provenance(IndexedDataset(str(Path(__file__).parents[1] / "sample_text_document")))
    assert (record.identity, record.end_id, record.added_ids, record.append_eod) == (
        "0123456789abcdef",
        65535,
        [],
        True,
    )

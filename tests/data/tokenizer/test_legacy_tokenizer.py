"""--legacy-tokenizer gives the ids of megatron/training/tokenizer, which megatron-core does not ship."""

import json
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

from megalite.errors import UserError
from tests.support.data import run, stored
from tests.support.jobs import logged
from tests.support.text import TEXTS, byte_level_bpe, byte_ranks, load


@pytest.fixture(scope="module")
def model(train_sentencepiece):
    """60 pieces, of which <s> is 1 and </s> is 2."""
    return train_sentencepiece()


@pytest.fixture
def preprocess(tmp_path, capsys):
    def ids_and_output(text, *flags):
        (tmp_path / "in.jsonl").write_text(json.dumps({"text": text}))
        run("preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out", "--append-eod", *flags)
        (ids,) = stored(tmp_path / "out_text_document")
        return ids, capsys.readouterr().out

    return ids_and_output


def test_sentencepiece_tokenizer_appends_special_tokens(model, train_sentencepiece):
    plain = SentencePieceProcessor(model_file=model).encode
    legacy = load("SentencePieceTokenizer", model, legacy_tokenizer=True)
    assert (legacy.vocab_size, legacy.stop_ids, legacy.pad) == (65, (62,), 64)
    ids = legacy.encode("the<MASK>fox</s><CLS><unk>")
    assert ids == [*plain("the"), 63, *plain("fox"), 2, 60, *plain("<unk>")]
    assert legacy.decode([*legacy.encode("the fox"), 62, 70]) == "the fox"
    assert legacy.identity != load("SentencePieceTokenizer", model).identity

    other = train_sentencepiece(bos_id=-1, eos_id=-1, pad_id=1, user_defined_symbols=["<SEP>"])
    legacy = load("SentencePieceTokenizer", other, legacy_tokenizer=True)
    assert (legacy.eod, legacy.pad, legacy.encode("<SEP><BOS><EOS>")) == (61, 1, [2, 63, 64])


def test_only_llama2_tokenizer_adds_bos(train_sentencepiece):
    padded = train_sentencepiece(pad_id=3)
    bare = load("Llama2Tokenizer", padded)
    llama = load("Llama2Tokenizer", padded, legacy_tokenizer=True)
    gpt = load("GPTSentencePieceTokenizer", padded, legacy_tokenizer=True)
    assert [llama.encode(text) for text in TEXTS] == [[1, *bare.encode(text)] for text in TEXTS]
    assert [gpt.encode(text) for text in TEXTS] == [bare.encode(text) for text in TEXTS]
    assert (llama.pad, gpt.pad) == (None, 3)
    assert llama.identity == gpt.identity == bare.identity
    with pytest.raises(UserError, match="has none; give --tokenizer-type GPTSentencePieceTokenizer"):
        load("Llama2Tokenizer", train_sentencepiece(bos_id=-1), legacy_tokenizer=True)


@pytest.mark.parametrize(
    ("kind", "before", "after", "difference"),
    [("Llama2Tokenizer", [1], [2], "do not begin with BOS"), ("SentencePieceTokenizer", [], [62], "no <EOD>")],
)
def test_preprocessing_says_how_old_data_differs(preprocess, model, kind, before, after, difference):
    plain = SentencePieceProcessor(model_file=model).encode("the fox")
    flags = ["--tokenizer-type", kind, "--tokenizer-model", model]
    ids, output = preprocess("the fox", *flags)
    assert ids == [*plain, 2] and difference in output
    ids, output = preprocess("the fox", *flags, "--legacy-tokenizer")
    assert ids == [*before, *plain, *after] and "unlike" not in output


def test_tiktoken_reads_special_tokens_as_plain_text(tmp_path, preprocess):
    ranks = byte_ranks(tmp_path)
    flags = ["--tokenizer-type", "TikTokenizer", "--tokenizer-model", ranks, "--vocab-size", 1256]
    assert "unlike" not in preprocess("a", *flags)[1]
    ids, output = preprocess("<s></s>", *flags)
    assert ids == [1, 2, 2] and "spell out (2)" in output
    assert preprocess("<s>", *flags, "--legacy-tokenizer")[0] == [1060, 1115, 1062, 2]
    usual, legacy = (load("TikTokenizer", ranks, vocab_size=1256, legacy_tokenizer=on) for on in (False, True))
    assert (usual.pad, legacy.pad, legacy.identity) == (4, None, usual.identity)


def test_gpt2_reads_its_end_token_as_plain_text_and_needs_a_header(tmp_path, preprocess):
    vocab_file, merge_file = byte_level_bpe("<|endoftext|>").model.save(str(tmp_path))
    files = {"vocab_file": vocab_file, "merge_file": merge_file}
    flags = ["--vocab-file", vocab_file, "--merge-file", merge_file]
    usual = load("GPT2BPETokenizer", **files)
    assert "unlike" not in preprocess("the fox", *flags)[1]
    assert "spell out (1)" in preprocess("<|endoftext|>", *flags)[1]
    spelled = [*usual.encode("<|"), *usual.encode("endoftext"), *usual.encode("|>")]
    assert preprocess("<|endoftext|>", *flags, "--legacy-tokenizer")[0] == [*spelled, usual.eod]

    Path(merge_file).write_text("t w\n")
    Path(vocab_file).write_text(json.dumps({"t": 0, "w": 1, "tw": 2, "<|endoftext|>": 3}))
    assert load("GPT2BPETokenizer", **files).encode("tw") == [2]
    assert load("GPT2BPETokenizer", **files, legacy_tokenizer=True).encode("tw") == [0, 1]


def test_extra_ids_follow_the_legacy_special_tokens(preprocess, model):
    flags = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model, "--vocab-extra-ids", 12]
    ids, output = preprocess("<extra_id_11><extra_id_1>", *flags, "--legacy-tokenizer")
    assert ids == [76, 66, 62] and "no effect" not in output
    assert "no effect here: --vocab-extra-ids" in preprocess("the fox", *flags)[1]


def test_a_run_keeps_the_tokenizer_that_it_was_trained_with(gpt2, corpus, model, tmp_path):
    pieces = f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {model} --eod-mask-loss --train-iters 2"
    job = gpt2.without(f"--data-path {corpus}").plus(f"{pieces} --mock-data --eval-iters 0")
    whole = job.plus(f"--legacy-tokenizer --save {tmp_path} --save-interval 1").train()
    resumed = job.plus(f"--load {tmp_path} --ckpt-step 1").train()
    assert "--legacy-tokenizer, so that flag holds" in resumed
    assert logged(resumed, "lm loss") == {2: logged(whole, "lm loss")[2]}

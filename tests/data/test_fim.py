"""Fill-in-the-middle: Megatron's format, with draws that depend on the sample alone."""

import json
import random
import re

import numpy as np
import pytest

from megalite.config.data import FIMConfig
from megalite.data.fim import FillInTheMiddle
from megalite.data.gpt_dataset import AnnotatedSample
from megalite.errors import UserError
from tests.support.checkpoints import contents
from tests.support.command_lines import problems
from tests.support.data import run
from tests.support.jobs import PP2, TP2, assert_same_run, logged
from tests.support.text import huggingface_folder, load

TOKENS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<file>"]
TEXT = "the quick fox naïve 日本語"
PSM = "<s><fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)</s>"


@pytest.fixture
def tokenizer(tmp_path):
    return load(
        "HuggingFaceTokenizer", huggingface_folder(tmp_path, eos_token="</s>", additional_special_tokens=TOKENS)
    )


def transformed(tokenizer, text, count=400, **flags):
    """Return the text of that many samples. Each has room to grow, in end tokens."""
    fim = FillInTheMiddle(FIMConfig(fim_data=True, fim_eod_token="</s>", **flags), tokenizer, seed=1)
    sample = np.array(tokenizer.encode(text) + [0] * 60)
    results = [fim(sample, 0, number).tokens.tolist() for number in range(count)]
    assert {len(result) for result in results} == {len(sample)}
    texts = [tokenizer.backend.decode(result, skip_special_tokens=False) for result in results]
    return [re.sub("(</s>)+(<fim_pad>)*$", "</s>", text) for text in texts]


def test_documents_are_cut_at_characters_at_the_given_rates(tokenizer):
    texts = transformed(tokenizer, TEXT, fim_rate=0.7, fim_spm_rate=0)
    parts = [re.fullmatch(PSM, text).groups() for text in texts if text != f"<s>{TEXT}</s>"]
    assert len(parts) / len(texts) == pytest.approx(0.7, abs=0.07)  # three standard deviations
    assert {prefix + middle + suffix for prefix, suffix, middle in parts} == {TEXT}
    assert {len(prefix) for prefix, _, _ in parts} > set(range(len(TEXT) // 2))
    for text in transformed(tokenizer, TEXT, 20, fim_rate=1, fim_spm_rate=1):
        nothing, suffix, prefix_and_middle = re.fullmatch(PSM, text).groups()
        assert (nothing, prefix_and_middle + suffix) == ("", TEXT)


def test_the_tokenizers_end_token_survives_whatever_the_flag_names(tokenizer):
    fim = FillInTheMiddle(FIMConfig(fim_data=True, fim_rate=1, fim_eod_token="<extra>"), tokenizer, seed=1)
    tokens = fim(np.array([*tokenizer.encode("the quick fox"), 0] * 2 + [0] * 50), 0, 0).tokens
    text = tokenizer.backend.decode(tokens.tolist(), skip_special_tokens=False)
    assert re.fullmatch("(<s><fim_prefix>[^/]*</s>){2}(</s>)*", text)


def test_fragments_and_exempt_texts(tokenizer):
    flags = {"fim_rate": 1, "fim_split_sample": "<file>", "fim_fragment_rate": 0.3, "fim_no_prefix": "keep"}
    fragments = [text.split("<file>") for text in transformed(tokenizer, "one<file>keep it<file>two", **flags)]
    assert {middle for _, middle, _ in fragments} == {"keep it"}
    assert np.mean([["<fim" in first, "<fim" in last] for first, _, last in fragments]) == pytest.approx(0.3, abs=0.05)


def test_padding_has_no_loss_documents_keep_their_starts_and_chat_is_left_alone(tokenizer):
    fim = FillInTheMiddle(FIMConfig(fim_data=True, fim_rate=1, fim_eod_token="</s>"), tokenizer, seed=1)
    by_byte = [token for _ in range(9) for letter in " quick" for token in tokenizer.encode_plain(letter)]
    tokens = np.array([1, *by_byte, 1, *by_byte])
    result = fim(AnnotatedSample(tokens, tokens == 1), 0, 0)
    assert np.array_equal(result.starts_document, result.tokens == 1)
    assert np.array_equal(~result.has_loss, result.tokens == tokenizer.vocabulary["<fim_pad>"])
    assert (result.starts_document.sum(), result.has_loss.all()) == (2, False)
    conversation = AnnotatedSample(tokens, None, tokens != 1)
    assert fim(conversation, 0, 0) is conversation


@pytest.fixture
def job(llama, tokenizer, tmp_path):
    words = TEXT.split()
    texts = [" ".join(random.Random(seed).choices(words, k=3)) for seed in range(200)]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}"
    run(
        "preprocess",
        "--input",
        tmp_path / "in.jsonl",
        "--output-prefix",
        tmp_path / "t",
        "--append-eod",
        *flags.split(),
    )
    return llama.plus(f"{flags} --data-path {tmp_path}/t_text_document --fp64 --fim-data --fim-eod-token '</s>'")


def test_no_layout_or_resume_changes_it(job, tmp_path):
    assert_same_run(job.plus(f"{TP2} {PP2} --micro-batch-size 3", dp=2).record(), job.record())
    losses = logged(job.plus(f"--save {tmp_path}/whole").train(), "lm loss")
    assert losses[1] != logged(job.plus("--fim-rate 0").train(), "lm loss")[1]
    for stop in (1, 3):
        job.plus(f"--save {tmp_path}/parts --load {tmp_path}/parts --exit-interval {stop}").train()
    assert contents(tmp_path / "parts/iter_0000003") == contents(tmp_path / "whole/iter_0000003")


def test_what_cannot_be_rearranged_is_refused(job, gpt2):
    with pytest.raises(UserError, match=r"lacks --fim-pad-token <PAD>, --fim-split-sample ;"):
        job.plus("--fim-pad-token '<PAD>' --fim-split-sample ';;;'").train()
    with pytest.raises(UserError, match="NullTokenizer has none"):
        gpt2.plus("--fim-data").train()
    assert "needs --fim-data" in problems("--fim-rate 0.5")[0]
    assert "applies only to the corpora" in problems("--fim-data")[0]

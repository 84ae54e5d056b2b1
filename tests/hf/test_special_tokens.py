"""An export begins and stops as the run did, in the settings that each program reads."""

import json

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor

from megalite.config.data import TokenizerConfig
from megalite.data.tokenizer import build_tokenizer
from megalite.hf.tokenizer import export_tokenizer
from megalite.hf.tokenizer_formats import sentencepiece_to_hf
from tests.support.data import run
from tests.support.hf import (
    LINES,
    LLAMA2,
    assert_same_ids,
    auto_tokenizer,
    convert,
    edit,
    hf_model,
    read,
    trained_sentencepiece,
)

ADDS_BOS = tokenizers.processors.TemplateProcessing("<b> $A", special_tokens=[("<b>", 3)])


def save_words(folder, post_processor=None, **settings):
    """Three words, then <b> = 3, <e> = 4 and <turn> = 5. Any other word is an error."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"two": 0, "indented": 1, "a": 2}, "absent"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<b>", "<e>", "<turn>"])
    backend.post_processor = post_processor
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<e>", **settings}))


def export(folder, model=None, kind="HuggingFaceTokenizer", **flags):
    """Into folder/hf. Return the run's tokenizer, and what was reported."""
    config = TokenizerConfig(tokenizer_type=kind, tokenizer_model=str(model or folder), **flags)
    lines = []
    (folder / "hf").mkdir()
    export_tokenizer(config, 1000, "", lines.append).write(folder / "hf")
    return build_tokenizer(config), "\n".join(lines)


@pytest.mark.parametrize(
    ("post_processor", "settings", "leave_out", "bos", "warned"),
    [
        (None, {"bos_token": None}, False, None, False),  # Qwen's
        (None, {}, False, None, False),
        (None, {"bos_token": "<b>"}, False, "<b>", True),  # SmolLM2's
        (ADDS_BOS, {}, False, "<b>", False),
        (ADDS_BOS, {"bos_token": "<b>"}, True, None, False),
        (ADDS_BOS, {"bos_token": "<b>", "chat_template": "{{ bos_token }}"}, True, "<b>", True),
    ],
)
def test_no_bos_is_invented(tmp_path, post_processor, settings, leave_out, bos, warned):
    save_words(tmp_path, post_processor, **settings)
    (tmp_path / "config.json").write_text('{"bos_token_id": 3}')
    tokenizer, reported = export(tmp_path, tokenizer_hf_no_include_special_tokens=leave_out)
    auto = auto_tokenizer(tmp_path / "hf")
    assert (auto.bos_token, auto("a").input_ids) == (bos, tokenizer.encode("a"))
    assert read(tmp_path / "hf" / "tokenizer_config.json")["add_bos_token"] == (tokenizer.encode("a") == [3, 2])
    assert ("prefix_token_id=4" in reported) == warned


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.parametrize("listed_in", ["config.json", "generation_config.json"])
def test_no_stop_id_is_lost(tmp_path, capsys, monkeypatch, listed_in, with_tokenizer):
    hf_model("gpt2", eos_token_id=4).save_pretrained(source := tmp_path / "source")
    edit(source / listed_in, eos_token_id=[5, 4] if with_tokenizer else [4, 5])
    save_words(source)
    convert("--from-hf", source, "--save", tmp_path / "ckpt", *([] if with_tokenizer else ["--no-tokenizer"]))
    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf")
    for file in ("config.json", "generation_config.json"):
        assert read(tmp_path / "hf" / file)["eos_token_id"] == [4, 5]
    assert ("tokenizer.ggml.eot_token_id=int:5" in capsys.readouterr().out) == with_tokenizer
    assert read(tmp_path / "hf" / "config.json")["n_ctx"] == 30  # llama.cpp's converter needs it

    monkeypatch.setattr("megalite.inference.sample", lambda *args: iter([2, 5, 2, 4]))
    run("generate", "--load", tmp_path / "ckpt", "--prompt", "a" if with_tokenizer else "2")
    assert capsys.readouterr().out == ("a a\n" if with_tokenizer else "2 2\n")


def test_special_tokens_are_written_as_transformers_4_reads_them(tmp_path):
    save_words(tmp_path, extra_special_tokens=["<turn>"])  # as transformers 5 saves them
    (tmp_path / "special_tokens_map.json").write_text('{"unk_token": {"content": "<b>", "lstrip": false}}')
    export(tmp_path)
    settings = read(tmp_path / "hf" / "tokenizer_config.json")
    assert "extra_special_tokens" not in settings
    assert (settings["additional_special_tokens"], settings["unk_token"]) == (["<turn>"], "<b>")
    assert "<turn>" in auto_tokenizer(tmp_path / "hf").all_special_tokens


@pytest.mark.parametrize(("kind", "bos", "eos"), [("Llama2Tokenizer", 1, 2), ("SentencePieceTokenizer", None, 402)])
def test_a_legacy_tokenizer_is_exported(tmp_path, kind, bos, eos):
    tokenizer, reported = export(tmp_path, trained_sentencepiece(tmp_path, **LLAMA2), kind, legacy_tokenizer=True)
    auto = assert_same_ids(tmp_path / "hf", tokenizer)
    assert (auto.bos_token_id, auto.eos_token_id, reported) == (bos, eos, "")
    settings = read(tmp_path / "hf" / "tokenizer_config.json")  # all that llama.cpp has beside tokenizer.model
    assert settings["added_tokens_decoder"][str(eos)]["content"] == auto.eos_token
    assert settings["add_bos_token"] == (bos is not None)


@pytest.mark.parametrize("beside", ["nothing", "its own", "another", "junk"])
def test_a_sentencepiece_vocabulary_in_a_tokenizer_json_gets_a_tokenizer_model(tmp_path, beside):
    own = SentencePieceProcessor(model_file=trained_sentencepiece(tmp_path, **LLAMA2))
    sentencepiece_to_hf(own).save(str(tmp_path / "tokenizer.json"))
    if beside == "another":
        trained_sentencepiece(tmp_path, **LLAMA2, pad_id=3)
    if beside == "junk":
        (tmp_path / "sp.model").write_text("IQ== 0")
    if beside != "nothing":
        (tmp_path / "sp.model").rename(tmp_path / "tokenizer.model")
    _, reported = export(tmp_path)
    written = SentencePieceProcessor(model_file=str(tmp_path / "hf" / "tokenizer.model"))
    texts = [*LINES, "日本 🙂"]
    assert written.encode(texts) == own.encode(texts) and not reported
    assert (written.serialized_model_proto() == own.serialized_model_proto()) == (beside == "its own")


@pytest.mark.parametrize("text", ['// of another program\n{"a": 1}', '{"api_key": "secret"}'])
def test_a_config_json_that_is_no_models_is_neither_read_nor_stored(tmp_path, text):
    save_words(tmp_path)
    (tmp_path / "config.json").write_text(text)
    tokenizer, _ = export(tmp_path, tmp_path / "tokenizer.json")
    assert tokenizer.stop_ids == (4,)
    config = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(tmp_path / "tokenizer.json"))
    assert build_tokenizer(config).read_files().keys() == {"tokenizer.json", "tokenizer_config.json"}

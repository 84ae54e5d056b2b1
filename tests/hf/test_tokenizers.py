"""A tokenizer travels with its model, and AutoTokenizer gives the ids that the run trained on."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from megalite.checkpoint.load import open_checkpoint
from megalite.config.data import TokenizerConfig
from megalite.data.tokenizer import build_tokenizer
from megalite.hf.tokenizer import export_tokenizer
from tests.support.data import failure, run
from tests.support.hf import (
    LINES,
    LLAMA2,
    LLAMA_FLAGS,
    NO_BIAS,
    assert_same_ids,
    convert,
    edit,
    hf_model,
    read,
    saved_run,
    trained_sentencepiece,
)

LLAMA = f"{LLAMA_FLAGS} {NO_BIAS}"


def trained_bpe():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(LINES, vocab_size=330, special_tokens=["<|endoftext|>", "<s>"], show_progress=False)
    return trained


def save_chat_tokenizer(folder):
    """It adds BOS, was saved while truncating, and its settings name a class that would split text otherwise."""
    trained = trained_bpe()
    trained.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    trained.enable_truncation(4)
    folder.mkdir(exist_ok=True)
    trained.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    roles = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    edit(folder / "tokenizer_config.json", **roles, tokenizer_class="Qwen2Tokenizer", add_bos_token=False)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")


def exported(tmp_path, model=LLAMA, **fields):
    flags = " ".join(f"--{name.replace('_', '-')} {'' if value is True else value}" for name, value in fields.items())
    saved_run(tmp_path / "ckpt", model, flags)
    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf")
    auto = assert_same_ids(tmp_path / "hf", build_tokenizer(TokenizerConfig(**fields)))
    for file in ("config.json", "generation_config.json"):
        settings = read(tmp_path / "hf" / file)
        assert (settings["bos_token_id"], settings["eos_token_id"]) == (auto.bos_token_id, auto.eos_token_id)
    return auto


def test_gpt2s_files_are_exported_and_may_have_moved(tmp_path, capsys):
    vocab, merges = trained_bpe().save_model(str(tmp_path))
    exported(tmp_path, f"{LLAMA} --add-qkv-bias", vocab_file=vocab, merge_file=merges)
    assert "so the family is llama" in capsys.readouterr().out  # beside qwen2, the ids would be others

    command = ("convert", "--load", tmp_path / "ckpt", "--to-hf", tmp_path / "again")
    moved = Path(vocab).rename(tmp_path / "moved.json")
    shutil.rmtree(next((tmp_path / "ckpt").glob("iter_*/tokenizer")))  # or the checkpoint's own copy would serve
    assert "give the tokenizer's flags" in failure(capsys, *command)
    assert "another tokenizer" in failure(capsys, *command, "--tokenizer-type", "NullTokenizer", "--vocab-size", 9)
    run(*command, "--vocab-file", moved)
    assert read(tmp_path / "again" / "tokenizer.json") == read(tmp_path / "hf" / "tokenizer.json")
    run(*command[:-1], tmp_path / "bare", "--no-tokenizer")
    assert not (tmp_path / "bare" / "tokenizer.json").exists()


@pytest.mark.parametrize("options", [{}, {"tokenizer_hf_no_include_special_tokens": True}])
def test_a_hugging_face_tokenizer_is_exported_as_the_run_used_it(tmp_path, options):
    save_chat_tokenizer(folder := tmp_path / "tokenizer")
    auto = exported(tmp_path, tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder), **options)
    assert auto("").input_ids == ([] if options else [1])
    assert auto.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi!"


def test_qwens_own_tokenizer_keeps_the_family_qwen2(tmp_path):
    import transformers

    model = read(Path(trained_bpe().save_model(str(tmp_path))[0]))
    merges = [tuple(line.split()) for line in (tmp_path / "merges.txt").read_text().splitlines()[1:]]
    transformers.Qwen2Tokenizer(vocab=model, merges=merges).save_pretrained(folder := tmp_path / "tokenizer")
    exported(tmp_path, f"{LLAMA} --add-qkv-bias", tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    assert read(tmp_path / "hf" / "config.json")["model_type"] == "qwen2"


def test_a_sentencepiece_model_is_exported(tmp_path):
    model = trained_sentencepiece(tmp_path, **LLAMA2)
    auto = exported(tmp_path, tokenizer_type="Llama2Tokenizer", tokenizer_model=model)
    assert auto.bos_token is None  # the data has none, and lm-evaluation-harness would condition on it
    # llama.cpp takes the scores from this file, and the two switches from the settings.
    assert (tmp_path / "hf" / "tokenizer.model").read_bytes() == Path(model).read_bytes()
    settings = read(tmp_path / "hf" / "tokenizer_config.json")
    assert (settings["add_bos_token"], settings["add_prefix_space"]) == (False, True)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "vocab_size": 150, "user_defined_symbols": ["<sep>"], "bos_id": -1, "pad_id": 1},
        {"model_type": "bpe", "vocab_size": 150, "add_dummy_prefix": False},
        {"model_type": "unigram", "vocab_size": 150},
        {"model_type": "unigram", "vocab_size": 400, "byte_fallback": True, "user_defined_symbols": ["<sep>"]},
    ],
)
def test_sentencepieces_own_settings_are_followed(tmp_path, options):
    model = trained_sentencepiece(tmp_path, **options)
    config = TokenizerConfig(tokenizer_type="SentencePieceTokenizer", tokenizer_model=model)
    lines = []
    export_tokenizer(config, 400, "", lines.append).write(tmp_path)
    assert lines and all("llama.cpp" in line for line in lines)  # which has neither unigram nor NFKC
    assert (tmp_path / "tokenizer.model").exists() == (options["model_type"] == "bpe")
    assert_same_ids(tmp_path, build_tokenizer(config))


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_a_tiktoken_vocabulary_is_exported(tmp_path, pattern):
    vocabulary = trained_bpe().get_vocab()
    merged = [word.replace("Ġ", " ").encode() for word in sorted(vocabulary, key=vocabulary.get)[258:]]
    pieces = [*(bytes([byte]) for byte in range(256)), *merged, b"12", b"\xe6\x97", b"quick", b"eT", b" fox"]
    encoded = [base64.b64encode(piece).decode() for piece in dict.fromkeys(pieces)]
    entries = [{"rank": rank, "token_bytes": piece} for rank, piece in enumerate(encoded)]
    (file := tmp_path / "ranks.json").write_text(json.dumps(entries))
    sizes = {"tiktoken_num_special_tokens": 10, "vocab_size": 10 + len(entries) - 1}  # the last piece is left out
    auto = exported(tmp_path, tokenizer_type="TikTokenizer", tokenizer_model=file, tiktoken_pattern=pattern, **sizes)
    assert auto("<s><SPECIAL_9>").input_ids == [1, 9]
    assert auto.bos_token is None


def test_an_imported_tokenizer_serves_after_both_folders_have_moved(tmp_path, capsys):
    hf_model("llama", vocab_size=336, eos_token_id=[0, 1]).save_pretrained(source := tmp_path / "source")
    save_chat_tokenizer(source)
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(source)))
    convert("--from-hf", source, "--save", tmp_path / "ckpt")
    stored = open_checkpoint(tmp_path / "ckpt" / "iter_0000000").run
    assert (stored.flags["tokenizer_model"], stored.tokenizer) == (
        str(tmp_path / "ckpt" / "tokenizer"),
        tokenizer.identity,
    )
    shutil.rmtree(source)
    moved = (tmp_path / "ckpt").rename(tmp_path / "moved")
    capsys.readouterr()
    run("generate", "--load", moved, "--prompt", "the tea", "--tokens-to-generate", 2)
    assert capsys.readouterr().out.startswith("the tea")
    convert("--load", moved, "--to-hf", tmp_path / "hf")
    assert_same_ids(tmp_path / "hf", tokenizer)
    assert read(tmp_path / "hf" / "generation_config.json")["eos_token_id"] == [0, 1]


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path, capsys):
    hf_model("gpt2").save_pretrained(source := tmp_path / "source")
    save_chat_tokenizer(source)
    command = ("convert", "--from-hf", source, "--save", tmp_path / "ckpt")
    assert "but the model only 101" in failure(capsys, *command)
    run(*command, "--no-tokenizer")


def test_a_checkpoint_cannot_trust_remote_code_for_its_reader(tmp_path):
    save_chat_tokenizer(folder := tmp_path / "tokenizer")
    saved_run(
        tmp_path / "ckpt",
        LLAMA,
        f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder} --trust-remote-code",
    )
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf")
    assert not (tmp_path / "ran").exists() and "auto_map" not in read(tmp_path / "hf" / "tokenizer_config.json")

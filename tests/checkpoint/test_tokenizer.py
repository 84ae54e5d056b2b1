"""A checkpoint holds a copy of its tokenizer, and only one rank reads the original."""

import functools
import json
import os
import shutil

import pytest
import tokenizers

from megalite.commands import main
from megalite.errors import UserError
from tests.support.checkpoints import flip_a_bit, kept
from tests.support.jobs import logged


@pytest.fixture(scope="module")
def trained(gpt2, tmp_path_factory):
    """A run with a tokenizer at a relative path, which is gone."""
    folder = tmp_path_factory.mktemp("carried")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<end>"])
    (folder / "words").mkdir()
    backend.save(str(folder / "words" / "tokenizer.json"))
    (folder / "words" / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    flags = "--hidden-size 24 --eval-iters 0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model words"
    job = gpt2.without("--qk-layernorm").plus(flags)
    saving = job.plus(f"--save {folder}/run --save-interval 1 --keep-last-checkpoints 1 --exit-interval 2", dp=2)
    saving.train(before=functools.partial(show_only_to_rank_0, folder))
    shutil.rmtree(folder / "words")
    return job, folder / "run"


def show_only_to_rank_0(folder, mpu):
    forbid_the_hub(mpu)
    if mpu.rank == 0:
        os.chdir(folder)


def forbid_the_hub(mpu):
    import huggingface_hub

    def refuse(*args, **kwargs):
        pytest.fail("the Hub was asked")

    huggingface_hub.snapshot_download = refuse


def test_convert_generate_and_resume_need_only_the_checkpoint(trained, tmp_path, monkeypatch, capsys):
    job, root = trained
    assert kept(root) == ["2"]
    moved = shutil.copytree(root / "iter_0000002", tmp_path / "iter_0000002")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **kwargs: pytest.fail("the Hub was asked"))
    main(["generate", "--load", str(moved), "--prompt", "w7 w8", "--tokens-to-generate", "1"])
    assert capsys.readouterr().out.startswith("w7 w8")
    main(["convert", "--load", str(moved), "--to-hf", "hf"])
    assert tokenizers.Tokenizer.from_file("hf/tokenizer.json").encode("w7 <end>").ids == [7, 96]
    assert list(logged(job.plus(f"--load {moved}").train(before=forbid_the_hub), "lm loss")) == [3]


def test_a_resume_from_the_copy_keeps_the_original_command_line_working(trained, tmp_path):
    job, root = trained
    job = job.plus(f"--load {shutil.copytree(root, tmp_path / 'run')} --save {tmp_path}/run --keep-last-checkpoints 1")
    main(["pretrain", *job.without("--tokenizer-model words").argv, "--use-checkpoint-args"])
    assert kept(tmp_path / "run") == ["3"]
    assert "at iteration 3" in job.train(before=forbid_the_hub)


def test_a_copy_that_was_altered_is_not_used(trained, tmp_path, monkeypatch, capsys):
    moved = shutil.copytree(trained[1], tmp_path / "run")
    flip_a_bit(moved / "iter_0000002" / "tokenizer" / "tokenizer.json")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **kwargs: pytest.fail("the Hub was asked"))
    with pytest.raises(SystemExit):
        main(["generate", "--load", str(moved)])
    assert "iter_0000002/tokenizer is damaged" in capsys.readouterr().err


def test_a_tokenizer_that_has_outgrown_the_embedding_is_told_from_a_wrong_flag(trained):
    job, root = trained
    grown = job.without("--tokenizer-model words").plus("--tokenizer-type NullTokenizer --vocab-size 97")
    with pytest.raises(UserError, match="has 98 ids, but the checkpoint's embedding only 97"):
        grown.plus(f"--load {root} --finetune --padded-vocab-size 97").train()

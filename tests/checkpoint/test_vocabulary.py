"""A tokenizer with added tokens grows the embedding and the head."""

import json

import pytest
import torch

from megalite.checkpoint.load import NativeCheckpoint
from megalite.core.sharding import Box
from megalite.errors import UserError
from tests.support.checkpoints import contents
from tests.support.data import run
from tests.support.jobs import GRID, MTP, PP2, REMAINDERS, SHARDED, TP2, assemble, snapshot
from tests.support.text import TEXTS, byte_level_bpe, huggingface_folder

STATES = ("weight", "exp_avg", "exp_avg_sq")


def tokenizer_flags(folder, *added, end="</s>"):
    folder.mkdir(exist_ok=True)
    huggingface_folder(folder, eos_token=end, additional_special_tokens=added)
    return f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The flags of a tokenizer of 281 ids, and of a corpus that it made."""
    folder = tmp_path_factory.mktemp("old")
    flags = tokenizer_flags(folder)
    (folder / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    run("preprocess", "--input", folder / "in.jsonl", "--output-prefix", folder / "t", "--append-eod", *flags.split())
    return f"{flags} --data-path {folder}/t_text_document --split 1 --num-layers 2"


def loaded_states(mpu, job):
    session = job.start(mpu)
    states = [snapshot(session.trainer.store.local_shards(state)) for state in STATES]
    session.close()
    return states


@pytest.mark.parametrize(
    ("model", "flags", "layout", "dp"),
    [("gpt2", f"--fp64 {MTP}", f"{TP2} {PP2}", 1), ("llama", f"--bf16 {REMAINDERS}", f"{GRID} {SHARDED}", 2)],
)
def test_old_rows_keep_their_state_and_new_ones_are_their_mean(request, old, tmp_path, model, flags, layout, dp):
    job = request.getfixturevalue(model).plus(f"{old} {flags}")
    job.plus(f"--save {tmp_path}/base --exit-interval 2").train()
    job = job.plus(f"{tokenizer_flags(tmp_path / 'new', *(f'<new{n}>' for n in range(150)))} {layout}", dp)
    job = job.plus(f"--branch-from {tmp_path}/base/iter_0000002 --train-iters 4")
    base = NativeCheckpoint(tmp_path / "base/iter_0000002")
    grown = set()
    for state, ranks in zip(STATES, zip(*job.run(loaded_states), strict=True), strict=True):
        for name, values in assemble(ranks).items():
            before = base.read(state, name, Box((0,) * values.dim(), base.shapes[name]))
            assert torch.equal(values[: len(before)], before.double())
            if len(values) > len(before):
                grown.add(name)
                new_row = before.double().mean(0).to(before.dtype).double() * (state == "weight")
                torch.testing.assert_close(values[281:], new_row.expand(150, -1), rtol=0, atol=1e-16)
    assert grown == {name for name in base.shapes if "word_embeddings" in name or "output_layer" in name}

    if model == "gpt2":
        log = job.plus(f"--save {tmp_path}/whole").train()
        assert "the vocabulary grows from 281 to 431 ids" in log
        assert "another tokenizer" not in log
        for _ in range(2):
            job.plus(f"--save {tmp_path}/parts --load {tmp_path}/parts --exit-interval 1").train()
        assert contents(tmp_path / "parts/iter_0000004") == contents(tmp_path / "whole/iter_0000004")


def test_spare_rows_are_used_first_and_the_end_token_may_change(gpt2, old, tmp_path):
    job = gpt2.without("--eod-mask-loss").plus(f"{old} --save {tmp_path}/run --load {tmp_path}/run --exit-interval 1")
    job.plus("--padded-vocab-size 283").train()
    log = job.plus(tokenizer_flags(tmp_path / "chat", "<end>", end="<end>")).train()
    assert "the vocabulary is the checkpoint's 283 ids, of which the tokenizer has 282" in log
    more = job.plus(tokenizer_flags(tmp_path / "more", "<end>", "<a>", "<b>", end="<end>"))
    with pytest.raises(UserError, match="--padded-vocab-size 283 is less than the tokenizer's 284 ids"):
        more.plus("--padded-vocab-size 283").train()
    assert "grows from 283 to 284" in more.plus("--use-checkpoint-args").train()


def test_another_tokenizer_does_not_grow_the_embedding(gpt2, old, tmp_path):
    gpt2.plus(f"{old} --save {tmp_path}/run --exit-interval 1").train()
    other = byte_level_bpe("<s>", "</s>")
    other.add_tokens(["<a>", "<b>", "<c>"])
    other.save(str(tmp_path / "tokenizer.json"))
    job = gpt2.plus(f"{old} --pretrained-checkpoint {tmp_path}/run --tokenizer-model {tmp_path}/tokenizer.json")
    with pytest.raises(UserError, match="not the checkpoint's tokenizer with added tokens"):
        job.train()
    assert "grows from 281 to 283" in job.plus("--allow-tokenizer-mismatch").train()


def test_a_null_tokenizer_grows_if_its_end_token_stays(six_steps, root):
    job = six_steps.plus(f"--load {root} --ckpt-step 4 --vocab-size 99", dp=1)
    with pytest.raises(UserError, match="the tokenizer has 100 ids"):
        job.train()
    log = job.plus("--null-tokenizer-eod-id 96 --freeze-params 'embedding.*'").train()
    assert "grows from 97 to 99" in log
    assert "warning: the new rows of embedding.word_embeddings.weight are frozen" in log

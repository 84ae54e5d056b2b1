"""A resumed run is the run that was never interrupted, in any layout."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from megalite.checkpoint.format import read_manifest
from megalite.checkpoint.load import NativeCheckpoint
from megalite.errors import UserError
from tests.support.checkpoints import stored_weights
from tests.support.jobs import (
    EP2,
    EXPERTS,
    GRID,
    OVERLAP,
    PP2,
    PP3,
    SHARDED,
    SP,
    TP2,
    TP3,
    Job,
    assemble,
    logged,
    snapshot,
)

SAMPLES = Path(__file__).parent
SAMPLE_FLAGS = """--num-layers 2 --hidden-size 4 --num-attention-heads 2 --seq-length 4 --max-position-embeddings 4
    --mock-data --micro-batch-size 1 --global-batch-size 2 --lr 0.01
    --train-iters 4 --eval-iters 0 --log-interval 1 --no-compile --init-method-std 0.5"""
ELEVEN_IDS = "--tokenizer-type NullTokenizer --vocab-size 10"
CARRIED_BPE = "--tokenizer-type GPT2BPETokenizer --vocab-file vocab.json --merge-file merges.txt"  # also eleven ids
SIX_STEPS = "--train-iters 6 --eval-interval 2 --eval-iters 1 --lr-decay-style cosine --lr-warmup-iters 1"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def assert_same_state(one, other):
    assert files(one) == files(other) != {}
    assert read_manifest(one).run.progress == read_manifest(other).run.progress


def lines_without_times(log):
    timed = r"^ \[.*?\]|elapsed time.*?\||tokens per second.*"
    return [re.sub(timed, "", line) for line in log.splitlines() if "lm loss" in line or "loss scale" in line]


@pytest.mark.parametrize(
    ("flags", "dp"),
    [
        ("--optimizer sgd --bf16", 2),
        (f"--bf16 {PP2} --zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5 --global-batch-size 8", 2),
        (f"--bf16 {TP2} {SP} {PP2} {OVERLAP} --global-batch-size 8", 2),
        (f"--fp16 --initial-loss-scale 2097152 --loss-scale-window 2 {SHARDED}", 3),
        ("--fp16 --initial-loss-scale 2097152 --loss-scale-window 2 --optimizer sgd", 1),
        ("--fp16 --initial-loss-scale 2097152 --zero-stage 2 --optimizer-cpu-offload", 2),
    ],
)
def test_a_run_resumed_at_step_three_ends_with_the_same_bits(gpt2, tmp_path, flags, dp):
    job = gpt2.plus(f"{flags} {SIX_STEPS}", dp)
    uninterrupted = job.plus(f"--save {tmp_path}/a --save-interval 3").train()
    resumed = job.plus(f"--load {tmp_path}/a --ckpt-step 3 --save {tmp_path}/b").train()

    lines = lines_without_times(resumed)
    assert list(logged(resumed, "consumed samples")) == [4, 5, 6]
    assert lines == lines_without_times(uninterrupted)[-len(lines) :]
    assert_same_state(tmp_path / "a" / "iter_0000006", tmp_path / "b" / "iter_0000006")
    if "--fp16" in flags:
        assert 0 < read_manifest(tmp_path / "a" / "iter_0000006").run.progress.updates < 6


def test_three_steps_and_three_equal_six_bit_for_bit(gpt2, tmp_path):
    job = gpt2.plus(SIX_STEPS)
    uninterrupted = job.plus(f"--save {tmp_path}/a").train()
    requeued = job.plus(f"--save {tmp_path}/b --load {tmp_path}/b")
    first = requeued.plus("--exit-interval 3").train()
    second = requeued.train()

    assert "exiting program at iteration 3" in first
    assert f"successfully saved checkpoint from iteration       3 to {tmp_path}/b" in first
    assert re.search("successfully loaded checkpoint from .* at iteration 3", second)
    assert lines_without_times(first + second) == lines_without_times(uninterrupted)
    assert_same_state(tmp_path / "a" / "iter_0000006", tmp_path / "b" / "iter_0000006")


def test_a_checkpoint_from_tp2_pp2_continues_at_dp3(gpt2, tmp_path):
    job = gpt2.plus("--fp64 --train-iters 4 --eval-iters 1")
    job.plus(f"{TP2} {PP2} --exit-interval 2 --save {tmp_path}").train()
    expected = job.record(untidy=False)["steps"][2:]
    for flags in ("", f"{SHARDED} --micro-batch-size 1"):
        resumed = job.plus(f"{flags} --load {tmp_path}", dp=3).record(untidy=False)["steps"]
        assert [step["loss"] for step in resumed] == pytest.approx([step["loss"] for step in expected], abs=1e-12)
        torch.testing.assert_close(resumed[-1]["weights"], expected[-1]["weights"], rtol=0, atol=1e-9)


STATES = ("weight", "exp_avg", "exp_avg_sq")


def numbered(spec, state):
    offset = sum(spec.name.encode()) + STATES.index(state) / 4
    return torch.arange(spec.box.numel).view(spec.shape) + offset


def load_and_save(mpu, job, renumber):
    session = job.start(mpu)
    store = session.trainer.store
    for state in STATES if renumber else ():
        for shard in store.local_shards(state):
            shard.values.copy_(numbered(shard.spec, state)[shard.box.within(shard.spec.box)])
    store.copy_main_to_model()
    session.trainer.progress.iteration += 1
    session.save()
    session.close()
    return store.specs, {state: snapshot(store.local_shards(state)) for state in STATES}


@pytest.mark.parametrize("model", ["gpt2", "llama"])
@pytest.mark.slow
def test_every_element_keeps_its_place_through_any_layout(model, request, tmp_path):
    job = request.getfixturevalue(model).plus(f"--save {tmp_path} --load {tmp_path}")
    job = job.plus(f"{EXPERTS} --moe-ffn-hidden-size 12 --seq-length 6" if model == "llama" else "")
    stops = [(f"{TP2} {SHARDED} --make-vocab-size-divisible-by 128", 2), (f"{PP3} {SHARDED}", 2), (TP3, 1), ("", 1)]
    stops += [(f"{GRID} --zero-stage 3 --param-offload-fraction 1", 2), ("", 3)]
    stops += [(f"{EP2} {PP2} --pipeline-schedule zb-v {SHARDED}", 2)] * (model == "llama")
    for number, (flags, dp) in enumerate(stops):
        ranks = job.plus(flags, dp).run(load_and_save, number == 0)
        specs = ranks[0][0]
        for state in STATES:
            tensors = assemble(states[state] for _, states in ranks)
            assert all(torch.equal(tensors[name].float(), numbered(spec, state)) for name, spec in specs.items())
        checkpoint = NativeCheckpoint(tmp_path / f"iter_{number + 1:07d}")
        for name, spec in specs.items():  # no copy and no padding is stored
            assert sum(stored.box.numel for stored in checkpoint.boxes(name, spec.box)) == spec.box.numel


@pytest.fixture(scope="module")
def saved_once(gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    gpt2.plus(f"--bf16 --exit-interval 2 --save {folder}", dp=2).train()
    return folder


@pytest.fixture
def saved(saved_once, tmp_path):
    return Path(shutil.copytree(saved_once, tmp_path / "checkpoints"))


def test_finetuning_takes_the_weights_and_nothing_else(gpt2, saved):
    weights = stored_weights(saved / "iter_0000002")
    job = gpt2.plus("--fp64 --lr 0.003 --eval-iters 1")
    actual = job.plus(f"--load {saved} --finetune {TP2}").record(untidy=False)
    expected = job.reference(lambda name, shape: weights[name].double())
    torch.testing.assert_close(actual["steps"][2]["weights"], expected["steps"][2]["weights"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("flags", ["--bf16", f"--bf16 {OVERLAP}", "--bf16 --zero-stage 3 --optimizer-cpu-offload"])
def test_after_a_load_of_weights_alone_a_step_at_rate_0_changes_nothing(gpt2, saved, flags):
    job = gpt2.plus(f"{flags} --load {saved} --finetune --lr 0 --train-iters 2 --eval-iters 1", dp=2)
    last = job.record(untidy=False)["steps"][-1]
    for name, stored in stored_weights(saved / "iter_0000002").items():
        assert torch.equal(last["weights"][name].float(), stored)
        assert torch.equal(last["read"][name].bfloat16(), stored.bfloat16())


def test_a_requeued_finetuning_job_goes_on(gpt2, saved):
    job = gpt2.plus(f"--load {saved} --save {saved} --finetune --exit-interval 1")
    base = files(saved / "iter_0000002")
    assert [list(logged(job.train(), "lm loss")) for _ in range(3)] == [[1], [2], [3]]
    assert files(saved / "iter_0000002.replaced-1") == base


def test_a_layout_may_not_change_the_global_batch_unasked(gpt2, saved):
    with pytest.raises(UserError, match="these ranks make it 6; add --global-batch-size 12"):
        gpt2.without("--global-batch-size 12").plus(f"--load {saved}", dp=3).train()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-size 24", "--hidden-size is 20 in the checkpoint, but 24 here"),
        ("--squared-relu", "--squared-relu"),
        ("--vocab-size 99", "the tokenizer has 100 ids, but the checkpoint's embedding only 97"),
        ("--lr 0.02", r"--lr 0.01 -> 0.02\); add --override-opt_param-scheduler"),
        ("--null-tokenizer-eod-id 5 --vocab-size 97", "trained with another tokenizer"),
        ("--weight-decay 0.2", "--end-weight-decay 0.1 -> 0.2"),
        ("--optimizer sgd", "--no-load-optim"),
        ("--save {saved}/iter_0000002", "is a checkpoint; give the folder that holds it"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(gpt2, saved, flags, message):
    with pytest.raises(UserError, match=message):
        gpt2.plus(f"--load {saved} {flags.format(saved=saved)}").train()


@pytest.mark.parametrize(
    ("flag", "rate"),
    [
        ("--override-opt_param-scheduler", 0.02),
        ("--use-checkpoint-opt_param-scheduler", 0.01),
        ("--no-load-optim", 0.02),
    ],
)
def test_a_flag_decides_between_two_schedules(gpt2, saved, flag, rate):
    assert logged(gpt2.plus(f"--load {saved} --lr 0.02 {flag}").train(), "learning rate") == {3: rate}


def test_a_pretrained_checkpoint_serves_until_the_run_has_its_own(gpt2, saved, tmp_path):
    job = gpt2.plus(f"--pretrained-checkpoint {saved} --load {tmp_path}/own --save {tmp_path}/own --exit-interval 1")
    first, second = job.train(), job.train()
    assert logged(first, "lm loss")[1] == logged(gpt2.plus(f"--load {saved} --finetune").train(), "lm loss")[1]
    assert list(logged(second, "lm loss")) == [2]


def test_a_step_can_be_chosen_and_only_evaluated(gpt2, saved):
    last = gpt2.plus(f"--bf16 --load {saved} --save {saved}").train()
    before = files(saved / "iter_0000003")
    logs = [
        gpt2.plus(f"--bf16 --load {saved} --save {saved} --skip-train {step}").train() for step in ("", "--ckpt-step 2")
    ]
    assert logged(logs[0], "lm loss") == {}
    assert re.findall("validation loss.*", logs[0]) == re.findall("validation loss.*", last) != []
    assert "validation loss at iteration 2 on test set" in logs[1]
    assert files(saved / "iter_0000003") == before
    with pytest.raises(UserError, match=r"--ckpt-step 1: .* has only \[2, 3\]"):
        gpt2.plus(f"--load {saved} --ckpt-step 1").train()


def test_the_vocabulary_and_its_end_id_are_inherited(gpt2, tmp_path):
    job = gpt2.plus("--vocab-size 97")
    written = job.plus("--null-tokenizer-eod-id 96 --padded-vocab-size 104")
    written.plus(f"--save {tmp_path} --exit-interval 1").train()
    job.plus(f"--load {tmp_path} --save {tmp_path} --exit-interval 2").train()
    assert logged(job.plus(f"--load {tmp_path}").train(), "lm loss")[3] == logged(written.train(), "lm loss")[3]


def test_another_programs_checkpoints_are_never_replaced(gpt2, tmp_path):
    (tmp_path / "iter_0000003").mkdir()
    with pytest.raises(UserError, match="iter_0000003, which megalite did not write"):
        gpt2.plus(f"--save {tmp_path}").train()


@pytest.fixture(scope="module")
def mock_data_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(
    ("version", "tokenizer"), [(1, ELEVEN_IDS), (2, ELEVEN_IDS), (3, CARRIED_BPE), (4, ELEVEN_IDS)]
)
def test_a_checkpoint_of_each_format_version_continues_as_its_run_did(mock_data_cache, version, tokenizer):
    job = Job(f"{SAMPLE_FLAGS} {tokenizer} --data-cache-path {mock_data_cache}")
    log = job.plus(f"--load {SAMPLES}/version_{version}").train()
    assert "warning" not in log
    assert logged(log, "lm loss") == pytest.approx({3: 2.607404, 4: 2.343764}, abs=2e-6)

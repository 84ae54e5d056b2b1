"""Frozen parameters, and weight decay and learning rates by name, against the reference model."""

import re

import pytest
import torch

import megalite
from megalite.core.layout import Layout
from megalite.errors import UserError
from megalite.training.recipe import Recipe
from tests.support.checkpoints import stored_weights
from tests.support.command_lines import parse, problems
from tests.support.data import failure, run
from tests.support.jobs import (
    BLOCKING,
    CP2,
    EP2,
    EXPERTS,
    GRID,
    MTP,
    MUON,
    PP2,
    PP3,
    REMAINDERS,
    SHARDED,
    SP,
    TP2,
    assert_same_run,
    reference,
)
from tests.support.observe import gemms_beside_collectives, warm_step
from tests.support.reference_gpt import ReferenceGPT

# The flags, and as regular expressions what they are to mean: frozen, decayed, not decayed, and rates.
BOTTOM = (
    "--freeze-params 'embedding.*' 'decoder.layers.{0..1}.*' '*.2.mlp.*'",
    r"embedding|decoder.layers.[01]|.*2\.mlp",
)
HOLES = "--freeze-params '*.linear_proj.*' '*.1.*' 'output*'", r".*linear_proj|.*\.1\.|output"
TABLES = "--train-only-params '*word_embeddings*'", r"(?!.*word_embeddings)"
ROUTERS = "--freeze-params '*.0.mlp.router.*' '*.2.*experts.up*'", r".*0\.mlp\.router|.*2\.mlp\.experts\.up"
RATES = """--apply-wd-to-qk-layernorm --weight-decay-params '*final_layernorm*' --no-weight-decay-params 'embedding.*'
    '*final*.bias' --lr-scale-params 'decoder.*=0.5' '*.linear_qkv.*=3'"""


def reference_with(frozen):
    class Reference(ReferenceGPT):
        def is_frozen(self, name):
            return bool(re.match(frozen, name))

        def decays(self, name, is_matrix):
            if re.match(r"embedding|.*final_layernorm.bias", name):
                return False
            return is_matrix or bool(re.search(r"[qk]_layernorm|final_layernorm", name))

        def lr_scale(self, name):
            return 3 if "linear_qkv" in name else 0.5 if name.startswith("decoder") else 1

    return Reference


@pytest.mark.parametrize(
    ("model", "flags", "frozen", "layout", "dp"),
    [
        ("gpt2", "", BOTTOM, f"{PP3} --zero-stage 3 --recompute-granularity full", 2),
        ("gpt2", "", BOTTOM, f"{TP2} {SP} {PP2} --pipeline-schedule zb-v", 1),
        ("gpt2", MTP, TABLES, f"{PP2} {TP2} --zero-stage 2", 1),
        ("llama", "", HOLES, f"{GRID} {SHARDED} {BLOCKING}", 1),
        ("llama", "--seq-length 8 --optimizer sgd", HOLES, f"{CP2} {TP2} {SP} --tp-comm-overlap", 1),
        ("llama", f"{EXPERTS} --moe-router-enable-expert-bias --moe-router-score-function sigmoid", ROUTERS, EP2, 2),
        ("llama", f"{EXPERTS} --recompute-modules moe --recompute-activations", BOTTOM, f"{EP2} {PP2}", 2),
        ("llama", MUON, HOLES, f"{PP3} {SHARDED} --optimizer-cpu-offload", 2),
    ],
)
def test_a_layout_trains_what_the_patterns_choose(request, model, flags, frozen, layout, dp):
    job = request.getfixturevalue(model).plus(f"--fp64 {flags} {frozen[0]} {RATES}")
    if model == "llama":
        job = job.without("'*final*.bias'")
    actual = job.plus(layout, dp).record()
    assert_same_run(actual, job.reference(model=reference_with(frozen[1])))
    changed = {
        name for name, x in actual["steps"][-1]["weights"].items() if not torch.equal(x, actual["initial"][name])
    }
    assert changed == {name for name in actual["initial"] if not re.match(frozen[1], name)}


def with_frozen_norm(setup):
    model = megalite.gpt(setup)
    model.units[-1].requires_grad_(False)
    return model


def test_a_script_can_freeze_a_parameter(gpt2):
    job = gpt2.plus(f"--fp64 {RATES}")
    actual = job.plus(PP2, recipe=Recipe(with_frozen_norm)).record()
    assert_same_run(actual, job.reference(model=reference_with("decoder.final_layernorm")))


def test_frozen_weights_keep_their_bits_through_resumes(llama, tmp_path):
    job = llama.plus(f"--bf16 {REMAINDERS} {MUON} --save {tmp_path} --load {tmp_path} --exit-interval 1")
    job.train()
    job = job.plus(TABLES[0])
    job.plus("--zero-stage 3", dp=2).train()
    assert re.search(r"frozen: [\d,]+ parameters, in decoder.layers.\{0..2\}.input_layernorm", job.plus(TP2).train())
    first, last = (stored_weights(tmp_path / f"iter_000000{step}") for step in (1, 3))
    assert [name for name in first if not torch.equal(first[name], last[name])] == ["embedding.word_embeddings.weight"]
    with pytest.raises(UserError, match="which it had frozen; keep them frozen"):
        job.plus("--train-only-params").train()


def state_bytes(mpu, job):
    session = job.start(mpu)
    buckets = session.trainer.store.buckets
    session.close()
    moments = [flat for bucket in buckets for name, flat in bucket.state.items() if name != "weight"]
    return sum(bucket.grads.resident.nbytes for bucket in buckets), sum(flat.nbytes for flat in moments)


@pytest.mark.parametrize("stage", [1, 3])
def test_memory_and_traffic_fall_by_the_frozen_share(llama, stage):
    job = llama.plus(f"--hidden-size 256 --kv-channels 32 --ffn-hidden-size 512 --zero-stage {stage}", dp=2)
    frozen = job.plus("--freeze-params '*.layers.[02].*'")
    sizes = {name: x.numel() for name, x in reference(job.plus("--train-iters 1"))["steps"][0]["weights"].items()}
    trained = sum(size for name, size in sizes.items() if not re.search(r"layers\.[02]", name)) / sum(sizes.values())
    for before, after in zip(job.run(state_bytes)[0], frozen.run(state_bytes)[0], strict=True):
        assert after / before == pytest.approx(trained, rel=0.005)  # buckets are padded

    def count(job, kind):
        return sum(kind in each for each, _ in job.run(gemms_beside_collectives)[0])

    # The buckets of the embedding, three layers and the head, and that of the norms.
    microbatches = 3 if stage == 3 else 1
    assert (count(job, "scatter"), count(frozen, "scatter")) == (5 * microbatches + 1, 3 * microbatches + 1)
    if stage == 1:
        assert (count(job, "gather"), count(frozen, "gather")) == (6, 4)


def test_the_layers_below_the_first_trained_one_have_no_backward(llama):
    calls = []

    def hooked(setup):
        model = megalite.gpt(setup)
        for unit in model.units[1:4]:
            unit.register_forward_hook(lambda unit, *_: calls.append(torch.is_grad_enabled()))
        return model

    job = llama.plus(f"{BOTTOM[0]} --global-batch-size 2", recipe=Recipe(hooked))
    session, _ = warm_step(megalite.MPU(Layout(), 0, torch.device("cpu")), job)
    session.close()
    assert calls == [False, False, True]


def test_the_dry_run_counts_frozen_layers_and_verify_follows_them(llama, capsys):
    job = llama.plus("--hidden-size 4096 --ffn-hidden-size 8192 --num-layers 8 --dry-run")
    sizes = []
    for flags in ("", "--freeze-params 'decoder.layers.[2-7].*'"):
        run("pretrain", *job.plus(flags).argv)
        sizes.append(float(re.search(r"optimizer ([\d.]+)", capsys.readouterr().out)[1]))
    assert sizes[1] / sizes[0] == pytest.approx(0.25, abs=0.02)
    run("verify", *llama.plus(f"{BOTTOM[0]} {PP2} --world-size 2 --bf16").argv)
    assert "The layout is the same run" in capsys.readouterr().out
    assert "matches no parameter" in failure(capsys, "verify", *llama.plus("--freeze-params 'nope*'").argv)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze-params embedding", r"'embedding' matches no parameter; .* as '\*embedding\*' does"),
        ("--no-weight-decay-params 'output_layer.*'", "a tied head has the embedding's name"),
        ("--lr-scale-params 'decoder.layers.3.mlp.*=2'", "matches no parameter; the nearest name is decoder.layers"),
        ("--train-only-params '*.bias' --freeze-params '*bias'", "every parameter is frozen"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(gpt2, flags, message):
    with pytest.raises(UserError, match=message):
        gpt2.plus(flags).train()


def test_the_flags_are_checked_and_have_megatrons_spellings():
    for word in ("0.5", "a=0", "a=nan", "a=fast"):
        assert "expected PATTERN=FACTOR" in problems(f"--lr-scale-params {word}")[0]
    assert problems("--freeze-params '*.[0-11].*'") == ["--freeze-params: [0-11] matches a single digit; write {0..11}"]
    settings = parse("--freeze-params '*.{2..11}.*'").params.settings
    assert [number for number in range(30) if settings(f"decoder.layers.{number}.x").frozen] == list(range(2, 12))
    for value in ("qwen3_next", "apply_wd_to_qk_layernorm"):
        assert parse(f"--no-weight-decay-cond-type {value}").params.apply_wd_to_qk_layernorm

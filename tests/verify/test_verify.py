"""`megalite verify` passes a right layout and names the fault of a wrong one. Its ranks inherit planted faults."""

import dataclasses
import re
import sys

import pytest
import torch
import torch.nn.functional as F

from megalite.checkpoint.load import NativeCheckpoint
from megalite.commands import main
from megalite.core import mappings
from megalite.core.comm import Group
from megalite.core.kernels import compiled, pointwise
from megalite.core.optimizer import muon
from megalite.core.optimizer.optimizer import Optimizer
from megalite.core.replay import Replayed
from megalite.core.sharding import ParamSpec
from megalite.core.zero.buckets import Bucket
from megalite.core.zero.grad_reduce import GradReducer
from megalite.data.dataloader import BatchLoader
from megalite.verify.shrink import prepare
from tests.support.commands import REPOSITORY, run, torchrun
from tests.support.jobs import (
    CP2,
    EP2,
    EXPERTS,
    GEMMA,
    GPT_OSS,
    GRID,
    MLA,
    MTP,
    MUON,
    MUP,
    OLMO,
    OVERLAP,
    PP2,
    PP3,
    SHARDED,
    SP,
    TP2,
)

CONTRASTIVE = str(REPOSITORY / "examples/contrastive/pretrain_contrastive.py")
QUICK = "--global-batch-size 4 --verify-steps 1"


@pytest.fixture
def verify(capfd, monkeypatch):
    """Return the exit status and all output."""
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(job, *script):
        try:
            main(["verify", *script, "--world-size", str(job.world_size), *job.argv])
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capfd.readouterr())

    return command


@pytest.mark.parametrize(
    ("flags", "dp"),
    [
        (f"--bf16 {TP2} {SP} {PP2} {OVERLAP} --lr-warmup-iters 2", 2),
        pytest.param(f"--fp16 {GRID} --recompute-granularity full --global-batch-size 4", 1, marks=pytest.mark.slow),
        ("--zero-stage 3 --param-offload-fraction 0.5 --optimizer sgd", 3),
        (f"--bf16 {PP2} --pipeline-schedule zb-v {CP2} {EXPERTS} {EP2} --seq-length 8 --global-batch-size 6", 1),
    ],
)
def test_a_right_layout_passes_every_check(gpt2, verify, tmp_path, flags, dp):
    status, output = verify(gpt2.plus(f"{flags} --save {tmp_path}/unused", dp))
    assert status == 0, output
    for check in (
        "initial weights",
        "samples",
        "gradients before clipping",
        "gradient norm",
        "updated weights",
        "save and reshard",
        "gradient error over one process's",
        "gradient error against fp64",
        "gradient error against fp64, one process",
        "update error against fp64",
        "update error against fp64, one process",
    ):
        assert re.search(f"{check} .* ok\n", output), check
    assert "shrunk" not in output
    assert "No GPU kernel was checked" in output
    assert not list(tmp_path.iterdir())


def test_a_large_job_is_shrunk_with_its_structure_kept_and_needs_no_files(verify, gpt2):
    flags = """--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 --lr 6e-5 --bf16
        --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 1536 --train-samples 146484375
        --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16 --sequence-parallel --zero-stage 2
        --data-path /absent/data --vocab-file /absent/vocab --merge-file /absent/merges --load /absent --eod-mask-loss
        --no-compile --verify-max-ranks 8 --verify-steps 1"""
    status, output = verify(type(gpt2)(flags, dp=8))
    assert status == 0, output
    assert "8 ranks (TP 2 with SP, PP 2, DP 2, ZeRO stage 2)" in output
    assert "shrunk from 1024 ranks" in output
    assert "--hidden-size 12288 -> 32" in output


@pytest.mark.slow
def test_a_large_mixture_keeps_its_axes_and_its_schedule(verify, gpt2):
    flags = """--num-layers 61 --hidden-size 4096 --num-attention-heads 32 --seq-length 32768 --lr 6e-5 --bf16 --swiglu
        --position-embedding-type rope --micro-batch-size 1 --global-batch-size 256 --train-iters 1000 --no-compile
        --pipeline-model-parallel-size 8 --num-virtual-stages-per-pipeline-rank 4 --decoder-last-pipeline-num-layers 5
        --context-parallel-size 4 --num-experts 256 --expert-model-parallel-size 32 --moe-layer-freq [0]*3+[1]*58
        --moe-router-topk 8 --moe-router-num-groups 8 --moe-router-group-topk 4 --moe-aux-loss-coeff 0.01
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-shared-expert-intermediate-size 2048
        --mock-data --tokenizer-type NullTokenizer --vocab-size 100000 --verify-max-ranks 8 --verify-steps 2"""
    status, output = verify(type(gpt2)(flags, dp=16))
    assert status == 0, output
    assert "8 ranks (TP 1, CP 2, PP 2, DP 2, EP 2, ZeRO stage 0)" in output
    assert "--num-virtual-stages-per-pipeline-rank 4 -> 2" in output


def test_an_objective_that_spans_data_ranks_is_compared_with_joined_microbatches(gpt2, verify):
    status, output = verify(gpt2.plus(f"{TP2} --global-batch-size 8 --verify-steps 1", dp=2), CONTRASTIVE)
    assert status == 0, output
    assert "microbatches of all 2 joined" in output


def test_a_script_is_verified_or_fails_and_never_trains(gpt2, verify, tmp_path):
    script = tmp_path / "script.py"
    argv = gpt2.plus(f"--adam-eps 1e-15 --save {tmp_path}/saved {QUICK}").argv
    script.write_text(f"from megalite import pretrain\npretrain(argv={argv})")
    status, output = verify(gpt2.plus(dp=2), str(script))
    assert (status, "Comparing 2 ranks" in output, (tmp_path / "saved").exists()) == (0, True, False)
    script.write_text("import megalite")
    status, output = verify(gpt2, str(script))
    assert (status, "nothing was verified" in output) == (1, True)


def script_with_flags(folder, *names):
    """Write a script that declares these flags, each of which then overrides megalite's."""
    script = folder / "script.py"
    script.write_text(
        "import megalite\n"
        f"megalite.pretrain(extra_flags=lambda parser: [parser.add_argument(name, nargs='?') for name in {names}])"
    )
    return str(script)


@pytest.mark.parametrize("name", ["--verify-layout", "--world-size"])
def test_a_script_that_overrides_a_flag_of_the_command_is_refused(gpt2, verify, tmp_path, name):
    status, output = verify(gpt2.plus(dp=2), script_with_flags(tmp_path, name))
    assert status == 1
    assert f"has its own {name}, which overrides megalite's" in output
    assert len(output.splitlines()) == 1


def test_a_script_may_override_the_flags_that_the_checks_set(gpt2, verify, tmp_path):
    names = ("--seed", "--save", "--load", "--fp64", "--zero-stage", "--eval-iters", "--ffn-hidden-size")
    job = gpt2.plus(f"{QUICK} --hidden-size 4096 --seed text --save {tmp_path}/own --load {tmp_path}/own", dp=2)
    status, output = verify(job, script_with_flags(tmp_path, *names))
    assert status == 0, output
    assert "Comparing 2 ranks" in output
    assert "Its data is generated" in output
    assert re.search("save and reshard .* ok\n", output)
    assert not (tmp_path / "own").exists()


def test_under_torchrun_it_checks_the_ranks_that_were_started(gpt2, tmp_path):
    argv = gpt2.plus(f"{PP2} {QUICK}").argv
    result = run(*torchrun(2), REPOSITORY / "tools/verify_layout.py", *argv, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Comparing 2 ranks (TP 1, PP 2, DP 1") == 1
    assert result.stdout.count("The layout is the same run") == 1
    assert not list(tmp_path.iterdir())


def after(monkeypatch, owner, method, effect):
    original = getattr(owner, method)

    def patched(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        effect(self, *args)
        return result

    monkeypatch.setattr(owner, method, patched)


def bucket_of(buckets, name):
    return next(bucket for bucket in buckets if name in [entry.spec.name for entry in bucket.entries])


def a_gather_whose_backward_slices(monkeypatch):
    backward = staticmethod(lambda ctx, grad: (ctx.group.shard(grad, ctx.dim), None, None))
    monkeypatch.setattr(mappings._AllGather, "backward", backward)


def a_tied_embedding_sharded_at_different_offsets(monkeypatch):
    def shift(bucket, *_):
        if bucket.tied_group.index == 1:
            [entry] = bucket.entries = [dataclasses.replace(bucket.entries[0], offset=20)]
            bucket.parameters[entry.spec].data = entry.view(bucket.params.full)

    after(monkeypatch, Bucket, "__init__", shift)


def a_missing_sum_of_a_norms_gradient(monkeypatch):
    original = ParamSpec.replica_axes.fget
    name = "decoder.layers.1.pre_mlp_layernorm.weight"
    monkeypatch.setattr(
        ParamSpec, "replica_axes", property(lambda spec: ("dp",) if spec.name == name else original(spec))
    )


def a_gradient_scaled_by_a_group_size(monkeypatch):
    def scale(reducer):
        bucket = bucket_of(reducer._buckets, "embedding.position_embeddings.weight")
        bucket.grads.shard.mul_(bucket.replicas.size)

    after(monkeypatch, GradReducer, "finalize_grads", scale)


def a_stale_prefetched_weight(monkeypatch):
    original = Optimizer.step

    def step(optimizer, *args):
        weights = bucket_of(optimizer.store.buckets, "decoder.layers.1.mlp.linear_fc1.weight").params
        if weights.reshard_after_use:
            weights.start_all_gather()
            weights.copy_main_to_model = lambda: None
        original(optimizer, *args)

    monkeypatch.setattr(Optimizer, "step", step)


def ranks_that_read_the_same_samples(monkeypatch):
    original = BatchLoader._read

    def read(loader, consumed):
        shifted = original(loader, consumed + loader._mpu.dp.index)
        return [dataclasses.replace(batch, first_sample=batch.first_sample - loader._mpu.dp.index) for batch in shifted]

    monkeypatch.setattr(BatchLoader, "_read", read)


def a_load_that_forgets_a_moment(monkeypatch):
    original = NativeCheckpoint.read
    forgotten = ("exp_avg", "decoder.final_layernorm.bias")
    monkeypatch.setattr(NativeCheckpoint, "read", lambda *args: original(*args) * (args[1:3] != forgotten))


def a_reduction_in_too_few_bits(monkeypatch):
    original = Group.reduce_scatter

    def reduce_scatter(group, whole, *args, **kwargs):
        if whole.dtype == torch.float32 and group.size > 1:
            whole.copy_(whole.bfloat16())
        return original(group, whole, *args, **kwargs)

    monkeypatch.setattr(Group, "reduce_scatter", reduce_scatter)


def a_fast_kernel_that_is_wrong(monkeypatch):
    original = F.scaled_dot_product_attention

    def attend(q, *args, is_causal, **options):
        return original(q, *args, is_causal=is_causal and q.dtype == torch.float64, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)


def a_replay_of_the_captured_microbatch(monkeypatch):
    original = Replayed.__call__

    def call(replayed, hidden, context):
        first_sample = vars(replayed).setdefault("first_sample", context.first_sample)
        return original(replayed, hidden, dataclasses.replace(context, first_sample=first_sample))

    monkeypatch.setattr(Replayed, "__call__", call)


GRADIENT = "Step 1, gradients before clipping"


@pytest.mark.parametrize(
    ("plant", "flags", "dp", "message"),
    [
        (a_gather_whose_backward_slices, "", 2, f"{GRADIENT}: objective.projection.weight on rank 0"),
        (
            a_tied_embedding_sharded_at_different_offsets,
            f"{PP2} {SHARDED}",
            2,
            f"{GRADIENT}: embedding.word_embeddings.weight",
        ),
        (a_missing_sum_of_a_norms_gradient, f"{TP2} {SP}", 1, f"{GRADIENT}: decoder.layers.1.pre_mlp_layernorm.weight"),
        (a_gradient_scaled_by_a_group_size, "", 3, f"{GRADIENT}: embedding.position_embeddings.weight"),
        (a_replay_of_the_captured_microbatch, "", 1, "Step 1, "),
        (a_stale_prefetched_weight, "--zero-stage 3", 2, "Step 2, weights that layers read: decoder.layers.1.self_att"),
        (ranks_that_read_the_same_samples, "", 2, "of samples 2 to 3 on rank 1"),
        (a_load_that_forgets_a_moment, TP2, 1, "save and reshard: decoder.final_layernorm.bias (exp_avg)"),
        (a_reduction_in_too_few_bits, SHARDED, 2, "Over 3 steps, float32 gradient error over one process's"),
        (a_fast_kernel_that_is_wrong, "--bf16 --attention-dropout 0", 1, "Over 3 steps, bfloat16 gradient error"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_named(gpt2, verify, monkeypatch, plant, flags, dp, message):
    plant(monkeypatch)
    script = [CONTRASTIVE] if plant is a_gather_whose_backward_slices else []
    status, output = verify(gpt2.plus(f"{flags} --global-batch-size {4 * dp}", dp), *script)
    assert status == 1
    assert message in output
    assert "FAILS" in output
    assert "Traceback" not in output


def test_a_compiled_region_that_is_wrong_is_named(gpt2, verify, monkeypatch):
    def compile_wrongly(function, **options):
        return (lambda *args: 1.01 * function(*args)) if function is pointwise.bias_activation else function

    monkeypatch.setattr(compiled, "compile_function", compile_wrongly)
    monkeypatch.setattr(torch, "compile", lambda function: function)  # start-up's probe of the compiler
    status, output = verify(gpt2.without("--no-compile").plus("--global-batch-size 4"))
    assert status == 1
    assert "the layout or a kernel is at fault. Over 3 steps, float32 gradient error" in output
    assert "Optional kernels that ran: compiled regions, fused Adam." in output


LARGE = "--hidden-size 2048 --ffn-hidden-size 4096 --num-layers 12 --seq-length 1024 --max-position-embeddings 1024"


@pytest.mark.parametrize(
    "flags",
    [
        f"--bf16 {GEMMA} {MUON} {TP2} --fp32-residual-connection",
        f"--bf16 {OLMO} {GPT_OSS} {MUP} {MUON} {CP2} --grad-reduce-in-bf16",
        f"{MLA} {MTP} {MUON} --kv-lora-rank 512 {PP3} --pipeline-model-parallel-layout Et*7|t*5mm|L",
    ],
)
def test_a_large_job_with_variants_is_shrunk_and_passes(gpt2, verify, flags):
    status, output = verify(gpt2.plus(f"{LARGE} {flags} {QUICK} --verify-steps 2"))
    assert status == 0, output
    assert "The job is shrunk" in output
    assert re.search("Newton-Schulz error against fp64 .* ok", output)
    assert ("PP 3" in output) == (PP3 in flags)


def test_shrinking_keeps_the_stage_of_multi_token_prediction_and_mups_multiplier(gpt2):
    job = gpt2.plus(
        f"{LARGE} {MTP} --use-mup --mup-base-hidden-size 256 {PP3} --pipeline-model-parallel-layout Et*12|mm|L"
    )
    shrunk, _, _ = prepare(job.config, job.recipe, may_change_layout=True)
    assert shrunk.pipeline.pipeline_model_parallel_layout == "Ett|ttmm|L"
    assert shrunk.model.mup_width_multiplier == 8


def test_shrinking_keeps_the_last_layer_from_which_mtp_blocks_are_built(gpt2):
    layout = f"{PP2} --pipeline-model-parallel-layout Etttt|tttmmL"
    job = gpt2.plus(f"{LARGE} {MTP} --num-layers 7 --num-experts 4 --moe-layer-freq [0]+[1]*6 {layout}")
    model = prepare(job.config, job.recipe, may_change_layout=True)[0].model
    assert model.num_layers == 3
    assert model.expert_layers == [2]


def test_a_fault_in_newton_schulz_in_bf16_alone_is_found(gpt2, verify, monkeypatch):
    monkeypatch.setattr(muon, "operand", lambda x: 1.05 * x if x.dtype == torch.bfloat16 else x)
    status, output = verify(gpt2.plus(f"{MUON} {QUICK}"))
    assert status == 1
    assert "In Muon, Newton-Schulz error against fp64: a matrix of" in output

"""The packages' calls in fp64, against stand-ins on the CPU, and tests for real GPUs. tests/gpu has the null GPU's."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from megalite.cluster import launch
from megalite.config.parallel import ComputeConfig
from megalite.core.kernels.attention import CausalAttention
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels, Packages
from megalite.core.rng import DropoutMasks
from tests.support.fake_kernels import choose, lose_the_compiler, record_with_packages
from tests.support.jobs import GRID, OVERLAP, PP2, SP, TP2, assert_same_bits, assert_same_run, distance


def let_the_kernel_drop(mpu):
    choose(fused_attention_dropout=True)
    torch.seed()  # the global generator must not matter


@pytest.mark.parametrize(
    ("model", "attention", "norm"),
    [
        ("gpt2", "flash_attn_func", "fused_layer_norm_affine"),
        ("llama", "flash_attn_varlen_func", "fused_rms_norm_affine"),
    ],
)
def test_flash_attn_and_apex_are_called_rightly(model, attention, norm, request, tmp_path):
    job = request.getfixturevalue(model).plus(
        "--fp64 --attention-dropout 0 --window-size 3,0 --window-attn-skip-freq 2"
    )
    record, calls = record_with_packages(job.plus(f"{TP2} {SP}"), tmp_path)
    assert_same_run(record, job.reference())
    ranks, layers, steps, passes = 2, 3, 3, 6 * (3 + 2)  # six microbatches in each step and validation batch
    # A block's second norm is fused with its neighbours. Adam runs once for the decayed weights and once for the rest.
    expected = {attention: layers * passes, norm: (layers + 1) * passes, "multi_tensor_adam": 2 * steps}
    assert calls == {name: ranks * count for name, count in expected.items()}


def sdpa(dropout=0.0):
    device = torch.device("cpu")
    return CausalAttention(Kernels(ComputeConfig(no_compile=True), device), DropoutMasks("", dropout, range(0), device))


def test_attention_never_takes_torchs_unfused_kernel_unnoticed(monkeypatch):
    q, attention = torch.randn(1, 5, 2, 3), sdpa()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # this torch has no GPU kernel that would take it
    with pytest.warns(UserWarning, match="no fused attention takes torch.float32 heads of 3"):
        assert attention._sdpa(q, q, q, AttentionMask(q.device), None, 0.0) is None


@pytest.mark.parametrize(("dropout", "offered"), [(0.0, True), (0.125, True), (0.1, False)])
def test_cudnn_is_not_offered_a_dropout_that_torch_2_11_would_let_it_round(monkeypatch, dropout, offered):
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda call: True)
    monkeypatch.setattr(
        torch, "_fused_sdp_choice", lambda *_, **__: torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value
    )
    q = torch.randn(1, 2, 5, 8)
    assert (sdpa()._gpu_backend(q, q, q, None, dropout) is not None) == offered


def test_a_flash_attn_with_other_calls_is_not_used_and_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for functions, used in (({}, False), ({"flash_attn_varlen_func": len}, True)):
        module = SimpleNamespace(__spec__=ModuleSpec("flash_attn", None), **functions)
        monkeypatch.setitem(sys.modules, "flash_attn", module)
        packages = Packages(torch.device("cuda"))
        assert (packages.flash_attn() is module, not packages.problems) == (used, used)


def test_a_kernels_own_dropout_is_replayed_by_recomputation(gpt2):
    plain = gpt2.record(before=let_the_kernel_drop)
    assert_same_bits(gpt2.plus("--recompute-granularity full").record(before=let_the_kernel_drop), plain)
    losses = [run["steps"][0]["loss"] for run in (plain, gpt2.record(), gpt2.plus("--attention-dropout 0").record())]
    assert len(set(losses)) == 3


@pytest.mark.parametrize("flags", [OVERLAP, "--zero-stage 3 --recompute-granularity full"])
def test_the_pass_in_which_all_stages_compile_leaves_no_trace(gpt2, flags):
    job = gpt2.plus(f"--pipeline-model-parallel-size 3 {flags}", dp=2)
    assert_same_bits(job.without("--no-compile").record(before=lose_the_compiler), job.record())


def on_gpus(job, count=1):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return job.without("--no-compile").plus(on_gpus=True)


OFFLOAD = "--zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5"


@pytest.mark.parametrize(
    ("flags", "dp", "gpus"),
    [("", 1, 1), (OFFLOAD, 1, 1), (PP2, 1, 2), (OFFLOAD, 2, 2), (GRID, 1, 4), (f"{TP2} {SP} {PP2} {OVERLAP}", 2, 8)],
)
def test_gpus_have_the_reference_gradients(gpt2, flags, dp, gpus):
    job = gpt2.plus("--fp64")
    assert_same_run(on_gpus(job.plus(flags, dp), gpus).record(), job.reference())


@pytest.mark.parametrize(("flags", "dp", "gpus"), [("", 1, 1), (f"{TP2} {SP}", 1, 2), (OVERLAP, 2, 2)])
@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --initial-loss-scale 1024"])
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_gpu_kernels_round_no_worse_than_the_cpu(model, request, precision, flags, dp, gpus):
    job = request.getfixturevalue(model).plus(f"{precision} --kv-channels 16 --attention-dropout 0 --train-iters 1")
    runs = on_gpus(job.plus(flags, dp), gpus).record(), job.record(), job.reference()
    gpu, cpu, exact = (run["steps"][0]["gradients"] for run in runs)
    assert distance(gpu, exact) <= 3 * distance(cpu, exact)


def make_deterministic(mpu):
    launch.make_deterministic()


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), "gpu"])
def test_a_compiled_deterministic_run_resumes_bit_for_bit(gpt2, tmp_path, device):
    job = gpt2.plus("--bf16 --kv-channels 16 --seq-length 150 --max-position-embeddings 150 --deterministic-mode")
    job = job.plus("--global-batch-size 2 --eval-iters 0")
    job = on_gpus(job) if device == "gpu" else job.without("--no-compile")
    for flags in ("whole", "parts --exit-interval 2", f"parts --load {tmp_path}/parts"):
        job.plus(f"--save {tmp_path}/{flags}").train(before=make_deterministic)
    whole, parts = (tmp_path / name / "iter_0000003/rank_00000.safetensors" for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()

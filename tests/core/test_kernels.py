"""The choice of kernels, and the calls of flash-attn and apex against fp64 stand-ins on the CPU."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from megalite.config.parallel import ComputeConfig
from megalite.core.kernels.attention import CausalAttention
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels, Packages
from megalite.core.rng import DropoutMasks
from tests.support.fake_kernels import choose, record_with_packages
from tests.support.jobs import SP, TP2, assert_same_bits, assert_same_run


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
        "--fp64 --global-batch-size 4 --attention-dropout 0 --window-size 3,0 --window-attn-skip-freq 2"
    )
    record, calls = record_with_packages(job.plus(f"{TP2} {SP}"), tmp_path)
    assert_same_run(record, job.reference())
    ranks, layers, steps, passes = 2, 3, 3, 2 * (3 + 2)  # two microbatches in each step and validation batch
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
    gpt2 = gpt2.plus("--global-batch-size 4 --eval-iters 1")
    plain = gpt2.record(before=let_the_kernel_drop)
    assert_same_bits(gpt2.plus("--recompute-granularity full").record(before=let_the_kernel_drop), plain)
    losses = [run["steps"][0]["loss"] for run in (plain, gpt2.record(), gpt2.plus("--attention-dropout 0").record())]
    assert len(set(losses)) == 3

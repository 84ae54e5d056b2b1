"""Muon, the block variants, latent attention and multi-token prediction on the null GPU."""

import pytest
import torch

from tests.null_gpu import Machine, tracing
from tests.support.jobs import (
    CP2,
    EP2,
    EXPERTS,
    GEMMA,
    GPT_OSS,
    MLA,
    MTP,
    MUON,
    MUP,
    OLMO,
    PP2,
    SP,
    TP2,
    assert_same_run,
)
from tests.support.observe import warm_step
from tests.support.on_null_gpu import checked_kernels

A100, H100 = Machine(sm=80), Machine(sm=90)
PACKAGES = Machine(sm=80, flash_attn=True, apex=True)
BF16 = "--bf16 --attention-dropout 0"
SINKS = "--softmax-type learnable"
OFFLOAD = "--zero-stage 3 --optimizer-cpu-offload --optimizer-offload-fraction 0.6"


@pytest.mark.parametrize(
    ("flags", "dp"),
    [
        (f"{GEMMA} {MUP} {MUON} {OFFLOAD}", 2),
        (f"{OLMO} {GPT_OSS} {EXPERTS} {MUON} {TP2} {EP2}", 1),
        (f"{MLA} {MTP} {PP2} --pipeline-model-parallel-layout Ettmm|L", 1),
    ],
)
def test_a_run_in_fp64_is_the_reference_run(small_gpt2, flags, dp):
    job = small_gpt2.plus(f"--fp64 {flags}", dp)
    assert_same_run(job.plus(machine=Machine(flash_attn=True, apex=True)).record(), job.reference())


@pytest.mark.parametrize(
    ("model", "flags", "machine", "kernel"),
    [
        ("small_gpt2", SINKS, H100, "SDPA cuDNN"),
        ("small_gpt2", f"{SINKS} --kv-channels 6 --window-size 4,0", A100, "SDPA flash"),
        ("small_llama", f"{SINKS} {CP2}", A100, "SDPA flash"),
        ("small_llama", f"{SINKS} --kv-channels 6", PACKAGES, "flash-attn"),
        ("small_gpt2", "--softmax-type off-by-one", PACKAGES, "flash-attn"),
        ("small_llama", f"{SINKS} {CP2}", Machine(flash_attn_3=True), "flash-attn 3"),
        ("small_gpt2", f"{MLA} --qk-head-dim 4", H100, "SDPA cuDNN"),
        ("small_llama", f"{MLA} {MTP} {TP2} {SP}", PACKAGES, "flash-attn"),
        ("small_llama", f"{OLMO} {TP2} --attention-output-gate --fp32-residual-connection", PACKAGES, "flash-attn"),
    ],
)
def test_a_fused_kernel_is_within_rounding(request, model, flags, machine, kernel):
    assert kernel in checked_kernels(request.getfixturevalue(model).plus(f"{BF16} {flags}"), machine)


def test_sinks_with_dropout_keep_a_fused_kernel_that_stores_no_probability(small_gpt2):
    job = small_gpt2.plus(f"--bf16 {SINKS} --global-batch-size 2", machine=PACKAGES)
    [(ran, _)] = job.run(second_step)
    assert {name for name in ran if "flash" in name} == {"SDPA flash"}


def second_step(mpu, job):
    """The kernels that ran, and the host syncs."""
    session, step = warm_step(mpu, job)
    with tracing() as trace:
        step()
    session.close()
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"
    return session.kernels.ran, sum(call.kind == "sync" for call in trace)


@pytest.mark.parametrize("precision", ["medium", "high"])
def test_muon_and_mtp_add_no_host_sync_and_leave_tf32_off(small_llama, precision):
    job = small_llama.plus(f"{BF16} {MUON} {MTP} --muon-fp32-matmul-prec {precision} --zero-stage 1", 2, machine=H100)
    assert [syncs for _, syncs in job.run(second_step)] == [1, 1]

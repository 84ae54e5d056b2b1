"""Every kernel path and kind of parallelism gives the reference model's gradients on the null GPU."""

import pytest
import torch

from tests.null_gpu import Machine
from tests.support.jobs import (
    CP2,
    EP2,
    EXPERTS,
    GRID,
    OVERLAP,
    PP2,
    PP3,
    SP,
    TP2,
    WINDOWS,
    assert_same_run,
)
from tests.support.on_null_gpu import checked_kernels, one_step

MACHINES = {
    "A100": Machine(sm=80),
    "H100": Machine(sm=90),
    "A100+packages": Machine(sm=80, flash_attn=True, apex=True),
    "H100+packages": Machine(sm=90, flash_attn=True, apex=True),
}
OFFLOAD = "--zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5"
# Every token goes to every expert, so that rounding cannot change a router's choice.
ALL_EXPERTS = "--num-experts 2 --moe-router-topk 2 --moe-ffn-hidden-size 16 --moe-z-loss-coeff 0.3"

# name -> the model, its flags, and the DP size
LAYOUTS = {
    "tensor": ("gpt2", TP2, 1),
    "sequence": ("llama", f"{TP2} {SP} --tp-comm-overlap", 1),
    "2d": ("gpt2", GRID, 1),
    "1f1b": ("gpt2", f"{PP2} --recompute-granularity full", 1),
    "interleaved": ("llama", f"{PP2} --num-layers 4 --pipeline-schedule interleaved", 1),
    "zero-bubble": ("gpt2", f"{PP2} --num-layers 4 --pipeline-schedule zb-v", 1),
    "context": ("gpt2", CP2, 1),
    "packed context": ("llama", f"{CP2} {WINDOWS}", 1),
    "zero1": ("gpt2", OVERLAP, 2),
    "zero3 offloaded": ("llama", OFFLOAD, 2),
}


@pytest.fixture
def jobs(small_gpt2, small_llama):
    return {"gpt2": small_gpt2, "llama": small_llama}


@pytest.mark.parametrize(
    ("model", "flags", "dp"),
    [
        pytest.param("gpt2", "", 1, id="gpt2"),
        pytest.param("llama", f"{EXPERTS} --optimizer sgd", 1, id="llama with experts"),
        *(pytest.param(*layout, id=name) for name, layout in LAYOUTS.items()),
        pytest.param("gpt2", f"{EXPERTS} {EP2} --zero-stage 2", 2, id="experts"),
        pytest.param("gpt2", f"{PP3} --num-layers 6 --pipeline-schedule interleaved", 1, id="a middle stage"),
    ],
)
def test_a_run_in_fp64_is_the_reference_run(jobs, model, flags, dp):
    job = jobs[model].plus(f"--fp64 {flags}", dp)
    assert_same_run(job.plus(machine=MACHINES["H100+packages"]).record(), job.reference())


def backend_of(mpu, job):
    return type(torch.distributed.group.WORLD._get_backend(mpu.device)).__name__


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch has only one NCCL backend")
def test_torchs_next_nccl_backend_gives_the_reference_run(small_gpt2):
    job = small_gpt2.plus(f"--fp64 --num-layers 4 {PP2} --pipeline-schedule interleaved {OVERLAP}", 2)
    on_the_next = job.plus(machine=Machine(next_nccl=True))
    assert on_the_next.run(backend_of) == ["ProcessGroupNCCL2"] * 4
    assert_same_run(on_the_next.record(), job.reference())


def layouts_on_machines():
    """With the packages, an A100 and an H100 differ only in the experts' kernel."""
    for machine_name, machine in MACHINES.items():
        layouts = {"experts": ("llama", f"{ALL_EXPERTS} {EP2} {OVERLAP}", 2)}
        if machine_name != "A100+packages":
            layouts |= LAYOUTS
        for name, layout in layouts.items():
            yield pytest.param(machine, *layout, id=f"{name}-{machine_name}")


@pytest.mark.parametrize(("machine", "model", "flags", "dp"), list(layouts_on_machines()))
def test_a_layout_in_bf16_is_within_rounding(jobs, machine, model, flags, dp):
    ran = checked_kernels(jobs[model].plus(f"--bf16 --attention-dropout 0 {flags}", dp), machine)
    flash = "flash-attn" if machine.flash_attn else "SDPA flash"
    is_plain = model == "gpt2" and CP2 not in flags
    assert ("SDPA cuDNN" if machine.sm == 90 and is_plain else flash) in ran
    assert ("apex wgrad" in ran) == machine.apex


UNMASKED = ("SDPA flash", "SDPA cuDNN", "flash-attn", "SDPA cuDNN")  # on each of the machines
MASKED = ("SDPA flash", "SDPA flash", "flash-attn", "flash-attn")
PATHS = {
    "gpt2": ("gpt2", "--bf16", UNMASKED),
    "fp16": ("gpt2", "--fp16 --initial-loss-scale 1024", UNMASKED),
    "grouped queries": ("gpt2", "--bf16 --group-query-attention --num-query-groups 2", UNMASKED),
    "documents and windows": ("llama", f"--bf16 {WINDOWS}", MASKED),
    "windows": ("gpt2", "--bf16 --window-size 4,0", MASKED),
    "heads that need padding": ("llama", "--bf16 --kv-channels 6", MASKED),
    "experts": ("gpt2", f"--bf16 {ALL_EXPERTS}", UNMASKED),
    "many experts": ("gpt2", f"--bf16 {ALL_EXPERTS} --num-experts 4 --moe-router-topk 4", UNMASKED),  # grouped wgrads
    "fp32": ("llama", "", ("SDPA memory-efficient",) * 4),
    "fp32 without a mask": ("gpt2", "--group-query-attention --num-query-groups 2", ("SDPA memory-efficient",) * 4),
    "heads too wide for flash": ("gpt2", "--bf16 --kv-channels 264", ("SDPA memory-efficient",) * 4),
    "hashed dropout": ("gpt2", "--bf16 --deterministic-mode --attention-dropout 0.3", (None,) * 4),
}


@pytest.mark.parametrize("machine_name", MACHINES)
@pytest.mark.parametrize("path", PATHS)
def test_a_kernel_path_is_taken_and_is_within_rounding(jobs, path, machine_name):
    (model, flags, attentions), machine = PATHS[path], MACHINES[machine_name]
    expected = {attentions[list(MACHINES).index(machine_name)]} - {None}
    expected |= {"apex norms", "apex Adam"} if machine.apex else {"fused Adam"}
    if not path.startswith("fp32"):
        expected.add("apex wgrad" if machine.apex else "addmm wgrad")
    if path.endswith("experts") and machine.sm == 90:
        expected.add("grouped_mm")
    if path.endswith("experts"):
        expected.add("addmm wgrad")  # apex's takes no strided factor
    assert checked_kernels(jobs[model].plus(f"--attention-dropout 0 {flags}"), machine) == expected


EVERYTHING = {"SDPA cuDNN", "apex norms", "apex wgrad", "addmm wgrad", "apex Adam", "grouped_mm"}


@pytest.mark.parametrize(
    ("flags", "gone", "instead"),
    [
        ("--no-gradient-accumulation-fusion", "wgrad", set()),
        ("--no-persist-layer-norm", "apex norms", set()),
        ("--no-fused-adam", "apex Adam", set()),
        ("--no-moe-grouped-gemm", "grouped_mm", set()),
        ("--attention-backend flash", "SDPA cuDNN", {"flash-attn"}),
        ("--attention-backend fused --window-size 4,0", "SDPA cuDNN", {"SDPA flash"}),
        ("--attention-backend unfused", "SDPA cuDNN", set()),
    ],
)
def test_a_flag_turns_its_kernel_off_and_no_other(small_gpt2, flags, gone, instead):
    job = small_gpt2.plus(f"--bf16 --attention-dropout 0 {ALL_EXPERTS} {flags}")
    assert (
        checked_kernels(job, MACHINES["H100+packages"])
        == {name for name in EVERYTHING if not name.endswith(gone)} | instead
    )


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("--attention-dropout 0.1", "SDPA flash"),
        ("--attention-dropout 0.125", "SDPA cuDNN"),
        ("--attention-dropout 0 --attention-backend flash", "SDPA flash"),
    ],
)
def test_cudnn_gets_only_a_dropout_that_it_does_not_round(small_gpt2, flags, kernel):
    [(_, _, ran)] = small_gpt2.plus(f"--bf16 {flags}", machine=MACHINES["H100"]).run(one_step)
    assert kernel in ran

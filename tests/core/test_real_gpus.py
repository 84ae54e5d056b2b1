"""Tests for a machine with GPUs, which skip elsewhere. tests/gpu runs the CUDA code without one."""

import pytest
import torch

from megalite.cluster import launch
from tests.support.jobs import GRID, OVERLAP, PP2, SP, TP2, assert_same_run, distance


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

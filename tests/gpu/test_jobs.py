"""Whole jobs, as a user starts them."""

import json
import os
import re
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from examples.demo import TOKENIZER, prepare_data
from megalite.cluster.watchdog import watch_for_hangs
from tests.null_gpu import REPOSITORY, Machine
from tests.support.commands import torchrun
from tests.support.jobs import OVERLAP, PP3, distance, logged

PRETRAIN = REPOSITORY / "pretrain_gpt.py"
MEGALITE = (sys.executable, "-m", "megalite")
TEXT_JOB = f"""--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --bf16 --no-compile
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --attention-dropout 0
    --reset-attention-mask --reset-position-ids --micro-batch-size 4 --global-batch-size 8 --train-iters 20 --lr 5e-3
    --data-path python_text_document --split 96,2,2 {TOKENIZER} --log-interval 1 --eval-iters 1""".split()


def succeeds(machine, *command, **options):
    result = machine.run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_real_text_is_trained_on_saved_resumed_and_exported_as_on_the_cpu(tmp_path):
    prepare_data(tmp_path)
    cpu, gpu = Machine(gpus=0), Machine(flash_attn=True, apex=True)
    on_cpu = succeeds(cpu, sys.executable, PRETRAIN, *TEXT_JOB, "--save", "cpu", cwd=tmp_path)
    job = [PRETRAIN, *TEXT_JOB, "--save", "gpu", "--load", "gpu", "--async-save"]
    first = succeeds(gpu, *torchrun(2), *job, *OVERLAP.split(), "--exit-interval", 10, cwd=tmp_path)
    resumed = succeeds(gpu, sys.executable, *job, "--optimizer-cpu-offload", cwd=tmp_path)
    assert ("on 1 x cpu" in on_cpu, "on 2 x cuda" in first, "on 1 x cuda" in resumed) == (True, True, True)
    assert "attention by flash-attn, norms by apex" in first

    expected = logged(on_cpu, "lm loss")
    losses = logged(first, "lm loss") | logged(resumed, "lm loss")
    print("the losses differ by at most", max(abs(losses[step] / loss - 1) for step, loss in expected.items()))
    assert list(logged(resumed, "lm loss")) == list(range(11, 21))
    assert expected[20] < expected[1] - 0.5  # far more than the tolerance below
    assert losses == pytest.approx(expected, rel=2**-9)  # half a unit in bf16's last place

    in_fp32 = [flag for flag in TEXT_JOB if flag != "--bf16"]
    succeeds(cpu, sys.executable, PRETRAIN, *in_fp32, "--save", "fp32", cwd=tmp_path)
    exports = {}
    for name, machine in (("fp32", cpu), ("cpu", cpu), ("gpu", gpu)):
        succeeds(machine, *MEGALITE, "convert", "--load", name, "--to-hf", f"{name}-hf", cwd=tmp_path)
        assert json.loads((tmp_path / f"{name}-hf/config.json").read_text())["model_type"] == "llama"
        exports[name] = {key: x.double() for key, x in load_file(tmp_path / f"{name}-hf/model.safetensors").items()}
    # Adam amplifies rounding, so bf16 runs end about 2% from the fp32 run, each in its own direction.
    assert distance(exports["gpu"], exports["fp32"]) < 1.25 * distance(exports["cpu"], exports["fp32"])

    flags = ["--load", "gpu", "--prompt", "Return the", "--tokens-to-generate", 4, "--top-k", 1]
    samples = [succeeds(machine, *MEGALITE, "generate", *flags, cwd=tmp_path) for machine in (cpu, gpu)]
    assert samples[0] == samples[1]


def test_after_a_timeout_in_nccl_the_restart_runs_to_its_end(small_gpt2, tmp_path):
    job = small_gpt2.plus(f"--bf16 --save {tmp_path} --load {tmp_path} --save-interval 1 --train-iters 3")
    result = Machine().run(
        *torchrun(2),
        "--max-restarts=1",
        REPOSITORY / "tests/gpu/hanging_rank.py",
        *job.plus("--distributed-timeout-minutes 0.25").argv,
        TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC="3",  # 480 by default
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "collective operation timeout" in result.stderr
    assert result.stdout.count("before the start of training step") == 2
    assert list(logged(result.stdout, "lm loss")) == [1, 2, 3]


def test_a_pipeline_prints_no_warning_of_torchs(small_gpt2):
    job = small_gpt2.plus(f"--bf16 --num-layers 3 {PP3} --distributed-timeout-minutes 5")
    result = Machine().run(*torchrun(3), PRETRAIN, *job.argv)
    assert (result.returncode, result.stderr) == (0, "")


def stuck_in_backward(grad):
    time.sleep(2)


def watch_a_backward(mpu, job, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    x = torch.ones(1, device=mpu.device, requires_grad=True)
    y = 2 * x
    y.register_hook(stuck_in_backward)
    with watch_for_hangs(mpu, torch.distributed.HashStore(), timeout=1, may_idle=True):
        torch.autograd.grad(y, x)


def test_the_report_of_a_hang_shows_the_thread_of_backward(small_gpt2, tmp_path):
    small_gpt2.plus(machine=Machine()).run(watch_a_backward, tmp_path / "log")
    assert re.search(r"thread of backward, at\n.* in stuck_in_backward", (tmp_path / "log").read_text())

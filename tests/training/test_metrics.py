"""The training log, TensorBoard and W&B."""

import json
import os
import re
import statistics

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megalite.checkpoint.format import read_manifest
from megalite.cluster.device import peak_flops
from megalite.config.model import ModelConfig, flops_per_token
from megalite.training.loop import train
from tests.support.data import write_dataset
from tests.support.jobs import PP2, SHARDED, TP2, distance, logged

MEGATRONS_LINE = (
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration        2/       3 \| consumed samples:           24 \|"
    r" elapsed time per iteration \(ms\): \d+\.\d \| throughput per GPU \(TFLOP/s/GPU\): \d+\.\d \|"
    r" learning rate: 1\.000000E-02 \| global batch size:    12 \| lm loss: \d\.\d{6}E\+00 \| loss scale: 1\.0 \|"
    r" grad norm: \d+\.\d{3} \| num zeros: \d+\.0 \| params norm: \d+\.\d{3} \|"
    r" number of skipped iterations:   0 \| number of nan iterations:   0 \|"
)
ADDED = r" tokens per second: \d+ \| time remaining: \d+:\d\d:\d\d \|"


def test_log_lines_are_megatrons_and_count_each_element_once(gpt2):
    job = gpt2.plus("--fp64 --log-throughput --log-params-norm --log-num-zeros-in-grad --eval-interval 2")
    job = job.plus("--untie-embeddings-and-output-weights --optimizer sgd --position-embedding-type rope")
    log = job.plus(f"{TP2} {PP2} {SHARDED} --make-vocab-size-divisible-by 8", dp=2).train()
    assert len(re.findall(f"^{MEGATRONS_LINE}{ADDED}$", log, re.MULTILINE)) == 1
    for place in ("2", "3 on validation set", "3 on test set"):
        line = rf" validation loss at iteration {place} \| lm loss value: \d\.\d{{6}}E\+00 \| lm loss PPL: \S+ \| "
        assert re.search(f"^-+\n{line}\n-+$", log, re.MULTILINE)
    assert "[after training is done] datetime: " in log

    step = job.record(untidy=False)["steps"][1]
    assert logged(log, "lm loss")[2] == pytest.approx(step["loss"], abs=1e-6)
    assert logged(log, "params norm")[2] == round(distance(step["weights"], dict.fromkeys(step["weights"], 0)), 3)
    assert logged(log, "num zeros")[2] == sum((gradient == 0).sum() for gradient in step["gradients"].values()) > 0


def test_a_line_holds_the_mean_loss_of_its_interval_and_validation_leaves_training_alone(gpt2):
    each = logged(gpt2.plus("--train-iters 6").train(), "lm loss")
    means = logged(gpt2.plus("--train-iters 6 --log-interval 3 --eval-interval 1").train(), "lm loss")
    expected = {1: each[1], **{end: statistics.fmean(each[end - back] for back in range(3)) for end in (3, 6)}}
    assert means == pytest.approx(expected, abs=1e-6)


def test_a_batch_with_no_counted_token_has_no_loss(gpt2, tmp_path):
    write_dataset(str(tmp_path / "ends"), [[96]] * 400, 97)
    log = gpt2.plus(f"--data-path {tmp_path}/ends").train()
    assert set(logged(log, "lm loss").values()) == set(logged(log, "grad norm").values()) == {0}
    assert "warning: no token of the validation data has a loss" in log
    assert "lm loss value" not in log


def test_such_a_batch_stays_out_of_the_means(gpt2, corpus, tmp_path):
    write_dataset(str(tmp_path / "ends"), [[96]] * 400, 97)
    job = gpt2.plus(f"--data-path 1 {corpus} 3 {tmp_path}/ends --global-batch-size 2 --train-iters 4 --eval-iters 0")
    counted = [loss for loss in logged(job.train(), "lm loss").values() if loss]
    log = job.plus(f"--log-interval 4 --skip-grad-norm-spikes 5 --save {tmp_path}/run").train()
    assert logged(log, "lm loss")[4] == pytest.approx(statistics.fmean(counted), abs=1e-6)
    assert read_manifest(tmp_path / "run/iter_0000004").run.progress.grad_norms_seen == len(counted) == 2


def train_with_offline_wandb(mpu, job, folder):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=folder)
    train(job.config, mpu, job.recipe)


def test_tensorboard_and_wandb_get_megatrons_tags(gpt2, tmp_path):
    job = gpt2.plus(f"{PP2} --eval-interval 2 --log-timers-to-tensorboard --log-validation-ppl-to-tensorboard")
    dashboards = f"--tensorboard-dir {tmp_path}/events --wandb-project p --wandb-save-dir {tmp_path}/wandb"
    job.plus(dashboards).run(train_with_offline_wandb, str(tmp_path))
    expected = logged(job.train(), "lm loss")

    events = EventAccumulator(str(tmp_path / "events")).Reload()
    tags = {"learning-rate", "grad-norm", "loss-scale", "batch-size", "iteration-time", "lm loss validation ppl"}
    assert tags <= set(events.Tags()["scalars"])
    assert {event.step: event.value for event in events.Scalars("lm loss")} == pytest.approx(expected)
    assert [event.step for event in events.Scalars("lm loss vs samples")] == [12, 24, 36]

    [record] = tmp_path.glob("wandb/**/offline-run-*/*.wandb")
    values = re.findall(rb"\x07lm loss\x82\x01.(\d\.\d+)", record.read_bytes(), re.DOTALL)  # its history, in protobuf
    assert [json.loads(value) for value in values] == pytest.approx(list(expected.values()))


def test_a_broken_dashboard_does_not_stop_training(gpt2, tmp_path):
    (tmp_path / "file").touch()
    log = gpt2.plus(f"--tensorboard-dir {tmp_path}/file/events").train()
    assert "warning: nothing more is sent to tensorboard" in log
    assert len(logged(log, "lm loss")) == 3


def test_flops_are_six_for_each_multiplied_weight_and_half_of_attention():
    sizes = {"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32}
    llama3_8b = ModelConfig(**sizes, group_query_attention=True, num_query_groups=8, swiglu=True)
    multiplied = 8_030_261_248 - 128256 * 4096 - 65 * 4096  # its published size, less the input table and the norms
    assert flops_per_token(llama3_8b, 128256, 8192) == 6 * multiplied + 6 * 32 * 8192 * 4096


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA H100 PCIe", 756e12), ("?", None)]
)
def test_mfu_needs_a_known_peak(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda", 0), torch.bfloat16) == peak


def offline(mpu):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def offline_and_failing(mpu):
    import wandb

    def fail(*args, **kwargs):
        raise wandb.Error("no space")

    offline(mpu)
    wandb.Run.log = fail


@pytest.mark.slow
def test_a_resumed_job_continues_its_wandb_run_and_survives_its_failure(gpt2, tmp_path):
    def train(flags, before=offline):
        log = gpt2.plus(f"--wandb-project p --save {tmp_path} {flags}").train(before=before)
        return log, {path.name for path in tmp_path.glob("wandb/**/offline-run-*/*.wandb")}  # run-ID.wandb

    log, first = train("--exit-interval 1")
    assert (len(first), "warning" in log) == (1, False)
    log, resumed = train(f"--load {tmp_path}")
    assert (resumed, "warning" in log, len(list(tmp_path.glob("wandb/**/offline-run-*")))) == (first, False, 2)
    log, afresh = train("", offline_and_failing)
    assert (len(afresh), len(logged(log, "lm loss")), log.count("nothing more is sent to wandb")) == (2, 3, 1)

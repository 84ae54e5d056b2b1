"""The statistics of each layer and the loss of each corpus, against the reference model in fp64."""

import math
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megalite
from megalite.training.bad_steps import SPIKE_WINDOW
from megalite.training.loop import train
from megalite.training.recipe import Recipe
from tests.support.checkpoints import contents, stored_weights
from tests.support.data import write_dataset
from tests.support.jobs import CP2, EP2, EXPERTS, GEMMA, GRID, MUON, PP2, REMAINDERS, SHARDED, SP, TP2
from tests.support.observe import OperatorObserver, warm_step
from tests.support.reference_gpt import ReferenceGPT


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """The ids of low are below 48, and those of high are not."""
    folder = tmp_path_factory.mktemp("blend")
    generator = np.random.default_rng(0)
    for name, first in (("low", 0), ("high", 48)):
        documents = [[*generator.integers(first, first + 48, size=generator.integers(2, 9)), 96] for _ in range(200)]
        write_dataset(folder / name, documents, 97)
    return f"--data-path 2 {folder}/low 1 {folder}/high --eval-iters 0 --seq-length 8"


class Watched(ReferenceGPT):
    outputs = None

    def keep(self, name, x):
        self.outputs[name].append(x.detach().flatten())
        return x

    def embed(self, *args):
        return self.keep("embedding", super().embed(*args))

    def block(self, x, layer, *args):
        return self.keep(layer, super().block(x, layer, *args))

    def hidden(self, *args):
        return self.keep("decoder.final_layernorm", super().hidden(*args))


def expected_values(job, weights):
    """Those of the first step, from these initial weights."""
    samples = [job.samples()[0][index] for index in range(job.config.global_batch_size)]
    model = Watched(job.argv, lambda name, shape: weights[name])
    model.outputs = defaultdict(list)
    values = {}
    for corpus in ("low", "high"):
        own = {n: x for n, x in enumerate(samples) if (x.min() < 48) == (corpus == "low")}
        counts = [np.count_nonzero(x[:-1] != 96) for x in own.values()]
        values[f"lm loss by corpus/{corpus}"] = np.average(
            [model.loss([x], n).item() for n, x in own.items()], weights=counts
        )
    model.outputs.clear()
    _, gradients, _ = model.step(samples, 0)
    values |= {f"layer-activation-rms/{name}": torch.cat(x).square().mean().sqrt() for name, x in model.outputs.items()}
    updates = {name: weight - weights[name] for name, weight in model.weights.items()}
    for quantity, tensors in (("grad", gradients), ("weight", model.weights), ("update", updates)):
        squares = defaultdict(float)
        for name, x in tensors.items():
            squares[re.match(r"embedding|output_layer|decoder\.(layers\.\d|final_layernorm)", name)[0]] += (
                x.square().sum().item()
            )
        values |= {f"layer-{quantity}-norm/{layer}": math.sqrt(square) for layer, square in squares.items()}
    for name in model.routed:
        values[f"layer-expert-load/{name.removesuffix('.mlp')}"] = model.load(name).max() / model.load(name).mean()
    return {tag: float(value) for tag, value in values.items()}


def metrics_of_steps(mpu, job):
    seen = []

    class Watch(megalite.Callback):
        def after_step(self, event):
            seen.append(event.metrics)

    train(job.config, mpu, job.recipe, callbacks=[Watch()])
    return seen


@pytest.mark.parametrize(
    ("model", "flags", "layout", "dp"),
    [
        ("gpt2", "--loss-scale 8 --num-layers 6", f"{TP2} {SP} {PP2} --pipeline-schedule zb-v {SHARDED}", 2),
        ("llama", f"{MUON} {GEMMA}", f"{GRID} --zero-stage 3 --optimizer-cpu-offload", 1),
        ("llama", EXPERTS, f"{CP2} {EP2} --recompute-granularity full --zero-stage 2", 2),
    ],
)
def test_the_statistics_are_those_of_one_process(request, blend, tmp_path, model, flags, layout, dp):
    job = request.getfixturevalue(model).plus(f"{blend} --fp64 --train-iters 1 {flags} --init-method-std 0.3")
    job = job.without("--swiglu") if "geglu" in flags else job
    job.plus(f"--lr 0 --save {tmp_path}").train()
    expected = expected_values(job, stored_weights(tmp_path / "iter_0000001"))
    ranks = job.plus(f"{layout} --log-layer-stats-interval 1", dp).run(metrics_of_steps)
    assert all(rank == ranks[0] for rank in ranks)
    actual = {tag: x for tag, x in ranks[0][0].items() if "/" in tag and not re.search("idle|balancing|z_loss", tag)}
    assert actual == pytest.approx(expected, rel=1e-9)


def test_they_reach_the_dashboard_and_change_no_bit(llama, blend, tmp_path):
    job = llama.plus(f"{blend} {EXPERTS} --bf16 {REMAINDERS} --train-iters 4 {PP2}")
    job.plus(f"--save {tmp_path}/plain").train()
    flags = f"--log-layer-stats-interval 2 --moe-per-layer-logging --tensorboard-dir {tmp_path}/events"
    job.plus(f"--save {tmp_path}/watched {flags}").train()
    assert contents(tmp_path / "watched/iter_0000004") == contents(tmp_path / "plain/iter_0000004")
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    for tag in ("layer-update-norm/decoder.layers.0", "layer-expert-load/decoder.layers.2", "lm loss by corpus/low"):
        assert [event.step for event in events.Scalars(tag) if event.value > 0] == [2, 4]
    assert [event.step for event in events.Scalars("moe/load_balancing_loss_layer_2")] == [1, 2, 3, 4]
    assert [event.step for event in events.Scalars("lm loss vs tokens")] == [96, 192, 288, 384]


def operators_of_a_step(mpu, job):
    session, step = warm_step(mpu, job)
    names = []
    with OperatorObserver(lambda name, result: names.append(name)):
        step()
    session.close()
    return names


def test_other_steps_run_no_further_operator(gpt2):
    plain = gpt2.run(operators_of_a_step)
    assert gpt2.plus("--log-layer-stats-interval 3 --skip-grad-norm-spikes 5").run(operators_of_a_step) == plain
    assert len(gpt2.plus("--log-layer-stats-interval 2").run(operators_of_a_step)[0]) > len(plain[0])


def with_a_spike_in_layer_1(setup):
    model = megalite.gpt(setup)
    layer = model.units[2]

    def add_gradient(module, args, output):
        x, context = output[0], args[1]
        weight = layer.pre_mlp_layernorm.weight
        if context.first_sample >= 12 * (SPIKE_WINDOW + 20):
            x = x + 1e4 * (weight - weight.detach())
        return x, None

    layer.register_forward_hook(add_gradient)
    return model


def test_a_spike_names_its_layer_and_the_corpus_with_the_highest_loss(gpt2, tmp_path):
    write_dataset(tmp_path / "easy", [[1] * 30] * 200, 97)
    write_dataset(tmp_path / "noise", np.random.default_rng(0).integers(96, size=(200, 30)), 97)
    job = gpt2.plus(f"--data-path 3 {tmp_path}/easy 1 {tmp_path}/noise --eval-iters 0 --skip-grad-norm-spikes 10")
    job = job.plus(f"--train-iters {SPIKE_WINDOW + 21} --num-layers 2 --micro-batch-size 12 {PP2}", strict=False)
    log = job.plus(recipe=Recipe(with_a_spike_in_layer_1)).train()
    (line,) = re.findall(r"step \d+ is a spike.*", log)
    assert "the squared norm is largest in decoder.layers.1 (100%); the loss is " in line
    assert re.search(
        r"the corpora with the highest are noise \(\S+\), easy \(\S+\); the worst sample is 4\d\d of noise", line
    )

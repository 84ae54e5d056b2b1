"""The planner, `verify` and the FLOP count follow the layer specs, and know nothing of the flags behind them."""

import dataclasses
from dataclasses import dataclass

import pytest

from megalite.checkpoint.resume import find_resume_source, resolve_job
from megalite.config import model_specs
from megalite.config.model import flops_per_token
from megalite.model.block import SUBLAYERS
from megalite.model.mlp import MLP
from megalite.planner.hardware import Cluster
from megalite.planner.predictor import Predictor
from megalite.training.recipe import Recipe
from megalite.verify.shrink import prepare
from tests.support.jobs import Job

LARGE = """--num-layers 12 --hidden-size 1024 --num-attention-heads 8 --seq-length 512 --position-embedding-type rope
    --micro-batch-size 1 --train-iters 1 --lr 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 999 --bf16"""


@dataclass(frozen=True)
class WideMLPSpec:
    width = 16 * 1024
    activation = "gelu_tanh"
    bias = True
    input_matrices = 1

    def flops_per_token(self, hidden_size, seq_length):
        return 12 * hidden_size * self.width


def test_a_new_kind_of_layer_reaches_the_flops_the_planner_and_verify(monkeypatch):
    def measure():
        config = Job(LARGE).config
        prediction = Predictor(Cluster.of("h100"), 1000)(config)
        return flops_per_token(config.model, 1000, 512), prediction.memory.weights, prediction.time.seconds

    flops, weights, seconds = measure()
    usual = model_specs._feed_forward_spec
    monkeypatch.setattr(model_specs, "_feed_forward_spec", lambda c, n: WideMLPSpec() if n == 9 else usual(c, n))
    monkeypatch.setitem(SUBLAYERS, WideMLPSpec, MLP)
    more_flops, more_weights, more_seconds = measure()
    extra_width = (16 - 4) * 1024
    assert more_flops - flops == 12 * 1024 * extra_width
    assert more_weights - weights == 2 * (2 * 1024 + 1) * extra_width
    assert more_seconds > seconds
    shrunk, _, _ = prepare(Job(LARGE).config, Recipe(), may_change_layout=True)
    assert WideMLPSpec() in [spec.feed_forward for spec in shrunk.model.layer_specs]


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("", 2),
        ("--window-size 127,0 --window-attn-skip-freq 6", 2),
        ("--window-size 127,0 --window-attn-skip-freq 4 --num-experts 4 --moe-layer-freq [0]*5+[1]*7", 4),
    ],
)
def test_verify_shrinks_the_depth_and_keeps_every_distinct_layer(flags, layers):
    def kinds(model):
        return {(bool(spec.mixer.window), type(spec.feed_forward)) for spec in model.layer_specs}

    config = Job(f"{LARGE} {flags}").config
    shrunk, _, _ = prepare(config, Recipe(), may_change_layout=True)
    assert (shrunk.model.num_layers, kinds(shrunk.model)) == (layers, kinds(config.model))


def test_flags_for_some_layers_give_those_layers():
    model = Job(f"{LARGE} --window-size 7,0 --window-attn-skip-freq 3 --num-experts 4 --moe-layer-freq 2").config.model
    chosen = [5, 2, 0, 1, 2]
    fewer = dataclasses.replace(model, **model.flags_for_layers(chosen))
    assert fewer.layer_specs == [model.layer_specs[layer] for layer in chosen]


def test_fine_tuning_warns_of_a_variant_that_changes_no_shape(gpt2, tmp_path, monkeypatch):
    job = gpt2.plus("--train-iters 1 --eval-iters 0")
    job.plus(f"--save {tmp_path}").train()
    usual = model_specs._attention_spec

    def with_a_window(config, layer):
        spec = usual(config, layer)
        return dataclasses.replace(spec, window=3) if layer == 2 and config.hidden_dropout == 0 else spec

    monkeypatch.setattr(model_specs, "_attention_spec", with_a_window)
    config, lines = job.plus(f"--load {tmp_path} --finetune --hidden-dropout 0 --attention-dropout 0").config, []
    resolve_job(config, find_resume_source(config.checkpoint), lines.append, own_data=False)
    assert lines == [
        "warning: mixer.window of layer 2 is None in the checkpoint, but 3 here, so the model computes otherwise"
    ]


def test_every_changed_variant_is_reported_once(llama, tmp_path):
    job = llama.plus("--train-iters 1 --eval-iters 0")
    job.plus(f"--save {tmp_path} --no-rope-freq 2 --residual-multiplier 0.2 --softmax-type off-by-one").train()
    config, lines = job.plus(f"--load {tmp_path} --finetune --rotary-base 70").config, []
    resolve_job(config, find_resume_source(config.checkpoint), lines.append, own_data=False)
    assert [line.split()[1] for line in lines] == [
        "--rotary-base",
        "mixer.softmax_type",
        "residual_multiplier",
        "mixer.rope",
    ]

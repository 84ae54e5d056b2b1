"""A unit may pass on several tensors and return several named losses, in any layout."""

import pytest
import torch

import megalite
from megalite.errors import UserError
from megalite.training.recipe import Recipe
from tests.support.jobs import PP2, PP3, SP, TP2, assert_same_run, logged
from tests.support.reference_gpt import ReferenceGPT

SHAPE = (18, 20)


class Fork(megalite.Unit):
    def forward(self, hidden, context):
        return (hidden, hidden.sin(), hidden.cos()), None  # nothing ever reads the third


class BesideSkip(megalite.Unit):
    is_layer = True

    def __init__(self, block):
        super().__init__()
        self.name, self.block = block.name, block

    def forward(self, hidden, context):
        return (self.block(hidden[0], context)[0], *hidden[1:]), None


class Join(megalite.Unit):
    loss_name = ("square", "cube")

    def forward(self, hidden, context):
        stream, skip, _ = hidden
        return stream + skip, {"cube": (stream / 8).pow(3).mean(), "square": (stream / 8 * skip).square().mean()}


def with_skip_connection(setup, shapes=(SHAPE,) * 3):
    embedding, *blocks, norm = megalite.gpt(setup).units
    return megalite.Model([embedding, Fork(), *map(BesideSkip, blocks), Join(), norm], hidden_shape=shapes)


class SkipReference(ReferenceGPT):
    def weight(self, name, *shape):
        if name.startswith("decoder.layers."):
            parts = name.split(".")
            name = ".".join([*parts[:3], "block", *parts[3:]])
        return super().weight(name, *shape)

    def norm(self, x, name):
        if name == "decoder.layers.0.input_layernorm":
            self.skip = x.sin()
        if name == "decoder.final_layernorm":
            self.extra.append((x / 8).pow(3).mean() + (x / 8 * self.skip).square().mean())
            x = x + self.skip
        return super().norm(x, name)

    def loss(self, samples, first_sample=None):
        self.extra = []
        return super().loss(samples, first_sample) + torch.stack(self.extra).mean()


@pytest.mark.parametrize(
    "layout", ["--recompute-granularity full --recompute-num-layers 2", f"{PP3} {TP2} {SP} --pipeline-schedule zb-h1"]
)
def test_a_skip_connection_and_named_losses_have_the_reference_gradients(gpt2, layout):
    job = gpt2.plus(f"--fp64 --train-iters 2 --eval-iters 1 {layout}", recipe=Recipe(model=with_skip_connection))
    assert_same_run(job.record(), job.reference(model=SkipReference))


def test_each_named_loss_is_logged(gpt2):
    log = gpt2.plus("--train-iters 1 --eval-iters 1", recipe=Recipe(model=with_skip_connection)).train()
    assert logged(log, "square")[1] > 0
    assert logged(log, "cube")[1] != logged(log, "square")[1]
    assert "| square value: " in log


def with_one_shape(setup):
    return with_skip_connection(setup, shapes=None)


def test_a_pipeline_needs_every_tensors_shape(gpt2):
    with pytest.raises(UserError, match=r"must pass on torch.float32 \(18, 20\), not .* and .* and .*hidden_shape"):
        gpt2.plus(PP2, recipe=Recipe(model=with_one_shape)).train()


def test_a_loss_that_was_not_declared_is_refused(gpt2, capsys, monkeypatch):
    monkeypatch.setattr(Join, "loss_name", "square")
    with pytest.raises(SystemExit, match="1"):
        megalite.pretrain(model=with_skip_connection, argv=gpt2.argv)
    assert "loss_name is the tuple of its keys" in capsys.readouterr().err

"""A GPT that a script has changed through the public API has the gradients of a plain model with the same change."""

import math
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import megalite
from examples.custom_block.pretrain_custom import gated_gpt
from megalite.core.layout import Layout
from megalite.errors import UserError
from megalite.training.recipe import Recipe
from tests.support.jobs import CP2, EXPERTS, GRID, PP2, SP, TP2, assert_same_bits, assert_same_run
from tests.support.ranks import run_ranks
from tests.support.reference_gpt import ReferenceGPT

EVEN = "--seq-length 12 --max-position-embeddings 12 --global-batch-size 8 --train-iters 2 --eval-iters 1 --fp64"


class GatedReference(ReferenceGPT):
    def attention(self, x, name, positions, visible, sample, layer):
        f = self.flags
        heads, size = f.num_attention_heads, f.kv_channels
        projected = self.linear(x, f"{name}.qkv_and_gate", 4, heads * size, bias=True)
        q, k, v, gate = projected.view(len(x), 4, heads, size).permute(1, 2, 0, 3)
        q = q * self.weight(f"{name}.temperature", heads)[:, None, None]
        if f.position_embedding_type == "rope":
            q, k = self.rotate(q, positions, layer), self.rotate(k, positions, layer)
        probabilities = (q @ k.mT / math.sqrt(size)).masked_fill(~visible, -math.inf).softmax(-1)
        gated = self.dropout(probabilities, name, sample, f.attention_dropout) @ v * gate.sigmoid()
        gated = self.dropout(torch.cat(list(gated), dim=-1), f"{name}.gated", sample, f.hidden_dropout)
        return self.linear(gated, f"{name}.output", f.hidden_size, bias=True)


@pytest.mark.parametrize(
    ("model", "layout", "dp"),
    [
        ("gpt2", f"{GRID} --recompute-granularity full", 1),
        ("llama", f"{TP2} {SP} {CP2} {PP2} --pipeline-schedule zb-h1", 1),
        ("llama", f"{EXPERTS} --zero-stage 3 --expert-model-parallel-size 2", 2),
    ],
)
def test_the_examples_attention_is_the_same_run(model, layout, dp, request):
    job = request.getfixturevalue(model).plus(f"{EVEN} {layout}", dp, recipe=Recipe(model=gated_gpt))
    assert_same_run(job.record(), job.reference(model=GatedReference))


class NarrowValues(torch.nn.Module):
    """Latent attention's needs: values that are narrower than the keys, and another softmax scale."""

    cuts_sequences = True

    def __init__(self, name, setup):
        super().__init__()
        self.qkv = megalite.ColumnParallelLinear(20, 6 * 11, setup.mpu)
        dropout = setup.flags.attention_dropout
        self.attention = megalite.DotProductAttention(name, setup, heads=6, dropout=dropout, softmax_scale=0.9)
        self.output = megalite.RowParallelLinear(6 * 3, 20, setup.mpu)

    def forward(self, x, context):
        q, k, v = self.qkv(x, context.sink).unflatten(-1, (-1, 11)).split([4, 4, 3], dim=-1)
        return self.output(self.attention(q, k, v, context))


class TanhMLP(torch.nn.Module):
    cuts_sequences = True

    def __init__(self, setup):
        super().__init__()
        self.up = megalite.ColumnParallelLinear(20, 14, setup.mpu)
        self.down = megalite.RowParallelLinear(14, 20, setup.mpu)

    def forward(self, x, context):
        return self.down(self.up(x, context.sink).tanh(), context.sink)


def with_other_sublayers(setup):
    model = megalite.gpt(setup)
    for block in model.units[1:-1]:
        block.self_attention = NarrowValues(f"{block.name}.self_attention", setup)
        block.mlp = TanhMLP(setup)
    return model


class OtherSublayersReference(ReferenceGPT):
    def attention(self, x, name, positions, visible, sample, layer):
        q, k, v = self.linear(x, f"{name}.qkv", 66).view(len(x), 6, 11).transpose(0, 1).split([4, 4, 3], dim=-1)
        probabilities = (0.9 * q @ k.mT).masked_fill(~visible, -math.inf).softmax(-1)
        attended = self.dropout(probabilities, name, sample, self.flags.attention_dropout) @ v
        return self.linear(torch.cat(list(attended), dim=-1), f"{name}.output", 20)

    def mlp(self, x, name, width):
        return self.linear(self.linear(x, f"{name}.up", 14).tanh(), f"{name}.down", 20)

    def mixture(self, x, name, use):
        return self.mlp(x, name, None)


@pytest.mark.parametrize("flags", [f"{TP2} {CP2} {EXPERTS}", "--attention-dropout 0"])  # by matmuls, and by SDPA
def test_replaced_sublayers_are_the_same_run(gpt2, flags):
    recipe = Recipe(model=with_other_sublayers)
    job = gpt2.plus(f"{EVEN} --recompute-activations --recompute-modules mlp moe {flags}", recipe=recipe)
    assert_same_run(job.record(), job.reference(model=OtherSublayersReference))


def hooked_everywhere(setup):
    model = megalite.gpt(setup)
    for block in model.units[1:-1]:
        for name, module in block.named_modules():
            if name.endswith(("layernorm", "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "mlp")):
                module.register_forward_hook(lambda module, inputs, output: 0.8 * output)
    return model


class HookedReference(ReferenceGPT):
    def norm(self, x, name):
        return super().norm(x, name) * (1 if "final" in name else 0.8)

    def linear(self, x, name, *outputs, bias=None):
        return super().linear(x, name, *outputs, bias=bias) * (0.8 if ".linear_" in name else 1)

    def mlp(self, x, name, width):
        return 0.8 * super().mlp(x, name, width)

    def mixture(self, x, name, use):
        return 0.8 * super().mixture(x, name, use)


def test_fusion_skips_no_hook_and_a_hook_loses_no_bias_or_router_loss(gpt2):
    flags = f"{EVEN} {EXPERTS} {TP2} --position-embedding-type rope --recompute-activations --recompute-modules mlp moe"
    job = gpt2.plus(flags, recipe=Recipe(model=hooked_everywhere))
    assert_same_run(job.record(), job.reference(model=HookedReference))


class Wrapper(megalite.Unit):
    is_layer = True

    def __init__(self, block):
        super().__init__()
        self.inner = block

    def forward(self, hidden, context):
        return checkpoint(self.inner, hidden, context, use_reentrant=False)[0], None


def with_wrapped_blocks(setup):
    embedding, *blocks, norm = megalite.gpt(setup).units
    return megalite.Model([embedding, *map(Wrapper, blocks), norm])


class WrappedReference(ReferenceGPT):
    def __init__(self, argv, initial):
        super().__init__(argv, lambda name, shape: initial(wrapped_name(name), shape))


def wrapped_name(name):
    return re.sub(r"^decoder\.layers\.(\d)", lambda match: f"units.{int(match[1]) + 1}.inner", name)


def test_a_wrapped_mixture_keeps_its_losses_metrics_and_expert_bias(gpt2):
    flags = f"{EVEN} {EXPERTS} {PP2} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    job = gpt2.plus(f"{flags} --recompute-granularity full", recipe=Recipe(model=with_wrapped_blocks))
    expected = job.reference(model=WrappedReference)
    for step in expected["steps"]:
        for kind in ("gradients", "weights"):
            step[kind] = {wrapped_name(name): x for name, x in step[kind].items()}
    assert_same_run(job.record(), expected)


class OddGate(megalite.ShardedModule):
    """TP pads 7 features to 8, and sigmoid(0) gives the padding a gradient."""

    def __init__(self, mpu):
        super().__init__(mpu)
        for name in ("up", "down"):
            spec = megalite.ParamSpec(shape=(7, 20), kind="matrix", sharding={"tp": 0}, std=0.3)
            setattr(self, name, self.declare(name, spec))

    def forward(self, x, context=None):
        return megalite.all_reduce((x @ self.up.T).sigmoid() @ self.down, self.mpu.tp)


def with_odd_gate_twice(setup):
    model = megalite.gpt(setup)
    model.units[1].mlp = OddGate(setup.mpu)
    model.units.insert(2, model.units[1])
    return model


def test_padding_is_not_trained_and_a_block_may_be_listed_twice(gpt2):
    job = gpt2.plus(EVEN, recipe=Recipe(model=with_odd_gate_twice))
    assert_same_run(job.plus(f"{TP2} --overlap-grad-reduce", dp=2).record(), job.record())


def train_odd_gate(mpu):
    gate = OddGate(mpu)
    parameters = megalite.parallelize(gate, mpu, dtype=torch.float64)
    optimizer = torch.optim.SGD(gate.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        gate(torch.ones(3, 20, dtype=torch.float64)).square().mean().backward()
        optimizer.step()
    return parameters.whole()


def test_padding_is_not_trained_in_a_loop_of_ones_own():
    sharded, whole = (run_ranks(layout, train_odd_gate)[0] for layout in (Layout(tp=2), Layout()))
    torch.testing.assert_close(sharded, whole, rtol=1e-9, atol=1e-15)


def with_slips(setup):
    setup.flags.num_layers = 7
    model = megalite.gpt(setup)
    model.units[1].attention = TanhMLP(setup)
    for block in model.units[1:3]:
        block.dropout = megalite.Dropout("mine", 0.1, setup)
    return model


def test_changes_that_do_not_reach_the_model_get_warnings(gpt2):
    job = gpt2.plus(f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias --eval-iters 0")
    assert "warning" not in job.train()
    log = job.plus(recipe=Recipe(model=with_slips)).train()
    assert "did not use decoder.layers.0.attention.up.weight" in log
    assert "give --num-layers in argv" in log
    assert "have the same masks: mine;" in log


def rewrapped(setup):
    return megalite.Model(megalite.gpt(setup).units)


def test_gpts_units_in_a_plain_model_are_the_stock_gpt(llama):
    job = llama.plus(f"{PP2} --train-iters 1 --eval-iters 1")
    assert_same_bits(job.plus(recipe=Recipe(model=rewrapped)).record(), job.record())
    assert "TFLOP" in llama.plus("--log-throughput --eval-iters 0", recipe=Recipe(model=rewrapped)).train()


class Identity(torch.nn.Module):
    def __init__(self, result=lambda x: x):
        super().__init__()
        self.result = result

    def forward(self, x, context):
        return self.result(x)


def with_values_of_its_own(setup):
    layer = megalite.ColumnParallelLinear(20, 20, setup.mpu)
    layer.weight = torch.nn.Parameter(torch.ones(20, 20))
    return layer


def with_mixer(mixer):
    def build(setup):
        model = megalite.gpt(setup)
        model.units[1].self_attention = mixer(setup)
        return model

    return build


@pytest.mark.parametrize(
    ("mixer", "flags", "message"),
    [
        (lambda setup: Identity(), f"{CP2} --world-size 2 --dry-run", "would give Identity only some of a sequence's"),
        (lambda setup: Identity(lambda x: x[:1]), "", "must return a tensor of their input's shape, (24, 20)"),
        (lambda setup: Identity(lambda x: (x, x.sum())), "", "Only a unit can return a loss"),
        (lambda setup: torch.nn.Sequential(), "--dry-run", "self_attention must be a module with forward(x, context)"),
        (lambda setup: megalite.ColumnParallelLinear(20, 20, setup.mpu), "", "takes context.sink as its second"),
        (with_values_of_its_own, "", "self_attention.weight was replaced by values that would be lost"),
        (lambda setup: megalite.Dropout("d", 0.5, setup, column_features=7), "", "takes (24, 7) on this rank"),
        (lambda setup: megalite.Dropout("d", 1, setup), "", "below 1, not 1"),
    ],
)
def test_a_wrong_sublayer_gets_a_short_error(gpt2, capsys, mixer, flags, message):
    with pytest.raises(SystemExit, match="1"):
        megalite.pretrain(model=with_mixer(mixer), argv=gpt2.plus(f"{EVEN} {flags}").argv)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "weight"}, "kind is one of matrix, embedding, vector, statistic"),
        ({"sharding": {"dp": 0}}, "sharding must map 'tp' or 'row'"),
        ({"sharding": {"tp": -1}}, "counted from 0"),
        ({"sharding": {"tp": 0, "row": 0}}, "to different dimensions"),
        ({"values": torch.zeros(3)}, "a tensor of the full shape (4, 6)"),
        ({"shape": 12}, "shape is a tuple"),
    ],
)
def test_a_wrong_param_spec_is_refused(options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        megalite.ParamSpec(**{"shape": (4, 6), "kind": "matrix", **options})

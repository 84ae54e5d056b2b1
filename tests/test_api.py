"""A user's own model, in a loop of their own and under `pretrain`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megalite
from megalite.core.layout import Layout
from megalite.errors import UserError
from tests.support.jobs import logged
from tests.support.ranks import run_ranks

LAYOUTS = [
    Layout(),
    Layout(dp=3),
    Layout(dp=2, tp=2),
    Layout(tp=3, activation_sharding="sequence"),
    Layout(row=2, tp=2, activation_sharding="hidden"),
    Layout(dp=2, row=2, tp=3, activation_sharding="hidden"),
]
CLASSES = 7


def test_the_public_names_are_these():
    names = """Callback ColumnParallelLinear Context DotProductAttention Dropout Event
        MPU MatrixRule Model Norm Objective
        ParallelParameters ParamSpec RotaryEmbedding RowParallelLinear Setup ShardedModule Unit UpdateRule UserError
        VocabParallelEmbedding accuracy all_gather all_reduce cross_entropy gather_stream gpt initialize
        next_token_loss parallelize pretrain reduce_scatter split_input split_labels split_sequence"""
    assert megalite.__all__ == names.split()
    assert [getattr(megalite, name).__name__ for name in megalite.__all__] == megalite.__all__


class Tagger(nn.Module):
    """Every layer, a tied weight and a parameter of torch's own, on [batch, seq] ids."""

    def __init__(self, mpu):
        super().__init__()
        self.table = megalite.VocabParallelEmbedding(CLASSES, 12, mpu, std=0.5)
        self.norm = megalite.Norm(12, mpu)
        self.up = megalite.ColumnParallelLinear(12, 18, mpu, std=0.5)
        self.down = megalite.RowParallelLinear(18, 12, mpu, std=0.5)
        self.head = megalite.ColumnParallelLinear(12, CLASSES, mpu, bias=False)
        self.head.weight = self.table.weight
        self.gain = nn.Parameter(torch.tensor(0.7 + mpu.rank))  # the first rank's value counts

    def forward(self, ids):
        x = self.table(ids)
        return self.head(x + self.gain * self.down(self.up(self.norm(x)).sigmoid()))


def plain_tagger(w, ids):
    x = w["table.weight"][ids]
    y = F.linear(F.layer_norm(x, (12,), w["norm.weight"], w["norm.bias"]), w["up.weight"], w["up.bias"])
    return (x + w["gain"] * F.linear(y.sigmoid(), w["down.weight"], w["down.bias"])) @ w["table.weight"].T


def tagging_batch(number):
    ids, labels = torch.randint(CLASSES, (2, 12, 5), generator=torch.Generator().manual_seed(number))
    labels[:3, 1:] = -100
    return ids, labels


def own_loop(mpu, reduction):
    model = Tagger(mpu)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)  # it may come first
    model.norm.requires_grad_(False)
    parameters = megalite.parallelize(model, mpu, dtype=torch.float64)
    model.norm.requires_grad_(True)
    initial, steps = parameters.whole(), []
    for step in range(3):
        optimizer.zero_grad()
        for part in range(2):
            ids, labels = (megalite.split_labels(mpu.dp.shard(x), mpu) for x in tagging_batch(2 * step + part))
            logits = model(ids)
            loss = megalite.cross_entropy(logits, labels, mpu, classes=CLASSES, reduction=reduction)
            loss.backward()
        accuracy, gradients = megalite.accuracy(logits, labels, mpu, classes=CLASSES), parameters.whole(gradients=True)
        steps.append((loss.detach(), accuracy, gradients, parameters.clip_grad_norm_(0.1)))
        optimizer.step()
    return initial, steps


@functools.cache
def on_one_rank(function, *args):
    return run_ranks(Layout(), function, *args)


@pytest.mark.parametrize(
    ("layout", "reduction"), [*((layout, "mean") for layout in LAYOUTS), (LAYOUTS[-1], "sum")], ids=str
)
def test_backward_and_torch_optim_give_the_run_of_a_plain_model(layout, reduction):
    ranks = run_ranks(layout, own_loop, reduction)
    [(initial, _)] = on_one_rank(own_loop, "mean")
    weights = {name: weight.clone().requires_grad_() for name, weight in initial.items()}
    optimizer, expected = torch.optim.AdamW(weights.values(), 0.01), []
    for step in range(3):
        optimizer.zero_grad()
        for part in range(2):
            ids, labels = tagging_batch(2 * step + part)
            logits = plain_tagger(weights, ids)
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)
            loss.backward()
        accuracy = (logits.argmax(-1) == labels)[labels >= 0].double().mean()
        gradients = {name: weight.grad.clone() for name, weight in weights.items()}
        expected.append((loss.detach(), accuracy, gradients, nn.utils.clip_grad_norm_(weights.values(), 0.1)))
        optimizer.step()
    for result in ranks:
        torch.testing.assert_close(result, (initial, expected), rtol=1e-9, atol=1e-13)


def regression(mpu):
    """With a loss of torch's own, over whatever part of the output this rank has."""
    model = nn.Sequential(megalite.ColumnParallelLinear(12, 18, mpu), nn.Tanh(), megalite.RowParallelLinear(18, 6, mpu))
    parameters = megalite.parallelize(model, mpu, dtype=torch.float64)
    data = torch.randn(12, 18, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x, target = (megalite.split_input(mpu.dp.shard(part), mpu) for part in data.split([12, 6], dim=1))
    F.mse_loss(model(x), target).backward()
    return parameters.whole(gradients=True)


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)
def test_each_ranks_own_mean_loss_needs_no_factor(layout):
    torch.testing.assert_close(run_ranks(layout, regression)[-1], on_one_rank(regression)[0], rtol=1e-9, atol=1e-15)


def classify_with_a_row_layer(mpu):
    layer = megalite.RowParallelLinear(6, CLASSES, mpu, std=1)
    parameters = megalite.parallelize(layer, mpu, dtype=torch.float64)
    x = torch.randn(4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    labels = megalite.split_labels(torch.tensor([6, 0, 3, 2]), mpu)
    megalite.cross_entropy(layer(megalite.split_input(x, mpu)), labels, mpu, classes=CLASSES).backward()
    return parameters.whole(gradients=True)


def test_a_row_layer_pads_its_outputs_on_a_grid_that_is_not_square():
    runs = (
        run_ranks(layout, classify_with_a_row_layer)[-1]
        for layout in (Layout(row=2, tp=3, activation_sharding="hidden"), Layout())
    )
    torch.testing.assert_close(*runs, rtol=1e-9, atol=1e-15)


def mistakes(mpu):
    layer, x, labels = megalite.ColumnParallelLinear(8, 10, mpu), torch.ones(64, 8), torch.zeros(64, dtype=torch.int64)

    def message(call):
        with pytest.raises(UserError) as error:
            call()
        return str(error.value)

    messages = [message(lambda: layer(megalite.split_input(x, mpu)))]
    megalite.parallelize(layer, mpu)
    logits = layer(megalite.split_input(x, mpu))
    calls = [
        lambda: megalite.parallelize(layer, mpu),
        lambda: layer(x),
        lambda: megalite.cross_entropy(logits, labels, mpu, classes=10),
        lambda: megalite.accuracy(logits, labels[:32], mpu, classes=12),
        lambda: megalite.split_input(x[:63], mpu),
        lambda: megalite.ColumnParallelLinear(7, 10, mpu),
        lambda: megalite.parallelize(zeroed, mpu),
        lambda: megalite.parallelize(filled, mpu),
        lambda: layer.load_state_dict(layer.state_dict(), assign=True) and layer(x),
    ]
    zeroed = megalite.ColumnParallelLinear(8, 10, mpu)
    nn.init.zeros_(zeroed.weight)
    filled = megalite.ColumnParallelLinear(8, 10, mpu).double()
    filled.weight.data.fill_(1)
    with pytest.raises(RuntimeError, match=r"an id is outside \[0, 10\)"):
        megalite.cross_entropy(logits, labels[:32] + 10, mpu, classes=10)
    return messages + [message(call) for call in calls]


def test_mistakes_raise_errors_that_name_the_fix():
    expected = [
        "call megalite.parallelize(model, mpu) first",
        "has been through megalite.parallelize already",
        "megalite.split_input",
        "labels of shape (64,) do not fit this rank's logits of shape (32, 5); pass class numbers, "
        "sharded by megalite.split_labels",
        "should have 6 of the 12 classes, not 5",
        "2 ranks cannot share 63 rows",
        "a 2 x 2 grid does not divide 7 features",
        "choose its start with the layer's std=",
        "choose its start with the layer's std=",
        "weight was added, replaced or copied after megalite.parallelize",
    ]
    for message, part in zip(run_ranks(LAYOUTS[4], mistakes)[0], expected, strict=True):
        assert part in message


class Inlet(megalite.Unit):
    def __init__(self, mpu):
        super().__init__()
        self.mpu = mpu

    def forward(self, hidden, context):
        return megalite.split_input(context.batch["features"], self.mpu), None


class Layer(megalite.Unit):
    is_layer, loss_name = True, "penalty"

    def __init__(self, setup, dropout):
        super().__init__()
        width, mpu, self.dropout = setup.flags.hidden_size, setup.mpu, nn.Dropout(dropout)
        self.norm, self.gain = megalite.Norm(width, mpu, rms=True), nn.Parameter(torch.rand(()))
        self.up = megalite.ColumnParallelLinear(width, setup.flags.widening * width, mpu, std=0.3)
        self.down = megalite.RowParallelLinear(setup.flags.widening * width, width, mpu, std=0.3)

    def forward(self, hidden, context):
        inner = self.dropout(self.up(self.norm(hidden), context.sink).relu())
        return hidden + self.gain * self.down(inner), 0.01 * inner.square().mean()


class Classify(megalite.Objective):
    def __init__(self, setup, model):
        super().__init__()
        self.mpu, self.head = setup.mpu, megalite.ColumnParallelLinear(setup.flags.hidden_size, CLASSES, setup.mpu)

    def loss(self, hidden, context):
        labels = megalite.split_labels(context.batch["label"], self.mpu)
        return megalite.cross_entropy(self.head(hidden, context.sink), labels, self.mpu, classes=CLASSES)


def mlp(setup, dropout=0.0):
    units = [Inlet(setup.mpu), *(Layer(setup, dropout) for _ in range(setup.flags.num_layers))]
    return megalite.Model(units, hidden_shape=(setup.flags.micro_batch_size, setup.flags.hidden_size))


def points(setup, sizes):
    features = torch.randn(sizes[0], setup.flags.hidden_size, generator=torch.Generator().manual_seed(0))
    items = [{"features": row, "label": row[:CLASSES].argmax()} for row in features]
    return items, items, None


def pretrain(flags, model=mlp):
    base = (
        "--num-layers 3 --hidden-size 12 --num-attention-heads 2 --seq-length 1 --max-position-embeddings 1 --lr 0.02"
    )
    megalite.pretrain(
        model=model,
        objective=Classify,
        dataset=points,
        extra_flags=lambda parser: parser.add_argument("--widening", type=int, default=2),
        argv=f"{base} --micro-batch-size 4 --global-batch-size 16 --train-iters 40 --no-compile {flags}".split(),
    )


def test_an_own_model_objective_dataset_and_flag_train_and_resume(tmp_path, capsys):
    flags = f"--widening 3 --log-interval 10 --eval-iters 2 --save {tmp_path} --load {tmp_path}"
    pretrain(f"{flags} --exit-interval 20")
    pretrain(flags)
    log = capsys.readouterr().out
    assert f"{3 * (12 + 1 + 2 * 12 * 36 + 36 + 12) + 13 * CLASSES:,} parameters" in log
    assert logged(log, "loss")[40] < 0.5 * logged(log, "loss")[1]
    assert list(logged(log, "penalty")) == [1, 10, 20, 21, 30, 40]
    assert "on validation set | penalty value: " in log


@pytest.mark.parametrize(
    "layout",
    [
        "--world-size 8 --tensor-model-parallel-size 4 --tensor-parallel-mode 2d --zero-stage 3 --bf16",
        "--world-size 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --recompute-granularity full",
    ],
)
def test_an_own_model_is_the_same_run_in_any_layout(capfd, layout):
    pretrain(f"--verify-layout {layout}")
    assert "The layout is the same run" in capfd.readouterr().out


def test_a_gradient_that_would_leave_its_unit_is_refused(capsys):
    def borrowing(setup):
        model = mlp(setup)
        model.units[2].register_forward_hook(lambda unit, inputs, out: (out[0] * model.units[1].gain, out[1]))
        return model

    with pytest.raises(SystemExit, match="1"):
        pretrain("", borrowing)
    assert "Layer uses a tensor of shape () that needs a gradient and is neither" in capsys.readouterr().err


def test_the_check_notices_an_own_model_whose_randomness_depends_on_the_layout(capfd):
    with pytest.raises(SystemExit, match="1"):
        pretrain("--verify-layout --world-size 2", functools.partial(mlp, dropout=0.5))
    assert "Step 1, loss" in capfd.readouterr().err

"""Release 0.1 followed two assignments to `setup.flags`. The expected losses are those that it printed."""

import re

import pytest

import megalite

FLAGS = """
    --num-layers 1 --hidden-size 12 --num-attention-heads 2 --seq-length 6 --max-position-embeddings 6 --vocab-size 31
    --mock-data --tokenizer-type NullTokenizer --micro-batch-size 2 --train-iters 1 --eval-iters 0 --log-interval 1
    --lr 0.01 --init-method-std 0.3 --fp64 --no-compile
"""


@pytest.mark.parametrize(
    ("flags", "assigned", "loss"),
    [
        ("", {}, 3.98816),
        ("", {"seed": 5}, 4.15955),
        ("", {"untie_embeddings_and_output_weights": True}, 3.690377),
        ("--untie-embeddings-and-output-weights", {"untie_embeddings_and_output_weights": False}, 3.98816),
    ],
)
def test_the_seed_and_the_tying_follow_an_assignment(capsys, flags, assigned, loss):
    def model(setup):
        vars(setup.flags).update(assigned)
        return megalite.gpt(setup)

    megalite.pretrain(model=model, argv=f"{FLAGS} {flags}".split())
    (printed,) = re.findall(r"lm loss: (\S+)", capsys.readouterr().out)
    assert float(printed) == pytest.approx(loss, rel=1e-6)

"""Predicted step times against published runs, and against what must hold of any cluster."""

import pytest

from megalite.config.parsing import parse_job
from megalite.planner.hardware import Cluster, ClusterConfig
from megalite.planner.predictor import Predictor

COMMON = "--seq-length 2048 --max-position-embeddings 2048 --fp16 --train-iters 1 --lr 1e-4 --micro-batch-size 1"
MODEL = f"{COMMON} --num-layers 8 --hidden-size 4096 --num-attention-heads 32 --global-batch-size 32"
TP8 = "--tensor-model-parallel-size 8 --sequence-parallel"


def predict(flags, ranks, **cluster):
    config = parse_job(flags.split(), ranks, own_data=True)
    return Predictor(Cluster.of("a100-80gb", ClusterConfig(**cluster)), 51200)(config)


# Korthikanti et al., arXiv 2205.05198, tables 3 and 5. The constants are fitted on the first two.
@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "ranks", "chunks", "batch", "micro", "seconds"),
    [
        pytest.param(48, 6144, 64, 1, 1, 4, 4, 1.10, id="22B"),
        pytest.param(96, 12288, 96, 8, 3, 64, 1, 13.75, id="175B"),
        pytest.param(105, 20480, 128, 35, 3, 280, 1, 37.83, id="530B"),
        pytest.param(128, 25600, 160, 64, 1, 512, 1, 71.49, id="1T"),
    ],
)
def test_step_times_are_near_the_published_ones(layers, hidden, heads, ranks, chunks, batch, micro, seconds):
    flags = f"""{COMMON} {TP8} --recompute-activations --num-layers {layers} --hidden-size {hidden}
        --num-attention-heads {heads} --pipeline-model-parallel-size {ranks} --global-batch-size {batch}
        --num-virtual-stages-per-pipeline-rank {chunks} --micro-batch-size {micro}"""
    prediction = predict(flags, 8 * ranks, without_flash_attention=True)
    print(f"simulated {prediction.time.seconds:.2f} s, published {seconds} s")
    assert prediction.time.seconds == pytest.approx(seconds, rel=0.15)
    assert prediction.memory.total < prediction.cluster.memory  # they did run


def test_traffic_is_what_the_collectives_must_move():
    hidden, layer_weights = 2048 * 4096 * 2, 12 * 4096**2
    # A layer gathers and scatters twice each way, and gathers two inputs again; the embedding and head add four.
    assert predict(f"{MODEL} {TP8}", 8).time.traffic["TP"] == pytest.approx(32 * 84 * hidden * 7 / 8, rel=0.01)
    assert predict(f"{MODEL} --pipeline-model-parallel-size 4", 4).time.traffic["PP"] > 32 * 2 * hidden - 1
    v_shaped = f"{MODEL} --pipeline-model-parallel-size 4 --pipeline-schedule zb-v"
    assert predict(v_shaped, 4).time.traffic["PP"] == 32 * 4 * hidden  # a middle rank's two stages send both ways
    moved = (8 * layer_weights + (51200 + 2048) * 4096) * 3 / 4
    assert predict(f"{MODEL} --zero-stage 1", 4).time.traffic == {"DP": pytest.approx(moved * (4 + 2), rel=0.01)}
    each_microbatch = predict(f"{MODEL} --zero-stage 3", 4).time.traffic["DP"] / 8
    assert each_microbatch == pytest.approx(moved * (4 + 2 + 2), rel=0.15)


def test_slower_links_and_more_work_take_longer():
    plain = predict(f"{MODEL} {TP8}", 8).time.seconds
    assert predict(f"{MODEL} {TP8}", 8, inter_node_gbps=1).time.seconds == plain  # nothing leaves the node
    assert predict(f"{MODEL} {TP8}", 8, gpus_per_node=4, inter_node_gbps=200).time.seconds > 2 * plain
    assert predict(f"{MODEL} {TP8}", 8, without_flash_attention=True).time.seconds > plain
    assert 1.2 * plain < predict(f"{MODEL} {TP8} --recompute-granularity full", 8).time.seconds < 1.45 * plain

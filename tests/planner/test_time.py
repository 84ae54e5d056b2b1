"""Predicted step times against published runs, and against what must hold of any cluster."""

import math

import pytest
import torch

from megalite.config.parsing import parse_job
from megalite.planner.hardware import KERNEL_LATENCY, MATMUL_EFFICIENCY, Cluster, ClusterConfig
from megalite.planner.meter import Meter
from megalite.planner.predictor import Predictor

COMMON = "--seq-length 2048 --max-position-embeddings 2048 --fp16 --train-iters 1 --lr 1e-4 --micro-batch-size 1"
MODEL = f"{COMMON} --num-layers 8 --hidden-size 4096 --num-attention-heads 32 --global-batch-size 32"
TP8 = "--tensor-model-parallel-size 8 --sequence-parallel"


def predict(flags, ranks, gpu="a100-80gb", **cluster):
    config = parse_job(flags.split(), ranks, own_data=True)
    return Predictor(Cluster.of(gpu, ClusterConfig(**cluster)), 51200)(config)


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


def test_traffic_across_nodes_is_what_leaves_them():
    hidden, weights = 2048 * 4096 * 2, 8 * 12 * 4096**2 + (51200 + 2048) * 4096
    assert predict(f"{MODEL} {TP8}", 8).inter_node_bytes == 0
    pipeline = f"{MODEL} --pipeline-model-parallel-size 4 --untie-embeddings-and-output-weights"
    assert predict(pipeline, 4, gpus_per_node=2).inter_node_bytes == 32 * hidden  # one neighbour is in the node
    # Under HSDP, two nodes all-reduce an eighth of the fp32 gradients for each rank, once a step.
    hsdp = predict(f"{MODEL} --zero-stage 3 --num-distributed-optimizer-instances 2", 16)
    assert hsdp.inter_node_bytes == pytest.approx(4 * weights / 8, rel=0.01)
    assert predict(f"{MODEL} --zero-stage 3", 16).inter_node_bytes > 3 * hsdp.inter_node_bytes


@pytest.mark.parametrize(
    ("flags", "exposed"),
    [
        ("--tensor-model-parallel-size 2", 4),  # forward's two all-reduces
        ("--tensor-model-parallel-size 2 --sequence-parallel", 4),
        # A chunk of each of those four, and of the two all-gathers of a row-parallel layer's output gradient.
        ("--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap", 6 / 4),
        # Half of the keys and values, three times: the first group's two all-gathers, and the last one's reduction.
        ("--context-parallel-size 2 --seq-length 8192 --max-position-embeddings 8192", 3 * 8192 / 2048),
    ],
    ids=["plain", "sp", "overlap", "cp"],
)
def test_a_layer_exposes_only_the_collectives_that_have_no_gemm_beside_them(flags, exposed):
    """`exposed` counts all-gathers of 2,048 tokens. In backward, each TP collective has a dgrad or a wgrad."""

    def layer_seconds(gbps):
        deep, shallow = (predict(f"{MODEL} {flags} --num-layers {n}", 2, intra_node_gbps=gbps) for n in (3, 2))
        return (deep.time.seconds - shallow.time.seconds) / 32

    def all_gather_seconds(gbps):
        cluster = Cluster.of("a100-80gb", ClusterConfig(intra_node_gbps=gbps))
        return cluster.collective("all-gather", (0, 1), 2048 * 4096 * 2).seconds

    added = layer_seconds(2400) - layer_seconds(4800)
    assert added / (all_gather_seconds(2400) - all_gather_seconds(4800)) == pytest.approx(exposed, rel=0.01)


def test_the_gpu_waits_only_for_a_host_that_is_slower():
    small = f"{MODEL} --hidden-size 256 --seq-length 256 --attention-dropout 0 --hidden-dropout 0"
    unbound = predict(small, 1, "h100", cpu_speed=math.inf)
    bound = predict(small, 1, "h100", cpu_speed=0.5)
    assert unbound.stall_seconds == 0
    assert bound.time.seconds == pytest.approx(bound.host_seconds)
    assert bound.time.seconds - bound.stall_seconds == pytest.approx(unbound.time.seconds)
    assert predict(f"{small} --no-block-replay", 1, "h100", cpu_speed=0.5).host_seconds > 2 * bound.host_seconds
    assert predict(MODEL, 1, "h100").time.seconds == predict(MODEL, 1, "h100", cpu_speed=math.inf).time.seconds


def test_an_moe_layers_sync_stalls_the_gpu_though_the_host_is_faster():
    flags = f"{MODEL} --num-experts 8 --expert-model-parallel-size 8 --micro-batch-size 4"
    prediction = predict(flags, 8, "h100")
    assert prediction.host_seconds < prediction.time.seconds / 2
    assert 0 < prediction.stall_seconds < prediction.host_seconds / 2
    unbound = predict(flags, 8, "h100", cpu_speed=math.inf)
    assert prediction.time.seconds > unbound.time.seconds


def test_an_fp8_matmul_runs_at_the_fp8_rate():
    x = torch.empty(8192, 4096, dtype=torch.float8_e4m3fn, device="meta")
    scale = torch.empty((), device="meta")
    with Meter(Cluster.of("h200")) as meter, meter.measure() as usage:
        torch._scaled_mm(x, x.t(), scale, scale, out_dtype=torch.bfloat16)
    assert usage.seconds == pytest.approx(KERNEL_LATENCY + 2 * 8192 * 4096 * 8192 / (1979e12 * MATMUL_EFFICIENCY))


def test_fp8_speeds_up_the_layers_that_have_it():
    flags = f"{MODEL} --micro-batch-size 4".replace("--fp16", "--bf16")
    plain, fp8, mixed = (
        predict(f"{flags} {more}", 1, "h100").time.seconds
        for more in ("", "--fp8-format hybrid", "--fp8-format hybrid --first-last-layers-bf16")
    )
    assert plain / 2 < fp8 < plain
    assert plain - mixed == pytest.approx((plain - fp8) * 6 / 8, rel=0.01)


def test_muon_adds_its_matmuls_its_exchange_and_its_temporaries():
    adam, muon = (predict(f"{MODEL} --zero-stage 1 {flags}", 8) for flags in ("", "--optimizer muon"))
    # A rank has one layer: Q, K, V and the projection, which are square, and the MLP's two, which are 1 x 4.
    flops = 5 * (4 * 6 + 2 * 18) * 4096**3
    assert muon.time.seconds - adam.time.seconds == pytest.approx(flops / (312e12 * MATMUL_EFFICIENCY), rel=0.1)
    weights = 8 * 12 * 4096**2 + 2048 * 4096
    assert muon.time.traffic["Muon"] == pytest.approx(2 * 2 * weights / 8 * 7 / 8)  # there and back, in bf16
    assert adam.memory.optimizer - muon.memory.optimizer == pytest.approx(4 * weights / 8, rel=1e-3)

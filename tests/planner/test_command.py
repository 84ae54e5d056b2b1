"""`megalite plan`, and the dry run's memory."""

import re
import shlex
from unittest import mock
from xml.etree import ElementTree

import pytest

import megalite
from megalite.commands import main
from megalite.config.parsing import parse_job
from megalite.planner import report
from megalite.planner.hardware import Cluster, ClusterConfig
from megalite.planner.predictor import Predictor
from megalite.training.recipe import next_token_loss
from tests.support.jobs import Job, logged

TINY = """--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --tokenizer-type NullTokenizer --vocab-size 127 --mock-data --global-batch-size 4 --train-iters 1 --lr 1e-4
    --eval-iters 0 --log-interval 1 --no-compile --hidden-dropout 0 --attention-dropout 0"""
GPT3 = """--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 --max-position-embeddings 2048
    --tokenizer-type NullTokenizer --vocab-size 50256 --mock-data --bf16 --global-batch-size 1536 --train-iters 1
    --lr 1e-4 --micro-batch-size 1 --tensor-model-parallel-size 8 --sequence-parallel --world-size 1024"""


def run(capsys, command, *flags):
    main([command, *shlex.split(" ".join(flags))])
    return capsys.readouterr().out


def test_the_printed_flags_fit_and_run_unchanged(capsys):
    cluster = "--world-size 2 --gpus-per-node 1 --gpu-memory-gib 0.0024"
    with mock.patch.object(report, "describe_ranking", wraps=report.describe_ranking) as describe_ranking:
        output = run(capsys, "plan", TINY, cluster, "--micro-batch-size 1")
    ranking, _ = describe_ranking.call_args.args
    costs = [prediction.cost for prediction in ranking]
    assert costs == sorted(costs)
    times = [float(x) for x in re.findall(r"^\d+\. (\S+) s a step", output, re.MULTILINE)]
    assert len(times) > 1
    assert times == pytest.approx([prediction.time.seconds for prediction in ranking], rel=1e-3)
    assert times[0] == min(times) or "The first is not the fastest" in output
    assert "warning: the GPU would wait for Python" in output  # in any layout of so small a model
    flags = output.splitlines()[-1]
    assert re.search("--recompute-granularity|offload", flags)
    config = parse_job(shlex.split(flags), 2)
    assert not config.flags_without_effect
    assert Predictor(Cluster.of("a100-80gb", ClusterConfig(gpu_memory_gib=0.0024)), 128)(config).fits
    assert list(logged(Job(flags, dp=config.data_parallel_size).train(), "lm loss")) == [1]


def test_given_flags_stay_and_the_timeline_has_every_pass(capsys, tmp_path):
    fixed = "--pipeline-schedule zb-v --zero-stage 2 --tensor-model-parallel-size 1 --micro-batch-size 1"
    output = run(capsys, "plan", TINY, fixed, f"--world-size 4 --timeline {tmp_path}/a.svg")
    layouts = re.findall(r"^   TP .*", output, re.MULTILINE)
    assert layouts
    assert all(re.match(r" +TP 1, PP 2, DP 2; zb-v.*; ZeRO 2; 2 microbatches of 1", line) for line in layouts)
    names = [word for word in output.splitlines()[-1].split() if word.startswith("--")]
    assert len(names) == len(set(names))

    svg, space = ElementTree.parse(tmp_path / "a.svg").getroot(), {"": "http://www.w3.org/2000/svg"}
    boxes = svg.findall("rect[title]", space)
    assert len({box.findtext("title", namespaces=space) for box in boxes}) == len(boxes) == 3 * 4 * 2
    assert all(float(box.get("x")) + float(box.get("width")) < float(svg.get("width")) for box in boxes)


def test_speed_and_cost_follow_from_the_steps_time(capsys):
    layout = "--pipeline-model-parallel-size 8 --pipeline-schedule 1f1b --context-parallel-size 1 --tp-comm-overlap"
    output = run(capsys, "plan", GPT3, layout, "--gpu-type h200 --train-iters 100000 --top 1")
    assert "each with 126 GiB" in output
    assert "warning" not in output
    pattern = (
        r"(\S+) s a step, (\S+) tokens/s, (\S+) TFLOP/s a GPU, MFU (\S+)%\n.*\n +315B tokens take (\S+) days, (\S+) GPU"
    )
    seconds, *figures = (float(x.replace(",", "")) for x in re.search(pattern, output).groups())
    speed = 1536 * 2048 / seconds
    tflops = 6 * 174.6e9 * speed / 1024 / 1e12  # attention adds about 1%
    expected = [speed, tflops, 100 * tflops / 989, 100000 * seconds / 86400, 1024 * 100000 * seconds / 3600]
    assert figures == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_experts_get_their_own_sizes(capsys):
    output = run(capsys, "plan", TINY, "--num-experts 4 --world-size 4 --gpus-per-node 2 --micro-batch-size 1")
    flags = output.splitlines()[-1]
    assert "--expert-model-parallel-size" in flags
    assert not parse_job(shlex.split(flags), 4).flags_without_effect


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "missing --world-size"),
        ("--world-size 2 --gpu-type v100", "--gpu-type v100 is not supported"),
        ("--world-size 2 --inter-node-gbps 0", "must be above 0"),
        ("--world-size 2 --cpu-speed 0", "must be above 0"),
        ("--world-size 2 --bf16 --fp8-format hybrid", "a100-80gb has no FP8"),
        ("--world-size 6 --tensor-model-parallel-size 3", "does not divide --num-attention-heads 4"),
        ("--world-size 1 --micro-batch-size 1 --gpu-memory-gib 0.0001", "no layout fits"),
        ("--world-size 1 --micro-batch-size 1 --timeline /no/such/folder/a.svg", "No such file"),
    ],
)
def test_bad_input_is_named(capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        run(capsys, "plan", TINY, flags)
    assert message in capsys.readouterr().err


def test_the_dry_run_gives_memory_by_kind_and_fails_if_it_is_too_much(capsys):
    layout = "--dry-run --pipeline-model-parallel-size 8"
    output = run(capsys, "pretrain", GPT3, layout)
    assert re.search(r"memory: \S+ GiB on PP rank 0 = weights 5.26 \+ gradients 10.5. \+ optimizer 31.5", output)
    assert "will not fit" not in output
    with pytest.raises(SystemExit):
        run(capsys, "pretrain", GPT3, layout, "--gpu-type a100-40gb")
    assert "will not fit --gpu-type a100-40gb" in capsys.readouterr().err


def test_the_dry_run_counts_only_the_parameters_of_a_users_units(capsys):
    flags = shlex.split(f"{GPT3} --dry-run --pipeline-model-parallel-size 2")
    with pytest.raises(SystemExit):
        megalite.pretrain(objective=lambda setup, model: next_token_loss(setup, model), argv=flags)
    output = "".join(capsys.readouterr())
    assert re.search(r"memory: at least .* = weights \S+ \+ gradients \S+ \+ optimizer \S+\n", output)
    assert "will not fit" in output

"""What a step of megalite may cost, by the GPU benchmark's counts. Its times are not tested."""

import dataclasses
import json
import os
from typing import NamedTuple
from unittest import mock

import pytest

from benchmarks import gpu, null_steps, turns, variants
from benchmarks.gpu_cases import all_cases
from benchmarks.turns import Side
from benchmarks.workloads import SHAPES, Workload, megalite
from megalite.errors import UserError
from tests.null_gpu import Machine


class Bounds(NamedTuple):
    launches: int
    syncs: int
    moved_gib: float
    peak_gib: float
    exposed_collectives: int


# The most for a step of two microbatches through two layers. `python -m benchmarks.gpu --kernels` says where they go.
SMALL = "--layers 2 --microbatches 2 --rounds 1"
BOUNDS = {
    "gpt-1536": Bounds(launches=335, syncs=1, moved_gib=11.5, peak_gib=3.0, exposed_collectives=0),
    "llama-8b-tp2-cp2": Bounds(launches=475, syncs=1, moved_gib=19.5, peak_gib=7.3, exposed_collectives=50),
    "moe-30b-a3b": Bounds(launches=595, syncs=5, moved_gib=27.7, peak_gib=7.2, exposed_collectives=24),
}
MOE_BLOCK_LAUNCHES = 100
LLAMA_BLOCK_LAUNCHES = 35


@pytest.mark.parametrize("case", BOUNDS)
def test_a_step_stays_within_its_bounds(case):
    result = gpu.main(f"--cases {case} {SMALL} --peers".split())[case]
    figures = result["sides"]["megalite"]
    figures |= {"moved_gib": figures["moved_bytes"] / 2**30, "peak_gib": figures["peak_bytes"] / 2**30}
    assert {key: figures[key] for key, bound in BOUNDS[case]._asdict().items() if figures[key] > bound} == {}
    assert figures["kernels"].keys() >= {"mm", "_flash_attention_forward", "_flash_attention_backward"}
    if case.startswith("moe"):
        assert 0 < result["block_launches"] <= MOE_BLOCK_LAUNCHES


def test_a_block_with_variants_launches_little_more_than_llamas():
    assert variants.block_launches("llama") <= LLAMA_BLOCK_LAUNCHES
    assert variants.block_launches("olmo3") <= 1.25 * LLAMA_BLOCK_LAUNCHES


def test_a_blocks_launches_are_those_of_the_commonest_in_a_list_by_layer():
    workload = Workload(shape=SHAPES["tiny"], steps=1)
    flags = "--no-compile --num-layers 3 --position-embedding-type"
    mostly_rotating = null_steps.block_launches(Side(megalite, f"{flags} rope --no-rope-freq [1,0,0]"), workload)
    assert mostly_rotating > null_steps.block_launches(Side(megalite, f"{flags} none"), workload)


TINY = "--layers 1 --hidden 64 --heads 2 --vocabulary 256 --sequence 64 --micro-batch 4 --microbatches 3"


def test_the_command_puts_megalite_beside_a_peer(tmp_path, capsys):
    path = tmp_path / "results.json"
    gpu.main(f"--cases gpt-1.3b {TINY} --rounds 2 --peers compiled --flags=--no-compile --json {path}".split())
    ours, peer = json.loads(path.read_text())["results"]["gpt-1.3b"]["sides"].values()
    assert not any(name.startswith("triton") for name in ours["kernels"])
    assert any(name.startswith("triton") for name in peer["kernels"])
    assert ours["kernels"]["_flash_attention_forward"] == peer["kernels"]["_flash_attention_forward"] == [3, 0]
    [ratios] = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("over compiled"))
    assert ratios[3] == f"{ours['launches'] / peer['launches']:.2f}x"


def test_real_gpus_add_the_speed_of_each(tmp_path, monkeypatch):
    """Two null GPUs with values stand in for them, and a step is said to take half a second."""

    def take_turns(*args, **options):
        results = turns.take_turns(*args, **options)
        assert len(results["megalite"].seconds) == 2
        results["megalite"].seconds = [0.5]
        return results

    monkeypatch.setattr(gpu, "take_turns", take_turns)
    monkeypatch.setattr(gpu, "peak_flops", lambda device, dtype: 1e10)
    cases = all_cases()
    case = gpu.with_options(cases["gpt-1536"], gpu.parse_args(f"{TINY} --flags=--no-compile".split(), cases))
    case = case._replace(workload=dataclasses.replace(case.workload, ranks=2, data_ranks=2))
    with mock.patch.dict(os.environ, Machine().environment(str(tmp_path))):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        figures = gpu.real_speed(case, "megalite", rounds=2)
    speed = 3 * 4 * 64 / 0.5
    token_flops = 6 * (12 * 64**2 + 256 * 64) + 6 * 64 * 64  # of the weights, and of causal attention
    assert figures == pytest.approx({"tokens_per_second": speed, "mfu": speed * token_flops / 1e10})


@pytest.mark.parametrize("name", all_cases())
def test_every_case_is_a_job_at_any_depth(name):
    cases = all_cases()
    for options, microbatches in (("", cases[name].workload.microbatches), ("--layers 1 --microbatches 8", 8)):
        case = gpu.with_options(cases[name], gpu.parse_args(options.split(), cases))
        config = case.workload.config(case.sides["megalite"].flags)
        assert (config.microbatches, config.data_parallel_size) == (microbatches, case.workload.data_ranks)
        assert len(case.sides) > 1 or case.why_no_peer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cases gpt-1536 --flags=--no-such-flag", "in gpt-1536: .*--no-such-flag"),
        ("--cases gpt-1536 --heads 7", "in gpt-1536: .*--num-attention-heads"),
        ("--json /nonexistent/results.json", "there is no folder /nonexistent"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, message, capsys):
    with pytest.raises(UserError, match=message):
        gpu.main(options.split())
    assert not capsys.readouterr().out

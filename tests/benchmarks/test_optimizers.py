"""The benchmark of Muon against AdamW, and muP's coordinate check."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import coordinate_check, optimizers
from benchmarks.optimizers import Run
from tests.support.commands import REPOSITORY


def test_the_tokens_for_a_loss_are_interpolated_between_whole_runs():
    runs = [Run("Muon", 1, n, [1, 10 * n], [0, n], [9, loss]) for n, loss in [(8, 3.0), (2, 5.0), (4, 4.0)]]
    assert optimizers.needed_for(3.75, runs) == (50, 5)
    assert optimizers.needed_for(2.9, runs) is optimizers.needed_for(5.1, runs) is None


def test_the_documented_chart_is_that_of_the_recorded_runs():
    runs = [Run(**run) for run in json.loads((REPOSITORY / "benchmarks/optimizer_results.json").read_text())]
    adamw = min((run for run in runs if run.optimizer == "AdamW"), key=lambda run: run.losses[-1])
    best = min(runs, key=lambda run: run.losses[-1])
    muon_runs = [run for run in runs if (run.optimizer, run.lr) == ("Muon", best.lr)]
    assert optimizers.chart(adamw, muon_runs) == (REPOSITORY / "docs/muon.svg").read_text()


@pytest.mark.slow
def test_the_sweep_runs_and_draws_its_curves(tmp_path):
    words = (
        f"--files 45 --rates 0.01 --shorter 0.5 --workers 1 --json {tmp_path}/runs.json --chart {tmp_path}/chart.svg"
    )
    adamw, muon, shorter = optimizers.main([*words.split(), "--flags=--num-layers 1 --hidden-size 32 --no-compile"])
    assert adamw.tokens == muon.tokens
    assert adamw.losses != muon.losses
    assert muon.losses[-1] < shorter.losses[-1] < shorter.losses[0]
    assert len(json.loads((tmp_path / "runs.json").read_text())) == 3
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}polyline")) == 6


def test_mup_keeps_activations_the_same_size_over_three_widths():
    results = coordinate_check.main(widths=(64, 192, 512))
    spreads = {case: max(max(sizes) / min(sizes) for sizes in by_name.values()) for case, by_name in results.items()}
    assert spreads["AdamW"] > 10
    assert spreads["AdamW with muP"] < 1.5
    assert spreads["Muon with muP"] < 1.5

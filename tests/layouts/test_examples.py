"""The scripts in examples/ run, pass their layout checks and learn."""

import os
import re
import sys
from pathlib import Path

import pytest

from examples import demo
from tests.support.commands import run, torchrun
from tests.support.jobs import logged


def run_example(script, real_text):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = run(
        f"examples/{script}", PATH=path, MEGALITE_DEMO_FOLDER=str(real_text), MASTER_PORT=str(demo.free_port())
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("script", ["offloaded_llama.sh", "sharded_pipeline.sh", "tied_embeddings.sh"])
def test_a_layout_example_passes_its_check(real_text, script):
    output = run_example(f"layouts/{script}", real_text)
    assert "The layout is the same run" in output
    assert "shrunk" not in output


@pytest.mark.slow
def test_the_contrastive_example_passes_its_check_and_learns(real_text):
    output = run_example("contrastive/run.sh", real_text)
    assert "The layout is the same run" in output
    assert logged(output, "contrastive loss")[60] < logged(output, "contrastive loss")[1] - 0.3


@pytest.mark.slow
def test_the_2d_example_learns():
    result = run(*torchrun(4), "examples/mlp_2d/train.py", PYTHONPATH=".")
    assert result.returncode == 0, result.stderr
    assert float(re.findall(r"accuracy (\S+)%", result.stdout)[-1]) > 90


@pytest.mark.slow
def test_the_custom_block_example_passes_its_check_and_learns(real_text):
    output = run_example("custom_block/run.sh", real_text)
    assert "The layout is the same run" in output
    assert logged(output, "lm loss")[200] < logged(output, "lm loss")[1] - 1

"""Full-size and compiled jobs, through inductor and ptxas. Each plays one rank, and only small tensors have values."""

import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalite.cluster.device import open_gpu
from megalite.config.parsing import parse_job
from megalite.core.layout import layout_of
from megalite.core.mpu import connect
from megalite.planner.hardware import Cluster
from megalite.planner.predictor import Predictor
from megalite.training.recipe import Recipe
from megalite.training.startup import start
from megalite.verify.shrink import generated_data
from tests.null_gpu import REPOSITORY, Machine, calls, tracing
from tests.null_gpu.experts import assume_even_load
from tests.support.recipes import VOCABULARIES

TP2_CP2 = """--pipeline-model-parallel-size 1 --tensor-model-parallel-size 2 --sequence-parallel
    --context-parallel-size 2"""


def recipe_config(name, flags=""):
    """With only as many microbatches as it takes to fill the pipeline twice."""
    path = REPOSITORY / f"examples/recipes/{name}.flags"
    gpus = int(re.search(r"for (\d+) A100s", path.read_text())[1])
    words = [f"@{path}"]
    words += f"--tokenizer-type NullTokenizer --vocab-size {VOCABULARIES[name] - 1} --eval-iters 0 {flags}".split()
    config = parse_job(words, gpus, own_data=True)
    microbatches = 2 * config.parallel.pipeline_model_parallel_size
    batch = microbatches * config.run.micro_batch_size * config.data_parallel_size
    two_steps = {"train_samples": None, "train_iters": 2, "lr_warmup_iters": 0, "lr_warmup_samples": 0}
    return config.with_flags(global_batch_size=batch, rampup_batch_size=(), **two_steps)


def as_the_first_rank(config):
    """The second step's calls and peak memory, and the optional kernels."""
    assume_even_load()
    with connect(layout_of(config), 0, open_gpu(0), timedelta(minutes=10), dist.HashStore()) as mpu:
        session = start(config, mpu, Recipe(dataset=generated_data), quiet=True)
        assert session.kernels.compiled, session.kernels.notices
        session.trainer.train_step(session.data.train.load)
        torch.cuda.reset_peak_memory_stats()  # compiling takes memory of its own
        with tracing() as trace:
            session.trainer.train_step(session.data.train.load)
        session.close()
    return trace, torch.cuda.max_memory_allocated(), session.kernels.ran


def check_compiled_step(config, trace):
    names = {call.detail for call in trace if call.kind == "compiled"}
    assert len(names) >= 8
    assert all(name.startswith("triton_") for name in names)
    if not config.model.num_experts:
        assert sum(call.kind == "sync" for call in trace) == 1
        assert sum(call.kind == "copy" and "H" in call.detail for call in trace) == 1


@pytest.mark.parametrize("name", sorted(path.stem for path in (REPOSITORY / "examples/recipes").glob("*.flags")))
def test_a_recipe_runs_compiled_in_the_memory_that_the_planner_says(name):
    config = recipe_config(name)
    machine = Machine(sm=80, flash_attn=True, apex=True, values=False, alone=True)
    trace, peak, _ = machine.call(as_the_first_rank, config)
    check_compiled_step(config, trace)
    planned = Predictor(Cluster.of("a100-80gb"), VOCABULARIES[name])(config).first_memory.total
    print(f"{name}: planned {planned / 2**30:.2f} GiB, allocated {peak / 2**30:.2f} GiB")
    assert planned == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(
    ("name", "flags", "kernels"),
    [
        ("gpt3_345m", "", {"SDPA flash"}),
        ("llama3_8b", f"{TP2_CP2} --reset-attention-mask --reset-position-ids --eod-mask-loss", {"SDPA flash"}),
        ("mixtral_8x7b", "--num-layers 8 --num-layers-per-virtual-pipeline-stage 1", {"SDPA cuDNN", "grouped_mm"}),
    ],
    ids=["gpt", "packed llama", "experts"],
)
def test_a_model_runs_compiled_on_an_h100_without_the_packages(name, flags, kernels):
    config = recipe_config(name, f"--num-layers 2 {flags}")
    trace, peak, ran = Machine(sm=90, values=False, alone=True).call(as_the_first_rank, config)
    check_compiled_step(config, trace)
    if config.data.masks_documents:
        planned = Predictor(Cluster.of("h100"), VOCABULARIES[name])(config).first_memory.total
        print(f"packed {name}: planned {planned / 2**30:.2f} GiB, allocated {peak / 2**30:.2f} GiB")
        assert planned == pytest.approx(peak, rel=0.05)
    assert ran == {"compiled regions", "addmm wgrad", "fused Adam", *kernels}


def compiled_attention():
    q = torch.zeros(2, 4, 64, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        torch.compile(F.scaled_dot_product_attention)(q, q, q, is_causal=True).sum().backward()
    return calls["_scaled_dot_product_cudnn_attention_backward"]


def test_cudnns_stand_in_serves_a_peer_that_is_compiled_whole():
    assert Machine(values=False).call(compiled_attention) == 1

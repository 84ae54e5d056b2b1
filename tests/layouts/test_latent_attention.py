"""Multi-head latent attention has the reference model's gradients, so each shared part is summed exactly once."""

import pytest
import torch

from megalite.config.parallel import ComputeConfig
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.inference import LanguageModel
from megalite.model.setup import ModelSetup
from tests.support.command_lines import problems
from tests.support.jobs import (
    CP2,
    GRID,
    MLA,
    MUON,
    OLMO,
    PP2,
    SP,
    TP2,
    TP3,
    WINDOWS,
    assert_same_run,
    check,
    reference,
    set_weights,
)
from tests.support.reference_gpt import ReferenceGPT, untidy_values

SMALL = "--global-batch-size 4 --seq-length 12 --max-position-embeddings 12 --train-iters 2 --eval-iters 1"
PLAIN = "--rope-type rope --mscale-all-dim 0 --no-mla-rotary-interleaved --v-head-dim 9"
FORMS = {
    "deepseek-v3": f"{MLA} --attention-latent-norm-epsilon 0.1",
    "no query latent, wide values": f"{MLA} {PLAIN}".replace("--q-lora-rank 10", ""),
    "sinks and windows": f"{MLA} --softmax-type learnable {WINDOWS} --no-rope-freq 3",
}


@pytest.mark.parametrize("layout", ["", TP3, f"{TP2} {SP} {CP2}", GRID, f"{TP2} {SP} --tp-comm-overlap {PP2}"])
def test_latent_attention_is_the_reference_run(llama, layout):
    check(llama.plus(f"{FORMS['deepseek-v3']} {MUON} {SMALL}"), layout)


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_other_forms_are_the_reference_run(gpt2, form):
    job = gpt2.without("--qk-layernorm") if "wide" in form else gpt2
    check(job.plus(f"{FORMS[form]} {SMALL}"), f"{TP2} {SP} --recompute-granularity full")


def hook_the_inner_modules(mpu):
    def watch(module, inputs, output):
        pass

    torch.nn.modules.module.register_module_forward_hook(watch)


def test_hooked_modules_give_the_same_run(llama):
    for flags in (FORMS["deepseek-v3"], OLMO):
        job = llama.plus(f"{flags} {SMALL} --fp64")
        assert_same_run(job.plus(TP2).record(before=hook_the_inner_modules), reference(job))


@pytest.mark.parametrize("form", FORMS)
def test_generation_caches_only_the_latent_and_the_rotary_key(gpt2, form):
    job = gpt2.plus(f"{FORMS[form]} {SMALL} --fp64")
    compute, mpu = ComputeConfig(fp64=True, no_compile=True), MPU(Layout(), 0, torch.device("cpu"))
    model = LanguageModel(ModelSetup(job.config.model, compute, mpu, vocab_size=97, seq_length=12))
    set_weights(model.store, untidy_values)
    tokens, cache = [5, 80, 3, 3, 41, 17, 60, 2, 9], {}
    parts = [model.logits(tokens[start:stop], start, cache) for start, stop in [(0, 5), (5, 6), (6, 9)]]
    torch.testing.assert_close(torch.cat(parts), ReferenceGPT(job.argv).logits(torch.tensor(tokens)), rtol=0, atol=1e-9)
    assert [x.shape for x in cache.values()] == [(1, 9, 6 + 4)] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--attention-output-gate", "has no --attention-output-gate"),
        ("--group-query-attention --num-query-groups 1", "has no --group-query-attention"),
        ("--qk-pos-emb-head-dim 3", "must be even"),
        ("--rope-type rope --rotary-scaling-factor 4 --mscale-all-dim 1", "but --rope-type is rope"),
    ],
)
def test_what_latent_attention_lacks_is_refused(flags, message):
    [problem] = problems(f"--multi-latent-attention {flags}")
    assert message in problem

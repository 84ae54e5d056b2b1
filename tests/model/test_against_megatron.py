"""With Megatron's flags, the variants give the losses and gradients of megatron-core's own GPT, run on a CPU."""

import argparse
import contextlib
import functools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from megalite.checkpoint.folder import TRACKER
from megalite.inference import load_for_inference
from megalite.training.recipe import Recipe
from tests.support.hf import assert_close
from tests.support.jobs import Job
from tests.support.reference_gpt import untidy_values

ROWS = np.random.default_rng(0).integers(0, 97, (1, 13))
FLAGS = """--num-layers 2 --hidden-size 24 --num-attention-heads 4 --ffn-hidden-size 42 --seq-length 12
    --normalization RMSNorm --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 96 --untie-embeddings-and-output-weights --rotary-base 50
    --micro-batch-size 1 --train-iters 1 --eval-iters 1 --lr 0 --no-compile --no-bias-gelu-fusion"""
SIZES = {
    "num_layers": 2,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "ffn_hidden_size": 42,
    "normalization": "RMSNorm",
}
# Arguments whose checkpoints hold only the usual tensors.
USUAL_TENSORS = {
    "attention_output_gate": True,
    "group_query_attention": True,
    "num_query_groups": 2,
    "softmax_type": "off-by-one",
    "no_rope_freq": 2,
    "quick_geglu": True,
    "glu_linear_offset": 1.0,
    "activation_func_clamp_value": 0.9,
    "position_embedding_type": "yarn",
    "rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 40,
    "yarn_beta_fast": 5.0,
    "mscale": 1.3,
    "mscale_all_dim": 0.4,
}
CASES = {
    "gate, yarn and clamped GELU": USUAL_TENSORS,
    "learned sinks": {"softmax_type": "learnable"},
    "latent attention": {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": 10,
        "kv_lora_rank": 6,
        "qk_head_dim": 4,
        "qk_pos_emb_head_dim": 8,
        "v_head_dim": 12,
        "rotary_scaling_factor": 40.0,
        "rotary_base": 10000,
        "mscale": 1.3,
        "mscale_all_dim": 0.4,
    },
    "multi-token prediction": {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.8},
}


@pytest.fixture
def megatron_on_a_cpu(process_group):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core import parallel_state
        from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
        from megatron.core.transformer.dot_product_attention import DotProductAttention

        def with_one_head_size(
            self, *args, k_channels=None, v_channels=None, original=DotProductAttention.__init__, **options
        ):
            original(self, *args, **options)
            if v_channels:  # only Transformer Engine's attention takes these two
                self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

        parallel_state.initialize_model_parallel()
        with (
            mock.patch("torch.cuda.current_device", return_value="cpu"),
            mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
            mock.patch.object(DotProductAttention, "__init__", with_one_head_size),
            mock.patch("megatron.core.transformer.multi_latent_attention.TELinear", type(None)),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
        parallel_state.destroy_model_parallel()


def our_name(name):
    return name.replace("core_attention.", "")


def megatrons_gpt(args):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    config_class = MLATransformerConfig if "multi_latent_attention" in args else TransformerConfig
    fields = {name: value for name, value in args.items() if name in config_class.__dataclass_fields__}
    if "quick_geglu" in args:
        fields |= {"gated_linear_unit": True, "activation_func": quick_gelu}
    config = config_class(**SIZES, **fields, hidden_dropout=0, attention_dropout=0, use_cpu_initialization=True)
    positions = args.get("position_embedding_type", "rope")
    if positions == "yarn":  # as Megatron's command line sets them
        names = ("rotary_scaling_factor", "mscale", "mscale_all_dim")
        vars(config).update({f"yarn_{name}": args[name] for name in names}, yarn_beta_slow=1.0)
        vars(config).update({name: args[name] for name in args if name.startswith("yarn_")})
        config.yarn_correction_range_round_to_int = True
    options = {name: name in args for name in ("multi_latent_attention", "qk_layernorm")}
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None
    model = GPTModel(config, spec, 97, 12, position_embedding_type=positions, rotary_base=50, mtp_block_spec=mtp)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(untidy_values(our_name(name), parameter.shape))
    tokens, future = torch.from_numpy(ROWS[:, :-1]), torch.ones(1, 1, 12, 12, dtype=torch.bool).triu(1)
    return model, functools.partial(model, tokens, torch.arange(12)[None], future)


def rows(setup, sizes):
    return ROWS, ROWS, None


@pytest.mark.parametrize("case", CASES)
def test_a_variant_has_megatrons_gradients(megatron_on_a_cpu, case):
    model, forward = megatrons_gpt(CASES[case])
    loss = forward(labels=torch.from_numpy(ROWS[:, 1:]), loss_mask=torch.ones(1, 12)).mean()
    loss.backward()
    flags = " ".join(f"--{name.replace('_', '-')} {'' if x is True else x}" for name, x in CASES[case].items())
    [step] = Job(f"{FLAGS} {flags} --fp64", recipe=Recipe(dataset=rows)).record()["steps"]
    expected = {our_name(name): parameter.grad for name, parameter in model.named_parameters()}
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert step["gradients"].keys() == expected.keys()
    for name, gradient in expected.items():
        assert (step["gradients"][name].view(gradient.shape) - gradient).norm() < 1e-5 * gradient.norm(), name


def test_a_checkpoint_with_variants_gives_megatrons_logits(megatron_on_a_cpu, tmp_path):
    model, forward = megatrons_gpt(USUAL_TENSORS)
    run = {
        "seq_length": 12,
        "tokenizer_type": "NullTokenizer",
        "vocab_size": 96,
        "rotary_base": 50,
        "rope_type": "yarn",
    }
    args = argparse.Namespace(**SIZES, **USUAL_TENSORS, **run, untie_embeddings_and_output_weights=True)
    (folder := tmp_path / "iter_0000001/mp_rank_00").mkdir(parents=True)
    content = {"args": args, "checkpoint_version": 3.0, "iteration": 1, "model": model.state_dict()}
    torch.save(content, folder / "model_optim_rng.pt")
    (tmp_path / TRACKER).write_text("1")
    ours, _ = load_for_inference(str(tmp_path), {})
    assert_close(ours.logits(ROWS[0, :-1].tolist()), forward()[0].detach())

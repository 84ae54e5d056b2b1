"""What becomes of the arguments that a Megatron checkpoint stores."""

import enum
import json
import tomllib
from pathlib import Path

import pytest
import torch

from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.megatron.args import review_args
from megalite.config.flags import build
from megalite.config.megatron_flags import flag_table
from megalite.config.model import ModelConfig
from megalite.errors import UserError
from tests.support.megatron_writer import Writer

DEFAULTS = tomllib.loads(Path(__file__).with_name("defaults.toml").read_text())
ROPE = {"position_embedding_type": "rope"}
SINCE_0_19 = {"metadata_path": None, "dataloader_inter_document_masking": False}


def opened(folder, args, **options):
    return open_checkpoint(Writer(extra_args=args, **options).write(folder))


def test_nothing_is_said_of_a_default_of_any_release():
    for default, names in DEFAULTS.items():
        args = {"num_experts": 4, "fim_data": False} | dict.fromkeys(names.split(), json.loads(default))
        assert review_args(args, legacy=False) == ([], []), default


def test_every_argument_of_every_release_is_known():
    args = dict.fromkeys(" ".join(DEFAULTS.values()).split(), 7)
    assert not [warning for warning in review_args(args, legacy=False).warnings if "fork" in warning]


def test_every_refused_flag_of_the_model_is_found_under_its_stored_name():
    found = review_args(dict.fromkeys(" ".join(DEFAULTS.values()).split(), 7), legacy=False).unsupported
    groups = [group for group in flag_table().groups if group.instead and group.stored == "refuse"]
    flags = {flag.name for group in groups if group.title != "ModelOpt" for flag in group.flags}
    assert flags - {words.split()[0] for words in found} == set()


@pytest.mark.parametrize(
    ("args", "unsupported", "nearest"),
    [
        ({"qk_l2_norm": True}, "--qk-l2-norm", {}),
        ({"spec": ["my.module", "spec"]}, "--spec my.module spec", {}),
        ({"enable_gpt_oss": True}, "--enable-gpt-oss", {}),
        ({"position_embedding_type": "mrope"}, "--position-embedding-type mrope", ROPE),
        ({"normalization": "L2Norm"}, "--normalization L2Norm", {"normalization": "LayerNorm"}),
        ({"moe_expert_capacity_factor": 1.25}, "--moe-expert-capacity-factor 1.25", {}),
        ({"moe_router_force_load_balancing": True}, "--moe-router-force-load-balancing", {}),
        (
            {"moe_router_score_function": "sqrtsoftplus"},
            "--moe-router-score-function sqrtsoftplus",
            {"moe_router_score_function": "sigmoid"},
        ),
        (
            {"moe_router_load_balancing_type": "sinkhorn", "moe_router_topk": 1},
            "--moe-router-load-balancing-type sinkhorn",
            {"moe_router_load_balancing_type": ["none"], "moe_router_pre_softmax": True},
        ),
    ],
)
def test_another_model_is_named_and_the_nearest_is_offered(tmp_path, args, unsupported, nearest):
    checkpoint = opened(tmp_path, args, experts="SequentialMLP")
    assert (checkpoint.unsupported, checkpoint.warnings) == ([unsupported], [])
    assert checkpoint.run.flags.items() >= nearest.items()
    assert all(checkpoint.run.flags.get(name) is None for name in args.keys() - nearest.keys() - {"moe_router_topk"})


def test_quick_geglu_is_read_as_gated(tmp_path):
    checkpoint = opened(tmp_path, {"quick_geglu": True, "swiglu": False}, gated=True)
    assert checkpoint.unsupported == []
    assert (checkpoint.run.flags["quick_geglu"], checkpoint.run.flags["swiglu"]) == (True, False)
    assert checkpoint.shapes["decoder.layers.0.mlp.linear_fc1.weight"] == (2, 42, 20)


def test_a_clamp_that_megatrons_swiglu_may_have_ignored_is_named(tmp_path):
    checkpoint = opened(tmp_path, {"activation_func_clamp_value": 7.0}, gated=True)
    assert checkpoint.unsupported == ["--activation-func-clamp-value beside --swiglu"]


@pytest.mark.parametrize("name", ["moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"])
def test_interleaved_experts_cannot_be_opened(tmp_path, name):
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} 2, which megalite does not have"):
        opened(tmp_path / "experts", {name: 2}, experts="SequentialMLP", gated=True)
    assert opened(tmp_path / "dense", {name: 2}).unsupported == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"multi_latent_attention": True}, "--multi-latent-attention, which megalite has but does not read"),
        ({"mtp_num_layers": 1, "use_mup": True}, "--mtp-num-layers 1, --use-mup, which"),
        ({"softmax_type": "learnable"}, "--softmax-type learnable, which"),
        ({"num_layers": 5}, "holds 4 layers"),
        ({"pipeline_model_parallel_size": 2}, "mp_rank_00_000/model_optim_rng.pt is missing"),
    ],
)
def test_what_cannot_be_continued_is_refused(tmp_path, args, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, args)


def test_an_unknown_tensor_is_blamed_on_its_flag(tmp_path):
    path = Writer(extra_args={"enable_mhc_connections": True}).write(tmp_path)
    file = path / "mp_rank_00" / "model_optim_rng.pt"
    content = torch.load(file, weights_only=False)
    content["model"]["decoder.layers.0.hyper_connection.weight"] = torch.ones(20)
    torch.save(content, file)
    with pytest.raises(UserError, match=r"holds .*hyper_connection.*trained with --enable-mhc-connections"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"fp8": "hybrid", "fp8_recipe": "mxfp8"}, "--fp8-recipe mxfp8"),
        ({"fp4": "e2m1"}, "--fp4-format e2m1"),
        ({"exp_avg_dtype": torch.float16}, "--exp-avg-dtype fp16"),
        ({"optimizer": "lion"}, "--optimizer lion"),
        ({"optimizer": "dist_muon", "muon_scalar_optimizer": "lion"}, "--muon-scalar-optimizer lion"),
        ({"sft": True}, "--sft"),
        (
            {"moe_router_load_balancing_type": ["global_aux_loss", "aux_loss"], "moe_aux_loss_coeff": [1, 2]},
            "global_aux",
        ),
        ({"attention_sinks": 4, "post_norm": False, "unset": None}, "model: attention_sinks=4, post_norm=False"),
        (ROPE | SINCE_0_19 | {"use_rope_scaling": True, "rope_scaling_factor": 32.0}, "--rope-scaling-factor 8"),
        (ROPE | {"use_rope_scaling": True, "rope_scaling_factor": 32.0}, "--rope-scaling-factor 8"),
        (ROPE | {"rotary_seq_len_interpolation_factor": 4}, "ignores before 0.19"),
    ],
)
def test_what_may_leave_the_model_as_it_is_gets_a_warning(tmp_path, args, said):
    checkpoint = opened(tmp_path, args, experts="SequentialMLP")
    (warning,) = checkpoint.warnings
    assert said in warning
    assert checkpoint.unsupported == []
    if "moe_aux_loss_coeff" in args:
        assert build(ModelConfig, checkpoint.run.flags).router_losses == {"load_balancing_loss": 2}


@pytest.mark.parametrize(
    "args",
    [
        {"fp8": None, "fp8_amax_history_len": 1024, "fp8_recipe": "mxfp8"},
        {"exp_avg_dtype": torch.bfloat16, "use_precision_aware_optimizer": True},
        {"fim_data": False, "fim_rate": 0.5},
        {"tiktoken_special_tokens": ["<unk>"], "tokenizer_special_tokens": ["<unk>"]},
        {"eval_global_batch_size": 12, "tensor_parallel_num_weight_shards": 2, "main_grads_dtype": torch.float32},
        {"moe_expert_capacity_factor": 1.0, "moe_router_load_balancing_type": "sinkhorn"},
        {"spec": ["local"], "init_method_xavier_uniform": True, "q_lora_rank": 32},
        ROPE | SINCE_0_19 | {"rotary_seq_len_interpolation_factor": 4, "rope_scaling_factor": 32.0},
    ],
)
def test_idle_and_filled_in_arguments_pass(tmp_path, args):
    checkpoint = opened(tmp_path, args)
    assert (checkpoint.unsupported, checkpoint.warnings) == ([], [])


@pytest.mark.parametrize("args", [{"fp8": "hybrid", "fp8_param_gather": True}, {"fp8_hybrid": True}])
def test_fp8_is_read_as_megalites_flags(tmp_path, args):
    checkpoint = opened(tmp_path, args | {"fp8_wgrad": False, "fp8_amax_history_len": 1024})
    assert (checkpoint.unsupported, checkpoint.warnings) == ([], [])
    assert (checkpoint.run.flags["fp8_format"], checkpoint.run.flags["no_fp8_wgrad"]) == ("hybrid", True)


def test_a_legacy_model_is_what_megatron_computed(tmp_path):
    args = ROPE | {"rotary_base": 500000, "use_rope_scaling": True, "window_size": (4, 0)}
    checkpoint = opened(tmp_path / "legacy", args, keys="legacy")
    model = build(ModelConfig, checkpoint.run.flags)
    assert (model.rotary_base, model.use_rope_scaling, model.window_size) == (10000, False, None)
    assert "ignored the checkpoint's --rotary-base, --use-rope-scaling, --window-size" in checkpoint.warnings[0]
    assert opened(tmp_path / "core", args).run.flags["rotary_base"] == 500000


def test_the_op_fuser_makes_gelu_the_approximation(tmp_path):
    args = SINCE_0_19 | {"bias_gelu_fusion": False, "use_transformer_engine_op_fuser": True}
    assert build(ModelConfig, opened(tmp_path / "biases", args).run.flags).activation == "gelu_tanh"
    (unsupported,) = opened(tmp_path / "none", args, bias=False).unsupported
    assert unsupported.startswith("--use-transformer-engine-op-fuser")


@pytest.mark.parametrize(
    ("args", "legacy"),
    [
        ({}, True),
        ({"legacy_tokenizer": True, "tokenizer_metadata": None}, True),
        ({"legacy_tokenizer": False, "tokenizer_metadata": None}, False),
        ({"tokenizer_metadata": None}, False),
        ({"metadata_path": None}, False),
    ],
    ids=["0.14", "0.16-asked", "0.16", "0.17", "0.18"],
)
def test_the_release_decides_the_tokenizer(tmp_path, args, legacy):
    assert opened(tmp_path, args).run.flags["legacy_tokenizer"] is legacy


class PositionEmbeddingType(enum.Enum):
    """As BigScience and BigCode have it."""

    absolute = 2


def test_the_forks_spellings_of_megatrons_settings_are_read(tmp_path):
    deepspeed = ROPE | {"rope_theta": 1000000, "num_experts": [1], "normalization": "layernorm"}
    model = build(ModelConfig, opened(tmp_path / "deepspeed", deepspeed).run.flags)
    assert (model.rotary_base, model.num_experts, model.normalization) == (1000000, None, "LayerNorm")
    bigcode = opened(tmp_path / "bigcode", {"position_embedding_type": PositionEmbeddingType.absolute})
    assert (bigcode.unsupported, bigcode.run.flags["position_embedding_type"]) == ([], "learned_absolute")


@pytest.mark.parametrize(
    ("args", "expected"),
    [({"fim_rate": 0.3}, (True, 0.3)), ({"fim_rate": 0.5, "fim_data": False}, (False, None)), ({}, (False, None))],
)
def test_bigcodes_rate_turns_fill_in_the_middle_on_and_megatrons_does_not(tmp_path, args, expected):
    flags = opened(tmp_path, args).run.flags
    assert (flags["fim_data"], flags.get("fim_rate")) == expected

"""Which of the model's flags do not fit together. Each function yields a message for every broken rule."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megalite.config.flags import flag_name
from megalite.config.layer_pattern import parse_layer_pattern
from megalite.config.layer_spec import GATED_ACTIVATIONS
from megalite.config.model_specs import yarn_mscale

if TYPE_CHECKING:
    from megalite.config.model import ModelConfig


def model_problems(model: ModelConfig) -> Iterator[str]:
    yield from _latent_attention_problems(model) if model.multi_latent_attention else _attention_problems(model)
    activations = [flag_name(name) for name in (*GATED_ACTIVATIONS, "squared_relu") if getattr(model, name)]
    if len(activations) > 1:
        yield f"{' and '.join(activations)} exclude each other"
    if not model.ffn_size:
        yield f"--swiglu rounds the MLP of --hidden-size {model.hidden_size} down to 0; give --ffn-hidden-size"
    if model.window_size is not None and not re.fullmatch(r"[(\s]*(\d+|-1)\s*,\s*0[)\s]*", model.window_size):
        yield f"--window-size {model.window_size}: expected N,0, since a GPT sees no later token"
    for name in model.given_layer_patterns():
        try:
            parse_layer_pattern(getattr(model, name), model.num_layers)
        except ValueError as error:
            yield f"{flag_name(name)} {getattr(model, name)}: {error}"
    yield from _position_problems(model)
    if model.num_experts:
        yield from _moe_problems(model, model.num_experts)


def _attention_problems(model: ModelConfig) -> Iterator[str]:
    heads = model.num_attention_heads
    if model.kv_channels is None and model.hidden_size % heads:
        yield f"--num-attention-heads {heads} does not divide --hidden-size {model.hidden_size}"
    elif model.positions == "rope" and (model.rotary_channels % 2 or not model.rotary_channels):
        yield (
            f"rotary positions need an even number of channels, and heads of {model.head_size} with "
            f"--rotary-percent {model.rotary_percent} give {model.rotary_channels}"
        )
    if heads % model.kv_heads:
        yield f"--num-query-groups {model.kv_heads} does not divide --num-attention-heads {heads}"
    if model.qk_layernorm and model.qk_layernorm_across_heads and model.normalization != "RMSNorm":
        yield "--qk-layernorm-across-heads needs --normalization RMSNorm"
    if model.rope_type == "yarn" and not model.uses_yarn:
        yield "--rope-type yarn is for --multi-latent-attention; give --position-embedding-type yarn"


def _latent_attention_problems(model: ModelConfig) -> Iterator[str]:
    if model.qk_pos_emb_head_dim % 2:
        yield f"--qk-pos-emb-head-dim {model.qk_pos_emb_head_dim} must be even, since channels rotate in pairs"
    excluded = {
        "--group-query-attention": model.kv_heads != model.num_attention_heads,
        "--attention-output-gate": model.attention_output_gate,
        "--qk-layernorm-across-heads": model.qk_layernorm_across_heads,
        "--add-qkv-bias": model.add_qkv_bias,
        "--rotary-percent": model.rotary_percent != 1,
        "--rotary-interleaved": model.rotary_interleaved,
    }
    given = [name for name, is_given in excluded.items() if is_given]
    if given:
        yield f"--multi-latent-attention has no {' and no '.join(given)}; leave that out"
    if model.rope_type == "rope" and model.rotary_scaling_factor != 1 and model.mscale_all_dim:
        yield "--mscale-all-dim scales the scores of YaRN, but --rope-type is rope; drop one"


def _position_problems(model: ModelConfig) -> Iterator[str]:
    if model.positions == "learned_absolute":
        if model.no_position_embedding:
            yield "--no-position-embedding needs --position-embedding-type rope or none"
        elif model.max_position_embeddings is None:
            yield "learned positions need --max-position-embeddings"
        if model.mtp_num_layers:
            yield "--mtp-num-layers needs --position-embedding-type rope, yarn or none"
    if model.uses_yarn and model.rotary_scaling_factor != 1:
        if model.use_rope_scaling or model.rotary_seq_len_interpolation_factor not in (None, 1):
            yield "YaRN excludes --use-rope-scaling and --rotary-seq-len-interpolation-factor; drop one"
        if min(model.rotary_base, model.window_rotary_base or model.rotary_base) <= 1:
            yield "YaRN needs a --rotary-base above 1"
        if yarn_mscale(model.rotary_scaling_factor, model.mscale) <= 0:
            yield f"--mscale {model.mscale} would multiply cos and sin by 0 or less"
        if model.yarn_beta_slow > model.yarn_beta_fast:
            yield f"--yarn-beta-slow {model.yarn_beta_slow} is above --yarn-beta-fast {model.yarn_beta_fast}"
    if model.rope_scaling_low_freq_factor >= model.rope_scaling_high_freq_factor:
        yield "--rope-scaling-low-freq-factor must be below --rope-scaling-high-freq-factor"


def _moe_problems(model: ModelConfig, experts: int) -> Iterator[str]:
    top_k = model.moe_router_topk
    groups = model.moe_router_num_groups
    top_groups = model.moe_router_group_topk
    if top_k > experts:
        yield f"--moe-router-topk {top_k} is more than --num-experts {experts}"
    if top_groups and (not groups or experts % groups or top_groups > groups):
        yield f"--moe-router-group-topk needs a --moe-router-num-groups, no smaller, that divides {experts} experts"
    elif top_groups and groups:
        group_size = experts // groups
        if not model.group_score_topk or top_k > top_groups * group_size:
            yield f"--moe-router-topk {top_k} does not fit {top_groups} groups of {group_size} experts"
        elif model.group_score_topk > group_size:
            yield f"--moe-router-group-score-topk {model.group_score_topk} is more than a group's {group_size} experts"
    if top_k == 1 and model.moe_router_score_function == "softmax" and not model.moe_router_pre_softmax:
        yield "with --moe-router-topk 1 the softmax is always 1 and teaches nothing; add --moe-router-pre-softmax"
    if model.moe_router_enable_expert_bias and model.moe_router_score_function != "sigmoid":
        yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
    if any(model.moe_aux_loss_coeff) and len(model.moe_aux_loss_coeff) != len(model.moe_router_load_balancing_type):
        yield "give one --moe-aux-loss-coeff for each --moe-router-load-balancing-type"

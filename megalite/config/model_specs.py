"""From the model's flags to the spec of each layer."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from megalite.config.layer_spec import (
    GATED_ACTIVATIONS,
    AttentionSpec,
    LatentAttentionSpec,
    LayerSpec,
    Llama3Scaling,
    MLPSpec,
    MoESpec,
    RopeSpec,
    YarnScaling,
)

if TYPE_CHECKING:
    from megalite.config.model import ModelConfig


def layer_spec(model: ModelConfig, layer: int) -> LayerSpec:
    return LayerSpec(
        mixer=_latent_attention_spec(model, layer) if model.multi_latent_attention else _attention_spec(model, layer),
        feed_forward=_feed_forward_spec(model, layer),
        norm_placement=model.norm_placement,
        residual_multiplier=model.residual_multiplier,
    )


def _attention_spec(model: ModelConfig, layer: int) -> AttentionSpec:
    qk_norm = None
    if model.qk_layernorm:
        qk_norm = "all heads" if model.qk_layernorm_across_heads else "each head"
    return AttentionSpec(
        heads=model.num_attention_heads,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
        qkv_bias=model.add_qkv_bias or not model.disable_bias_linear,
        output_bias=not model.disable_bias_linear,
        qk_norm=qk_norm,
        output_gate=model.attention_output_gate,
        softmax_scale=softmax_scale(model),
        softmax_type=model.softmax_type,
        dropout=model.attention_dropout,
        window=model.window(layer),
        rope=rope_of_layer(model, layer),
    )


def _latent_attention_spec(model: ModelConfig, layer: int) -> LatentAttentionSpec:
    epsilon = model.attention_latent_norm_epsilon or model.norm_epsilon
    return LatentAttentionSpec(
        heads=model.num_attention_heads,
        q_rank=model.q_lora_rank,
        kv_rank=model.kv_lora_rank,
        content_size=model.qk_head_dim,
        rotary_size=model.qk_pos_emb_head_dim,
        value_size=model.v_head_dim,
        latent_norm_epsilon=epsilon if model.qk_layernorm else None,
        output_bias=not model.disable_bias_linear,
        softmax_scale=softmax_scale(model),
        softmax_type=model.softmax_type,
        dropout=model.attention_dropout,
        window=model.window(layer),
        rope=rope_of_layer(model, layer),
    )


def softmax_scale(model: ModelConfig) -> float:
    if model.attention_multiplier is not None:
        return model.attention_multiplier
    if model.multi_latent_attention:  # Megatron's muP leaves this scale alone
        gain = yarn_mscale(model.rotary_scaling_factor, model.mscale_all_dim) if model.uses_yarn else 1
        return gain**2 * model.head_size**-0.5
    if model.use_mup:
        return math.sqrt(model.mup_base_head_dim or 1) / model.head_size**model.mup_attn_scale_power
    return model.head_size**-0.5


def yarn_mscale(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def rope_of_layer(model: ModelConfig, layer: int) -> RopeSpec | None:
    if model.no_rope_freq is not None and model.selects("no_rope_freq", layer):
        return None
    return rope_spec(model, windowed=model.window(layer) is not None)


def rope_spec(model: ModelConfig, *, windowed: bool) -> RopeSpec | None:
    if not model.rotary_channels:
        return None
    is_scaled = not (windowed and model.no_window_rope_scaling)
    return RopeSpec(
        channels=model.rotary_channels,
        base=model.window_rotary_base if windowed and model.window_rotary_base else model.rotary_base,
        interleaved=model.mla_rotary_interleaved if model.multi_latent_attention else model.rotary_interleaved,
        scaling=_rope_scaling(model) if is_scaled else None,
        interpolation_factor=(model.rotary_seq_len_interpolation_factor or 1) if is_scaled else 1,
    )


def _rope_scaling(model: ModelConfig) -> Llama3Scaling | YarnScaling | None:
    if model.use_rope_scaling:
        return Llama3Scaling(
            factor=model.rope_scaling_factor,
            original_length=model.rope_scaling_original_max_position_embeddings,
            slow_turns=model.rope_scaling_low_freq_factor,
            fast_turns=model.rope_scaling_high_freq_factor,
        )
    factor = model.rotary_scaling_factor
    if not model.uses_yarn or factor == 1:
        return None
    return YarnScaling(
        factor=factor,
        original_length=model.yarn_original_max_position_embeddings,
        slow_turns=model.yarn_beta_slow,
        fast_turns=model.yarn_beta_fast,
        whole_channels=model.yarn_correction_range_round_to_int,
        amplitude=yarn_mscale(factor, model.mscale) / yarn_mscale(factor, model.mscale_all_dim),
    )


def _feed_forward_spec(model: ModelConfig, layer: int) -> MLPSpec | MoESpec:
    mlp = MLPSpec(width=model.ffn_size, activation=model.activation, bias=not model.disable_bias_linear)
    if model.activation in GATED_ACTIVATIONS:
        mlp = replace(mlp, clamp=model.activation_func_clamp_value, linear_offset=model.glu_linear_offset)
    if not (model.num_experts and model.selects("moe_layer_freq", layer)):
        return mlp
    shared_width = model.moe_shared_expert_intermediate_size
    return MoESpec(
        num_experts=model.num_experts,
        top_k=model.moe_router_topk,
        expert=replace(mlp, width=model.expert_size),
        shared_expert=replace(mlp, width=shared_width, bias=False) if shared_width else None,
        shared_expert_gate=bool(shared_width and model.moe_shared_expert_gate),
    )

"""Flags that define a dense model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from megalite.config.flags import REQUIRED, flag
from megalite.config.layer_pattern import parse_layer_pattern


@dataclass(frozen=True, kw_only=True)
class DenseConfig:
    num_layers: int = flag(REQUIRED, "transformer blocks", at_least=1)
    hidden_size: int = flag(REQUIRED, "width of the residual stream", at_least=1)
    num_attention_heads: int = flag(REQUIRED, "query heads", at_least=1)
    ffn_hidden_size: int | None = flag(
        None, "width of the MLP (4 x hidden, or 8/3 x with --swiglu)", at_least=1, resume="checked"
    )
    kv_channels: int | None = flag(None, "width of a head (hidden / heads)", at_least=1, resume="checked")
    group_query_attention: bool = flag(False, "share keys and values between query heads", resume="checked")
    num_query_groups: int = flag(1, "key and value heads, with --group-query-attention", at_least=1, resume="checked")
    max_position_embeddings: int | None = flag(
        None, "longest sequence; required for learned positions", at_least=1, resume="checked"
    )
    position_embedding_type: str = flag(
        "learned_absolute", "how positions are encoded", choices=("learned_absolute", "rope", "none"), resume="checked"
    )
    use_rotary_position_embeddings: bool = flag(False, "same as --position-embedding-type rope", resume="checked")
    no_position_embedding: bool = flag(
        False, "accepted beside rotary positions, where it says nothing more", resume="free"
    )
    rotary_base: float = flag(10000.0, "base of the rotary frequencies", above=0, resume="checked")
    rotary_percent: float = flag(1.0, "share of a head's channels that rotate", above=0, at_most=1)
    rotary_interleaved: bool = flag(False, "rotate neighbouring channels together, not channel i with i + half")
    use_rope_scaling: bool = flag(False, "slow down the low rotary frequencies, as Llama 3 does", resume="checked")
    rope_scaling_factor: float = flag(8.0, "by this factor", above=0, resume="checked")
    rotary_seq_len_interpolation_factor: float | None = flag(
        None, "divides the rotary positions", above=0, resume="checked"
    )
    window_size: str | None = flag(None, "N,0 lets a token attend to itself and the N before it", resume="checked")
    window_attn_skip_freq: str | None = flag(
        None, "N leaves every Nth layer without a window; or a list, 1 for one", resume="checked"
    )
    normalization: str = flag("LayerNorm", "kind of norm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = flag(1e-5, "added to the variance in norms", above=0, resume="checked")
    apply_layernorm_1p: bool = flag(False, "store each norm's gain minus 1")
    qk_layernorm: bool = flag(False, "normalise each query and key head")
    swiglu: bool = flag(False, "gated SiLU in place of GELU")
    squared_relu: bool = flag(False, "squared ReLU in place of GELU")
    no_bias_gelu_fusion: bool = flag(False, "exact GELU in place of its tanh approximation", resume="checked")
    disable_bias_linear: bool = flag(False, "no biases in linear layers; as in Megatron, this makes GELU exact")
    add_qkv_bias: bool = flag(False, "keep the QKV bias under --disable-bias-linear", resume="checked")
    untie_embeddings_and_output_weights: bool = flag(False, "give the output head a weight of its own")
    hidden_dropout: float = flag(0.1, "dropout after the embedding, attention and MLP", at_least=0, below=1)
    attention_dropout: float = flag(0.1, "dropout on attention probabilities", at_least=0, below=1)
    init_method_std: float = flag(0.02, "standard deviation of initial weights", at_least=0, resume="free")
    embedding_init_method_std: float | None = flag(None, "the same for the embeddings alone", at_least=0, resume="free")
    make_vocab_size_divisible_by: int = flag(
        128, "alignment of a vocabulary shard; changes no result", at_least=1, resume="free"
    )
    padded_vocab_size: int | None = flag(
        None, "train this many ids, more than the tokenizer has", at_least=1, resume="checked"
    )

    @property
    def ffn_size(self) -> int:
        if self.ffn_hidden_size is not None:
            return self.ffn_hidden_size
        return 64 * (8 * self.hidden_size // 3 // 64) if self.swiglu else 4 * self.hidden_size

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def positions(self) -> str:
        return "rope" if self.use_rotary_position_embeddings else self.position_embedding_type

    @property
    def rotary_channels(self) -> int:
        return int(self.head_size * self.rotary_percent) if self.positions == "rope" else 0

    @property
    def activation(self) -> str:
        if self.swiglu or self.squared_relu:
            return "swiglu" if self.swiglu else "squared_relu"
        return "gelu" if self.no_bias_gelu_fusion or self.disable_bias_linear else "gelu_tanh"

    def window(self, layer: int) -> int | None:
        """How many tokens a query of this layer sees, its own included; None for all."""
        if self.window_size is None or (left := int(re.findall(r"-?\d+", self.window_size)[0])) < 0:
            return None
        if self.window_attn_skip_freq is not None:
            pattern = parse_layer_pattern(self.window_attn_skip_freq, self.num_layers)
            if not ((layer + 1) % pattern if isinstance(pattern, int) else pattern[layer]):
                return None
        return left + 1

    def settings(self) -> dict[str, object]:
        """What changes the function that a set of weights computes, and is sometimes changed on purpose."""
        rope = self.positions == "rope"
        windows = [self.window(layer) for layer in range(self.num_layers)]
        without_window = [layer for layer, window in enumerate(windows) if window is None]
        return {
            "--norm-epsilon": self.norm_epsilon,
            "--rotary-base": self.rotary_base if rope else None,
            "--use-rope-scaling": self.rope_scaling_factor if rope and self.use_rope_scaling else None,
            "--rotary-seq-len-interpolation-factor": self.rotary_seq_len_interpolation_factor if rope else None,
            "--window-size": sorted(set(filter(None, windows))) or None,
            "the list of layers that --window-attn-skip-freq exempts": without_window if any(windows) else [],
        }

    def architecture(self) -> dict[str, object]:
        """What a set of weights means, keyed by the flags that decide it. A checkpoint must agree on all of it."""
        learned = self.positions == "learned_absolute"
        return {
            "--num-layers": self.num_layers,
            "--hidden-size": self.hidden_size,
            "--num-attention-heads": self.num_attention_heads,
            "--ffn-hidden-size": self.ffn_size,
            "--kv-channels": self.head_size,
            "--num-query-groups": self.kv_heads,
            "--position-embedding-type": self.positions,
            "--max-position-embeddings": self.max_position_embeddings if learned else None,
            "--rotary-percent": self.rotary_percent if self.positions == "rope" else None,
            "--rotary-interleaved": self.rotary_interleaved and self.positions == "rope",
            "--normalization": self.normalization,
            "--apply-layernorm-1p": self.apply_layernorm_1p,
            "--qk-layernorm": self.qk_layernorm,
            "the activation (--swiglu, --squared-relu, --no-bias-gelu-fusion)": self.activation,
            "--disable-bias-linear": self.disable_bias_linear,
            "--add-qkv-bias": self.add_qkv_bias and self.disable_bias_linear,
            "--untie-embeddings-and-output-weights": self.untie_embeddings_and_output_weights,
        }

    def problems(self) -> Iterator[str]:
        heads = self.num_attention_heads
        if self.kv_channels is None and self.hidden_size % heads:
            yield f"--num-attention-heads {heads} does not divide --hidden-size {self.hidden_size}"
        elif self.positions == "rope" and (self.rotary_channels % 2 or not self.rotary_channels):
            yield (
                f"rotary positions need an even number of channels, and heads of {self.head_size} with "
                f"--rotary-percent {self.rotary_percent} give {self.rotary_channels}"
            )
        if heads % self.kv_heads:
            yield f"--num-query-groups {self.kv_heads} does not divide --num-attention-heads {heads}"
        if self.swiglu and self.squared_relu:
            yield "--swiglu and --squared-relu exclude each other"
        if not self.ffn_size:
            yield f"--swiglu rounds the MLP of --hidden-size {self.hidden_size} down to 0; give --ffn-hidden-size"
        if self.window_size is not None and not re.fullmatch(r"[(\s]*(\d+|-1)\s*,\s*0[)\s]*", self.window_size):
            yield f"--window-size {self.window_size}: expected N,0, since a GPT sees no later token"
        try:
            parse_layer_pattern(self.window_attn_skip_freq or "1", self.num_layers)
        except ValueError as error:
            yield f"--window-attn-skip-freq {self.window_attn_skip_freq}: {error}"
        if self.positions == "learned_absolute":
            if self.no_position_embedding:
                yield "--no-position-embedding needs --position-embedding-type rope or none"
            elif self.max_position_embeddings is None:
                yield "learned positions need --max-position-embeddings"

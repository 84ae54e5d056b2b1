"""A plain one-process GPT. It shares no code with megalite, and follows only the docs and Megatron's rules."""

import argparse
import hashlib
import math
import zlib

import numpy as np
import torch

from tests.support import reference_muon


def read_flags(argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    required = "num-layers hidden-size num-attention-heads seq-length global-batch-size vocab-size ffn-hidden-size"
    for name in [*required.split(), "kv-channels", "num-query-groups", "max-position-embeddings", "padded-vocab-size"]:
        parser.add_argument(f"--{name}", type=int)
    defaults = {
        "seed": 1234,
        "hidden-dropout": 0.1,
        "attention-dropout": 0.1,
        "position-embedding-type": "learned_absolute",
        "rotary-base": 10000.0,
        "rotary-percent": 1.0,
        "rope-scaling-factor": 8.0,
        "rotary-seq-len-interpolation-factor": 1.0,
        "window-size": "",
        "window-attn-skip-freq": 0,
        "decoupled-lr": 0.0,
        "normalization": "LayerNorm",
        "norm-epsilon": 1e-5,
        "optimizer": "adam",
        "lr": 0.0,
        "weight-decay": 0.01,
        "adam-beta1": 0.9,
        "adam-beta2": 0.999,
        "exp-avg-dtype": "fp32",
        "exp-avg-sq-dtype": "fp32",
        "sgd-momentum": 0.9,
        "clip-grad": 1.0,
        "micro-batch-size": 1,
        "num-experts": 0,
        "moe-router-topk": 2,
        "moe-ffn-hidden-size": 0,
        "moe-layer-freq": 1,
        "moe-shared-expert-intermediate-size": 0,
        "moe-router-score-function": "softmax",
        "moe-router-topk-scaling-factor": 1.0,
        "moe-router-num-groups": 1,
        "moe-router-group-topk": 1,
        "moe-z-loss-coeff": 0.0,
        "moe-router-bias-update-rate": 1e-3,
        "moe-router-group-score-topk": 0,
        "rope-scaling-original-max-position-embeddings": 8192,
        "rope-scaling-low-freq-factor": 1.0,
        "rope-scaling-high-freq-factor": 4.0,
        "rotary-scaling-factor": 1.0,
        "yarn-original-max-position-embeddings": 4096,
        "yarn-beta-fast": 32.0,
        "yarn-beta-slow": 1.0,
        "mscale": 1.0,
        "mscale-all-dim": 0.0,
        "no-rope-freq": 0,
        "window-rotary-base": 0.0,
        "norm-placement": "pre",
        "softmax-type": "vanilla",
        "activation-func-clamp-value": math.inf,
        "glu-linear-offset": 0.0,
        "embedding-multiplier": 1.0,
        "attention-multiplier": 0.0,
        "residual-multiplier": 1.0,
        "logit-multiplier": 1.0,
        "final-logit-softcapping": 0.0,
        "z-loss-weight": 0.0,
        "mup-base-hidden-size": 0,
        "mup-embedding-mult": 1.0,
        "mup-output-mult": 1.0,
        "mup-base-head-dim": 1.0,
        "mup-attn-scale-power": 1.0,
        "q-lora-rank": 0,
        "kv-lora-rank": 32,
        "qk-head-dim": 128,
        "qk-pos-emb-head-dim": 64,
        "v-head-dim": 128,
        "rope-type": "yarn",
        "attention-latent-norm-epsilon": 0.0,
        "mtp-num-layers": 0,
        "mtp-loss-scaling-factor": 0.1,
        "adam-eps": 1e-8,
        "muon-momentum": 0.9,
        "muon-num-ns-steps": 5,
        "muon-coefficient-type": "quintic",
        "muon-scale-mode": "spectral",
        "muon-extra-scale-factor": 1.0,
    }
    parser.add_argument("--moe-router-load-balancing-type", nargs="+", default=["aux_loss"])
    parser.add_argument("--moe-aux-loss-coeff", nargs="+", type=float, default=[0.0])
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    switches = """swiglu squared-relu no-bias-gelu-fusion disable-bias-linear add-qkv-bias qk-layernorm eod-mask-loss
        untie-embeddings-and-output-weights reset-position-ids reset-attention-mask
        rotary-interleaved use-rope-scaling apply-layernorm-1p
        moe-shared-expert-gate moe-router-pre-softmax moe-router-enable-expert-bias no-moe-router-topk-normalization
        no-yarn-correction-range-round-to-int no-window-rope-scaling qk-layernorm-across-heads attention-output-gate
        geglu quick-geglu use-mup multi-latent-attention no-mla-rotary-interleaved mtp-use-repeated-layer
        muon-nesterov muon-no-split-qkv"""
    for name in switches.split():
        parser.add_argument(f"--{name}", action="store_true")
    flags, _ = parser.parse_known_args(argv)
    flags.kv_channels = flags.kv_channels or flags.hidden_size // flags.num_attention_heads
    flags.num_query_groups = flags.num_query_groups or flags.num_attention_heads
    flags.ffn_hidden_size = flags.ffn_hidden_size or 4 * flags.hidden_size
    flags.gated = flags.swiglu or flags.geglu or flags.quick_geglu
    flags.width_mult = flags.hidden_size / (flags.mup_base_hidden_size or flags.hidden_size) if flags.use_mup else 1
    return flags


def untidy_values(name, shape):
    """Starting weights in which no bias is 0 and no gain is 1, since those would hide faults."""
    values = torch.from_numpy(np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)) * 0.25
    return (values + 1 if name.endswith("norm.weight") else values).float().double()


def dithered(x, step):
    """Keep 8 significant bits, after adding a share of the last that steps through [0, 1) by the golden ratio."""
    mantissa, exponent = torch.frexp(x.float().double())
    units = (mantissa.abs() * 256 + step * 40503 / 65536 % 1).floor()
    return x.sign() * torch.ldexp(units / 256, exponent)


def tanh_gelu(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def hash64(name, index):
    key = np.uint64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))
    x = np.asarray(index, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def mix32(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def dropout_mask(seed, site, first_token, tokens, heads, columns, probability):
    """[heads, tokens, columns]"""
    token_keys = (hash64(f"{seed}/tokens", first_token + np.arange(tokens)) >> np.uint64(32)).astype(np.uint32)
    head_keys = (hash64(site, np.arange(heads)) >> np.uint64(32)).astype(np.uint32)
    rows = mix32(head_keys[:, None] ^ token_keys)
    hashes = mix32(rows[:, :, None] ^ mix32(np.arange(columns, dtype=np.uint32))).view(np.int32)
    return torch.from_numpy(hashes >= math.floor(probability * 2**32) - 2**31)


class ReferenceGPT:
    """Trains at a constant learning rate. Weights come into being, from `initial(name, shape)`, when first used."""

    def __init__(self, argv, initial=untidy_values):
        self.flags, self.initial = read_flags(argv), initial
        self.weights, self.optimizer, self.muon = {}, None, None
        self.other_losses = {}
        self.routed = {}  # by layer and use of it: the logits and the chosen experts of each sample of the latest batch

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = self.initial(name, shape).clone().requires_grad_()
        return self.weights[name]

    def matmul(self, x, matrix, name):
        return x @ matrix.T

    def linear(self, x, name, *outputs, bias=None):
        y = self.matmul(x, self.weight(f"{name}.weight", *outputs, x.shape[-1]).reshape(-1, x.shape[-1]), name)
        if bias or (bias is None and not self.flags.disable_bias_linear and ".shared" not in name):
            y = y + self.weight(f"{name}.bias", *outputs).reshape(-1)
        return y

    def norm(self, x, name, epsilon=None):
        layer_norm = self.flags.normalization == "LayerNorm"
        if layer_norm:
            x = x - x.mean(-1, keepdim=True)
        x = x / ((x * x).mean(-1, keepdim=True) + (epsilon or self.flags.norm_epsilon)).sqrt()
        x = x * (self.weight(f"{name}.weight", x.shape[-1]) + int(self.flags.apply_layernorm_1p))
        return x + self.weight(f"{name}.bias", x.shape[-1]) if layer_norm else x

    def dropout(self, x, site, sample, probability):
        if sample is None:
            return x
        heads, length = (len(x) if x.dim() == 3 else 1), self.flags.seq_length
        mask = dropout_mask(self.flags.seed, site, sample * length, length, heads, x.shape[-1], probability)
        return x * mask.view(x.shape) / (1 - probability)

    def yarn_gain(self, mscale):
        return 1 + 0.1 * mscale * math.log(max(self.flags.rotary_scaling_factor, 1))

    def yarn(self, frequency, pair, pairs, base):
        f = self.flags
        low, high = (
            pairs * math.log(f.yarn_original_max_position_embeddings / (2 * math.pi * beta), base)
            for beta in (f.yarn_beta_fast, f.yarn_beta_slow)
        )
        if not f.no_yarn_correction_range_round_to_int:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = min(max((pair - low) / (high - low if high != low else 0.001), 0), 1)
        return frequency * (1 - ramp + ramp / f.rotary_scaling_factor)

    def frequency_and_gain(self, pair, pairs, layer):
        f = self.flags
        base = (self.has_window(layer) and f.window_rotary_base) or f.rotary_base
        frequency = base ** (-pair / pairs)
        if self.has_window(layer) and f.no_window_rope_scaling:
            return frequency, 1
        if (f.rope_type if f.multi_latent_attention else f.position_embedding_type) == "yarn":
            return self.yarn(frequency, pair, pairs, base), self.yarn_gain(f.mscale) / self.yarn_gain(f.mscale_all_dim)
        wavelength, length = 2 * math.pi / frequency, f.rope_scaling_original_max_position_embeddings
        low, high = f.rope_scaling_low_freq_factor, f.rope_scaling_high_freq_factor
        if f.use_rope_scaling and wavelength > length / low:
            frequency /= f.rope_scaling_factor
        elif f.use_rope_scaling and wavelength > length / high:
            smooth = (length / wavelength - low) / (high - low)
            frequency = (1 - smooth) * frequency / f.rope_scaling_factor + smooth * frequency
        return frequency / f.rotary_seq_len_interpolation_factor, 1

    def rotate(self, x, positions, layer):
        f = self.flags
        if f.no_rope_freq and (layer + 1) % f.no_rope_freq == 0:
            return x
        neighbours = not f.no_mla_rotary_interleaved if f.multi_latent_attention else f.rotary_interleaved
        pairs, turned = int(x.shape[-1] * f.rotary_percent) // 2, list(x.unbind(-1))
        for pair in range(pairs):
            a, b = (2 * pair, 2 * pair + 1) if neighbours else (pair, pair + pairs)
            frequency, gain = self.frequency_and_gain(pair, pairs, layer)
            point = torch.complex(x[..., a], x[..., b]) * gain * torch.exp(1j * positions.double() * frequency)
            turned[a], turned[b] = point.real, point.imag
        return torch.stack(turned, dim=-1)

    def has_window(self, layer):
        f = self.flags
        return bool(f.window_size) and not (f.window_attn_skip_freq and (layer + 1) % f.window_attn_skip_freq == 0)

    def fused_heads(self, x, name, positions, layer):
        """Queries, keys and values as [heads, tokens, d], the output's gate, and the scores' factor."""
        f = self.flags
        heads, groups, size = f.num_attention_heads, f.num_query_groups, f.kv_channels
        rows = (heads * (1 + f.attention_output_gate) + 2 * groups) * size
        qkv = self.linear(x, f"{name}.linear_qkv", rows, bias=f.add_qkv_bias or None)
        qkv, sharing = qkv.view(len(x), groups, -1, size), heads // groups
        q, k, v = qkv[:, :, :sharing].flatten(1, 2), qkv[:, :, -2], qkv[:, :, -1]
        gate = qkv[:, :, sharing:-2].flatten(1).sigmoid() if f.attention_output_gate else 1
        if f.qk_layernorm:
            first = 1 if f.qk_layernorm_across_heads else 2
            q = self.norm(q.flatten(first), f"{name}.q_layernorm").view(q.shape)
            k = self.norm(k.flatten(first), f"{name}.k_layernorm").view(k.shape)
        q = q.transpose(0, 1)
        k, v = (torch.stack([each[:, head // sharing] for head in range(heads)]) for each in (k, v))
        if f.position_embedding_type in ("rope", "yarn"):
            q, k = self.rotate(q, positions, layer), self.rotate(k, positions, layer)
        factor = math.sqrt(f.mup_base_head_dim) / size**f.mup_attn_scale_power if f.use_mup else 1 / math.sqrt(size)
        return q, k, v, gate, factor

    def latent_heads(self, x, name, positions, layer):
        f = self.flags
        heads, still, turning = f.num_attention_heads, f.qk_head_dim, f.qk_pos_emb_head_dim

        def project(x, matrix, outputs):
            return self.linear(x, f"{name}.linear_{matrix}_proj", outputs, bias=False)

        def normed(x, which):
            return self.norm(x, f"{name}.{which}_layernorm", f.attention_latent_norm_epsilon) if f.qk_layernorm else x

        if f.q_lora_rank:
            q = project(normed(project(x, "q_down", f.q_lora_rank), "q"), "q_up", heads * (still + turning))
        else:
            q = project(x, "q", heads * (still + turning))
        down = project(x, "kv_down", f.kv_lora_rank + turning)
        kv = project(normed(down[:, :-turning], "kv"), "kv_up", heads * (still + f.v_head_dim))
        q, kv = (each.view(len(x), heads, -1).transpose(0, 1) for each in (q, kv))
        q = torch.cat([q[..., :still], self.rotate(q[..., still:], positions, layer)], dim=-1)
        k = torch.cat([kv[..., :still], self.rotate(down[:, -turning:], positions, layer).repeat(heads, 1, 1)], dim=-1)
        gain = self.yarn_gain(f.mscale_all_dim) if f.rope_type == "yarn" else 1
        return q, k, kv[..., still:], 1, gain * gain / math.sqrt(still + turning)

    def attention(self, x, name, positions, visible, sample, layer):
        f = self.flags
        make_heads = self.latent_heads if f.multi_latent_attention else self.fused_heads
        q, k, v, gate, factor = make_heads(x, name, positions, layer)
        if self.has_window(layer):
            visible = visible.triu(-int(f.window_size.split(",")[0]))
        scores = (q @ k.mT * (f.attention_multiplier or factor)).masked_fill(~visible, -math.inf)
        if f.softmax_type != "vanilla":  # one more key, which has no value
            sinks = self.weight(f"{name}.softmax_offset", len(q)) if f.softmax_type == "learnable" else q.new_zeros(1)
            scores = torch.cat([scores, sinks[:, None, None].expand(len(q), len(x), 1)], dim=-1)
        probabilities = self.dropout(scores.softmax(-1)[..., : len(x)], f"{name}.dropout", sample, f.attention_dropout)
        return self.linear(torch.cat(list(probabilities @ v), dim=-1) * gate, f"{name}.linear_proj", f.hidden_size)

    def activate(self, x):
        f = self.flags
        if f.gated:
            (gate, up), limit = x.chunk(2, dim=-1), f.activation_func_clamp_value
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + f.glu_linear_offset
            return up * (tanh_gelu(gate) if f.geglu else gate * (gate * (1.702 if f.quick_geglu else 1)).sigmoid())
        if f.squared_relu:
            return x.clamp(min=0) ** 2
        if f.no_bias_gelu_fusion or f.disable_bias_linear:
            return x * (1 + torch.erf(x / math.sqrt(2))) / 2
        return tanh_gelu(x)

    def mlp(self, x, name, width):
        x = self.linear(x, f"{name}.linear_fc1", *((2, width) if self.flags.gated else (width,)))
        return self.linear(self.activate(x), f"{name}.linear_fc2", self.flags.hidden_size)

    def choose(self, merits):
        f = self.flags
        size, counted = f.num_experts // f.moe_router_num_groups, f.moe_router_topk // f.moe_router_group_topk
        counted = f.moe_router_group_score_topk or counted
        groups = [
            sorted(range(start, start + size), key=lambda e: -merits[e]) for start in range(0, f.num_experts, size)
        ]
        groups.sort(key=lambda group: -sum(merits[e] for e in group[:counted]))
        allowed = [e for group in groups[: f.moe_router_group_topk] for e in group]
        return sorted(allowed, key=lambda e: -merits[e])[: f.moe_router_topk]

    def mixture(self, x, name, use):
        """Every expert sees every token, and those that were not chosen get the weight 0."""
        f = self.flags
        count, width, sigmoid = (
            f.num_experts,
            f.moe_ffn_hidden_size or f.ffn_hidden_size,
            f.moe_router_score_function == "sigmoid",
        )
        logits = self.linear(x, f"{name}.router", count)
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        merits = scores if sigmoid or f.moe_router_pre_softmax else logits
        if f.moe_router_enable_expert_bias:
            merits = merits + self.weight(f"{name}.router.expert_bias", count)
        chosen = torch.zeros_like(logits)
        for token, row in enumerate(merits.tolist()):
            chosen[token, self.choose(row)] = 1
        self.routed.setdefault(name, {}).setdefault(use, []).append((logits, chosen))
        weights = scores * chosen
        if (
            f.moe_router_topk > 1 and not f.no_moe_router_topk_normalization
            if sigmoid
            else not f.moe_router_pre_softmax
        ):
            weights = weights / weights.sum(-1, keepdim=True)
        inner = self.activate(self.linear(x, f"{name}.experts.up", count, 1 + f.gated, width).view(len(x), count, -1))
        each = torch.einsum(
            "tew,ehw->teh", inner, self.weight(f"{name}.experts.down.weight", count, f.hidden_size, width)
        )
        if not f.disable_bias_linear:
            each = each + self.weight(f"{name}.experts.down.bias", count, f.hidden_size)
        y = (each * weights[..., None]).sum(1) * f.moe_router_topk_scaling_factor
        if f.moe_shared_expert_intermediate_size:
            gate = self.linear(x, f"{name}.shared_gate", 1).sigmoid() if f.moe_shared_expert_gate else 1
            y = y + gate * self.mlp(x, f"{name}.shared", f.moe_shared_expert_intermediate_size)
        return y

    def imbalance(self, logits):
        f = self.flags
        scores = logits.sigmoid() if f.moe_router_score_function == "sigmoid" else logits.exp()
        probabilities = scores / scores.sum(-1, keepdim=True)
        counts = probabilities.topk(f.moe_router_topk).indices.flatten().bincount(minlength=f.num_experts).double()
        return f.num_experts * (counts / counts.sum() * probabilities.mean(0)).sum()

    def load(self, layer):
        return sum(chosen.sum(0) for samples in self.routed[layer].values() for _, chosen in samples)

    def balance(self):
        """The logged means over layers, and the sum of all layers' weighted losses."""
        f, figures, total = self.flags, {}, 0
        given = dict(zip(f.moe_router_load_balancing_type, f.moe_aux_loss_coeff, strict=False))
        for layer, uses in self.routed.items():
            logits = torch.stack([logits for samples in uses.values() for logits, _ in samples])
            load = self.load(layer)
            microbatches = [part.flatten(0, 1) for part in logits.split(f.micro_batch_size)]
            for name, weight, terms in [
                ("load_balancing_loss", given.get("aux_loss"), map(self.imbalance, microbatches)),
                ("seq_load_balancing_loss", given.get("seq_aux_loss"), map(self.imbalance, logits)),
                ("z_loss", f.moe_z_loss_coeff, [logits.exp().sum(-1).log() ** 2]),
            ]:
                if weight:
                    total = total + weight * len(uses) * (term := torch.stack(list(terms)).mean())
                    figures.setdefault(name, []).append(term.item())
            figures.setdefault("expert load", []).append((load.max() / load.mean()).item())
            figures.setdefault("idle experts", []).append((load == 0).sum().item())
        return {name: sum(values) / len(values) for name, values in figures.items()}, total

    def positions_and_mask(self, tokens):
        f, length = self.flags, len(tokens)
        positions, visible = torch.arange(length), torch.ones(length, length, dtype=torch.bool).tril()
        for index in (tokens == f.vocab_size).nonzero().flatten().tolist():  # NullTokenizer's end of document
            if f.reset_position_ids:
                positions[index + 1 :] = torch.arange(length - index - 1)
            if f.reset_attention_mask:
                visible[index + 1 :, : index + 1] = False
        return positions, visible

    def embed(self, tokens, positions, site, sample):
        f = self.flags
        x = self.table("embedding.word_embeddings")[tokens]
        if f.position_embedding_type == "learned_absolute":
            table = self.weight("embedding.position_embeddings.weight", f.max_position_embeddings, f.hidden_size)
            x = x + table[positions]
        x = x * f.embedding_multiplier * (f.mup_embedding_mult if f.use_mup else 1)
        return self.dropout(x, f"{site}.output", sample, f.hidden_dropout)

    def block(self, x, layer, number, positions, visible, sample, use=0):
        f = self.flags

        def before(x, name):
            return x if f.norm_placement == "post" else self.norm(x, f"{layer}.{name}")

        def after(y, name, site):
            y = y if f.norm_placement == "pre" else self.norm(y, f"{layer}.{name}")
            return self.dropout(y * f.residual_multiplier, f"{layer}.{site}", sample, f.hidden_dropout)

        y = self.attention(before(x, "input_layernorm"), f"{layer}.self_attention", positions, visible, sample, number)
        x = x + after(y, "post_self_attn_layernorm", "attention_output")
        y = before(x, "pre_mlp_layernorm")
        if f.num_experts and number % f.moe_layer_freq == 0:
            y = self.mixture(y, f"{layer}.mlp", use)
        else:
            y = self.mlp(y, f"{layer}.mlp", f.ffn_hidden_size)
        return x + after(y, "post_mlp_layernorm", "mlp_output")

    def hidden(self, tokens, sample=None):
        """For one sequence. `sample` is its number in the run, or None for no dropout."""
        positions, visible = self.positions_and_mask(tokens)
        x = self.embed(tokens, positions, "embedding", sample)
        for number in range(self.flags.num_layers):
            x = self.block(x, f"decoder.layers.{number}", number, positions, visible, sample)
        return self.norm(x, "decoder.final_layernorm")

    def deeper(self, x, tokens, depth, sample):
        """The output of one depth of multi-token prediction, from that of the depth before."""
        f, (positions, visible) = self.flags, self.positions_and_mask(tokens)
        name = f"mtp.layers.{0 if f.mtp_use_repeated_layer else depth - 1}"
        ahead = torch.tensor([*tokens[depth:], *[0] * depth])
        embedded = self.embed(ahead, positions, f"mtp.layers.{depth - 1}.embedding", sample)
        both = torch.cat([self.norm(embedded, f"{name}.enorm"), self.norm(x, f"{name}.hnorm")], dim=-1)
        x = self.linear(both, f"{name}.eh_proj", f.hidden_size, bias=False)
        x = self.block(x, f"{name}.transformer_layer", f.num_layers - 1, positions, visible, sample, use=depth)
        return self.norm(x, f"{name}.final_layernorm")

    def table(self, name):
        f = self.flags
        return self.weight(f"{name}.weight", f.padded_vocab_size or f.vocab_size + 1, f.hidden_size)

    def head(self, x):
        f = self.flags
        logits = (
            x @ self.table("output_layer" if f.untie_embeddings_and_output_weights else "embedding.word_embeddings").T
        )
        if f.use_mup:
            logits = logits * (1 / f.width_mult if f.mup_output_mult == 1 else f.mup_output_mult)
        logits, cap = logits * f.logit_multiplier, f.final_logit_softcapping
        return cap * (logits / cap).tanh() if cap else logits

    def logits(self, tokens, sample=None):
        return self.head(self.hidden(tokens, sample))

    def counted(self, sample):
        return torch.as_tensor(sample)[:-1] != (self.flags.vocab_size if self.flags.eod_mask_loss else -1)

    def loss(self, samples, first_sample=None):
        """The mean over all counted tokens of samples of seq + 1 tokens. In training it also sets `other_losses`."""
        f, terms, self.routed = self.flags, {}, {}
        for number, item in enumerate(samples):
            sample = None if first_sample is None else first_sample + number
            text, counted = torch.as_tensor(getattr(item, "tokens", item)), self.counted(item)
            x = self.hidden(text[:-1], sample)
            for depth in range(1 if sample is None else 1 + f.mtp_num_layers):
                x = self.deeper(x, text[:-1], depth, sample) if depth else x
                logits = self.head(x)[: len(x) - depth]
                each = -logits.log_softmax(-1)[torch.arange(len(logits)), text[1 + depth :]]
                terms.setdefault(f"mtp_{depth} loss" if depth else "lm loss", []).append(each[counted[depth:]])
                if f.z_loss_weight and not depth:
                    terms.setdefault("output z-loss", []).append(logits.logsumexp(-1)[counted] ** 2)
        self.other_losses = {name: torch.cat(each).mean() for name, each in terms.items()}
        return self.other_losses.pop("lm loss")

    def is_frozen(self, name):
        return False

    def decays(self, name, is_matrix):
        return is_matrix

    def lr_scale(self, name):
        return 1

    def make_optimizers(self):
        f, groups = self.flags, []
        for_muon = {n: w for n, w in self.weights.items() if f.optimizer == "muon" and reference_muon.takes(n, w)}
        for_muon = {name: weight for name, weight in for_muon.items() if not self.is_frozen(name)}
        self.muon = reference_muon.ReferenceMuon(for_muon, f, self.lr_scale)
        for name, weight in self.weights.items():
            is_matrix = weight.dim() > 1 and not name.endswith(".bias")
            is_table = "word_embeddings" in name or "output_layer" in name
            is_hidden = is_matrix and not is_table and "position_embeddings" not in name
            group = {
                "params": [weight],
                "weight_decay": f.weight_decay if self.decays(name, is_matrix) else 0.0,
                "lr": f.lr,
            }
            if is_table and f.decoupled_lr:
                group["lr"] = f.decoupled_lr
            elif f.optimizer == "sgd" and not is_hidden:
                group["lr"] = f.lr * f.width_mult
            elif f.optimizer != "sgd" and is_hidden:
                group |= {"lr": f.lr / f.width_mult, "eps": f.adam_eps / f.width_mult}
            group["lr"] *= self.lr_scale(name)
            groups += [] if name in for_muon else [group]
        if f.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(groups, f.lr, f.sgd_momentum)
        else:
            self.optimizer = torch.optim.AdamW(groups, f.lr, (f.adam_beta1, f.adam_beta2), f.adam_eps)

    def step(self, samples, first_sample):
        """Return the loss, the gradients before clipping and their norm."""
        f, loss = self.flags, self.loss(samples, first_sample)
        if self.optimizer is None:
            self.make_optimizers()
        for weight in self.weights.values():
            weight.grad = None
        self.figures, others = self.balance()
        for name, other in self.other_losses.items():
            others = others + other * (
                f.mtp_loss_scaling_factor / f.mtp_num_layers if "mtp" in name else f.z_loss_weight
            )
            self.figures[name] = other.item()
        (loss + others).backward()
        for name, weight in self.weights.items():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = None if self.is_frozen(name) else weight.grad
        gradients = {name: weight.grad.clone() for name, weight in self.weights.items() if weight.grad is not None}
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), f.clip_grad or math.inf)
        self.optimizer.step()
        if self.muon:
            self.muon.step()
        moments = [("exp_avg", f.exp_avg_dtype, f.adam_beta1), ("exp_avg_sq", f.exp_avg_sq_dtype, f.adam_beta2)]
        for name, dtype, beta in moments:
            for state in self.optimizer.state.values() if f.optimizer != "sgd" and dtype == "bf16" else ():
                state[name].copy_(dithered(state[name], int(state["step"])) if beta > 0.99 else state[name].bfloat16())
        for name in self.routed if f.moe_router_enable_expert_bias else ():
            if self.is_frozen(f"{name}.router.expert_bias"):
                continue
            load = self.load(name)
            self.weights[f"{name}.router.expert_bias"].data += (
                f.moe_router_bias_update_rate * (load.mean() - load).sign()
            )
        return loss.item(), gradients, norm.item()

"""Writes checkpoints in Megatron's formats, with every element numbered. It shares no code with the reader."""

import argparse
import itertools
import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

STATES = {"param": 0.0, "exp_avg": 0.25, "exp_avg_sq": 0.5}  # what each adds to an element's number
LAYERS, HIDDEN, HEADS, CHANNELS, FFN, VOCAB, POSITIONS = 4, 20, 6, 4, 42, 98, 11
EXPERTS, EXPERT_FFN, SHARED_FFN = 4, 6, 10
WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
LEGACY_KEYS = {
    "decoder.": "encoder.",
    "input_layernorm": "input_norm",
    "pre_mlp_layernorm": "post_attention_norm",
    "final_layernorm": "final_norm",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


def split_main_param(main_param):
    """Return a bf16 weight and an int16 remainder, as Transformer Engine's Adam kernel makes them."""
    low, high = main_param.contiguous().view(torch.int16).unflatten(-1, (-1, 2)).unbind(-1)
    return (high + (low < 0)).view(torch.bfloat16), low.clone()


def pad(flat, multiple):
    return torch.cat([flat, torch.full((-len(flat) % multiple,), math.nan)])


@dataclass
class Rank:
    """What one rank holds of a layer. By default, that is all of it."""

    tp_rank: int = 0
    tp_size: int = 1
    etp_rank: int = 0
    etp_size: int = 1
    experts: Sequence[int] = range(EXPERTS)

    def tp_shard(self, tensor, dim):
        return tensor.chunk(self.tp_size, dim)[self.tp_rank]

    def expert_shard(self, tensor, dim):
        return tensor.chunk(self.etp_size, dim)[self.etp_rank][list(self.experts)]


@dataclass
class Writer:
    format: str = "torch"
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int | None = None
    model_chunks: tuple = ((0, 1, 2, 3),)  # the layers of each, in the model's order
    keys: str = "core"  # or "te" or "legacy"
    experts: str | None = None  # "SequentialMLP", "TEGroupedMLP" or "GroupedMLP"
    expert_layers: tuple = (0, 1, 2, 3)
    gated: bool = False
    bias: bool = True
    tied: bool = True
    dtype: torch.dtype = torch.float32
    distributed: bool = False
    sharding_type: str = "dp_reshardable"  # of the distributed optimizer in torch_dist
    release: tuple = (0, 16)  # it decides the form of the flat buffers, and whether there is a common.pt
    bucket_size: float = math.inf
    shuffle: bool = False  # lay the flat buffers out in an order that Megatron has never used
    remainders: bool = False  # as --use-precision-aware-optimizer keeps the main params of bf16 weights
    extra_args: dict = field(default_factory=dict)

    def __post_init__(self):
        self.etp = self.etp or self.tp
        self.full = {}  # the tensors that megalite should see, by its names
        self._used = 0
        self._numbers = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)).float()
        if self.remainders:  # both signs, and low bits of all kinds; a 256th of the larger numbers are ties
            self._numbers = torch.where(self._numbers % 3 == 0, self._numbers / -7, self._numbers)

    def write(self, root):
        path = root / "iter_0000004"
        path.mkdir(parents=True)
        (root / "latest_checkpointed_iteration.txt").write_text("4")
        if self.format == "torch":
            self._write_torch(path)
        else:
            self._write_torch_dist(path)
        return path

    def expected(self, state, name):
        if name.endswith("expert_bias") and state != "weight":
            return torch.zeros_like(self.full[name])
        return self.full[name] + STATES.get(state, 0)

    # The model. Every dict of tensors has Megatron's keys, in the order of registration.

    def _numbered(self, name, *shape):
        if name not in self.full:
            self.full[name] = self._numbers[self._used : self._used + math.prod(shape)].view(shape)
            self._used += math.prod(shape)
        return self.full[name]

    def _norm(self, name, key_prefix, size=HIDDEN):
        return {key_prefix + kind: self._numbered(f"{name}.{kind}", size) for kind in ("weight", "bias")}

    def _column_linear(self, name, key, rank, *rows):
        weight = rank.tp_shard(self._numbered(f"{name}.weight", *rows, HIDDEN), -2)
        tensors = {f"{key}.weight": weight.reshape(-1, HIDDEN)}
        if self.bias:
            tensors[f"{key}.bias"] = rank.tp_shard(self._numbered(f"{name}.bias", *rows), -1).flatten()
        return tensors

    def _row_linear(self, name, key, rank, columns):
        tensors = {f"{key}.weight": rank.tp_shard(self._numbered(f"{name}.weight", HIDDEN, columns), 1)}
        if self.bias:
            tensors[f"{key}.bias"] = self._numbered(f"{name}.bias", HIDDEN)
        return tensors

    def _mlp(self, name, key, rank, width):
        rows = (2, width) if self.gated else (width,)
        fc1 = self._column_linear(f"{name}.linear_fc1", f"{key}.linear_fc1", rank, *rows)
        return fc1 | self._row_linear(f"{name}.linear_fc2", f"{key}.linear_fc2", rank, width)

    def _layer(self, number, rank, te, experts_class):
        name = f"decoder.layers.{number}"
        qkv_key = "self_attention.linear_qkv"
        proj_key = "self_attention.linear_proj"
        qkv = self._column_linear(f"{name}.{qkv_key}", qkv_key, rank, 3 * HEADS * CHANNELS)
        proj = self._row_linear(f"{name}.{proj_key}", proj_key, rank, HEADS * CHANNELS)
        norm = self._norm(f"{name}.input_layernorm", f"{qkv_key}.layer_norm_" if te else "input_layernorm.")
        if te:
            tensors = proj | norm | qkv
        elif self.keys == "legacy":
            tensors = norm | qkv | proj
        else:
            tensors = norm | proj | qkv
        for key in ("self_attention.q_layernorm", "self_attention.k_layernorm"):
            tensors |= self._norm(f"{name}.{key}", f"{key}.", CHANNELS)

        if self.experts and number in self.expert_layers:
            tensors |= self._norm(f"{name}.pre_mlp_layernorm", "pre_mlp_layernorm.")
            return tensors | self._moe(f"{name}.mlp", rank, experts_class)
        tensors |= self._norm(f"{name}.pre_mlp_layernorm", "mlp.linear_fc1.layer_norm_" if te else "pre_mlp_layernorm.")
        return tensors | self._mlp(f"{name}.mlp", "mlp", rank, FFN)

    def _moe(self, name, rank, experts_class):
        tensors = {"mlp.router.weight": self._numbered(f"{name}.router.weight", EXPERTS, HIDDEN)}
        if self.bias:
            tensors["mlp.router.bias"] = self._numbered(f"{name}.router.bias", EXPERTS)
        tensors["mlp.router.expert_bias"] = self._numbered(f"{name}.router.expert_bias", EXPERTS)

        up_rows = (EXPERTS, 2 if self.gated else 1, EXPERT_FFN)
        up = rank.expert_shard(self._numbered(f"{name}.experts.up.weight", *up_rows, HIDDEN), 2)
        down = rank.expert_shard(self._numbered(f"{name}.experts.down.weight", EXPERTS, HIDDEN, EXPERT_FFN), 2)
        linears = {"linear_fc1": {"weight": up.flatten(1, 2)}, "linear_fc2": {"weight": down}}
        if self.bias:
            up_bias = rank.expert_shard(self._numbered(f"{name}.experts.up.bias", *up_rows), 2)
            down_bias = self._numbered(f"{name}.experts.down.bias", EXPERTS, HIDDEN)
            linears["linear_fc1"]["bias"] = up_bias.flatten(1)
            linears["linear_fc2"]["bias"] = down_bias[list(rank.experts)]

        local_experts = range(len(rank.experts))
        kinds = list(linears["linear_fc1"])
        if experts_class == "SequentialMLP":
            for expert, linear, kind in itertools.product(local_experts, linears, kinds):
                tensors[f"mlp.experts.local_experts.{expert}.{linear}.{kind}"] = linears[linear][kind][expert]
        elif experts_class == "TEGroupedMLP":
            for linear, expert, kind in itertools.product(linears, local_experts, kinds):
                tensors[f"mlp.experts.{linear}.{kind}{expert}"] = linears[linear][kind][expert]
        elif experts_class == "GroupedMLP":
            tensors["mlp.experts.weight1"] = linears["linear_fc1"]["weight"].mT.reshape(HIDDEN, -1)
            tensors["mlp.experts.weight2"] = linears["linear_fc2"]["weight"].mT.reshape(-1, HIDDEN)
        else:  # torch_dist stacks the experts of every class
            for linear, kind in itertools.product(linears, kinds):
                tensors[f"mlp.experts.experts.{linear}.{kind}"] = linears[linear][kind]

        if not self.bias:
            tensors["mlp.shared_experts.gate_weight"] = self._numbered(f"{name}.shared_gate.weight", 1, HIDDEN)
            tensors |= self._mlp(f"{name}.shared", "mlp.shared_experts", rank, SHARED_FFN)
        return tensors

    def _embedding(self, rank):
        positions = "embedding.position_embeddings.weight"
        words = rank.tp_shard(self._numbered(WORD_EMBEDDINGS, VOCAB, HIDDEN), 0)
        return {WORD_EMBEDDINGS: words, positions: self._numbered(positions, POSITIONS, HIDDEN)}

    def _head(self, rank, copy_tied):
        tensors = self._norm("decoder.final_layernorm", "decoder.final_layernorm.")
        if copy_tied or not self.tied:
            weight = self._numbered(WORD_EMBEDDINGS if self.tied else OUTPUT_LAYER, VOCAB, HIDDEN)
            tensors[OUTPUT_LAYER] = rank.tp_shard(weight, 0)
        return tensors

    def _model_chunks_of(self, pp_rank, rank_in_stage):
        ep_rank = rank_in_stage // self.etp % self.ep
        experts = range(ep_rank * EXPERTS // self.ep, (ep_rank + 1) * EXPERTS // self.ep)
        rank = Rank(rank_in_stage % self.tp, self.tp, rank_in_stage % self.etp, self.etp, experts)
        chunks = []
        for index in range(pp_rank, len(self.model_chunks), self.pp):
            chunk = self._embedding(rank) if index == 0 else {}
            for local_number, number in enumerate(self.model_chunks[index]):
                layer = self._layer(number, rank, self.keys == "te", self.experts)
                chunk |= {f"decoder.layers.{local_number}.{key}": tensor for key, tensor in layer.items()}
            if index == len(self.model_chunks) - 1:
                chunk |= self._head(rank, copy_tied=self.pp > 1)
            chunks.append(chunk)
        return chunks

    def _to_model_dtype(self, tensors):
        weights = {}
        for key, tensor in tensors.items():
            if "expert_bias" in key:
                weights[key] = tensor.clone()
            elif self.remainders:
                weights[key], _ = split_main_param(tensor)
            else:
                weights[key] = tensor.to(self.dtype, copy=True)
        return weights

    # The optimizer.

    def _chained_optimizers(self, chunks):
        """Return each optimizer's parameters in each model chunk. Under EP, the experts have the second optimizer."""
        trained = [{key: x for key, x in chunk.items() if "expert_bias" not in key} for chunk in chunks]
        if self.ep == 1:
            return [trained]
        dense = [{key: x for key, x in chunk.items() if ".experts." not in key} for chunk in trained]
        experts = [{key: x for key, x in chunk.items() if ".experts." in key} for chunk in trained]
        return [dense, experts]

    def _optimizer_state_dict(self, groups=((),), state=None, main_params=None):
        inner = {"state": state or {}, "param_groups": [{"params": list(group), "step": 3} for group in groups]}
        if self.dtype == torch.float32 and not self.distributed:
            return inner
        state_dict = {"optimizer": inner}
        if self.dtype == torch.float16:
            state_dict["grad_scaler"] = {"scale": torch.tensor([512.0]), "growth_tracker": 2, "hysteresis_tracker": 1}
        if main_params:
            state_dict["fp32_from_fp16_params"] = main_params
        return state_dict

    def _plain_optimizer(self, chunks):
        decayed, undecayed, decoupled = main_params = [[], [], []]
        for key, tensor in itertools.chain.from_iterable(chunk.items() for chunk in chunks):
            if key in (WORD_EMBEDDINGS, OUTPUT_LAYER) and "decoupled_lr" in self.extra_args:
                decoupled.append(tensor.clone())
            elif tensor.dim() == 1:
                undecayed.append(tensor.clone())
            else:
                decayed.append(tensor.clone())
        state = {}
        groups = []
        for tensors in main_params:
            groups.append(range(len(state), len(state) + len(tensors)))
            for tensor in tensors:
                state[len(state)] = {moment: tensor + STATES[moment] for moment in ("exp_avg", "exp_avg_sq")}
        return self._optimizer_state_dict(groups, state, main_params)

    def _buckets(self, chunk):
        """Return the buckets of a model chunk's param and grad buffer, without the padding at their ends."""
        alignment = 64 if self.release >= (0, 8) else 1
        buckets = []
        bucket = torch.empty(0)
        for key in sorted(chunk) if self.shuffle else reversed(chunk):
            own_bucket = key in (WORD_EMBEDDINGS, OUTPUT_LAYER) and self.tied and self.pp > 1 and self.release >= (0, 6)
            bucket = pad(bucket, alignment)
            if own_bucket:
                buckets.append(bucket)
                bucket = torch.empty(0)
            bucket = torch.cat([bucket, chunk[key].flatten()])
            if own_bucket or len(bucket) >= self.bucket_size:
                buckets.append(bucket)
                bucket = torch.empty(0)
        return [flat for flat in (*buckets, bucket) if len(flat)]

    def _flat_states(self, flat, remainder_dtype=torch.float32):
        states = {state: flat + extra for state, extra in STATES.items()}
        if self.remainders:
            _, remainders = split_main_param(flat)
            states["param"] = remainders.to(remainder_dtype)
        return states

    def _common_state(self):
        args = {
            "num_layers": LAYERS,
            "hidden_size": HIDDEN,
            "num_attention_heads": HEADS,
            "kv_channels": CHANNELS,
            "ffn_hidden_size": FFN,
            "max_position_embeddings": POSITIONS,
            "qk_layernorm": True,
            "swiglu": self.gated,
            "add_bias_linear": self.bias,
            "bias_gelu_fusion": True,
            "untie_embeddings_and_output_weights": not self.tied,
            "use_distributed_optimizer": self.distributed,
            "bf16": self.dtype == torch.bfloat16,
            "fp16": self.dtype == torch.float16,
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.etp,
            "num_experts": EXPERTS if self.experts else None,
            "moe_ffn_hidden_size": EXPERT_FFN,
            "ddp_bucket_size": self.bucket_size,
            "consumed_train_samples": 48,
            "global_batch_size": 12,
        }
        if self.remainders:
            args |= {
                "use_precision_aware_optimizer": True,
                "transformer_impl": "transformer_engine" if self.keys == "te" else "local",
                "moe_grouped_gemm": self.experts in ("TEGroupedMLP", "GroupedMLP"),
                "moe_use_legacy_grouped_gemm": False,
            }
        return {"args": argparse.Namespace(**args | self.extra_args), "checkpoint_version": 3.0, "iteration": 4}

    # The torch format.

    def _write_torch(self, path):
        for pp_rank, rank in itertools.product(range(self.pp), range(self.etp * self.ep)):
            name = f"mp_rank_{rank % self.tp:02d}"
            if self.pp > 1:
                name += f"_{pp_rank:03d}"
            if self.ep > 1:
                name += f"_{rank // self.etp:03d}"
            (path / name).mkdir()

            chunks = self._model_chunks_of(pp_rank, rank)
            state_dict = self._common_state()
            for vp_rank, chunk in enumerate(chunks):
                state_dict[f"model{vp_rank}" if len(chunks) > 1 else "model"] = self._model_state_dict(chunk)
            chain = self._chained_optimizers(chunks)
            if self.distributed:
                optimizers = [self._optimizer_state_dict() for _ in chain]
                gathered = [self._gathered_buffers(params) for params in chain]
                if rank >= self.tp:  # only the first DP replica saves the dense optimizer
                    gathered[0] = None
                torch.save(gathered if self.ep > 1 else gathered[0], path / name / "distrib_optim.pt")
            else:
                optimizers = [self._plain_optimizer(params) for params in chain]
            state_dict["optimizer"] = optimizers if self.ep > 1 else optimizers[0]
            torch.save(state_dict, path / name / "model_optim_rng.pt")

    def _model_state_dict(self, chunk):
        weights = self._to_model_dtype(chunk)
        if self.keys != "legacy":
            return weights | {"decoder.layers.0.mlp.linear_fc1._extra_state": None}
        model = {"language_model": {}}
        for key, weight in weights.items():
            for core, legacy in LEGACY_KEYS.items():
                key = key.replace(core, legacy)
            if key == OUTPUT_LAYER and self.tied:
                path = ["word_embeddings_for_head", "weight"]
            else:
                path = ["language_model", *key.split(".", 1 if key.startswith("encoder") else 2)]
            node = model
            for parent in path[:-1]:
                node = node.setdefault(parent, {})
            node[path[-1]] = weight
        return model

    def _gathered_buffers(self, chunks):
        """Return one optimizer's distrib_optim.pt. Before 0.7 it keeps the padding to a multiple of DP, here 3."""
        content = {}
        for gbuf_idx, chunk in enumerate(filter(None, chunks)):
            buckets = self._buckets(chunk)
            if self.release >= (0, 7):
                flat = torch.cat(buckets)
                content["buckets_coalesced"] = True
                content[gbuf_idx] = {
                    (self.dtype, torch.float32): self._flat_states(flat) | {"numel_unpadded": len(flat)}
                }
            elif self.release >= (0, 4):
                states = {state: [pad(flat, 3) + extra for flat in buckets] for state, extra in STATES.items()}
                content.setdefault("per_bucket_numel", []).append({torch.float32: list(map(len, states["param"]))})
                content[gbuf_idx] = {torch.float32: states}
            else:
                content[gbuf_idx] = {torch.float32: self._flat_states(pad(torch.cat(buckets), 3))}
        return content

    # The torch_dist format.

    def _write_torch_dist(self, path):
        import torch.distributed.checkpoint as dcp

        tensors = self._stacked(Rank(), range(LAYERS))
        state_dict = self._to_model_dtype(tensors)
        if self.distributed and self.sharding_type == "dp_reshardable":
            state_dict |= self._dp_reshardable_state()
        else:
            state_dict |= self._model_space_state(tensors)

        optimizer = self._optimizer_state_dict()
        common = self._common_state() | {"optimizer": {0: optimizer, 1: optimizer} if self.ep > 1 else optimizer}
        if self.release >= (0, 19):
            state_dict["common_state/shard_0_1"] = [common]
        else:
            torch.save(common, path / "common.pt")
        with warnings.catch_warnings(action="ignore"):
            planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
            dcp.save(state_dict, checkpoint_id=path, planner=planner, no_dist=True)
        (path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))

    def _stacked(self, rank, stacked_layers):
        """Return a rank's tensors under the keys of a sharded state dict. Layers are stacked if they are all alike."""
        tensors = self._embedding(rank) | self._head(rank, copy_tied=False)
        layers = [self._layer(number, rank, te=True, experts_class="stacked") for number in range(LAYERS)]
        if len(self.expert_layers) == LAYERS:
            for key in layers[0]:
                tensors[f"decoder.layers.{key}"] = torch.stack([layers[number][key] for number in stacked_layers])
        else:
            for number, layer in enumerate(layers):
                tensors |= {f"decoder.layers.{number}.{key}": tensor for key, tensor in layer.items()}
        return tensors

    def _model_space_state(self, tensors):
        """Return the state of the plain optimizer, `fully_reshardable` or `fully_sharded_model_space`."""
        shards = self._stacked(Rank(tp_size=self.tp, etp_size=self.etp, experts=[0]), stacked_layers=[0])
        state_dict = {}
        for key, tensor in tensors.items():
            if "expert_bias" in key:
                continue
            prefix = "optimizer.state"
            if self.sharding_type == "fully_sharded_model_space":
                tensor = self._flatten_shards(key, tensor, list(shards[key].shape))
                if self.ep > 1:
                    prefix = f"chained_1.{prefix}" if ".experts." in key else f"chained_0.{prefix}"
            for state, extra in STATES.items():
                if state == "param" and self.sharding_type != "fully_reshardable":
                    state = "fp32_param"
                state_dict[f"{prefix}.{state}.{key}"] = tensor + extra
        return state_dict

    def _flatten_shards(self, key, tensor, shard_shape):
        """Return [X, Y], in shards of [x, y], as [X / x, Y / y, x * y]."""
        if self.gated and key.endswith(("linear_fc1.weight", "linear_fc1.bias")):  # gate and up are shards of their own
            shard_shape[-2 if key.endswith("weight") else -1] //= 2
        for dim, size in enumerate(shard_shape):
            tensor = tensor.unfold(dim, size, size)
        return tensor.flatten(len(shard_shape)).contiguous()

    def _dp_reshardable_state(self):
        state_dict = {}
        ranks_in_stage = [self.tp, self.etp * self.ep] if self.ep > 1 else [self.tp]
        for chain_idx, ranks in enumerate(ranks_in_stage):
            for pp_rank, rank in itertools.product(range(self.pp), range(ranks)):
                prefix = f"optimizer.distributed.dp_group_idx_{pp_rank * ranks + rank}"
                if self.ep > 1:
                    prefix = f"chained_{chain_idx}.{prefix}"
                chunks = self._chained_optimizers(self._model_chunks_of(pp_rank, rank))[chain_idx]
                for gbuf_idx, chunk in enumerate(filter(None, chunks)):
                    for bucket_idx, flat in enumerate(self._buckets(chunk)):
                        key = (
                            f"{prefix}.gbuf_idx_{gbuf_idx}.dtype_({self.dtype}, torch.float32).bucket_idx_{bucket_idx}"
                        )
                        state_dict |= {f"{key}.{state}": x for state, x in self._flat_states(flat, torch.int16).items()}
        return state_dict

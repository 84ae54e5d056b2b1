"""Writes checkpoints in Megatron's layouts, with every element numbered. It shares no code with the reader."""

import argparse
import itertools
import json
import math
import warnings
from dataclasses import dataclass, field

import torch

STATES = {"param": 0.0, "exp_avg": 0.25, "exp_avg_sq": 0.5}  # what each adds to an element's number
HIDDEN, HEADS, CHANNELS, FFN, VOCAB, POSITIONS, EXPERT_FFN, SHARED_FFN = 20, 6, 4, 42, 98, 11, 6, 10
WORDS, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
LEGACY = {
    "decoder.": "encoder.",
    "input_layernorm": "input_norm",
    "pre_mlp_layernorm": "post_attention_norm",
    "final_layernorm": "final_norm",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


def split_master(master):
    """A bf16 weight and an int16 remainder, as Transformer Engine's Adam kernel makes them."""
    low, high = master.contiguous().view(torch.int16).unflatten(-1, (-1, 2)).unbind(-1)
    return (high + (low < 0)).view(torch.bfloat16), low.clone()


@dataclass
class Writer:
    format: str = "torch"
    tp: int = 1
    stages: tuple = ((0, 1, 2, 3),)  # the layers of each chunk, in the model's order
    pp: int = 1
    ep: int = 1
    etp: int | None = None
    keys: str = "core"  # or "engine" or "legacy"
    experts: str | None = None  # "sequential", "engine" or "fused"
    expert_layers: tuple = (0, 1, 2, 3)
    gated: bool = False
    bias: bool = True
    tied: bool = True
    dtype: torch.dtype = torch.float32
    distributed: bool = False
    bucket_size: float = math.inf
    extra_args: dict = field(default_factory=dict)
    shuffle: bool = False  # lay the flat buffers out in an order that Megatron has never used
    remainders: bool = False  # as --use-precision-aware-optimizer keeps bf16 weights' masters

    def __post_init__(self):
        self.etp, self.whole, self._used = self.etp or self.tp, {}, 0
        self._numbers = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)).float()
        if self.remainders:  # both signs, and low bits of all kinds; a 256th of the larger numbers are ties
            self._numbers = torch.where(self._numbers % 3 == 0, self._numbers / -7, self._numbers)

    def numbered(self, name, *shape):
        """The whole tensor that megalite should see."""
        if name not in self.whole:
            self.whole[name] = self._numbers[self._used : self._used + math.prod(shape)].view(shape)
            self._used += math.prod(shape)
        return self.whole[name]

    def expected(self, state, name):
        if name.endswith("expert_bias") and state != "weight":
            return torch.zeros_like(self.whole[name])
        return self.whole[name] + STATES.get(state, 0)

    def layer(self, number, tp, tp_size, etp, etp_size, experts, *, engine, style):
        """A rank's tensors in registration order, with keys that follow the layer's number."""

        def get(name, *shape):
            return self.numbered(f"decoder.layers.{number}.{name}", *shape)

        def norm(name, key=None, size=HIDDEN):
            return {f"{key or name + '.'}{kind}": get(f"{name}.{kind}", size) for kind in ("weight", "bias")}

        def mlp(name, key, width):
            gate = (2,) if self.gated else ()
            up = get(f"{name}linear_fc1.weight", *gate, width, HIDDEN).chunk(tp_size, -2)[tp]
            yield f"{key}linear_fc1.weight", up.reshape(-1, HIDDEN)
            if self.bias:
                up_bias = get(f"{name}linear_fc1.bias", *gate, width).chunk(tp_size, -1)[tp]
                yield f"{key}linear_fc1.bias", up_bias.flatten()
            yield f"{key}linear_fc2.weight", get(f"{name}linear_fc2.weight", HIDDEN, width).chunk(tp_size, 1)[tp]
            if self.bias:
                yield f"{key}linear_fc2.bias", get(f"{name}linear_fc2.bias", HIDDEN)

        at, rows = "self_attention.linear_", HEADS * CHANNELS
        out = {f"{at}proj.weight": get(f"{at}proj.weight", HIDDEN, rows).chunk(tp_size, 1)[tp]}
        qkv = {f"{at}qkv.weight": get(f"{at}qkv.weight", 3 * rows, HIDDEN).chunk(tp_size)[tp]}
        if self.bias:
            out[f"{at}proj.bias"] = get(f"{at}proj.bias", HIDDEN)
            qkv[f"{at}qkv.bias"] = get(f"{at}qkv.bias", 3 * rows).chunk(tp_size)[tp]
        if engine:
            found = out | norm("input_layernorm", f"{at}qkv.layer_norm_") | qkv
        else:
            found = norm("input_layernorm") | (qkv | out if self.keys == "legacy" else out | qkv)
        for head in "qk":
            found |= norm(f"self_attention.{head}_layernorm", size=CHANNELS)
        if not self.experts or number not in self.expert_layers:
            found |= norm("pre_mlp_layernorm", "mlp.linear_fc1.layer_norm_" if engine else None)
            return found | dict(mlp("mlp.", "mlp.", FFN))

        found |= norm("pre_mlp_layernorm") | {"mlp.router.weight": get("mlp.router.weight", 4, HIDDEN)}
        found |= {"mlp.router.bias": get("mlp.router.bias", 4)} if self.bias else {}
        found["mlp.router.expert_bias"] = get("mlp.router.expert_bias", 4)
        up = get("mlp.experts.up.weight", 4, 1 + self.gated, EXPERT_FFN, HIDDEN).chunk(etp_size, 2)[etp]
        down = get("mlp.experts.down.weight", 4, HIDDEN, EXPERT_FFN).chunk(etp_size, 2)[etp]
        stacks = {("linear_fc1", "weight"): up.flatten(1, 2), ("linear_fc2", "weight"): down}
        if self.bias:
            up_bias = get("mlp.experts.up.bias", 4, 1 + self.gated, EXPERT_FFN).chunk(etp_size, 2)[etp]
            stacks["linear_fc1", "bias"] = up_bias.flatten(1)
            stacks["linear_fc2", "bias"] = get("mlp.experts.down.bias", 4, HIDDEN)
        stacks = {key: stack[list(experts)] for key, stack in stacks.items()}
        kinds, local, linears = ("weight", "bias")[: 1 + self.bias], range(len(experts)), ("linear_fc1", "linear_fc2")
        if style == "sequential":
            for e, linear, kind in itertools.product(local, linears, kinds):
                found[f"mlp.experts.local_experts.{e}.{linear}.{kind}"] = stacks[linear, kind][e]
        elif style == "engine":
            for linear, e, kind in itertools.product(linears, local, kinds):
                found[f"mlp.experts.{linear}.{kind}{e}"] = stacks[linear, kind][e]
        elif style == "fused":
            found["mlp.experts.weight1"] = stacks["linear_fc1", "weight"].mT.reshape(HIDDEN, -1)
            found["mlp.experts.weight2"] = stacks["linear_fc2", "weight"].mT.reshape(-1, HIDDEN)
        else:
            found |= {f"mlp.experts.experts.{linear}.{kind}": stack for (linear, kind), stack in stacks.items()}
        if not self.bias:
            found["mlp.shared_experts.gate_weight"] = get("mlp.shared_gate.weight", 1, HIDDEN)
            found |= dict(mlp("mlp.shared.", "mlp.shared_experts.", SHARED_FFN))
        return found

    def ends(self, tp, tp_size):
        words = self.numbered(WORDS, VOCAB, HIDDEN)
        positions = "embedding.position_embeddings.weight"
        first = {WORDS: words.chunk(tp_size)[tp], positions: self.numbered(positions, POSITIONS, HIDDEN)}
        last = {
            name: self.numbered(name, HIDDEN) for name in map("decoder.final_layernorm.".__add__, ("weight", "bias"))
        }
        if not self.tied or self.pp > 1:
            last[HEAD] = (words if self.tied else self.numbered(HEAD, VOCAB, HIDDEN)).chunk(tp_size)[tp]
        return first, last

    def chunks(self, stage, rank):
        tp, etp, ep = rank % self.tp, rank % self.etp, rank // self.etp % self.ep
        (first, last), experts = self.ends(tp, self.tp), range(ep * 4 // self.ep, (ep + 1) * 4 // self.ep)
        for index in range(stage, len(self.stages), self.pp):
            chunk = dict(first) if index == 0 else {}
            for local, number in enumerate(self.stages[index]):
                place = (tp, self.tp, etp, self.etp, experts)
                layer = self.layer(number, *place, engine=self.keys == "engine", style=self.experts)
                chunk |= {f"decoder.layers.{local}.{key}": x for key, x in layer.items()}
            yield chunk | (last if index == len(self.stages) - 1 else {})

    def chain(self, chunks):
        """For each optimizer, its parameters in each chunk."""
        trained = [{key: x for key, x in chunk.items() if "expert_bias" not in key} for chunk in chunks]
        if self.ep == 1:
            return [trained]
        return [[{k: x for k, x in c.items() if (".experts." in k) == own} for c in trained] for own in (False, True)]

    def buckets(self, chunk):
        buckets = [torch.empty(0)]
        for key in sorted(chunk) if self.shuffle else reversed(chunk):
            alone = key in (WORDS, HEAD) and self.tied and self.pp > 1
            buckets[-1] = torch.cat([buckets[-1], torch.full((-len(buckets[-1]) % 64,), math.nan)])
            buckets += [torch.empty(0)] * alone
            buckets[-1] = torch.cat([buckets[-1], chunk[key].flatten()])
            buckets += [torch.empty(0)] * (alone or len(buckets[-1]) >= self.bucket_size)
        return [bucket for bucket in buckets if len(bucket)]

    def header(self, groups=(), state=None, masters=None):
        groups = [{"params": group, "step": 3} for group in groups or [[]]]
        inner = {"state": state or {}, "param_groups": groups}
        if self.dtype == torch.float32 and not self.distributed:
            return inner
        scaler = {"scale": torch.tensor([512.0]), "growth_tracker": 2, "hysteresis_tracker": 1}
        extra = {"grad_scaler": scaler} if self.dtype == torch.float16 else {}
        return {"optimizer": inner, **extra, **({"fp32_from_fp16_params": masters} if masters else {})}

    def plain(self, chunks):
        tensors = [(key, x) for chunk in chunks for key, x in chunk.items()]
        groups = [[], [], []]
        for key, x in tensors:
            groups[2 if key in (WORDS, HEAD) and "decoupled_lr" in self.extra_args else x.dim() == 1].append(x.clone())
        numbers = itertools.count()
        state = [{state: x + STATES[state] for state in ("exp_avg", "exp_avg_sq")} for x in itertools.chain(*groups)]
        return self.header([[next(numbers) for _ in group] for group in groups], dict(enumerate(state)), groups)

    def cast(self, tensors):
        def rounded(x):
            return split_master(x)[0] if self.remainders else x.to(self.dtype, copy=True)

        return {key: x.clone() if "expert_bias" in key else rounded(x) for key, x in tensors.items()}

    def flat_states(self, flat, remainder_dtype):
        states = {state: flat + extra for state, extra in STATES.items()}
        return states | ({"param": split_master(flat)[1].to(remainder_dtype)} if self.remainders else {})

    def model(self, chunk):
        if self.keys != "legacy":
            return self.cast(chunk) | {"decoder.layers.0.mlp.linear_fc1._extra_state": None}
        model = {"language_model": {}}
        for key, x in self.cast(chunk).items():
            for core, legacy in LEGACY.items():
                key = key.replace(core, legacy)
            path = ["language_model", *key.split(".", 1 if key.startswith("encoder") else 2)]
            *parents, leaf = ["word_embeddings_for_head", "weight"] if key == HEAD and self.tied else path
            node = model
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = x
        return model

    def common(self):
        args = {
            "num_layers": 4,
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
            "num_experts": self.experts and 4,
            "moe_ffn_hidden_size": EXPERT_FFN,
            "ddp_bucket_size": self.bucket_size,
            "consumed_train_samples": 48,
            "global_batch_size": 12,
        }
        if self.remainders:
            args |= {
                "use_precision_aware_optimizer": True,
                "transformer_impl": "transformer_engine" if self.keys == "engine" else "local",
                "moe_grouped_gemm": self.experts in ("engine", "fused"),
                "moe_use_legacy_grouped_gemm": False,
            }
        return {"args": argparse.Namespace(**args | self.extra_args), "checkpoint_version": 3.0, "iteration": 4}

    def write(self, root):
        (path := root / "iter_0000004").mkdir(parents=True)
        (root / "latest_checkpointed_iteration.txt").write_text("4")
        (self._write_torch if self.format == "torch" else self._write_dist)(path)
        return path

    def _write_torch(self, path):
        for stage, rank in itertools.product(range(self.pp), range(self.etp * self.ep)):
            name = f"mp_rank_{rank % self.tp:02d}" + f"_{stage:03d}" * (self.pp > 1)
            (folder := path / (name + f"_{rank // self.etp:03d}" * (self.ep > 1))).mkdir()
            chunks = list(self.chunks(stage, rank))
            content = {f"model{n if len(chunks) > 1 else ''}": self.model(chunk) for n, chunk in enumerate(chunks)}
            headers = [self.header() if self.distributed else self.plain(each) for each in self.chain(chunks)]
            content["optimizer"] = headers if self.ep > 1 else headers[0]
            torch.save(self.common() | content, folder / "model_optim_rng.pt")
            if self.distributed:
                chain = [self._gathered(each) for each in self.chain(chunks)]
                chain[0] = chain[0] if rank < self.tp else None  # only the first replica saves it
                torch.save(chain if self.ep > 1 else chain[0], folder / "distrib_optim.pt")

    def _gathered(self, chunks):
        content = {"buckets_coalesced": True}
        for number, flat in enumerate(torch.cat(self.buckets(chunk)) for chunk in chunks if chunk):
            states = self.flat_states(flat, torch.float32)
            content[number] = {(self.dtype, torch.float32): states | {"numel_unpadded": len(flat)}}
        return content

    def _write_dist(self, path):
        import torch.distributed.checkpoint as dcp

        first, last = self.ends(0, 1)
        whole = {key: x for key, x in (first | last).items() if key != HEAD or not self.tied}
        layers = [self.layer(number, 0, 1, 0, 1, range(4), engine=True, style="stacked") for number in range(4)]
        if len(self.expert_layers) == 4:
            whole |= {f"decoder.layers.{key}": torch.stack([layer[key] for layer in layers]) for key in layers[0]}
        else:
            whole |= {f"decoder.layers.{n}.{key}": x for n, layer in enumerate(layers) for key, x in layer.items()}
        tensors = self.cast(whole)
        for state, extra in STATES.items():
            if not self.distributed:
                prefix = f"optimizer.state.{'fp32_param' if state == 'param' else state}"
                tensors |= {f"{prefix}.{key}": x + extra for key, x in whole.items() if "expert_bias" not in key}
        for link, ranks in enumerate([self.tp, self.etp * self.ep][: 1 + (self.ep > 1)] * self.distributed):
            for stage, rank in itertools.product(range(self.pp), range(ranks)):
                prefix = (
                    f"chained_{link}." * (self.ep > 1) + f"optimizer.distributed.dp_group_idx_{stage * ranks + rank}"
                )
                for buffer, chunk in enumerate(filter(None, self.chain(self.chunks(stage, rank))[link])):
                    for number, bucket in enumerate(self.buckets(chunk)):
                        key = f"{prefix}.gbuf_idx_{buffer}.dtype_({self.dtype}, torch.float32).bucket_idx_{number}"
                        tensors |= {f"{key}.{state}": x for state, x in self.flat_states(bucket, torch.int16).items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, checkpoint_id=path, no_dist=True)
        header = dict.fromkeys(range(2), self.header()) if self.ep > 1 else self.header()
        torch.save(self.common() | {"optimizer": header}, path / "common.pt")
        (path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))

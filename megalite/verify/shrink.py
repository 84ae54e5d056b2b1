"""Makes a job small enough to compare in fp64, and keeps what can go wrong in it."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from megalite.config.flags import flag_name, refuse
from megalite.config.job import Config
from megalite.config.model import ModelConfig, flops_per_token
from megalite.config.rules import layout_problems
from megalite.data.tokenizer import build_tokenizer
from megalite.model.setup import Setup
from megalite.training.recipe import Recipe

MAX_FLOPS_PER_TOKEN = 6 * 3_000_000  # six for each parameter
MAX_FLOPS_PER_STEP = 3 * 10**10  # over all ranks, each of which also has a reference run
MIN_ADAM_EPS = 1e-8
SMALL_VOCABULARY = 251  # a prime, which every layout has to pad


def prepare(config: Config, recipe: Recipe, *, may_change_layout: bool) -> tuple[Config, Recipe, list[str]]:
    """Return the job that will be compared, and lines that say how it differs from the one given."""
    original = config
    steps = config.verify.verify_steps
    batch_size = config.global_batch_size
    config = config.with_flags(global_batch_size=batch_size, rampup_batch_size=(), step_batch_size_schedule=None)
    notes = [f"It runs {steps} steps from the initial weights, at a constant --lr and batch size."]
    if config.compute.fp8_format:
        notes.append("The checks in fp64 run without FP8. FP8's error is then compared with that of a plain emulation.")
    if config.optimizer.adam_eps < MIN_ADAM_EPS:
        config = config.with_flags(adam_eps=MIN_ADAM_EPS)
        notes.append(f"--adam-eps is raised to {MIN_ADAM_EPS}, or Adam would turn rounding noise into steps.")
    if may_change_layout and config.world_size > config.verify.verify_max_ranks:
        config = _smaller_layout(config)
        notes.append(f"The layout is shrunk from {original.world_size} ranks: {_describe_changes(original, config)}.")
    if config.verify.verify_full_size or not _too_large(config, recipe):
        config = config.with_flags(verify_full_size=True)
    else:
        full_size = config
        config = _smaller_model(config, keep_samples=recipe.dataset is not None)
        notes.append(f"The job is shrunk: {_describe_changes(full_size, config)}.")
        if any(config.params.patterns().values()):
            notes.append("Name patterns choose among the layers that are left; --dry-run checks that each one matches.")
        if recipe.dataset is None:
            eod = SMALL_VOCABULARY - 1  # NullTokenizer adds this id to --vocab-size
            config = config.with_flags(tokenizer_type="NullTokenizer", vocab_size=eod, null_tokenizer_eod_id=None)
            config = config.with_flags(fim_data=False)
            recipe = dataclasses.replace(recipe, dataset=generated_data)
            notes.append(f"Its data is generated: short documents of skewed ids, in a vocabulary of {eod + 1}.")
    if original.pipeline.mtp_before_last_stage and config.pipeline.pipeline_model_parallel_layout is None:
        config = _with_mtp_before_last_stage(config)
    # Under a launcher, the check's checkpoints go beside the job's own, where all of its nodes can reach them.
    scratch = None if may_change_layout else config.checkpoint.save or "."
    config = config.with_flags(
        lr_decay_style="constant",
        lr_warmup_iters=0,  # under warm-up the first steps would barely move the weights, and a stale one would pass
        lr_warmup_samples=0,
        lr_warmup_fraction=None,
        train_iters=steps,
        train_samples=None,
        eval_iters=0,
        full_validation=False,
        cyclic_layout=(config.data_parallel_size, config.run.micro_batch_size),  # one sample order for both sides
        save=scratch,
        **dict.fromkeys(("load", "pretrained_checkpoint", "branch_from", "ckpt_step", "cooldown_iters"), None),
        **dict.fromkeys(("exit_on_missing_checkpoint", "skip_train", "finetune"), False),
        **dict.fromkeys(("no_save_optim", "no_load_optim"), False),
    )
    refuse(list(layout_problems(config)))
    return config, recipe, notes


def _smaller_layout(config: Config) -> Config:
    """Keep every kind of parallelism, however many ranks that takes. A middle stage and DP 3 stay if they fit."""
    parallel = config.parallel
    max_ranks = config.verify.verify_max_ranks
    rows, columns = map(_least_factor, parallel.tp_grid)
    tp = rows * columns if rows <= columns else parallel.tensor_model_parallel_size  # a grid is never taller than wide
    cp = _least_factor(parallel.context_parallel_size)
    ep, etp = map(_least_factor, config.expert_grid)
    pp = min(parallel.pipeline_model_parallel_size, 2)
    dp_replicate = min(parallel.num_distributed_optimizer_instances, 2)
    full_dp_shard = config.data_parallel_size // parallel.num_distributed_optimizer_instances
    dp_for_experts = ep * etp // math.gcd(ep * etp, tp * cp)
    dp_shard = dp_for_experts if dp_for_experts > 1 else min(full_dp_shard, 2)
    if parallel.pipeline_model_parallel_size > 2 and tp * cp * 3 * dp_replicate * dp_shard <= max_ranks:
        pp = 3
    if full_dp_shard > 2 and dp_for_experts == 1 and tp * cp * pp * dp_replicate * 3 <= max_ranks:
        dp_shard = 3
    return config.with_flags(
        **_default_stages(config),
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp if config.model.num_experts else None,
        num_distributed_optimizer_instances=dp_replicate,
        world_size=tp * cp * pp * dp_replicate * dp_shard,
        global_batch_size=config.microbatches * config.run.micro_batch_size * dp_replicate * dp_shard,
    )


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 1)


def _default_stages(config: Config) -> dict[str, Any]:
    """Return flags that keep the schedule, and unset what depends on the number of layers or ranks."""
    interleaved = config.pipeline_shape.schedule == "interleaved"
    values = {
        "num_virtual_stages_per_pipeline_rank": 2 if interleaved else None,
        "num_layers_per_virtual_pipeline_stage": None,
        "microbatch_group_size_per_virtual_pipeline_stage": None,
        "pipeline_model_parallel_layout": None,
    }
    for name in ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"):
        if interleaved or getattr(config.pipeline, name) != 0:  # an end with no layers stays
            values[name] = None
    return values


def _with_mtp_before_last_stage(config: Config) -> Config:
    """Give a shrunk job a layout in which multi-token prediction is still apart from the head."""
    stages = len(config.pipeline_shape.stage_ranks) - 1
    if not stages:
        return config
    each, spare = divmod(config.model.num_layers, stages)
    layers = "|".join("t" * (each + 1 if stage < spare else each) for stage in range(stages))
    layout = f"E{layers}{'m' * config.model.mtp_num_layers}|L"
    return config.with_flags(pipeline_model_parallel_layout=layout, num_virtual_stages_per_pipeline_rank=None)


def _too_large(config: Config, recipe: Recipe) -> bool:
    def too_large_with(vocab_size: int) -> bool:
        per_token = flops_per_token(config.model, vocab_size, config.data.seq_length)
        per_step = per_token * config.global_batch_size * config.data.seq_length * config.world_size
        return per_token > MAX_FLOPS_PER_TOKEN or per_step > MAX_FLOPS_PER_STEP

    # A large job is shrunk without its tokenizer and data, which need not be on this machine.
    if too_large_with(config.model.padded_vocab_size or config.tokenizer.vocab_size or 0):
        return True
    return recipe.dataset is None and too_large_with(build_tokenizer(config.tokenizer).vocab_size)


def _smaller_model(config: Config, *, keep_samples: bool) -> Config:
    model = config.model
    pipeline = config.pipeline_shape
    rows, columns = config.parallel.tp_grid
    cp = config.parallel.context_parallel_size
    recompute_num_layers = min(config.compute.recompute_num_layers, 2)
    depth = max(pipeline.ranks * min(pipeline.chunks, 2) * recompute_num_layers, 2)
    if len(set(config.pipeline.layer_counts(pipeline, model.num_layers))) > 1:
        depth += 1  # so that the stages stay uneven
    bf16_ends = {}
    if config.compute.fp8_format and config.compute.first_last_layers_bf16:
        bf16_ends["num_layers_at_start_in_bf16"] = min(config.compute.num_layers_at_start_in_bf16, 1)
        bf16_ends["num_layers_at_end_in_bf16"] = min(config.compute.num_layers_at_end_in_bf16, 1)
        depth += sum(bf16_ends.values())  # so that as many layers run in FP8
    values = _default_stages(config) | _fewer_layers(model, depth) | _smaller_widths(config) | bf16_ends
    values["recompute_num_layers"] = recompute_num_layers

    seq_length = config.data.seq_length
    if not keep_samples:
        seq_length = min(seq_length, math.lcm(2 * cp * columns, 32))
        values |= {"seq_length": seq_length, "max_position_embeddings": seq_length, "padded_vocab_size": None}
    micro_batch_size = min(config.run.micro_batch_size, max(rows, 2))
    if not config.shards_tokens or micro_batch_size * seq_length % (cp * rows * columns) == 0:
        microbatches = min(config.microbatches, pipeline.ranks + 1)
        values["micro_batch_size"] = micro_batch_size
        values["global_batch_size"] = microbatches * micro_batch_size * config.data_parallel_size
    return config.with_flags(**values)


def _fewer_layers(model: ModelConfig, depth: int) -> dict[str, Any]:
    """Return the flags for a model of about that depth, in which the distinct layer specs take turns."""
    specs = model.layer_specs
    distinct = sorted({specs.index(spec) for spec in specs})
    layers = list(itertools.islice(itertools.cycle(distinct), max(depth, len(distinct))))
    if model.mtp_num_layers:  # their blocks are built like the last layer
        last = specs.index(specs[-1])
        layers.remove(last)
        layers.append(last)
    if len(layers) >= model.num_layers:
        return {}
    values: dict[str, Any] = model.flags_for_layers(layers)
    keeps_every_spec = set(dataclasses.replace(model, **values).layer_specs) == set(specs)
    return values if keeps_every_spec else {}


def _smaller_widths(config: Config) -> dict[str, Any]:
    """Return small values for the size flags, which the layout still divides."""
    model = config.model
    rows, columns = config.parallel.tp_grid
    ep, etp = config.expert_grid
    kv_heads = math.gcd(model.kv_heads, columns) if columns > 1 else min(model.kv_heads, 2)
    values: dict[str, Any] = {
        "hidden_size": min(model.hidden_size, math.lcm(rows, columns, 32)),
        "ffn_hidden_size": min(model.ffn_size, math.lcm(columns, 96)),
        "num_attention_heads": max(kv_heads * min(model.num_attention_heads // model.kv_heads, 2), columns),
        "num_query_groups": kv_heads if model.group_query_attention else model.num_query_groups,
        "kv_channels": min(model.head_size, 16),
    }
    if model.multi_latent_attention:
        rank = math.lcm(rows, columns, 8)
        values["num_attention_heads"] = values["num_query_groups"] = math.lcm(columns, 2)
        values["kv_lora_rank"] = min(model.kv_lora_rank, 2 * rank)
        values["q_lora_rank"] = model.q_lora_rank and min(model.q_lora_rank, 3 * rank)
        values |= {name: min(getattr(model, name), 8) for name in ("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")}
        del values["kv_channels"]
    if model.use_mup:  # about the same multiplier
        values["mup_base_hidden_size"] = math.ceil(values["hidden_size"] / model.mup_width_multiplier)
    if model.window_size:
        values["window_size"] = "5,0"
    if model.rotary_channels and model.rotary_percent < 1 and model.head_size > 16:
        values["rotary_percent"] = 0.5
    if model.num_experts:
        shared_size = model.moe_shared_expert_intermediate_size
        values["moe_ffn_hidden_size"] = min(model.expert_size, math.lcm(etp, 48))
        values["moe_shared_expert_intermediate_size"] = shared_size and min(shared_size, math.lcm(columns, 64))
    if model.num_experts and model.num_experts > math.lcm(ep, 8):
        # With 8 experts, a rank takes the paths that it does with more.
        experts = 8 * ep if model.num_experts >= 8 * ep else math.lcm(ep, 8)
        values |= {"num_experts": experts, "moe_router_topk": min(model.moe_router_topk, 2)}
        if model.moe_router_group_topk:
            values |= {"moe_router_num_groups": 4, "moe_router_group_topk": min(model.moe_router_group_topk, 2)}
            values["moe_router_group_score_topk"] = model.moe_router_group_score_topk and 2
    return values


def _describe_changes(before: Config, after: Config) -> str:
    def flags_of(config: Config) -> dict[str, Any]:
        derived = {"ffn_hidden_size": config.model.ffn_size, "kv_channels": config.model.head_size}
        return config.builtin_flags() | derived | {"global_batch_size": config.global_batch_size}

    old = flags_of(before)
    new = flags_of(after)
    return ", ".join(f"{flag_name(name)} {old[name]} -> {new[name]}" for name in old if old[name] != new[name])


def generated_data(setup: Setup, sizes: tuple[int, int, int]) -> tuple[np.ndarray, None, None]:
    """A dataset function: Zipf-distributed ids, in documents of about ten tokens."""
    generator = np.random.default_rng(setup.seed)  # not `setup.flags.seed`, which may be a script's own flag
    shape = (sizes[0], setup.seq_length + 1)
    eod = SMALL_VOCABULARY - 1
    ids = generator.permutation(eod)[generator.zipf(1.3, shape) % eod]
    return np.where(generator.random(shape) < 0.1, eod, ids), None, None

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

MOST_FLOPS_PER_TOKEN = 6 * 3_000_000  # six for each parameter
MOST_FLOPS_PER_STEP = 3 * 10**10  # over all ranks, each of which also runs the one-process side
SMALLEST_ADAM_EPS = 1e-8
SMALL_VOCABULARY = 251  # a prime, which every layout has to pad


def prepare(config: Config, recipe: Recipe, *, may_change_layout: bool) -> tuple[Config, Recipe, list[str]]:
    """The job that will be compared, and lines that say how it differs from the one given."""
    steps, original = config.verify.verify_steps, config
    config = config.with_flags(
        global_batch_size=config.global_batch_size, rampup_batch_size=(), step_batch_size_schedule=None
    )
    notes = [f"It runs {steps} steps from the initial weights, at a constant --lr and batch size."]
    if config.optimizer.adam_eps < SMALLEST_ADAM_EPS:
        config = config.with_flags(adam_eps=SMALLEST_ADAM_EPS)
        notes.append(f"--adam-eps is raised to {SMALLEST_ADAM_EPS}, or Adam would turn rounding noise into steps.")
    if may_change_layout and config.world_size > config.verify.verify_max_ranks:
        config = _smaller_layout(config)
        notes.append(f"The layout is shrunk from {original.world_size} ranks: {_changes(original, config)}.")
    if not config.verify.verify_full_size and _too_large(config, recipe):
        before, config = config, _smaller_model(config, keep_samples=recipe.dataset is not None)
        notes.append(f"The job is shrunk: {_changes(before, config)}.")
        if recipe.dataset is None:
            config = config.with_flags(
                tokenizer_type="NullTokenizer", vocab_size=SMALL_VOCABULARY - 1, null_tokenizer_eod_id=None
            )
            recipe = dataclasses.replace(recipe, dataset=generated_data)
            notes.append(
                f"Its data is generated: short documents of skewed ids, in a vocabulary of {SMALL_VOCABULARY}."
            )
    # Under warm-up the first steps would barely move the weights, and a stale one would pass.
    schedule = dict(lr_decay_style="constant", lr_warmup_iters=0, lr_warmup_samples=0, lr_warmup_fraction=None)  # noqa: C408
    # Checkpoints of the check go beside the job's own, where all of its nodes can reach them.
    scratch = None if may_change_layout else config.checkpoint.save or "."
    config = config.with_flags(
        **schedule,
        train_iters=steps,
        train_samples=None,
        eval_iters=0,
        cyclic_layout=(config.data_parallel_size, config.run.micro_batch_size),  # one order for both sides
        save=scratch,
        load=None,
        pretrained_checkpoint=None,
        ckpt_step=None,
        exit_on_missing_checkpoint=False,
        skip_train=False,
        finetune=False,
        no_save_optim=False,
        no_load_optim=False,
    )
    refuse(list(layout_problems(config)))
    return config, recipe, notes


def _smaller_layout(config: Config) -> Config:
    """Every kind of parallelism stays, however many ranks that takes. A middle stage and DP 3 stay if they fit."""
    parallel, most = config.parallel, config.verify.verify_max_ranks
    rows, columns, cp, ep, etp = map(
        _least_factor, (*parallel.tp_grid, parallel.context_parallel_size, *config.expert_grid)
    )
    tp = rows * columns if rows <= columns else parallel.tensor_model_parallel_size  # a grid is never taller than wide
    instances = min(parallel.num_distributed_optimizer_instances, 2)
    whole_shards = config.data_parallel_size // parallel.num_distributed_optimizer_instances
    for_experts = ep * etp // math.gcd(ep * etp, tp * cp)
    pp, shards = min(parallel.pipeline_model_parallel_size, 2), for_experts if for_experts > 1 else min(whole_shards, 2)
    if parallel.pipeline_model_parallel_size > 2 and tp * cp * 3 * instances * shards <= most:
        pp = 3
    if whole_shards > 2 and for_experts == 1 and tp * cp * pp * instances * 3 <= most:
        shards = 3
    return config.with_flags(
        **_plain_stages(config),
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp if config.model.num_experts else None,
        num_distributed_optimizer_instances=instances,
        world_size=tp * cp * pp * instances * shards,
        global_batch_size=config.microbatches * config.run.micro_batch_size * instances * shards,
    )


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 1)


def _plain_stages(config: Config) -> dict[str, Any]:
    """The same schedule, without the flags that count on the number of layers or ranks."""
    placing = """num_layers_per_virtual_pipeline_stage microbatch_group_size_per_virtual_pipeline_stage
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers pipeline_model_parallel_layout"""
    interleaves = config.pipeline_shape.schedule == "interleaved"
    no_layers = {name: 0 for name in placing.split() if getattr(config.pipeline, name) == 0}  # an end on its own
    no_layers = {} if interleaves else no_layers
    return (
        dict.fromkeys(placing.split())
        | no_layers
        | {"num_virtual_stages_per_pipeline_rank": 2 if interleaves else None}
    )


def _too_large(config: Config, recipe: Recipe) -> bool:
    def too_large(vocab_size: int) -> bool:
        per_token = flops_per_token(config.model, vocab_size, config.data.seq_length)
        per_step = per_token * config.global_batch_size * config.data.seq_length * config.world_size
        return per_token > MOST_FLOPS_PER_TOKEN or per_step > MOST_FLOPS_PER_STEP

    # A large job is shrunk without its tokenizer and data, which need not be on this machine.
    if too_large(config.model.padded_vocab_size or config.tokenizer.vocab_size or 0):
        return True
    return recipe.dataset is None and too_large(build_tokenizer(config.tokenizer).vocab_size)


def _smaller_model(config: Config, *, keep_samples: bool) -> Config:
    model, (rows, columns), pp = config.model, config.parallel.tp_grid, config.parallel.pipeline_model_parallel_size
    kv_heads = math.gcd(model.kv_heads, max(columns, 2)) if columns > 1 else min(model.kv_heads, 2)
    run_length = min(config.compute.recompute_num_layers, 2)
    micro_batch = min(config.run.micro_batch_size, max(rows, 2))
    pipeline, cp = config.pipeline_shape, config.parallel.context_parallel_size
    uneven = len(set(config.pipeline.layer_counts(pipeline, model.num_layers))) > 1
    depth = max(pp * min(pipeline.chunks, 2) * run_length, 2) + uneven
    values: dict[str, Any] = (
        _plain_stages(config)
        | _fewer_layers(model, depth)
        | {
            "hidden_size": min(model.hidden_size, math.lcm(rows, columns, 32)),
            "ffn_hidden_size": min(model.ffn_size, math.lcm(columns, 96)),
            "num_attention_heads": max(kv_heads * min(model.num_attention_heads // model.kv_heads, 2), columns),
            "num_query_groups": kv_heads if model.group_query_attention else model.num_query_groups,
            "kv_channels": min(model.head_size, 16),
            "recompute_num_layers": run_length,
            "micro_batch_size": micro_batch,
            "global_batch_size": min(config.microbatches, pp + 1) * micro_batch * config.data_parallel_size,
        }
    )
    if model.num_experts:
        values |= _smaller_experts(config, model.num_experts)
    if model.window_size:
        values["window_size"] = "5,0"
    if model.rotary_channels and model.rotary_percent < 1 and model.head_size > 16:
        values["rotary_percent"] = 0.5
    if not keep_samples:
        length = min(config.data.seq_length, math.lcm(2 * cp * columns, 32))
        values |= {"seq_length": length, "max_position_embeddings": length, "padded_vocab_size": None}
    cuts_tokens = config.parallel.activation_sharding == "sequence" or model.num_experts
    if cuts_tokens and micro_batch * values.get("seq_length", config.data.seq_length) % (cp * rows * columns):
        del values["micro_batch_size"], values["global_batch_size"]
    return config.with_flags(**values)


def _fewer_layers(model: ModelConfig, depth: int) -> dict[str, Any]:
    """Return the flags for a model of about that depth, in which the distinct layer specs take turns."""
    specs = model.layer_specs
    distinct = sorted({specs.index(spec) for spec in specs})
    layers = list(itertools.islice(itertools.cycle(distinct), max(depth, len(distinct))))
    if len(layers) >= model.num_layers:
        return {}
    values: dict[str, Any] = model.flags_for_layers(layers)
    keeps_every_spec = set(dataclasses.replace(model, **values).layer_specs) == set(specs)
    return values if keeps_every_spec else {}


def _smaller_experts(config: Config, experts: int) -> dict[str, Any]:
    model, (ep, etp), shared = config.model, config.expert_grid, config.model.moe_shared_expert_intermediate_size
    values: dict[str, Any] = {
        "moe_ffn_hidden_size": min(model.expert_size, math.lcm(etp, 48)),
        "moe_shared_expert_intermediate_size": shared and min(shared, math.lcm(config.parallel.tp_grid[1], 64)),
    }
    if experts > math.lcm(ep, 8):
        values |= {"num_experts": math.lcm(ep, 8), "moe_router_topk": min(model.moe_router_topk, 2)}
        if model.moe_router_group_topk:
            values |= {"moe_router_num_groups": 4, "moe_router_group_topk": min(model.moe_router_group_topk, 2)}
    return values


def _changes(before: Config, after: Config) -> str:
    old, new = before.builtin_flags(), after.builtin_flags()
    old |= {"ffn_hidden_size": before.model.ffn_size, "kv_channels": before.model.head_size}
    new |= {"ffn_hidden_size": after.model.ffn_size, "kv_channels": after.model.head_size}
    old["global_batch_size"] = before.global_batch_size
    return ", ".join(f"{flag_name(name)} {old[name]} -> {new[name]}" for name in old if old[name] != new[name])


def generated_data(setup: Setup, sizes: tuple[int, int, int]) -> tuple[np.ndarray, None, None]:
    generator, shape = np.random.default_rng(setup.flags.seed), (sizes[0], setup.flags.seq_length + 1)
    end = SMALL_VOCABULARY - 1
    ids = generator.permutation(end)[generator.zipf(1.3, shape) % end]
    return np.where(generator.random(shape) < 0.1, end, ids), None, None

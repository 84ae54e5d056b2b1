"""Validation across sections: whether the layout divides the model and the batch, and which flags have no effect."""

import math
from collections.abc import Collection, Iterator

from megalite.config.flags import Requirement
from megalite.config.job import FIELDS, SECTIONS, Config
from megalite.config.parallel import EXPERTS


def job_problems(config: Config, *, own_data: bool) -> Iterator[str]:
    """Yield a message for every rule that the job breaks. A script with `own_data` needs no data or tokenizer flags."""
    for name in SECTIONS:
        if not (own_data and name in ("data", "tokenizer")):
            yield from getattr(config, name).problems()
    if config.fim.fim_data and (own_data or config.data.mock_data):
        yield "--fim-data applies only to the corpora of .bin files, not to mock data or a script's dataset; drop it"
    if config.schedule.cooldown_iters:
        if not (config.checkpoint.load or config.checkpoint.branch_from):
            yield "--cooldown-iters needs a run to cool down; give --branch-from"
    elif (config.run.train_iters is None) == (config.run.train_samples is None):
        yield "give one of --train-iters and --train-samples"
    if config.verify.world_size not in (None, config.world_size):
        yield f"--world-size is {config.verify.world_size}, but {config.world_size} ranks were started"
    for name in ("--openai-gelu", "--use-te-activation-func"):
        if name in config.megatron_flags and config.model.activation == "gelu":
            yield (
                f"{name} asks for the tanh GELU, but --no-bias-gelu-fusion and --disable-bias-linear "
                "make GELU exact; drop it or them"
            )
    if config.parallel.main_grads_dtype == "bf16" and "--accumulate-allreduce-grads-in-fp32" in config.megatron_flags:
        yield "--main-grads-dtype bf16 contradicts --accumulate-allreduce-grads-in-fp32; drop one"
    yield from layout_problems(config)


def layout_problems(config: Config) -> Iterator[str]:
    """Yield the reasons why the parallel sizes do not fit the model, the batch or the world size."""
    yield from _tensor_parallel_problems(config)
    yield from _sequence_problems(config)
    pp = config.parallel.pipeline_model_parallel_size
    yield from config.pipeline.fit_problems(pp, config.model.num_layers, config.model.mtp_num_layers)
    yield from _expert_parallel_problems(config)
    yield from _data_parallel_problems(config)


def _tensor_parallel_problems(config: Config) -> Iterator[str]:
    model = config.model
    parallel = config.parallel
    rows, columns = parallel.tp_grid
    sharded = [  # (what is sharded, its size, the number of shards)
        ("--num-attention-heads", model.num_attention_heads, columns),
        ("--ffn-hidden-size", model.ffn_size, columns),
    ]
    if model.group_query_attention and columns % model.kv_heads:  # otherwise each KV head is replicated
        sharded.append(("--num-query-groups", model.kv_heads, columns))
    if model.num_experts and model.moe_shared_expert_intermediate_size:
        sharded.append(("--moe-shared-expert-intermediate-size", model.moe_shared_expert_intermediate_size, columns))
    if model.mtp_num_layers:
        sharded.append(("--mtp-num-layers' 2 x --hidden-size =", 2 * model.hidden_size, columns))
    if config.shards_tokens:
        name = "the router's" if model.num_experts else "latent attention's"
        if parallel.activation_sharding == "sequence":
            name = "--sequence-parallel's"
        name += " --micro-batch-size x --seq-length"
        if parallel.context_parallel_size > 1:
            name += " / --context-parallel-size"
        tokens = config.run.micro_batch_size * config.data.seq_length // parallel.context_parallel_size
        sharded.append((f"{name} =", tokens, rows * columns))
    if parallel.activation_sharding == "hidden":
        sharded.append(("--hidden-size", model.hidden_size, math.lcm(rows, columns)))
        sharded.append(("--micro-batch-size", config.run.micro_batch_size, rows))
        if model.multi_latent_attention:
            sharded.append(("--kv-lora-rank", model.kv_lora_rank, math.lcm(rows, columns)))
            sharded.append(("--q-lora-rank", model.q_lora_rank or 0, math.lcm(rows, columns)))

    for name, size, shards in sharded:
        if size % shards:
            divisor = f"--tensor-model-parallel-size {parallel.tensor_model_parallel_size}"
            if parallel.activation_sharding == "hidden":
                divisor += f" in 2d is a {rows} x {columns} grid, and {shards}"
            yield f"{divisor} does not divide {name} {size}"


def _sequence_problems(config: Config) -> Iterator[str]:
    cp = config.parallel.context_parallel_size
    length = config.data.seq_length
    max_length = config.model.max_position_embeddings
    if cp > 1 and length % (2 * cp):
        yield f"--context-parallel-size {cp} makes {2 * cp} zigzag chunks, which does not divide --seq-length {length}"
    if config.model.mtp_num_layers >= length:
        yield f"--mtp-num-layers {config.model.mtp_num_layers} leaves no token of --seq-length {length} to predict"
    if max_length and length > max_length:
        yield f"--seq-length {length} is above --max-position-embeddings {max_length}"


def _expert_parallel_problems(config: Config) -> Iterator[str]:
    model = config.model
    parallel = config.parallel
    if not model.num_experts:
        if parallel.expert_model_parallel_size > 1:
            yield "--expert-model-parallel-size needs --num-experts"
        return
    ep, etp = config.expert_grid
    if model.num_experts % ep:
        yield f"--expert-model-parallel-size {ep} does not divide --num-experts {model.num_experts}"
    if model.expert_size % etp:
        yield f"--expert-tensor-parallel-size {etp} does not divide --moe-ffn-hidden-size {model.expert_size}"
    ranks = config.world_size // (parallel.pipeline_model_parallel_size * parallel.dp_replicate_size)
    if ranks % (ep * (parallel.expert_tensor_parallel_size or 1)):
        divisor = f"--expert-model-parallel-size {ep}"
        if parallel.expert_tensor_parallel_size:
            divisor += f" x --expert-tensor-parallel-size {etp}"
        where = "an optimizer instance" if parallel.dp_replicate_size > 1 else "a pipeline stage"
        yield f"{divisor} does not divide the {ranks} ranks of {where}"


def _data_parallel_problems(config: Config) -> Iterator[str]:
    parallel = config.parallel
    run = config.run
    if config.world_size % parallel.model_parallel_size:
        divisor = f"--tensor-model-parallel-size {parallel.tensor_model_parallel_size}"
        divisor += f" x --pipeline-model-parallel-size {parallel.pipeline_model_parallel_size}"
        if parallel.context_parallel_size > 1:
            divisor += f" x --context-parallel-size {parallel.context_parallel_size}"
        advice = "give as --world-size" if config.verify.verify_layout or run.dry_run else "have torchrun start"
        advice += f" a multiple of {parallel.model_parallel_size}"
        yield f"{divisor} does not divide the number of ranks, {config.world_size}; {advice}"
        return

    ramp_flag = "--rampup-batch-size" if run.step_batch_size_schedule is None else "--step-batch-size-schedule"
    try:
        sizes = config.batch_sizes.sizes
    except ValueError as error:
        yield f"{ramp_flag}: {error}"
        return
    batch = config.global_batch_size
    dp = config.data_parallel_size
    if run.rampup_batch_size and run.step_batch_size_schedule is not None:
        yield "--rampup-batch-size and --step-batch-size-schedule exclude each other"
    elif max(sizes) > batch:
        yield f"{ramp_flag} has a batch of {max(sizes)}, so --global-batch-size must be at least that, not {batch}"
    for size in (batch, *sizes):
        if size % (run.micro_batch_size * dp):
            name = "--global-batch-size" if size == batch else f"{ramp_flag}: the batch of"
            yield f"{name} {size} is not a multiple of --micro-batch-size {run.micro_batch_size} x {dp} DP ranks"
            break
    instances = parallel.num_distributed_optimizer_instances
    if dp % instances:
        yield f"--num-distributed-optimizer-instances {instances} does not divide the {dp} DP ranks"
    if run.train_samples and run.train_samples < sizes[0]:
        yield f"--train-samples {run.train_samples} is less than one global batch of {sizes[0]}"


def unmet_requirements(config: Config, field_names: Collection[str]) -> dict[str, str]:
    """Return those of the fields that have no effect in this job, each with the first thing that it lacks."""
    unmet: dict[str, str] = {}
    for name, field in FIELDS.items():
        if name not in field_names:
            continue
        requirements = list(field.metadata["needs"])
        if name.startswith("moe_"):
            requirements.insert(0, EXPERTS)
        if hasattr(config.pipeline, name):
            requirements.insert(0, Requirement("a pipeline", lambda c: c.parallel.pipeline_model_parallel_size > 1))
        for requirement in requirements:
            if not requirement.is_met(config):
                unmet.setdefault(name, requirement.description)
    return unmet

"""The rules between flags of different topics."""

import math
from collections.abc import Collection, Iterator

from megalite.config.job import Config


def layout_problems(config: Config) -> Iterator[str]:
    yield from _model_fit_problems(config)
    yield from config.pipeline.fit_problems(config.parallel.pipeline_model_parallel_size, config.model.num_layers)
    yield from _expert_problems(config)
    yield from _batch_problems(config)


def _model_fit_problems(config: Config) -> Iterator[str]:
    model, parallel, length = config.model, config.parallel, config.data.seq_length
    (rows, columns), cp = parallel.grid, parallel.context_parallel_size
    cuts = [
        (columns, "--num-attention-heads", model.num_attention_heads),
        (columns, "--ffn-hidden-size", model.ffn_size),
    ]
    if model.group_query_attention and columns % model.kv_heads:  # or else ranks share a group
        cuts.append((columns, "--num-query-groups", model.kv_heads))
    if model.num_experts and (shared := model.moe_shared_expert_intermediate_size):
        cuts.append((columns, "--moe-shared-expert-intermediate-size", shared))
    if parallel.stream_cut == "tokens" or model.num_experts:
        tokens = f"--micro-batch-size x --seq-length{' / --context-parallel-size' * (cp > 1)} ="
        owner = "--sequence-parallel's" if parallel.stream_cut == "tokens" else "the router's"
        cuts.append((rows * columns, f"{owner} {tokens}", config.run.micro_batch_size * length // cp))
    cutter = f"--tensor-model-parallel-size {parallel.tensor_model_parallel_size}"
    if parallel.stream_cut == "features":
        cutter += f" in 2d is a {rows} x {columns} grid, and {{}}"
        cuts.append((math.lcm(rows, columns), "--hidden-size", model.hidden_size))
        cuts.append((rows, "--micro-batch-size", config.run.micro_batch_size))
    for parts, name, size in cuts:
        if size % parts:
            yield f"{cutter.format(parts)} does not divide {name} {size}"
    if cp > 1 and length % (2 * cp):
        yield f"--context-parallel-size {cp} cuts a sequence in {2 * cp}, which does not divide --seq-length {length}"
    if length > (model.max_position_embeddings or length):
        yield f"--seq-length {length} is above --max-position-embeddings {model.max_position_embeddings}"


def _expert_problems(config: Config) -> Iterator[str]:
    model, parallel, (ep, etp) = config.model, config.parallel, config.expert_grid
    if not model.num_experts:
        if parallel.expert_model_parallel_size > 1:
            yield "--expert-model-parallel-size needs --num-experts"
        return
    if model.num_experts % ep:
        yield f"--expert-model-parallel-size {ep} does not divide --num-experts {model.num_experts}"
    if model.expert_size % etp:
        yield f"--expert-tensor-parallel-size {etp} does not divide --moe-ffn-hidden-size {model.expert_size}"
    ranks = config.world_size // (parallel.pipeline_model_parallel_size * parallel.instances)
    if ranks % (ep * (parallel.expert_tensor_parallel_size or 1)):
        also = f" x --expert-tensor-parallel-size {etp}" * bool(parallel.expert_tensor_parallel_size)
        where = "an optimizer instance" if parallel.instances > 1 else "a pipeline stage"
        yield f"--expert-model-parallel-size {ep}{also} does not divide the {ranks} ranks of {where}"


def _batch_problems(config: Config) -> Iterator[str]:
    tp, pp = config.parallel.tensor_model_parallel_size, config.parallel.pipeline_model_parallel_size
    cp = config.parallel.context_parallel_size
    if config.world_size % (tp * cp * pp):
        advice = "give as --world-size" if config.verify.verify_layout or config.run.dry_run else "have torchrun start"
        also = f" x --context-parallel-size {cp}" * (cp > 1)
        yield (
            f"--tensor-model-parallel-size {tp} x --pipeline-model-parallel-size {pp}{also} does not divide the number "
            f"of ranks, {config.world_size}; {advice} a multiple of {tp * cp * pp}"
        )
        return
    micro, dp = config.run.micro_batch_size, config.data_parallel_size
    ramp = "--rampup-batch-size" if config.run.step_batch_size_schedule is None else "--step-batch-size-schedule"
    try:
        sizes, batch = config.batch_sizes.sizes, config.global_batch_size
    except ValueError as error:
        yield f"{ramp}: {error}"
        return
    if config.run.rampup_batch_size and config.run.step_batch_size_schedule is not None:
        yield "--rampup-batch-size and --step-batch-size-schedule exclude each other"
    elif max(sizes) > batch:
        yield f"{ramp} has a batch of {max(sizes)}, so --global-batch-size must be at least that, not {batch}"
    if uneven := next((size for size in (batch, *sizes) if size % (micro * dp)), None):
        name = "--global-batch-size" if uneven == batch else f"{ramp}: the batch of"
        yield f"{name} {uneven} is not a multiple of --micro-batch-size {micro} x {dp} data-parallel ranks"
    if dp % (instances := config.parallel.num_distributed_optimizer_instances):
        yield f"--num-distributed-optimizer-instances {instances} does not divide the {dp} data-parallel ranks"
    if config.run.train_samples and config.run.train_samples < sizes[0]:
        yield f"--train-samples {config.run.train_samples} is less than one global batch of {sizes[0]}"


def idle_flags(config: Config, given: Collection[str]) -> dict[str, str]:
    """Those of the fields in `given` that do nothing without another flag, each with what it needs."""
    model, compute, parallel = config.model, config.compute, config.parallel
    balances = model.router_losses.keys() - {"z_loss"}
    expert_fields = " ".join(name for name in vars(model) if name.startswith("moe_"))
    needs = [
        (f"{expert_fields} expert_tensor_parallel_size no_moe_grouped_gemm", model.num_experts, "--num-experts"),
        ("moe_shared_expert_gate", model.moe_shared_expert_intermediate_size, "a shared expert"),
        ("moe_aux_loss_coeff", balances or not any(model.moe_aux_loss_coeff), "a --moe-router-load-balancing-type"),
        (
            "moe_router_load_balancing_type",
            balances or model.moe_router_load_balancing_type == ("none",),
            "--moe-aux-loss-coeff",
        ),
        ("use_flash_attn", compute.asks_for_flash_attn, "--attention-backend auto or flash"),
        ("tf32", not compute.fp64, "a precision other than --fp64"),
        ("moe_router_num_groups", model.moe_router_group_topk, "--moe-router-group-topk"),
        ("moe_router_bias_update_rate", model.moe_router_enable_expert_bias, "--moe-router-enable-expert-bias"),
        ("moe_router_pre_softmax", model.moe_router_score_function == "softmax", "softmax scores"),
        (" ".join(vars(config.pipeline)), parallel.pipeline_model_parallel_size > 1, "a pipeline"),
        (
            "microbatch_group_size_per_virtual_pipeline_stage",
            config.pipeline_shape.schedule == "interleaved",
            "an interleaved pipeline",
        ),
        ("num_query_groups", model.group_query_attention, "--group-query-attention"),
        (
            "rotary_base rotary_percent rotary_interleaved use_rope_scaling rotary_seq_len_interpolation_factor",
            model.positions == "rope",
            "rotary positions",
        ),
        ("no_data_sharding cyclic_layout", config.data.dataloader_type == "cyclic", "--dataloader-type cyclic"),
        ("vocab_extra_ids", config.tokenizer.appends_special_tokens, "the legacy SentencePieceTokenizer"),
        ("gpu_type", config.run.dry_run, "--dry-run"),
        ("rope_scaling_factor", model.use_rope_scaling, "--use-rope-scaling"),
        ("window_attn_skip_freq", model.window_size, "--window-size"),
        ("decoupled_min_lr", config.schedule.decoupled_lr is not None, "--decoupled-lr"),
        ("weight_decay", config.optimizer.weight_decay_incr_style == "constant", "a constant weight decay"),
        ("grad_reduce_in_bf16", compute.bf16, "--bf16"),
        (
            "use_mp_args_from_checkpoint_args no_use_tokenizer_model_from_checkpoint_args",
            config.checkpoint.use_checkpoint_args,
            "--use-checkpoint-args",
        ),
        ("sequence_parallel", parallel.stream_cut == "tokens", "1d tensor parallelism"),
        ("tp_comm_overlap", parallel.stream_cut == "tokens", "--sequence-parallel"),
        ("tensor_parallel_mode", parallel.tensor_model_parallel_size > 1, "tensor parallelism"),
        ("num_distributed_optimizer_instances", parallel.sharding_stage, "a --zero-stage above 0"),
        ("shard_param_fraction keep_gathered_params", parallel.sharding_stage == 3, "--zero-stage 3"),
        ("param_prefetch_depth", parallel.sharding_stage == 3 or parallel.overlap_param_gather, "--zero-stage 3"),
        ("optimizer_offload_fraction", parallel.optimizer_cpu_offload, "--optimizer-cpu-offload"),
        ("verify_steps verify_max_ranks verify_full_size", config.verify.verify_layout, "--verify-layout"),
        ("recompute_method recompute_num_layers", compute.recompute_granularity == "full", "full recomputation"),
        ("recompute_modules", compute.recomputed_modules, "selective recomputation"),
        ("recompute_modules", model.num_experts or compute.recompute_modules != ("moe",), "--num-experts"),
        (
            "initial_loss_scale min_loss_scale loss_scale_window hysteresis",
            compute.fp16 and config.optimizer.loss_scale is None,
            "the dynamic loss scale of --fp16",
        ),
        ("adam_beta1 adam_beta2 adam_eps no_fused_adam", config.optimizer.optimizer == "adam", "--optimizer adam"),
        ("sgd_momentum", config.optimizer.optimizer == "sgd", "--optimizer sgd"),
        (
            "lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples",
            config.schedule.lr_decay_style == "WSD",
            "--lr-decay-style WSD",
        ),
        ("save_interval no_save_optim async_save", config.checkpoint.save, "--save"),
        ("keep_last_checkpoints save_retain_interval", config.checkpoint.save, "--save"),
        ("exit_signal", config.run.exit_signal_handler, "--exit-signal-handler"),
        (
            "profile_step_start profile_step_end profile_ranks pytorch_profiler_collect_shapes "
            "pytorch_profiler_collect_callstack",
            config.profiling.profile,
            "--profile",
        ),
        ("profile", config.profiling.profile_step_start < config.train_iters, "steps after --profile-step-start"),
        ("profile", min(config.profiling.profile_ranks, default=0) < config.world_size, "--profile-ranks that exist"),
        ("manual_gc_interval no_manual_gc_eval", config.profiling.manual_gc, "--manual-gc"),
        ("wandb_exp_name wandb_entity wandb_save_dir", config.logging.wandb_project, "--wandb-project"),
    ]
    idle: dict[str, str] = {}
    for fields, met, need in needs:
        idle |= {field: need for field in fields.split() if field in given and not met and field not in idle}
    return idle

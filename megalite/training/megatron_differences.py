"""Where this job would not be the same run in Megatron. docs/migration.md lists every difference."""

from collections.abc import Iterator, Sequence

from megalite.checkpoint.origin import ResolvedJob
from megalite.config.job import Config


def differences(job: ResolvedJob, flags_without_effect: Sequence[str]) -> Iterator[str]:
    config, origin, tokenizer = job.config, job.source, job.tokenizer
    model, data = config.model, config.data
    drops = bool(model.hidden_dropout or model.attention_dropout)
    if drawn := ["initial weights"] * (not origin) + ["dropout masks"] * drops:
        yield f"{' and '.join(drawn)} are other random numbers, which no layout changes"
    masks_tokens = data.eod_mask_loss or (tokenizer is not None and tokenizer.pad is not None)
    if masks_tokens and "--calculate-per-token-loss" not in flags_without_effect:
        yield "every counted token weighs the same, as with --calculate-per-token-loss, not every microbatch"
    if tokenizer is not None and tokenizer.pad not in (None, 0):
        yield f"the model reads the pad token {tokenizer.pad} as it is, where Megatron replaces it by id 0"
    multiple = model.make_vocab_size_divisible_by * config.parallel.tensor_model_parallel_size
    if model.padded_vocab_size is None and (padding := -job.vocab_size % multiple):
        yield f"{padding} padding ids stay out of the softmax; --padded-vocab-size {job.vocab_size + padding} adds them"
    if config.tokenizer.tokenizer_type == "NullTokenizer" and config.tokenizer.null_tokenizer_eod_id is None:
        size = config.tokenizer.vocab_size or 1
        yield f"id {size} ends a document, as up to Megatron 0.17; later ones are --null-tokenizer-eod-id {size - 1}"
    yield from _of_tokenizer(config)
    yield from _of_model(config, flags_without_effect)
    if data.reset_attention_mask and "--no-create-attention-mask-in-dataloader" in flags_without_effect:
        yield "--reset-attention-mask holds beside --no-create-attention-mask-in-dataloader; drop it to keep Megatron's"
    elif data.reset_attention_mask:
        yield "--reset-attention-mask holds on flash and fused attention too"
    elif data.reset_position_ids and model.positions == "rope":
        yield "--reset-position-ids also restarts rotary positions; drop it to keep Megatron's"
    if config.run.rampup_batch_size:
        yield "--rampup-batch-size is honoured, as up to Megatron 0.17"
    if config.run.step_batch_size_schedule is not None and config.run.global_batch_size is None:
        yield from _of_batch_size_schedule(config)
    if data.dataloader_type == "cyclic" and "--eval-micro-batch-size" in flags_without_effect:
        yield "the cyclic loader orders validation samples by --micro-batch-size, not by --eval-micro-batch-size"
    if config.checkpoint.finetune and job.resumed:
        yield "--finetune goes on from its own checkpoint in --save; to start again at step 0, save in another folder"
    if config.checkpoint.save and origin and origin.checkpoint.run.origin == "megatron":
        yield "checkpoints are saved in megalite's format, which Megatron cannot load"


def _of_tokenizer(config: Config) -> Iterator[str]:
    if config.tokenizer.legacy_tokenizer:
        return
    if config.tokenizer.tokenizer_type == "SentencePieceTokenizer":
        yield "</s> ends a document, as since Megatron 0.15; for the <EOD> of earlier ones, give --legacy-tokenizer"
    if config.tokenizer.tokenizer_type == "Llama2Tokenizer":
        yield "no BOS begins a text, as since Megatron 0.15; for the BOS of earlier ones, give --legacy-tokenizer"


def _of_model(config: Config, flags_without_effect: Sequence[str]) -> Iterator[str]:
    model = config.model
    legacy = "--use-legacy-models" in flags_without_effect
    if model.positions == "rope" and model.use_rope_scaling and model.rope_scaling_factor != 8:
        yield "--rope-scaling-factor is honoured, where pretrain_gpt.py always uses 8; give 8 to keep Megatron's"
    if model.positions == "rope" and model.rotary_seq_len_interpolation_factor not in (None, 1) and not legacy:
        yield "--rotary-seq-len-interpolation-factor is honoured, as since Megatron 0.19; drop it to keep earlier ones'"
    if legacy and "--onnx-safe" in flags_without_effect and model.activation == "gelu_tanh":
        yield "--onnx-safe does not make GELU exact, as it does in the legacy model; --no-bias-gelu-fusion does"
    if "--use-transformer-engine-op-fuser" in flags_without_effect and model.activation == "gelu":
        yield "GELU stays exact, where --use-transformer-engine-op-fuser makes it the tanh approximation"
    decays = config.optimizer.weight_decay or config.optimizer.weight_decay_incr_style != "constant"
    if model.embedding_init_method_std is not None and decays:
        yield "the embeddings have weight decay, which --embedding-init-method-std turns off in Megatron 0.14 and 0.15"
    if model.num_experts and model.router_losses and "--calculate-per-token-loss" in flags_without_effect:
        yield from _of_router_losses(config)


def _of_router_losses(config: Config) -> Iterator[str]:
    model = config.model
    ranks = config.parallel.tensor_model_parallel_size * config.parallel.context_parallel_size
    if ranks == 1:
        return
    equivalent = []
    if any(model.moe_aux_loss_coeff):
        equivalent += ["--moe-aux-loss-coeff", *(f"{weight / ranks:g}" for weight in model.moe_aux_loss_coeff)]
    if model.moe_z_loss_coeff:
        equivalent += ["--moe-z-loss-coeff", f"{model.moe_z_loss_coeff / ranks:g}"]
    yield (
        f"the routers' losses have their full weight, which --calculate-per-token-loss divides by TP x CP = {ranks} "
        f"in Megatron 0.12 to 0.18; to keep that, give {' '.join(equivalent)}"
    )


def _of_batch_size_schedule(config: Config) -> Iterator[str]:
    """Beside --step-batch-size-schedule, Megatron's global batch is one microbatch for each data rank."""
    run, schedule = config.run, config.schedule
    ours, theirs = config.global_batch_size, run.micro_batch_size * config.data_parallel_size
    if ours != theirs:
        iterations = {
            "--lr-warmup-samples": schedule.lr_warmup_iters,
            "--lr-decay-samples": None if schedule.lr_decay_samples else schedule.lr_decay_iters or run.train_iters,
            "--lr-wsd-decay-samples": schedule.lr_wsd_decay_iters,
        }
        if equivalent := [f"{flag} {count * theirs}" for flag, count in iterations.items() if count]:
            yield (
                f"with --step-batch-size-schedule the learning rate and the data are laid out for {ours} samples an "
                f"iteration, not {theirs}; for Megatron's rates, give {' '.join(equivalent)} and no --lr-*-iters"
            )
        if run.eval_iters > 0:
            nearest = max(1, round(run.eval_iters * theirs / ours))
            yield (
                f"with --step-batch-size-schedule an evaluation takes {ours} samples an iteration, not {theirs}; "
                f"the nearest to Megatron's is --eval-iters {nearest}"
            )
    if run.train_samples and config.batch_sizes.samples_after(config.train_iters) < run.train_samples:
        rounded_up = config.batch_sizes.samples_after(config.train_iters + 1)
        yield (
            "with --step-batch-size-schedule --train-samples is rounded down to whole steps, not up; "
            f"--train-samples {rounded_up} adds Megatron's last step"
        )

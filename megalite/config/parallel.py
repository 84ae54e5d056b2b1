"""Flags for how a step is distributed and computed: parallelism, ZeRO, precision and kernels.

Apart from the precision, they change a result only by rounding.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megalite.config.flags import Requirement, Section, flag

SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # Megatron's names for ZeRO 0 to 3
DTYPES = ("fp32", "bf16")  # of gradients and moments
# Megatron can recompute these alone. Here they are recomputed only with their MLP, MoE or block.
KEPT_MODULES = ("layernorm", "moe_act", "mla_up_proj", "shared_experts")

# The flags that turn every optional kernel off, and leave torch's plain operations.
PLAIN_KERNELS = {
    "no_compile": True,
    "no_block_replay": True,
    "attention_backend": "unfused",
    "use_flash_attn": False,
    "no_gradient_accumulation_fusion": True,
    "no_persist_layer_norm": True,
    "no_moe_grouped_gemm": True,
    "no_fused_adam": True,
    "emulate_fp8": True,
}

EXPERTS = Requirement("--num-experts", lambda c: c.model.num_experts)
BF16 = Requirement("--bf16", lambda c: c.compute.bf16)
ADAM = Requirement("--optimizer adam or muon", lambda c: c.optimizer.uses_adam)
_TP = Requirement("tensor parallelism", lambda c: c.parallel.tensor_model_parallel_size > 1)
_TP_1D = Requirement("1d tensor parallelism", lambda c: c.parallel.activation_sharding == "sequence")
_SP = Requirement("--sequence-parallel", lambda c: c.parallel.activation_sharding == "sequence")
_ZERO = Requirement("a --zero-stage above 0", lambda c: c.parallel.sharding_stage)
_ZERO_3 = Requirement("--zero-stage 3", lambda c: c.parallel.sharding_stage == 3)
_PREFETCH = Requirement(
    "--zero-stage 3 or --overlap-param-gather",
    lambda c: c.parallel.sharding_stage == 3 or c.parallel.overlap_param_gather,
)
_OFFLOAD = Requirement("--optimizer-cpu-offload", lambda c: c.parallel.optimizer_cpu_offload)
NOT_FP64 = Requirement("a precision other than --fp64", lambda c: not c.compute.fp64)
_FP8 = Requirement("--fp8-format", lambda c: c.compute.fp8_format)
_BF16_ENDS = Requirement("--first-last-layers-bf16", lambda c: c.compute.first_last_layers_bf16)
_FLASH = Requirement("--attention-backend auto or flash", lambda c: c.compute.asks_for_flash_attn)
_FULL_RECOMPUTE = Requirement("full recomputation", lambda c: c.compute.recompute_granularity == "full")


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Section):
    """Parallelism, ZeRO and offload."""

    RESUME = "free"  # every layout is the same run

    tensor_model_parallel_size: int = flag(1, "TP size: ranks that shard each layer's weights", at_least=1)
    tensor_parallel_mode: str = flag("1d", "2d makes the TP group a near-square grid", choices=("1d", "2d"), needs=_TP)
    pipeline_model_parallel_size: int = flag(1, "PP size: ranks that partition the layers", at_least=1)
    context_parallel_size: int = flag(1, "CP size: ranks that shard each sequence", at_least=1)
    expert_model_parallel_size: int = flag(1, "EP size: ranks that partition each layer's experts", at_least=1)
    expert_tensor_parallel_size: int | None = flag(None, "TP size of the experts (TP)", at_least=1, needs=EXPERTS)
    sequence_parallel: bool = flag(False, "shard activations by token over the TP group", needs=_TP_1D)
    tp_comm_overlap: bool = flag(False, "overlap TP all-gathers and reduce-scatters with their matmuls", needs=_SP)
    zero_stage: int | None = flag(
        None, "ZeRO: 1 shards optimizer state, 2 also gradients, 3 also weights (0)", at_least=0, at_most=3
    )
    use_distributed_optimizer: bool = flag(False, "at least --zero-stage 1")
    data_parallel_sharding_strategy: str | None = flag(None, "--zero-stage by name", choices=SHARDING_STRATEGIES)
    use_megatron_fsdp: bool = flag(False, "--zero-stage 3, unless another stage is given")
    num_distributed_optimizer_instances: int = flag(
        1, "HSDP: split the DP group into this many replicas, such as nodes, and shard in each", at_least=1, needs=_ZERO
    )
    shard_param_fraction: float = flag(
        1.0, "fraction of the weights that ZeRO-3 reshards after use", at_least=0, at_most=1, needs=_ZERO_3
    )
    keep_gathered_params: bool = flag(False, "in ZeRO-3, all-gather weights once a step, not per use", needs=_ZERO_3)
    param_prefetch_depth: int = flag(
        1, "layers ahead whose weights are all-gathered", at_least=0, needs=[_ZERO, _PREFETCH]
    )
    optimizer_cpu_offload: bool = flag(False, "keep master weights and optimizer state on the CPU, and step there")
    optimizer_offload_fraction: float = flag(1.0, "fraction that is offloaded", at_least=0, at_most=1, needs=_OFFLOAD)
    param_offload_fraction: float = flag(
        0.0, "fraction of ZeRO-3's weight shards that stay on the CPU, with their state", at_least=0, at_most=1
    )
    overlap_grad_reduce: bool = flag(True, "overlap each layer's gradient reduction with backward")
    grad_reduce_in_bf16: bool = flag(False, "accumulate and reduce gradients in bf16", needs=BF16, resume="listed")
    main_grads_dtype: str = flag("fp32", "bf16 is --grad-reduce-in-bf16", choices=DTYPES, needs=BF16, resume="listed")
    overlap_param_gather: bool = flag(
        True, "overlap the all-gather of each layer's updated weights with forward", needs=_ZERO
    )
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None, "steps between comparisons of all replicas of each weight (only before saves)", at_least=1
    )
    distributed_timeout_minutes: float = flag(10.0, "longest wait for another rank", above=0)
    distributed_backend: str | None = flag(None, "only checked: GPUs use nccl, and CPUs gloo", choices=("nccl", "gloo"))

    @property
    def model_parallel_size(self) -> int:
        """TP x CP x PP: the number of ranks that work on one microbatch."""
        return self.tensor_model_parallel_size * self.context_parallel_size * self.pipeline_model_parallel_size

    @property
    def dp_replicate_size(self) -> int:
        """The number of HSDP replicas."""
        return self.num_distributed_optimizer_instances if self.sharding_stage else 1

    @property
    def bf16_grads(self) -> bool:
        """Whether bf16 weights have bf16 gradients, from whichever flag asks for that."""
        return self.grad_reduce_in_bf16 or self.main_grads_dtype == "bf16"

    @property
    def sharding_stage(self) -> int:
        """The ZeRO stage, from whichever flag names it."""
        if self.zero_stage is not None:
            return self.zero_stage
        if self.data_parallel_sharding_strategy is not None:
            return SHARDING_STRATEGIES.index(self.data_parallel_sharding_strategy)
        if self.use_megatron_fsdp:
            return 3
        return 1 if self.use_distributed_optimizer else 0

    @property
    def tp_grid(self) -> tuple[int, int]:
        """The TP group as (rows, columns). Rows shard the batch and columns the heads. 1D TP has one row."""
        size = self.tensor_model_parallel_size
        max_rows = math.isqrt(size) if self.tensor_parallel_mode == "2d" else 1
        rows = max(rows for rows in range(1, max_rows + 1) if size % rows == 0)
        return rows, size // rows

    @property
    def activation_sharding(self) -> Literal["replicated", "sequence", "hidden"]:
        """How TP shards the activations between layers: not at all, by token (SP), or by hidden feature (2D)."""
        if self.tensor_model_parallel_size == 1:
            return "replicated"
        if self.tensor_parallel_mode == "2d":
            return "hidden"
        return "sequence" if self.sequence_parallel else "replicated"

    def problems(self) -> Iterator[str]:
        stage = self.sharding_stage
        strategy = self.data_parallel_sharding_strategy
        if strategy and SHARDING_STRATEGIES[stage] != strategy:
            yield f"--zero-stage {stage} contradicts --data-parallel-sharding-strategy {strategy}; drop one"
        if self.use_distributed_optimizer and self.zero_stage == 0:
            yield "--zero-stage 0 contradicts --use-distributed-optimizer; drop one"
        if self.param_offload_fraction and stage != 3:
            yield "--param-offload-fraction needs --zero-stage 3: in other stages the weights stay on the device"


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(Section):
    """Precision, kernels and activation checkpointing."""

    RESUME = "free"

    bf16: bool = flag(False, "bfloat16 weights and activations; fp32 master weights and gradients", resume="listed")
    fp16: bool = flag(False, "float16 weights and activations, with loss scaling", resume="listed")
    fp64: bool = flag(False, "float64 throughout, to compare layouts", resume="listed")
    tf32: bool | None = flag(  # None if a script has its own --tf32
        False,
        "on a GPU, run fp32 matmuls in TF32, the routers' too",
        needs=NOT_FP64,
        resume="listed",
    )
    fp8_format: str | None = flag(
        None,
        "run the blocks' linear layers in FP8; hybrid has E5M2 output gradients",
        choices=("e4m3", "hybrid"),
        resume="listed",
    )
    fp8_recipe: str = flag("delayed", "delayed runs as tensorwise", choices=("delayed", "tensorwise"), needs=_FP8)
    no_fp8_wgrad: bool = flag(False, "keep wgrad out of FP8", needs=_FP8, resume="listed")
    first_last_layers_bf16: bool = flag(False, "keep the first and last blocks out of FP8", needs=_FP8, resume="listed")
    num_layers_at_start_in_bf16: int = flag(
        1, "how many first blocks", at_least=0, needs=[_FP8, _BF16_ENDS], resume="listed"
    )
    num_layers_at_end_in_bf16: int = flag(
        1, "how many last blocks", at_least=0, needs=[_FP8, _BF16_ENDS], resume="listed"
    )
    emulate_fp8: bool = flag(False, "round to FP8, but multiply in the job's precision, on any GPU", needs=_FP8)
    no_compile: bool = flag(False, "run norms, activations, dropout, RoPE and the loss without torch.compile")
    no_block_replay: bool = flag(False, "run each block's modules and autograd for every microbatch, with no capture")
    use_flash_attn: bool = flag(False, "say so if flash-attn cannot be used; cuDNN may still come first", needs=_FLASH)
    attention_backend: str = flag(
        "auto",
        "auto takes the GPU's fastest; flash rules out cuDNN, and fused flash-attn; unfused and local are matmuls",
        choices=("auto", "flash", "fused", "unfused", "local"),
    )
    no_gradient_accumulation_fusion: bool = flag(False, "do not fuse wgrad with its accumulation")
    no_persist_layer_norm: bool = flag(False, "with --no-compile, do not use apex's fused norms either")
    no_moe_grouped_gemm: bool = flag(False, "run one GEMM per expert, no grouped one", needs=EXPERTS)
    no_fused_adam: bool = flag(False, "do not use apex's or torch's fused Adam", needs=ADAM)
    deterministic_mode: bool = flag(
        False, "on a GPU: bitwise repeatable runs, and layout-independent attention dropout"
    )
    recompute_granularity: str | None = flag(
        None, "activation checkpointing of whole blocks, or only of --recompute-modules", choices=("full", "selective")
    )
    recompute_activations: bool = flag(False, "same as --recompute-granularity selective")
    recompute_modules: tuple[str, ...] = flag(
        ("core_attn",),
        "modules that selective activation checkpointing recomputes; only mlp and moe have an effect",
        choices=("core_attn", "mlp", "moe", *KEPT_MODULES),
        needs=[
            Requirement("selective recomputation", lambda c: c.compute.recomputed_modules),
            Requirement("--num-experts", lambda c: c.model.num_experts or c.compute.recompute_modules != ("moe",)),
        ],
    )
    recompute_method: str = flag(
        "uniform",
        "uniform checkpoints every N blocks together; block checkpoints only the first N of each pipeline stage",
        choices=("uniform", "block"),
        needs=_FULL_RECOMPUTE,
    )
    recompute_num_layers: int = flag(1, "the N of --recompute-method", at_least=1, needs=_FULL_RECOMPUTE)

    @property
    def precision(self) -> str:
        """The name of the torch dtype of weights and activations."""
        if self.fp64:
            return "float64"
        if self.bf16:
            return "bfloat16"
        return "float16" if self.fp16 else "float32"

    @property
    def asks_for_flash_attn(self) -> bool:
        """As in Megatron Core, an explicit --attention-backend wins over --use-flash-attn."""
        return self.attention_backend == "flash" or (self.use_flash_attn and self.attention_backend == "auto")

    @property
    def recomputed_modules(self) -> tuple[str, ...]:
        selective = self.recompute_activations or self.recompute_granularity == "selective"
        return self.recompute_modules if selective else ()

    def fp8_layers(self, num_layers: int) -> range:
        """Return the numbers of the layers that --fp8-format applies to."""
        if not self.first_last_layers_bf16:
            return range(num_layers)
        return range(self.num_layers_at_start_in_bf16, num_layers - self.num_layers_at_end_in_bf16)

    def problems(self) -> Iterator[str]:
        if [self.bf16, self.fp16, self.fp64].count(True) > 1:
            yield "give at most one of --bf16, --fp16 and --fp64"
        if self.fp8_format and self.fp64:
            yield "--fp8-format and --fp64 exclude each other; drop one"
        if self.recompute_activations and self.recompute_granularity == "full":
            yield "--recompute-activations means selective recomputation; drop it or --recompute-granularity full"

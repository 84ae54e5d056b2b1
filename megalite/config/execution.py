"""Flags that decide how the work is spread and computed. They change results by rounding only."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from megalite.config.flags import OnResume, flag

SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # Megatron's names for stages 0 to 3

# The flags that turn every optional kernel off, and leave torch's plain operations.
PLAIN_KERNELS = {
    "no_compile": True,
    "attention_backend": "unfused",
    "use_flash_attn": False,
    "no_gradient_accumulation_fusion": True,
    "no_persist_layer_norm": True,
    "no_moe_grouped_gemm": True,
    "no_fused_adam": True,
}


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Parallelism, sharding and offload."""

    RESUME: ClassVar[OnResume] = "free"  # every layout is the same run

    tensor_model_parallel_size: int = flag(1, "ranks that share each layer", at_least=1)
    tensor_parallel_mode: str = flag("1d", "2d puts them on a grid, as square as can be", choices=("1d", "2d"))
    pipeline_model_parallel_size: int = flag(1, "ranks that share out the layers", at_least=1)
    context_parallel_size: int = flag(1, "ranks that share each sequence", at_least=1)
    expert_model_parallel_size: int = flag(1, "ranks that share out a layer's experts", at_least=1)
    expert_tensor_parallel_size: int | None = flag(None, "ranks that share each expert (the tensor size)", at_least=1)
    sequence_parallel: bool = flag(False, "cut the residual stream over the tensor ranks too")
    tp_comm_overlap: bool = flag(False, "with it, run gathers and reduce-scatters in pieces beside their matmuls")
    zero_stage: int | None = flag(
        None, "shard nothing (0, the default), optimizer state (1), gradients (2), weights (3)", at_least=0, at_most=3
    )
    use_distributed_optimizer: bool = flag(False, "at least --zero-stage 1")
    data_parallel_sharding_strategy: str | None = flag(None, "--zero-stage by name", choices=SHARDING_STRATEGIES)
    use_megatron_fsdp: bool = flag(False, "--zero-stage 3, unless another stage is named")
    num_distributed_optimizer_instances: int = flag(
        1, "shard within this many runs of data ranks, such as nodes, and replicate across them", at_least=1
    )
    shard_param_fraction: float = flag(1.0, "share of the weights that stage 3 releases", at_least=0, at_most=1)
    keep_gathered_params: bool = flag(False, "in stage 3, gather weights once a step and not for each use")
    param_prefetch_depth: int = flag(1, "layers ahead for which weights are gathered", at_least=0)
    optimizer_cpu_offload: bool = flag(False, "keep master weights and moments on the host, and update them there")
    optimizer_offload_fraction: float = flag(1.0, "share of them that is offloaded", at_least=0, at_most=1)
    param_offload_fraction: float = flag(
        0.0, "share of stage 3's shards that stay on the host, with their optimizer state", at_least=0, at_most=1
    )
    overlap_grad_reduce: bool = flag(False, "reduce each layer's gradients while backward goes on")
    grad_reduce_in_bf16: bool = flag(False, "with --bf16, keep and sum gradients in bf16, not in fp32", resume="listed")
    overlap_param_gather: bool = flag(False, "gather each layer's new weights while the layer before it runs")
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None, "steps between comparisons of all copies of each weight (only before saves)", at_least=1
    )
    distributed_timeout_minutes: float = flag(10.0, "longest wait for another rank", above=0)
    distributed_backend: str | None = flag(
        None,
        "warn if the device gives the other: GPUs use nccl, and CPUs gloo",
        choices=("nccl", "gloo"),
        replaceable=True,
    )

    @property
    def model_ranks(self) -> int:
        """Those that work on one microbatch."""
        return self.tensor_model_parallel_size * self.context_parallel_size * self.pipeline_model_parallel_size

    @property
    def instances(self) -> int:
        return self.num_distributed_optimizer_instances if self.sharding_stage else 1

    @property
    def sharding_stage(self) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        if self.data_parallel_sharding_strategy is not None:
            return SHARDING_STRATEGIES.index(self.data_parallel_sharding_strategy)
        return 3 if self.use_megatron_fsdp else int(self.use_distributed_optimizer)

    @property
    def grid(self) -> tuple[int, int]:
        """The tensor ranks as rows, which cut samples, and columns, which cut heads."""
        size = self.tensor_model_parallel_size
        most_rows = math.isqrt(size) if self.tensor_parallel_mode == "2d" else 1
        rows = max(rows for rows in range(1, most_rows + 1) if size % rows == 0)
        return rows, size // rows

    @property
    def stream_cut(self) -> Literal["nothing", "tokens", "features"]:
        """What the grid's columns cut of the residual stream."""
        if self.tensor_model_parallel_size == 1:
            return "nothing"
        return "features" if self.tensor_parallel_mode == "2d" else "tokens" if self.sequence_parallel else "nothing"

    def problems(self) -> Iterator[str]:
        stage, strategy = self.sharding_stage, self.data_parallel_sharding_strategy
        if strategy and SHARDING_STRATEGIES[stage] != strategy:
            yield f"--zero-stage {stage} contradicts --data-parallel-sharding-strategy {strategy}; drop one"
        if self.use_distributed_optimizer and self.zero_stage == 0:
            yield "--zero-stage 0 contradicts --use-distributed-optimizer; drop one"
        if self.overlap_param_gather and not stage:
            yield "--overlap-param-gather needs --use-distributed-optimizer: without it no weights are gathered"
        if self.param_offload_fraction and stage != 3:
            yield "--param-offload-fraction needs --zero-stage 3: in other stages the weights stay on the device"


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    """Precision, kernels and recomputation."""

    bf16: bool = flag(False, "bfloat16 weights and activations; fp32 master weights and gradients")
    fp16: bool = flag(False, "float16 weights and activations, with loss scaling")
    fp64: bool = flag(False, "float64 throughout, to compare layouts")
    tf32: bool | None = flag(  # None where a script has a --tf32 of its own, which then decides
        False, "on a GPU, round the inputs of fp32 matmuls to TF32, the routers' too", replaceable=True
    )
    no_compile: bool = flag(
        False, "run norms, activations, dropout, rotary and loss without torch.compile", resume="free"
    )
    use_flash_attn: bool = flag(False, "expect the flash-attn package, and say so if it cannot be used", resume="free")
    attention_backend: str = flag(
        "auto",
        "auto prefers flash-attn; flash also rules out cuDNN; fused is torch's SDPA; unfused and local are matmuls",
        choices=("auto", "flash", "fused", "unfused", "local"),
        resume="free",
    )
    no_gradient_accumulation_fusion: bool = flag(
        False,
        "compute a weight's gradient and then add it, with no kernel that does both",
        replaceable=True,
        resume="free",
    )
    no_persist_layer_norm: bool = flag(False, "do not use apex's norms", replaceable=True, resume="free")
    no_moe_grouped_gemm: bool = flag(
        False, "run a matmul for each expert, and no grouped one", replaceable=True, resume="free"
    )
    no_fused_adam: bool = flag(
        False, "run Adam as plain operations, not as apex's or torch's kernel", replaceable=True, resume="free"
    )
    deterministic_mode: bool = flag(
        False, "on a GPU: repeatable bits, and attention dropout that is layout-free", resume="free"
    )
    recompute_granularity: str | None = flag(
        None,
        "rerun whole blocks in backward, or only --recompute-modules",
        choices=("full", "selective"),
        resume="free",
    )
    recompute_activations: bool = flag(False, "same as --recompute-granularity selective", resume="free")
    recompute_modules: tuple[str, ...] = flag(
        ("core_attn",), "what selective recomputation reruns", choices=("core_attn", "mlp", "moe"), resume="free"
    )
    recompute_method: str = flag(
        "uniform",
        "with full recomputation: all blocks in runs of N, or the first N blocks of each stage",
        choices=("uniform", "block"),
        resume="free",
    )
    recompute_num_layers: int = flag(1, "the N of --recompute-method", at_least=1, resume="free")

    @property
    def precision(self) -> str:
        """The name of the torch dtype of weights and activations."""
        return "float64" if self.fp64 else "bfloat16" if self.bf16 else "float16" if self.fp16 else "float32"

    @property
    def asks_for_flash_attn(self) -> bool:
        """As in Megatron Core, a backend that is named wins over --use-flash-attn."""
        return self.attention_backend == "flash" or (self.use_flash_attn and self.attention_backend == "auto")

    @property
    def recomputed_modules(self) -> tuple[str, ...]:
        selective = self.recompute_activations or self.recompute_granularity == "selective"
        return self.recompute_modules if selective else ()

    def problems(self) -> Iterator[str]:
        if self.bf16 + self.fp16 + self.fp64 > 1:
            yield "give at most one of --bf16, --fp16 and --fp64"
        if self.recompute_activations and self.recompute_granularity == "full":
            yield "--recompute-activations means selective recomputation; drop it or --recompute-granularity full"

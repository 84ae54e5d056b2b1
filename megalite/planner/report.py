"""Predictions as text."""

from collections.abc import Iterator, Sequence

from megalite.config.flags import flag_name
from megalite.config.job import Config
from megalite.config.model import flops_per_token
from megalite.core.layout import layout_of
from megalite.core.units import Unit
from megalite.planner.choices import Choice
from megalite.planner.cluster import GIB, Cluster
from megalite.planner.memory import Memory
from megalite.planner.predictor import Prediction, Predictor


def flag_words(choice: Choice) -> list[str]:
    words = []
    for name, value in choice.items():
        if value is not False:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            words += [flag_name(name), *map(str, values)]
    return words


def describe_memory(config: Config, vocab_size: int, own_units: Sequence[Unit] | None) -> Iterator[str]:
    """For the dry run."""
    cluster = Cluster.of(config.run.gpu_type)
    prediction = Predictor(cluster, vocab_size, own_units)(config)
    yield f"memory: {'at least ' * (own_units is not None)}{_memory(prediction)}"
    if own_units is not None:
        yield "  activations are not counted, since those of a model or objective of your own depend on its data"
    if prediction.memory.total > cluster.usable_memory:
        yield (
            f"warning: this will not fit --gpu-type {cluster.name}, which has {cluster.usable_memory / GIB:.0f} GiB "
            f"for tensors; {'shard more' if own_units else '`megalite plan` finds layouts that do'}"
        )
    elif prediction.fullness > 1:
        yield f"warning: offload needs more than the {cluster.host_memory / GIB:.0f} GiB a GPU that such hosts have"


def describe_plans(predictions: Sequence[Prediction], vocab_size: int) -> Iterator[str]:
    cluster, ranks = predictions[0].cluster, predictions[0].config.world_size
    yield (
        f"Simulated on {ranks:,} x {cluster.name}, {cluster.node} in a node, "
        f"each with {cluster.usable_memory / GIB:.3g} GiB for tensors"
    )
    for place, prediction in enumerate(predictions, 1):
        config, time = prediction.config, prediction.time
        tokens = config.global_batch_size * config.data.seq_length
        flops = tokens * flops_per_token(config.model, vocab_size, config.data.seq_length) / ranks / time.seconds
        yield f"\n{place}. {time.seconds:.4g} s a step, {flops / 1e12:.3g} TFLOP/s a GPU, bubble {time.bubble:.1%}"
        yield f"   {describe_layout(config)}"
        yield f"   memory: {_memory(prediction)}"
        if sent := ", ".join(f"{axis} {size / GIB:,.2f}" for axis, size in time.traffic.items()):
            yield f"   GiB sent by a rank in a step: {sent}"


def describe_layout(config: Config) -> str:
    parallel, compute, shape = config.parallel, config.compute, config.pipeline_shape
    parts = [str(layout_of(config)), *[str(shape)] * (shape.ranks > 1), f"ZeRO {parallel.sharding_stage}"]
    parts.append(f"{config.microbatches} microbatch{'es' * (config.microbatches > 1)} of {config.run.micro_batch_size}")
    if compute.recompute_granularity == "full":
        some = compute.recompute_method == "block"
        parts.append(
            f"recomputes {compute.recompute_num_layers} of a stage's layers" if some else "recomputes all layers"
        )
    elif compute.recomputed_modules:
        parts.append(f"recomputes {', '.join(compute.recomputed_modules)}")
    if parallel.optimizer_cpu_offload:
        parts.append(f"offloads {parallel.optimizer_offload_fraction:.0%} of the optimizer")
    if parallel.param_offload_fraction:
        parts.append(f"offloads {parallel.param_offload_fraction:.0%} of the weights")
    return "; ".join(parts)


def _memory(prediction: Prediction) -> str:
    memory = prediction.memory
    kinds = [f"{kind} {size / GIB:,.2f}" for kind, size in zip(Memory._fields[:-1], memory, strict=False) if size]
    where = f" on pipeline rank {prediction.fullest_rank}" * (prediction.config.pipeline_shape.ranks > 1)
    host = f"; {memory.host / GIB:,.2f} GiB on the host" * (memory.host > 0)
    return f"{memory.total / GIB:,.2f} GiB{where} = {' + '.join(kinds)}{host}"

"""Compare megalite's GPU step with compiled peers', with or without a GPU: python -m benchmarks.gpu

The null GPU gives host time, launches, syncs, bytes, memory and overlap. Real GPUs add tokens/s and MFU.
"""

import argparse
import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks import null_steps
from benchmarks.gpu_cases import Case, all_cases
from benchmarks.null_steps import NullMeasurements
from benchmarks.turns import take_turns
from benchmarks.workloads import flags_for_layers
from megalite.cluster.device import device_name, has_gpus, peak_flops
from megalite.config.model import flops_per_token
from megalite.errors import UserError, reported_errors
from megalite.planner.hardware import GIB, Cluster, ClusterConfig
from megalite.planner.predictor import Predictor

Result = dict[str, Any]

_PLANNER_GPUS = {80: "a100-80gb", 90: "h100"}
_SHAPE_OPTIONS = ("hidden", "heads", "vocabulary", "sequence", "micro_batch")
_WARMUP_STEPS = 3  # on real GPUs
# key -> its heading, its unit and its format
_COLUMNS = {
    "host_seconds": ("host ms", 1e-3, ",.1f"),
    "launches": ("launches", 1, ",.0f"),
    "syncs": ("syncs", 1, ",.0f"),
    "moved_bytes": ("GiB moved", GIB, ",.2f"),
    "compute_bytes": ("in matmuls", GIB, ",.2f"),
    "peak_bytes": ("peak GiB", GIB, ",.2f"),
    "collectives": ("collectives", 1, ",.0f"),
    "exposed_collectives": ("exposed", 1, ",.0f"),
    "exposed_bytes": ("exposed GiB", GIB, ",.2f"),
    "tokens_per_second": ("tokens/s", 1, ",.0f"),
    "mfu": ("MFU", 1, ".1%"),
}


def with_options(case: Case, args: argparse.Namespace) -> Case:
    """Return the case as the command line changes it. Flags that megalite refuses raise `UserError` here."""
    workload = case.workload
    ours = case.sides["megalite"]
    shape = dataclasses.replace(workload.shape, **{key: vars(args)[key] for key in _SHAPE_OPTIONS if vars(args)[key]})
    if shape.llama:
        ffn_size, kv_heads = shape.llama
        shape = dataclasses.replace(shape, llama=(args.ffn or ffn_size, args.kv_heads or kv_heads))
    flags = ours.flags
    if args.layers:
        config = workload.config(ours.flags)
        shape = dataclasses.replace(shape, layers=args.layers * len(config.pipeline_shape.stage_ranks))
        if config.pipeline.num_layers_per_virtual_pipeline_stage:
            flags += f" --num-layers-per-virtual-pipeline-stage {args.layers}"
        last_layers = [layer % config.model.num_layers for layer in range(-shape.layers, 0)]  # dense ones come first
        flags += f" {flags_for_layers(config.model, last_layers)}"
    microbatches = args.microbatches or workload.microbatches
    workload = dataclasses.replace(workload, shape=shape, microbatches=microbatches, dropout=args.dropout)

    sides = {"megalite": ours._replace(flags=f"{flags} {args.flags}")}
    sides |= {name: side for name, side in case.sides.items() if name != "megalite" and name in args.peers}
    for side in sides.values():
        workload.config(side.flags)
    return case._replace(workload=workload, sides=sides)


def measure_case(case: Case, rounds: int, sm: int) -> Result:
    workload = case.workload
    ours = case.sides["megalite"]
    config = workload.config(ours.flags)
    measured = null_steps.measure(case.sides, workload, rounds, sm)
    gpu_alone = Cluster.of(_PLANNER_GPUS[sm], ClusterConfig(cpu_speed=math.inf))
    result: Result = {
        "shape": dataclasses.asdict(workload.shape),
        "gpus": workload.ranks,
        "microbatches": config.microbatches,
        "flags": " ".join(ours.flags.split()),
        "planned_seconds": Predictor(gpu_alone, workload.shape.vocabulary)(config).time.seconds,
        "sides": {name: _figures(each, measured["megalite"]) for name, each in measured.items()},
    }
    if config.model.num_experts and config.parallel.pipeline_model_parallel_size == 1:
        result["block_launches"] = null_steps.block_launches(ours, workload, sm)
    return result


def _figures(side: NullMeasurements, ours: NullMeasurements) -> Result:
    counts = side.counts
    ratios = [first / second for first, second in zip(ours.host_seconds, side.host_seconds, strict=True)]
    return {
        "host_seconds": statistics.median(side.host_seconds),
        "host_ratio": [statistics.median(ratios), min(ratios), max(ratios)],  # megalite's over this side's, by round
        "launches": counts.launches.total(),
        "syncs": counts.syncs,
        "moved_bytes": counts.moved_bytes.total(),
        "compute_bytes": counts.compute_bytes,
        "peak_bytes": side.peak_bytes,
        "collectives": counts.collectives,
        "exposed_collectives": len(counts.exposed),
        "exposed_bytes": sum(size for _, size in counts.exposed),
        "kernels": {name: [launches, counts.moved_bytes[name]] for name, launches in counts.launches.items()},
        "exposed": [[kind, size, counts.exposed.count((kind, size))] for kind, size in sorted({*counts.exposed})],
    }


def real_speed(case: Case, name: str, rounds: int) -> Result:
    """Train one side on the machine's GPUs. The sides do not take turns here, because a GPU holds only one."""
    side = case.sides[name]
    workload = dataclasses.replace(case.workload, steps=_WARMUP_STEPS + rounds)
    shape = workload.shape
    [measured] = take_turns({name: side}, workload, _WARMUP_STEPS, cores=workload.ranks).values()
    if not min(measured.losses[1:]) < measured.losses[0]:
        raise UserError(f"{name} does not learn: {measured.losses}")
    config = workload.config(side.flags)
    tokens = config.microbatches * config.data_parallel_size * config.run.micro_batch_size * config.data.seq_length
    speed = tokens / statistics.median(measured.seconds) / workload.ranks
    figures = {"tokens_per_second": speed}  # of one GPU
    peak = peak_flops(torch.device("cuda", 0), torch.bfloat16)
    if peak:
        figures["mfu"] = speed * flops_per_token(config.model, shape.vocabulary, config.data.seq_length) / peak
    return figures


def print_result(name: str, case: Case, result: Result, args: argparse.Namespace) -> None:
    shape = case.workload.shape
    batch = f"{result['microbatches']} microbatches of {shape.micro_batch} x {shape.sequence:,} tokens"
    print(f"\n{name}: {shape.layers} x {shape.hidden:,}, {batch}, rank 0 of {result['gpus']}")
    sides = result["sides"]
    ours = sides["megalite"]
    keys = [key for key in _COLUMNS if any(figures.get(key) is not None for figures in sides.values())]
    _print_row("", [_COLUMNS[key][0] for key in keys])
    for side, figures in sides.items():
        _print_row(side, [_formatted(key, figures.get(key)) for key in keys])
    for side, figures in list(sides.items())[1:]:
        ratios = {key: ours[key] / figures[key] for key in keys if key in ours and figures.get(key)}
        ratios["host_seconds"], low, high = figures["host_ratio"]
        cells = [f"{ratios[key]:.2f}x" if key in ratios else "" for key in keys]
        _print_row(f"over {side}", [*cells, f"  host: {low:.2f}-{high:.2f}"])

    if case.why_no_peer:
        print(f"no peer: {case.why_no_peer}")
    planned = result["planned_seconds"]
    estimate = f"{1000 * planned:,.1f} ms for {_PLANNER_GPUS[args.sm]}"
    print(f"megalite's host time is {ours['host_seconds'] / planned:.2f}x the planner's {estimate}")
    if "block_launches" in result:
        print(f"one block makes {result['block_launches']} launches for a microbatch, forward and backward")
    if args.kernels:
        for side, figures in sides.items():
            _print_kernels(side, figures)
    print(end="", flush=True)


def _formatted(key: str, value: float | None) -> str:
    _, unit, form = _COLUMNS[key]
    return "" if value is None else format(value / unit, form)


def _print_row(title: str, cells: list[str]) -> None:
    print(f"{title:<22}" + "".join(f"{cell:>12}" for cell in cells))


def _print_kernels(side: str, figures: Result) -> None:
    print(f"\n{'launches':>10}{'MiB moved':>12}  of {side}")
    for kernel, (launches, moved) in sorted(figures["kernels"].items(), key=lambda item: item[1][::-1], reverse=True):
        print(f"{launches:>10,}{moved / 2**20:>12,.1f}  {kernel[:110]}")
    for kind, size, count in figures["exposed"]:
        print(f"{count:>10,}{'':>12}  exposed {kind} of {size:,} bytes")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def parse_args(argv: list[str] | None, cases: dict[str, Case]) -> argparse.Namespace:
    peers = sorted({name for case in cases.values() for name in case.sides} - {"megalite"})
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases, default=list(cases), metavar="CASE", help=f"of {', '.join(cases)} (all)")
    add("--peers", nargs="*", choices=peers, default=peers, help="those to run, where a case has them (all)")
    add("--flags", default="", help="more flags for megalite alone, as in --flags='--tp-comm-overlap'")
    add("--layers", type=_positive, help="blocks of the model, or of each pipeline stage")
    for name in (*_SHAPE_OPTIONS, "microbatches"):
        add(f"--{name.replace('_', '-')}", type=_positive, help="for all sides (the case's)")
    add("--ffn", type=_positive, help="the MLP's width, in the Llama cases")
    add("--kv-heads", type=_positive, help="in the Llama cases")
    add("--dropout", type=float, default=0.0, help="for all sides; the recipes keep their own (0)")
    add("--sm", type=int, choices=_PLANNER_GPUS, default=90, help="the null GPU is an A100 or an H100 (90)")
    add("--rounds", type=_positive, default=9, help="timed steps of each side (9)")
    add("--kernels", action="store_true", help="list each side's kernels and exposed collectives")
    add("--json", type=Path, help="write the results here, after each case")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> dict[str, Result]:
    known = all_cases()
    args = parse_args(argv, known)
    if not torch.backends.cuda.is_built():
        raise UserError("this needs torch's CUDA build, though no GPU: run `make benchmark-gpu`")
    if args.json and not args.json.parent.is_dir():
        raise UserError(f"--json {args.json}: there is no folder {args.json.parent}")
    cases = {}
    for name in args.cases:
        try:
            cases[name] = with_options(known[name], args)
        except UserError as error:
            raise UserError(f"in {name}: {error}") from None

    gpus = torch.cuda.device_count() if has_gpus() else 0
    real = f"{gpus} x {device_name(torch.device('cuda', 0))}" if gpus else None
    print(f"torch {torch.__version__} on the null GPU (sm{args.sm}), which runs no kernel; figures are for one step")
    print(f"tokens/s and MFU are those of one GPU, on {real}" if real else "no real GPU, so no tokens/s and no MFU")
    results: dict[str, Result] = {}
    failures = []
    for name, case in cases.items():
        try:
            results[name] = measure_case(case, args.rounds, args.sm)
        except UserError as error:  # the next case may still work
            failures.append(f"{name}: {error}")
            continue
        if case.workload.ranks <= gpus:
            for side, figures in results[name]["sides"].items():
                try:
                    figures.update(real_speed(case, side, args.rounds))
                except UserError as error:  # as when a side does not fit
                    failures.append(f"{name} on {real}: {error}")
        print_result(name, case, results[name], args)
        if 0 < gpus < case.workload.ranks:
            print(f"tokens/s and MFU need {case.workload.ranks} GPUs")
        if args.json:
            report = {"torch": torch.__version__, "sm": args.sm, "real_gpus": real, "results": results}
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    if failures:
        raise UserError("\n".join(["these failed:", *failures]))
    return results


if __name__ == "__main__":
    with reported_errors():
        main()

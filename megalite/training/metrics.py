"""Megatron's log lines. As there, the last rank prints them."""

import statistics
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

import torch

from megalite.cluster.device import peak_flops
from megalite.config.model import flops_per_token
from megalite.core.units import LoggedLoss, StatsModule
from megalite.errors import some_of
from megalite.streams import print_line
from megalite.training.dashboards import Dashboards
from megalite.training.diagnostics import layer_names
from megalite.training.evaluation import Evaluation, framed, perplexity
from megalite.training.startup import Session
from megalite.training.trainer import StepResult


class Metrics:
    """All ranks call it alike, because some values need a collective."""

    def __init__(self, session: Session) -> None:
        trainer = self._trainer = session.trainer
        config = self._config = trainer.config
        self._flags = config.logging
        self._first_iteration = trainer.progress.iteration + 1
        self._last_iteration = config.last_iteration(
            trainer.progress.iteration, trainer.progress.consumed_train_samples
        )
        self._peak_flops = peak_flops(trainer.mpu.device, session.kernels.dtype)
        self._flops_per_token = None
        if not session.modifications:
            self._flops_per_token = flops_per_token(config.model, session.job.vocab_size, config.data.seq_length)
        elif config.logging.log_throughput:
            session.report("--log-throughput has no effect: only the stock GPT's FLOPs are known")
        self._prints = trainer.mpu.rank == trainer.mpu.world.size - 1
        self._dashboards = (
            Dashboards(self._config, print_line, resumed=self._first_iteration > 1) if self._prints else None
        )
        self._corpus_of = session.data.corpus_of
        self._layer_of = {
            module: name for unit, name in layer_names(trainer.units).items() for module in unit.modules()
        }
        self._results: list[StepResult] = []  # since the last multiple of the log interval
        self._seconds: list[float] = []  # since the last line

    def step_done(self, result: StepResult, seconds: float) -> dict[str, float]:
        """Return the step's values under their tags, whether or not they are recorded."""
        flags = self._flags
        iteration = self._trainer.progress.iteration
        self._results.append(result)
        self._seconds.append(seconds)
        if result.non_finite and self._prints:
            print_line(f"step {iteration} is not finite and was skipped: {result.non_finite}")
        if result.spike and result.diagnostics and self._prints:
            outliers = result.diagnostics.describe_outliers(self._corpus_of)
            print_line(f"step {iteration} is a spike and was skipped: {'; '.join([result.spike, *outliers])}")
        logs = iteration % flags.log_interval == 0 or iteration == self._first_iteration
        records = flags.has_dashboard and iteration % flags.tensorboard_log_interval == 0
        weight_norm = self._trainer.weight_norm() if flags.log_params_norm and (logs or records) else None
        values = self._step_values(result, weight_norm)
        if records:
            self._record(values)
        if records and flags.moe_per_layer_logging and result.finite:
            self._record(self._router_values(result), by_step_only=True)
        if result.diagnostics:
            layer_values = result.diagnostics.values(self._corpus_of) | self._layer_metrics(result)
            self._record(layer_values, by_step_only=True)
            values |= layer_values
        if logs:
            seconds = statistics.fmean(self._seconds)
            samples = statistics.fmean(step.samples for step in self._results[-len(self._seconds) :])
            speed = self._speed(samples / seconds)
            self._seconds.clear()
            self._record(speed | ({"iteration-time": seconds} if flags.log_timers_to_tensorboard else {}))
            if self._prints:
                print_line(self._line(result, seconds, speed, weight_norm))
        if iteration % flags.log_interval == 0:
            self._results.clear()
        if iteration == self._first_iteration:
            self._report_memory()
            self._report_unused_parameters()
        return values

    def evaluation_done(self, results: Iterable[Evaluation], split: str | None = None) -> dict[str, float]:
        """Return the recorded values. `split` names the data of an evaluation after the last step."""
        place = f"iteration {self._trainer.progress.iteration}" + (f" on {split} set" if split else "")
        values = {}
        for result in results:
            tag = result.tag(split or "validation")
            if not result.sums.tokens:
                if self._prints:
                    print_line(f"warning: no token of the {tag} data has a loss at {place}")
                continue
            for name, loss in result.sums.means.items():
                values[f"{name} {tag}"] = loss
                if self._flags.log_validation_ppl_to_tensorboard:
                    values[f"{name} {tag} ppl"] = perplexity(loss)
            if self._prints:
                print_line(result.line(place) if result.corpus else framed(result.line(place)))
        self._record(values)
        return values

    def callback_logged(self, values: Mapping[str, float], *, prints: bool) -> None:
        self._record(values)
        if prints and self._prints:
            fields = "".join(f"{name}: {value:.6E} | " for name, value in values.items())
            print_line(f" callbacks at step {self._trainer.progress.iteration} | {fields}")

    def close(self, *, failed: bool) -> None:
        if self._dashboards:
            self._dashboards.close(failed=failed)

    def _line(self, result: StepResult, seconds: float, speed: Mapping[str, float], weight_norm: float | None) -> str:
        trainer = self._trainer
        progress = trainer.progress
        good = [step for step in self._results if step.finite]
        good = [step for step in good if step.has_tokens] or good
        rates = trainer.rates
        remaining = timedelta(seconds=round(seconds * (self._last_iteration - progress.iteration)))
        fields = [
            f"iteration {progress.iteration:8d}/{self._last_iteration:8d}",
            f"consumed samples: {progress.consumed_train_samples:12d}",
            f"elapsed time per iteration (ms): {seconds * 1000:.1f}",
        ]
        if "throughput" in speed:
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {speed['throughput']:.1f}")
        fields.append(f"learning rate: {rates.lr:.6E}")
        if trainer.scheduler.decoupled_lr is not None:
            fields.append(f"decoupled learning rate: {rates.decoupled_lr:.6E}")
        fields.append(f"global batch size: {result.samples:5d}")
        if good:
            fields += [f"{name}: {statistics.fmean(step.logged[name] for step in good):.6E}" for name in result.logged]
        fields.append(f"loss scale: {trainer.loss_scale:.1f}")
        if result.finite:
            fields.append(f"grad norm: {result.grad_norm:.3f}")
        if result.grad_zeros is not None:
            fields.append(f"num zeros: {result.grad_zeros}")
        if weight_norm is not None:
            fields.append(f"params norm: {weight_norm:.3f}")
        fields.append(f"number of skipped iterations: {sum(step.skipped for step in self._results):3d}")
        fields.append(f"number of nan iterations: {sum(not step.losses_finite for step in self._results):3d}")
        fields.append(f"tokens per second: {speed['tokens-per-second']:.0f}")
        if "mfu" in speed:
            fields.append(f"MFU: {speed['mfu']:.1%}")
        fields.append(f"time remaining: {remaining}")
        return f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}] {' | '.join(fields)} |"

    def _speed(self, samples_per_second: float) -> dict[str, float]:
        tokens = samples_per_second * self._config.data.seq_length
        speed = {"tokens-per-second": tokens}
        if self._flops_per_token is None:
            return speed
        flops = tokens * self._flops_per_token / self._config.world_size
        if self._flags.log_throughput:
            speed["throughput"] = flops / 1e12
        if self._peak_flops:
            speed["mfu"] = flops / self._peak_flops
        return speed

    def _step_values(self, result: StepResult, weight_norm: float | None) -> dict[str, float]:
        trainer = self._trainer
        flags = self._flags
        values = {
            **(result.logged | {"grad-norm": result.grad_norm} if result.finite and result.has_tokens else {}),
            "learning-rate": trainer.rates.lr,
            "batch-size": result.samples,
            "loss-scale": None if flags.no_log_loss_scale_to_tensorboard else trainer.loss_scale,
            "world-size": self._config.world_size if flags.log_world_size_to_tensorboard else None,
            "num-zeros": result.grad_zeros,
            "params-norm": weight_norm,
        }
        if flags.log_memory_to_tensorboard and trainer.mpu.device.type == "cuda":
            values |= {f"mem-{name.replace(' ', '-')}-bytes": size for name, size in _gpu_memory().items()}
        return {tag: value for tag, value in values.items() if value is not None}

    def _layer_metrics(self, result: StepResult) -> dict[str, float]:
        """Return what the layers' modules give, such as an MoE's load. The objective's are in the log already."""
        values: dict[str, float] = {}
        for module, metrics in result.metrics_by_module.items():
            if not isinstance(module, LoggedLoss):
                layer = self._layer_of[module]
                values |= {f"layer-{name.replace(' ', '-')}/{layer}": value for name, value in metrics.items()}
        return values

    def _router_values(self, result: StepResult) -> dict[str, float]:
        """Return the same under Megatron's tags, which number the layers from 0 and MTP's after the others."""
        layers = [unit for unit in self._trainer.units if unit.is_layer or unit.is_mtp_layer]
        values: dict[str, float] = {}
        for number, layer in enumerate(layers):
            for module in layer.modules():
                metrics = result.metrics_by_module.get(module, {}) if isinstance(module, StatsModule) else {}
                values |= {f"moe/{name}_layer_{number}": value for name, value in metrics.items()}
        return values

    def _record(self, values: Mapping[str, float], *, by_step_only: bool = False) -> None:
        if self._dashboards and values:
            self._dashboards.record(values, self._trainer.progress, by_step_only=by_step_only)

    def _report_unused_parameters(self) -> None:
        unused = self._trainer.unused_parameters()
        if unused and self._trainer.mpu.intra_stage.index == 0:
            print_line(f"warning: the first forward pass did not use {some_of(unused)}; is an attribute misspelt?")

    def _report_memory(self) -> None:
        mpu = self._trainer.mpu
        if mpu.device.type == "cuda" and mpu.dp.index == 0:
            sizes = " | ".join(f"{name}: {size / 2**20:.2f}" for name, size in _gpu_memory().items())
            print_line(f"[Rank {mpu.rank}] (after {self._trainer.progress.iteration} iterations) memory (MB) | {sizes}")


def _gpu_memory() -> dict[str, int]:
    return {
        "allocated": torch.cuda.memory_allocated(),
        "max allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "max reserved": torch.cuda.max_memory_reserved(),
    }

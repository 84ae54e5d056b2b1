"""TensorBoard and Weights & Biases, with Megatron's tags. Neither can stop a run."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalite.config.job import Config
from megalite.core.train_state import TrainState

# Megatron records these against steps only, and all others against samples too.
_BY_STEP_ONLY = ("iteration-time", "throughput", "tokens-per-second", "mfu", "mem-")
_SECONDS_TO_FINISH = 60  # W&B retries an unreachable server for much longer, while the GPUs stay allocated


class Dashboards:
    def __init__(self, config: Config, report: Callable[[str], None], *, resumed: bool = False) -> None:
        self._report = report
        self._clients: dict[str, Any] = {}
        flags = config.logging
        if flags.tensorboard_dir:
            with self._disabled_on_error("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(flags.tensorboard_dir, max_queue=flags.tensorboard_queue_size)
                self._clients["tensorboard"] = writer
        if flags.wandb_project:
            with self._disabled_on_error("wandb"):
                import wandb

                directory = Path(flags.wandb_save_dir or Path(config.checkpoint.save or ".", "wandb"))
                directory.mkdir(parents=True, exist_ok=True)
                self._clients["wandb"] = wandb.init(
                    project=flags.wandb_project,
                    name=flags.wandb_exp_name,
                    entity=flags.wandb_entity,
                    dir=directory,
                    id=_run_id(config.checkpoint.save, resumed),
                    resume="allow" if resumed else None,
                    config=config.json_flags(),
                )

    def record(self, values: Mapping[str, float], progress: TrainState, *, by_step_only: bool = False) -> None:
        """TensorBoard has one x axis, so a value is written again for each other. W&B lets a chart choose its own."""
        iteration = progress.iteration
        axes = {"samples": progress.consumed_train_samples, "tokens": progress.consumed_train_tokens}
        if writer := self._clients.get("tensorboard"):
            with self._disabled_on_error("tensorboard"):
                for tag, value in values.items():
                    writer.add_scalar(tag, value, iteration)
                    if not (by_step_only or tag.startswith(_BY_STEP_ONLY)):
                        for axis, position in axes.items():
                            writer.add_scalar(f"{tag} vs {axis}", value, position)
        if run := self._clients.get("wandb"):
            with self._disabled_on_error("wandb"):
                run.log({**values, **{f"{axis} vs steps": count for axis, count in axes.items()}}, step=iteration)

    def close(self, *, failed: bool) -> None:
        if writer := self._clients.get("tensorboard"):
            with self._disabled_on_error("tensorboard"):
                writer.close()
        if run := self._clients.get("wandb"):
            finishing = threading.Thread(target=self._finish, args=(run, failed), daemon=True)
            finishing.start()
            finishing.join(_SECONDS_TO_FINISH)
            if finishing.is_alive():
                self._report("warning: wandb has not sent everything; `wandb sync` sends the rest")

    def _finish(self, run: Any, failed: bool) -> None:
        with self._disabled_on_error("wandb"):
            run.finish(exit_code=int(failed))

    @contextmanager
    def _disabled_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a client raises, the training is worth more
            self._clients.pop(name, None)
            cause = f"it is not installed (pip install {name})" if isinstance(error, ImportError) else error
            self._report(f"warning: nothing more is sent to {name}: {cause}")


def _run_id(save: str | None, resumed: bool) -> str | None:
    """Return the W&B run id, which is kept beside the checkpoints so that a resumed job continues its run."""
    if not save or "WANDB_RUN_ID" in os.environ:
        return None
    path = Path(save, "wandb", "run-id.txt")
    if resumed and path.exists() and (stored := path.read_text().strip()):
        return stored
    path.parent.mkdir(parents=True, exist_ok=True)
    run_id = secrets.token_hex(6)
    path.write_text(run_id)
    return run_id

"""`megalite pretrain` for a real launcher. The first time that step 3 comes, it waits for the test to act.

Each rank then leaves the file held.RANK with its process id in the working folder, and rank 0 goes on once it has a
request to stop.
"""

import os
import time
from pathlib import Path

from megalite.commands.pretrain import pretrain
from megalite.training.trainer import Trainer


def before_step(hook):
    """Call `hook(trainer)` before each training step of this process."""
    step = Trainer.train_step

    def hooked(trainer, microbatches, own_requests):
        trainer.own_requests = own_requests
        hook(trainer)
        return step(trainer, microbatches, own_requests)

    Trainer.train_step = hooked


def hold(trainer):
    held = Path(f"held.{trainer.mpu.rank}")
    if trainer.progress.iteration == 2 and not held.exists():
        draft = Path(f"pid.{trainer.mpu.rank}")
        draft.write_text(str(os.getpid()))
        draft.rename(held)  # so that the test never reads an empty file
        while trainer.mpu.rank == 0 and not trainer.own_requests():
            time.sleep(0.05)


if __name__ == "__main__":
    before_step(hold)
    pretrain()

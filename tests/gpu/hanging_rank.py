"""`megalite pretrain` under torchrun. In the first attempt, the GPUs hang in step 2. In the next, that step is slow."""

import os
import time

from megalite import pretrain
from tests import null_gpu
from tests.support.rank import before_step


def disturb(trainer):
    if trainer.progress.iteration != 1:
        return
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        null_gpu.hang()
    else:  # long enough for NCCL's monitor to act on a key of the first attempt
        for _ in range(3 * int(os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"])):
            time.sleep(1)
            trainer.mpu.world.barrier()


if __name__ == "__main__":
    before_step(disturb)
    pretrain()

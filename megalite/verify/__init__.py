"""Runs a job's layout and one process through the real training step, and compares them."""

import functools
import os
from datetime import timedelta

from megalite import launcher_env
from megalite.cluster.device import device_name
from megalite.cluster.launch import LocalRanks, launch
from megalite.config.job import Config
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU
from megalite.errors import UserError
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.verify.ledger import Ledger
from megalite.verify.precision import check_precision
from megalite.verify.shrink import prepare
from megalite.verify.structure import check_structure


def verify(config: Config, recipe: Recipe) -> None:
    """Print a table, and raise a `UserError` that names the first difference, if there is one."""
    launched = "WORLD_SIZE" in os.environ
    config, recipe, notes = prepare(config, recipe, may_change_layout=not launched)
    if launcher_env.rank() == 0:
        layout = layout_of(config)
        print_line(
            f"Comparing {layout.size()} ranks ({layout}, ZeRO stage {config.parallel.sharding_stage}) with one process."
        )
        print_line("\n".join(notes))
    if launched:
        with launch(config) as mpu:
            compare(config, recipe, mpu)
    else:
        timeout = timedelta(minutes=config.parallel.distributed_timeout_minutes)
        LocalRanks(strict=True, timeout=timeout).run(layout_of(config), functools.partial(compare, config, recipe))
    if launcher_env.rank() == 0:
        on_cpu = not launched or mpu.sanitizer is not None
        print_line(
            "The layout is the same run"
            + (", and its messages cannot hang under NCCL's ordering rules." if on_cpu else ".")
        )


def compare(config: Config, recipe: Recipe, mpu: MPU) -> list[str]:
    """One rank's part. Return the optional kernels that were checked.

    Each rank runs the one-process model too, so that no tensor has to travel.
    """
    ledger = Ledger(mpu.world)
    kernels = check_structure(config, recipe, mpu, ledger)
    if not ledger.failure and not config.compute.fp64:
        kernels = check_precision(config, recipe, mpu, ledger)
    ranks = mpu.world.gather_json([sorted(kernels.ran), kernels.notices])
    ran = sorted({name for names, _ in ranks for name in names})
    if mpu.rank == 0:
        print_line(ledger.table())
        for notice in dict.fromkeys(notice for _, notices in ranks for notice in notices):
            print_line(notice)
        print_line(f"Device: {device_name(mpu.device)}. Optional kernels that ran: {', '.join(ran) or 'none'}.")
        if mpu.device.type == "cpu":
            print_line("No GPU kernel was checked. For that, run this under torchrun on the job's GPUs.")
    mpu.world.barrier()
    if ledger.failure:
        raise UserError(ledger.failure)
    return ran

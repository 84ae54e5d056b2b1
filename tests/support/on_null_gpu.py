"""What several of the tests in tests/gpu do on the null GPU."""

import contextlib
import io
import os
import sys
from pathlib import Path

from megalite.cluster import device
from megalite.commands import main
from megalite.verify.sides import compute_gradients
from tests.null_gpu import calls
from tests.support.jobs import assemble, reference, set_weights, snapshot
from tests.support.reference_gpt import untidy_values

GRANTS = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "NVIDIA_VISIBLE_DEVICES")


def command(argv, variables, device_files="/nonexistent", packages=None):
    """The exit status and all output of `megalite`, in this process."""
    for name in GRANTS:
        os.environ.pop(name, None)
    os.environ.update(variables)
    assert device._DEVICE_FILES
    device._DEVICE_FILES = Path(device_files)
    sys.path[:0] = [str(packages)] if packages else []
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            main(argv)
        except SystemExit as exit:
            return exit.code, output.getvalue()
    return 0, output.getvalue()


def one_step(mpu, job):
    """Its gradients, the calls that the device saw, and the kernels that megalite says it ran."""
    session = job.start(mpu, quiet=True)
    trainer = session.trainer
    set_weights(trainer.store, untidy_values)
    calls.clear()
    result = compute_gradients(session)
    gradients = snapshot(trainer.store.local_shards("gradient"), trainer.loss_scale)
    trainer.clip_and_update(result)
    session.close()
    return gradients, set(calls), session.kernels.ran


# What the device must have seen, for each kernel that megalite may say it ran.
EVIDENCE = {
    "flash-attn": {"flash_attn.bwd", "flash_attn.varlen_bwd"},
    "flash-attn 3": {"flash_attn_3.fwd"},
    "SDPA cuDNN": {"_scaled_dot_product_cudnn_attention_backward"},
    "SDPA memory-efficient": {"_efficient_attention_backward"},
    "apex norms": {"apex.norm"},
    "apex wgrad": {"apex.wgrad"},
    "apex Adam": {"apex.adam"},
    "grouped_mm": {"_grouped_mm"},
}


# Of a gradient's norm. 16 units in the last place; fp32 has 64, because there the sums are rounded as coarsely too.
ROUNDING = {"bfloat16": 2**-3, "float16": 2**-6, "float32": 2**-17}


def checked_kernels(job, machine, like=None):
    """Compare each gradient of a step with the reference's, for this job or one `like` it. Return what ran."""
    like = (like or job).plus("--train-iters 1")
    job = job.plus("--train-iters 1")
    gradients, seen, said = zip(*job.plus(machine=machine).run(one_step), strict=True)
    seen, said, gradients = set().union(*seen), set().union(*said), assemble(gradients)
    for kernel, evidence in EVIDENCE.items():
        assert (kernel in said) == bool(evidence & seen), kernel

    expected = reference(like)["steps"][0]["gradients"]
    for name, exact in expected.items():
        # The keys' bias cannot change a softmax. Its gradient is the rounding of terms like the weight's that cancel.
        size = expected[name.replace("k_layernorm.bias", "k_layernorm.weight")].norm()
        assert (gradients[name] - exact).norm() <= ROUNDING[job.config.compute.precision] * size, name
    return said

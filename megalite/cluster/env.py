"""Launcher detection: translates the environment variables of srun, mpirun, jsrun and blaunch into torchrun's.

The rest of the package reads only torchrun's variables, through `megalite.launcher_env`.
"""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from megalite.config.flags import split_arguments
from megalite.errors import UserError
from megalite.launcher_env import LAUNCHER_VARIABLE

LOCAL_RANK_FLAGS = ("--local-rank", "--local_rank")

# Each MPI launcher's variables, in the order of _Task's fields. jsrun comes first, because it sets Open MPI's too.
_MPI_VARIABLES = (
    ("jsrun", "JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE JSM_NAMESPACE_LOCAL_RANK JSM_NAMESPACE_LOCAL_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpirun", "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


class _Task(NamedTuple):
    """This process, as its launcher numbers it."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def adopt_launcher(argv: Sequence[str] = ()) -> bool:
    """Set torchrun's variables, and return whether the local rank is the one that --local-rank gives in `argv`.

    Call this before importing torch, which reads OMP_NUM_THREADS.
    """
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        if not re.fullmatch(r"\s*[-+]?\d+\s*", os.environ.get(name, "0")):
            raise UserError(f"the environment variable {name} is {os.environ[name]!r}, not a number; set or unset it")
    values = [" ".join(flag.values) for flag in split_arguments(argv) if flag.name in LOCAL_RANK_FLAGS]
    # Some scripts pass -1 for none. The parser reports a malformed value.
    has_flag = bool(values) and values[-1].isdecimal()
    if has_flag:
        os.environ.setdefault("LOCAL_RANK", values[-1])
    os.environ.update(torchrun_variables(os.environ))
    return has_flag and os.environ["LOCAL_RANK"] == values[-1]


def torchrun_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set. An address, a port or a thread count that the user exported is kept."""
    if "TORCHELASTIC_RUN_ID" in env:
        return {}
    try:
        task = _detect_task(env)
        if task is None or task.world_size == 1:
            return {}
        if int(env.get("WORLD_SIZE", task.world_size)) != task.world_size:
            if "RANK" in env:  # each task starts its own ranks, as DeepSpeed's launcher does
                return {}
            raise UserError(f"WORLD_SIZE is {env['WORLD_SIZE']}, but {task.launcher} started {task.world_size}")
        # If each task exports RANK, its LOCAL_RANK is the user's choice of GPU. A batch script's is the same in all.
        local_rank = task.local_rank
        if env.get("RANK") == str(task.rank):
            local_rank = int(env.get("LOCAL_RANK", local_rank))
        return {
            LAUNCHER_VARIABLE: task.launcher,
            "RANK": str(task.rank),
            "WORLD_SIZE": str(task.world_size),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(task.local_world_size),
            "MASTER_ADDR": env.get("MASTER_ADDR") or _master_addr(task, env),
            "MASTER_PORT": env.get("MASTER_PORT", str(_master_port(task, env))),
            "OMP_NUM_THREADS": env.get("OMP_NUM_THREADS", "1"),
        }
    except (ValueError, LookupError) as error:
        raise UserError(f"the launcher's variables cannot be read ({error!r}); start with torchrun") from None


def _detect_task(env: Mapping[str, str]) -> _Task | None:
    """Try the innermost launcher first: MPI ranks inherit the variables of the srun or blaunch that started MPI."""
    for launcher, names in _MPI_VARIABLES:
        if all(name in env for name in names.split()):
            return _Task(launcher, *(int(env[name]) for name in names.split()))
    if _is_srun_task(env):
        tasks_per_node = []
        for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]):  # as in 8(x3),4
            tasks_per_node += [int(tasks)] * int(nodes or 1)
        rank = int(env["SLURM_PROCID"])
        world_size = int(env["SLURM_STEP_NUM_TASKS"])
        return _Task("srun", rank, world_size, int(env["SLURM_LOCALID"]), tasks_per_node[int(env["SLURM_NODEID"])])
    if "LSF_PM_TASKID" in env:  # blaunch starts a task on each slot, and counts from 1
        slots_per_host = map(int, env["LSB_MCPU_HOSTS"].split()[1::2])  # as in "HOST SLOTS HOST SLOTS"
        slots = [(local_rank, count) for count in slots_per_host for local_rank in range(count)]
        rank = int(env["LSF_PM_TASKID"]) - 1
        return _Task("blaunch", rank, len(slots), *slots[rank])
    return None


def _is_srun_task(env: Mapping[str, str]) -> bool:
    """Return whether srun started this command once for each task.

    The variables alone do not tell. The shell of `srun --ntasks 8 --pty bash` has those of a job step, and passes them
    on to a command that is typed in it, to the tasks of a further srun, and to the script of an sbatch.
    """
    task_pid = env.get("SLURM_TASK_PID", "")  # the process that SLURM started: this one or an ancestor
    if "SLURM_STEP_NUM_TASKS" not in env or _is_batch_script(task_pid):
        return False
    if "SLURM_PTY_PORT" not in env:
        return True
    if task_pid == str(os.getpgrp()):  # an interactive shell would give this command its own process group
        return True
    return not _stdin_is_terminal(task_pid)


def _is_batch_script(pid: str) -> bool:
    try:
        parent_pid = re.findall(r"^PPid:\s*(\d+)", Path("/proc", pid, "status").read_text(), re.MULTILINE)[0]
        return b".batch]" in Path("/proc", parent_pid, "cmdline").read_bytes()  # as in "slurmstepd: [77.batch]"
    except OSError:
        return False


def _stdin_is_terminal(pid: str) -> bool:
    try:
        return os.readlink(Path("/proc", pid, "fd", "0")).startswith("/dev/pts/")
    except OSError:  # a container hides that process, so check this one
        return os.isatty(0)


def _master_addr(task: _Task, env: Mapping[str, str]) -> str:
    """Return the name of rank 0's node."""
    if task.local_world_size == task.world_size:
        return "127.0.0.1"
    nodes = env.get("SLURM_STEP_NODELIST" if task.launcher == "srun" else "SLURM_JOB_NODELIST")
    if nodes:
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12],big1 begins with gpu07
    if "LSB_MCPU_HOSTS" in env:
        hosts = env["LSB_MCPU_HOSTS"].split()[::2]
        return hosts[1] if task.launcher == "jsrun" else hosts[0]  # jsrun's first host is the launch node
    raise UserError("the ranks are on several nodes; name the first one, as in mpirun -x MASTER_ADDR=HOST")


def _master_port(task: _Task, env: Mapping[str, str]) -> int:
    """Hash the job's id into a port below Linux's ephemeral range, so that jobs on one node get different ports."""
    job_ids = [env.get(name) for name in ("SLURM_JOB_ID", "LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")]
    step_id = env.get("SLURM_STEP_ID") if task.launcher == "srun" else None
    return 20000 + zlib.crc32(str([*job_ids, step_id]).encode()) % 9000

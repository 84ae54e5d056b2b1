"""Translates what srun, mpirun and LSF tell a process into torchrun's variables, which the rest of the code reads."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from megalite.config.command_line import split_phrases
from megalite.errors import LAUNCHER, UserError

LOCAL_RANK_FLAGS = ("--local-rank", "--local_rank")


class Place(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int


# Innermost first: the ranks of an mpirun also inherit the variables of the srun or blaunch that started its daemons.
_VARIABLES = (
    # jsrun sets Open MPI's variables too.
    ("jsrun", "JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE JSM_NAMESPACE_LOCAL_RANK JSM_NAMESPACE_LOCAL_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpirun", "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


def adopt_launcher(argv: Sequence[str] = ()) -> bool:
    """Call this before torch is imported. Return whether the local rank is the one that `argv` gives."""
    flagged = _local_rank_flag(argv)
    if flagged is not None:
        os.environ.setdefault("LOCAL_RANK", flagged)
    os.environ.update(torchrun_variables(os.environ))
    return flagged is not None and os.environ["LOCAL_RANK"] == flagged


def _local_rank_flag(argv: Sequence[str]) -> str | None:
    """Some scripts pass -1 for none. The parser reports a malformed value."""
    values = [" ".join(phrase.values) for phrase in split_phrases(argv) if phrase.name in LOCAL_RANK_FLAGS]
    return values[-1] if values and values[-1].isdecimal() else None


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those to set. An address, a port or a thread count that the user has exported stands."""
    if "TORCHELASTIC_RUN_ID" in environment:
        return {}
    try:
        place = _place(environment)
        if place is None or place.size == 1:
            return {}
        if int(environment.get("WORLD_SIZE", place.size)) != place.size:
            if "RANK" in environment:  # each task starts ranks itself, as DeepSpeed's launcher does
                return {}
            raise UserError(f"WORLD_SIZE is {environment['WORLD_SIZE']}, but {place.launcher} started {place.size}")
        # Exported by each task, LOCAL_RANK is the user's choice of GPU. By the batch script, it is the same in all.
        if environment.get("RANK") == str(place.rank):
            place = place._replace(local_rank=int(environment.get("LOCAL_RANK", place.local_rank)))
        address = environment.get("MASTER_ADDR") or _first_host(place, environment)
    except (ValueError, LookupError) as error:
        raise UserError(f"the launcher's variables cannot be read ({error!r}); start with torchrun") from None
    # The same on all ranks, unlike other jobs' on the node, and below the ports that Linux hands out.
    job = [environment.get(name) for name in ("SLURM_JOB_ID", "LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")]
    step = environment.get("SLURM_STEP_ID") if place.launcher == "srun" else None
    defaults = {"MASTER_PORT": 20000 + zlib.crc32(str([*job, step]).encode()) % 9000, "OMP_NUM_THREADS": 1}
    names = (LAUNCHER, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    variables = {name: environment.get(name, value) for name, value in defaults.items()}
    variables |= dict(zip(names, place, strict=True), MASTER_ADDR=address)
    return {name: str(value) for name, value in variables.items()}


def _place(environment: Mapping[str, str]) -> Place | None:
    for launcher, names in _VARIABLES:
        if environment.keys() >= set(names.split()):
            return Place(launcher, *(int(environment[name]) for name in names.split()))
    if _is_srun_task(environment):
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # as in 8(x3),4
        by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        rank, size, local, node = (
            int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
        )
        return Place("srun", rank, size, local, by_node[node])
    if "LSF_PM_TASKID" in environment:  # blaunch starts a task on each slot, and counts from 1
        slots = [(index, count) for _, count in _lsf_hosts(environment) for index in range(count)]
        rank = int(environment["LSF_PM_TASKID"]) - 1
        return Place("blaunch", rank, len(slots), *slots[rank])
    return None


def _is_srun_task(environment: Mapping[str, str]) -> bool:
    """Whether srun started this command once for each task.

    The variables alone do not tell. The shell of `srun --ntasks 8 --pty bash` has those of a step, and passes them on
    to a command that is typed in it, to the tasks of a further srun, and to the script of an sbatch.
    """
    if "SLURM_STEP_NUM_TASKS" not in environment:
        return False
    task = environment.get("SLURM_TASK_PID", "")  # the process that SLURM started: this one or an ancestor
    if _is_batch_script(task):
        return False
    if "SLURM_PTY_PORT" not in environment:
        return True
    if task == str(os.getpgrp()):  # an interactive shell gives each command a process group of its own
        return True
    return not _reads_a_terminal(task)


def _is_batch_script(pid: str) -> bool:
    try:
        parent = re.findall(r"^PPid:\s*(\d+)", Path("/proc", pid, "status").read_text(), re.MULTILINE)[0]
        return b".batch]" in Path("/proc", parent, "cmdline").read_bytes()  # as in "slurmstepd: [77.batch]"
    except OSError:
        return False


def _reads_a_terminal(pid: str) -> bool:
    try:
        return os.readlink(Path("/proc", pid, "fd", "0")).startswith("/dev/pts/")
    except OSError:  # a container hides that process, so go by this one
        return os.isatty(0)


def _lsf_hosts(environment: Mapping[str, str]) -> list[tuple[str, int]]:
    words = environment["LSB_MCPU_HOSTS"].split()
    return list(zip(words[::2], map(int, words[1::2]), strict=True))


def _first_host(place: Place, environment: Mapping[str, str]) -> str:
    if place.local_size == place.size:
        return "127.0.0.1"
    if nodes := environment.get("SLURM_STEP_NODELIST" if place.launcher == "srun" else "SLURM_JOB_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12],big1 begins with gpu07
    if "LSB_MCPU_HOSTS" in environment:
        return _lsf_hosts(environment)[place.launcher == "jsrun"][0]  # under jsrun, the first is the launch node
    raise UserError("the ranks are on several nodes; name the first one, as in mpirun -x MASTER_ADDR=HOST")

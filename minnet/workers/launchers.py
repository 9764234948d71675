"""Recognises a process that mpiexec or srun started, without starting MPI."""

import os
from dataclasses import dataclass

from minnet.shapes import ceil_div

# Every variable that a launcher may have left for MPI, which a new job must not inherit.
PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "SLURM_STEP_", "MPIEXEC_", "HYDRA_")
SALLOC_STEP = 0xFFFFFFFA  # Slurm's number for the step that is salloc's own shell


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    on_this_machine: int  # as far as the launcher tells


def launch() -> Launch | None:
    """The job that this process is a rank of, if it has more than one."""
    size = _number("PMI_SIZE", "OMPI_COMM_WORLD_SIZE") or _slurm_tasks()
    if size < 2:
        return None
    rank = _number("PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    here = _number("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return Launch(rank, size, here or ceil_div(size, _number("SLURM_STEP_NUM_NODES") or 1))


def launched_rank() -> int:
    """What `run.rank` will be: this process's rank under mpiexec or srun, and otherwise 0."""
    job = launch()
    return job.rank if job else 0


def _slurm_tasks() -> int:
    """A shell from salloc or `srun --pty` has a step's variables too, but its commands run once."""
    at_a_prompt = os.isatty(0) and _number("SLURM_TASK_PID") != os.getpid()
    in_salloc = _number("SLURM_STEP_ID") == SALLOC_STEP
    is_task = "SLURM_PROCID" in os.environ and not (at_a_prompt or in_salloc)
    return _number("SLURM_STEP_NUM_TASKS") if is_task else 0


def _number(*names: str) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)

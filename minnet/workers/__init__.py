"""Training on several processes, over MPI.

collective   the sums and agreements between ranks
fitting      whether the workers fit the machine together
joined       a rank that mpiexec or srun started; `launchers` recognises one
local        the caller of `workers=4`: it packs a `parcel`, starts a `crew`, and serves its calls
worker       one process of that crew
"""

import sys

from minnet.errors import UsageError, require
from minnet.planning import Plan
from minnet.training.steps import Updates
from minnet.workers.collective import PURPOSE
from minnet.workers.fitting import plan_worker
from minnet.workers.joined import job_to_join, plan_joined, train_joined
from minnet.workers.launchers import launched_rank

__all__ = [
    "job_to_join",
    "launched_rank",
    "plan_joined",
    "plan_worker",
    "train_joined",
    "train_locally",
]


def train_locally(plan: Plan, watched: bool) -> Updates:
    """Follow a plan on workers of this process's own."""
    if sys.platform == "win32":
        raise UsageError(
            "on Windows, minnet cannot start workers itself. Start the script with Microsoft "
            "MPI's mpiexec, or use WSL; one process already uses every core."
        )
    for module in ("mpi4py", "cloudpickle"):
        require(module, "mpi", PURPOSE)
    from minnet.workers.local import direct

    return direct(plan, watched)

"""Training as one of the ranks that mpiexec or srun started."""

import atexit
import functools
import hashlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from minnet.advice import advice
from minnet.backend import system
from minnet.errors import MissingExtraError, UsageError, WorkerError
from minnet.notices import announce, warn
from minnet.planning import Plan
from minnet.training.loop import training_steps
from minnet.training.request import Training
from minnet.training.steps import Updates
from minnet.workers.collective import MpiPeers, Told, start_mpi
from minnet.workers.failure import Failure, name_worker
from minnet.workers.fitting import plan_worker
from minnet.workers.launchers import Launch, launch

_training = threading.Lock()  # held during a joined run, so that a callback's `train` is its own


def job_to_join(workers: object) -> Launch | None:
    """Only an explicit `workers=1` keeps a rank to itself."""
    alone = _training.locked() or (workers is not None and workers == 1)
    return None if alone else launch()


def plan_joined(request: Training, job: Launch) -> Plan:
    """Needs no other rank, so a script may plan on rank 0 alone."""
    threads = request.resources.threads or max(1, system.usable_cores() // job.on_this_machine)
    together = request.with_resources(workers=job.size, threads=threads)
    return plan_worker(together, job.on_this_machine)


def train_joined(make_request: Callable[[], Training], job: Launch, watched: bool) -> Updates:
    """Whatever goes wrong on one rank, from reading the options on, is raised on all."""
    alone = " To train in this process alone, give " + advice("workers", 1) + "."
    try:
        size = start_mpi().COMM_WORLD.size
    except MissingExtraError as error:
        seems = f"this seems to be one of a job's {job.size} ranks, and {error}."
        raise MissingExtraError(seems + alone) from error
    if size != job.size:
        raise WorkerError(
            f"the launcher started {job.size} ranks, but MPI sees {size}, so they do not match. "
            "Use the mpiexec of the MPI that mpi4py loads; with Slurm, try srun --mpi=pmi2." + alone
        )
    peers = _world()
    if peers.mid_exchange:
        raise WorkerError("an interrupted run has left the ranks out of step. Start the job again.")
    try:
        with _training, _quiet(peers.rank):
            request = make_request()
            run = yield from training_steps(_plan_together(request, peers), peers, watched)
            peers.agree(None)  # rank 0 has written its last file
            return run
    except GeneratorExit:  # every rank has left its loop, and that is no failure
        raise
    except Told as told:
        raise told.error from None
    except BaseException as error:
        if not peers.mid_exchange:
            peers.tell_failure(Failure.of(error, peers.rank))
        name_worker(error, peers.rank)
        raise


@functools.cache
def _world() -> MpiPeers:
    peers = MpiPeers()
    atexit.register(_end, peers, os.getpid())
    return peers


def _end(peers: MpiPeers, process: int) -> None:
    """Left to itself, a rank that ends early waits in MPI_Finalize, and the job hangs."""
    if os.getpid() != process or peers.mpi.Is_finalized():
        return
    if peers.mid_exchange or hasattr(sys, "last_value"):  # an exception that nothing caught
        from mpi4py.run import set_abort_status

        set_abort_status(1)
    else:
        peers.leave()


@contextmanager
def _quiet(rank: int) -> Iterator[None]:
    """Rank 0 makes the announcements for all."""
    log = logging.getLogger("minnet")
    level = log.level
    log.setLevel(max(level, logging.WARNING) if rank else level)
    try:
        yield
    finally:
        log.setLevel(level)


@dataclass(frozen=True)
class _Introduction:
    machine: str  # and card: ranks with the same one share its memory
    cores: frozenset[int]  # that the launcher bound it to
    headroom: tuple[int, str]
    terms: dict[str, object]  # which must be the same on every rank
    data: str
    callbacks: bool


def _plan_together(request: Training, peers: MpiPeers) -> Plan:
    resources = request.resources
    own = _Introduction(
        machine=peers.mpi.Get_processor_name() + resources.backend.card_id,
        cores=frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()),
        headroom=resources.backend.available(resources.threads or 1),
        terms=_terms(request),
        data=request.source.dataset.fingerprint(),
        callbacks=bool(resources.callbacks),
    )
    everyone: list[_Introduction] = peers.gather(own)
    _compare(everyone, peers.rank)
    if resources.workers not in (1, peers.size):
        announce(
            f"Training on this job's {peers.size} ranks, not "
            + advice("workers", resources.workers)
            + "."
        )

    here = [other for other in everyone if other.machine == own.machine]
    sharing = sum(other.cores == own.cores for other in here)
    together = request.with_resources(
        workers=peers.size,
        threads=resources.threads or max(1, system.usable_cores() // sharing),
        # Only rank 0 calls them, but every rank must know whether it has any.
        callbacks=(resources.callbacks or (_nothing,)) if everyone[0].callbacks else (),
    )
    plan = plan_worker(together, len(here), min(other.headroom for other in here))
    peers.agree(None)  # no rank allocates until all are known to fit
    return plan


def _nothing(epoch: object) -> None:
    pass


def _terms(request: Training) -> dict[str, object]:
    resources = request.resources
    recipe, start = request.recipe, request.start
    return {
        # A rank with other samples is only warned of, and may count other class weights.
        **recipe.plain() | {"class_weights": recipe.class_weights is not None},
        "layers": [site.name for site in request.network.sites],
        "count of weights": request.network.size,
        "starting weights": start and hashlib.sha256(start.host_vector()).hexdigest()[:8],
        "count of samples": len(request.source),
        "count of validation samples": len(request.validation or ()),
        "use of checkpoint": resources.checkpoint is not None,
        "reference": resources.reference,
        "precision": resources.precision,
        "band_rows": resources.band_rows,
    }


def _compare(everyone: list[_Introduction], own_rank: int) -> None:
    first = everyone[0]
    for rank, other in enumerate(everyone):
        for name, value in other.terms.items():
            if value != first.terms[name]:
                raise Told(
                    UsageError(
                        f"the ranks differ in {name}: worker 0 has {first.terms[name]!r}, and "
                        f"worker {rank} has {value!r}. Give each the same net, data and recipe, or "
                        "pass " + advice("workers", 1) + " to train each alone."
                    )
                )
    strangers = [rank for rank, other in enumerate(everyone) if other.data != first.data]
    if strangers and own_rank == 0:
        warn(
            f"Worker {strangers[0]} reads other samples than worker 0 does. Every rank should be "
            "given all of the same data, which minnet shares out; seed whatever makes it."
        )

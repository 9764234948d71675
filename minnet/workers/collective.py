"""Sums and agreements over MPI.

Every exchange begins with a meeting, at which each rank says what it has come for. All the
waiting happens there, so a rank that has failed can still tell the others, and ranks that are
out of step get an error rather than a hang or a wrong sum.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cached_property
from time import perf_counter, sleep
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend import Array
from minnet.errors import MissingExtraError, WorkerError, require
from minnet.training.peers import Peers
from minnet.workers.failure import Failure

PURPOSE = "training on several workers"
_PIECE = 2**20  # bytes in one broadcast
_CARD_PIECE = 2**23  # and in one trip from a card to the host and back
_EAGER = 0.001  # seconds of waiting after which a rank sleeps between looks
_LONGEST_NAP = 0.001


class Errand(IntEnum):
    """What a rank has come to a meeting for. For a sum, it gives the array's bytes instead."""

    BROADCAST = -1
    GATHER = -2
    AGREE = -3
    OBJECT = -4  # to an agreement, with a reason
    FAILED = -5
    LEFT = -6  # its script has ended
    SHARE = -7


def start_mpi() -> Any:
    """mpi4py's MPI module, initialised."""
    try:
        mpi = require("mpi4py.MPI", "mpi", PURPOSE)
    except RuntimeError as error:  # how mpi4py reports that it found no MPI library
        raise MissingExtraError(
            f"{PURPOSE} needs an MPI library ({str(error).splitlines()[0]}). "
            'In your copy of the minnet repository, run: pip install ".[mpi]"'
        ) from error
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_FUNNELED)
    return mpi


def unlink_shared_memory(process: int) -> None:
    """Remove the name of MPICH's shared memory, which only a clean end would otherwise do.

    The ranks that have mapped it keep it, and the system frees it with the last of them.
    """
    if sys.platform == "linux":
        import psutil

        with suppress(psutil.Error, OSError):
            for mapping in psutil.Process(process).memory_maps():
                if mapping.path.startswith("/dev/shm/mpich_shm_"):
                    os.unlink(mapping.path)


class MpiPeers(Peers):
    """All the ranks of the job, on a communicator of minnet's own."""

    def __init__(self) -> None:
        self.mpi = start_mpi()
        self.comm, made = self.mpi.COMM_WORLD.Idup()
        self.rank, self.size = self.mpi.COMM_WORLD.rank, self.mpi.COMM_WORLD.size
        self.errands = np.zeros(self.size, np.int64)
        self.mid_exchange = False  # if so after an exception, nothing more can be exchanged
        self._wait(made)
        MpiPeers.agree(self, None)
        unlink_shared_memory(os.getpid())

    def all_reduce(self, array: Array, exchange: Array) -> None:
        """Every element becomes ((rank 0 + rank 1) + rank 2) + ..., however it is cut up."""
        if not isinstance(array, np.ndarray):
            for piece in self._by_way_of_the_host(array):
                self.all_reduce(piece, self._pinned[_CARD_PIECE:])
            return
        flat = array.reshape(-1, copy=False)
        width = len(exchange) // flat.itemsize // self.size
        stripes = exchange[: self.size * width * flat.itemsize].view(flat.dtype)
        with self._meeting(flat.nbytes), np.errstate(all="ignore"):  # the trainer reports overflow
            for start in range(0, len(flat), len(stripes)):
                self._add_piece(flat[start : start + len(stripes)], stripes)

    def _by_way_of_the_host(self, array: Array) -> Iterator[Array]:
        """Each piece of a card's array in pinned memory, from where it is then copied back."""
        flat, room = array.reshape(-1), self._pinned[:_CARD_PIECE].view(array.dtype)
        for start in range(0, len(flat), len(room)):
            piece = flat[start : start + len(room)]
            self.xp.download(piece, room[: len(piece)])
            yield room[: len(piece)]
            self.xp.upload(room[: len(piece)], piece)

    @cached_property
    def _pinned(self) -> Array:
        """Room for a piece, and as much again for adding it up."""
        self._slab = self.xp.allocate_host(2 * _CARD_PIECE)
        return self._slab.view(0, (self._slab.nbytes,), np.uint8)

    def _add_piece(self, piece: Array, stripes: Array) -> None:
        """Each rank collects one stripe of every rank's piece, adds them, and hands out the sum."""
        whole, share = self._by_rank(piece), self.share(len(piece))
        own = piece[share.start : share.stop]
        rows = stripes[: self.size * len(own)].reshape(self.size, len(own))  # (rank, element)
        self._wait(self.comm.Ialltoallv(whole, [rows, len(own)]))
        np.add(rows[0], rows[1], out=own)
        for row in rows[2:]:
            np.add(own, row, out=own)
        self._wait(self.comm.Iallgatherv(self.mpi.IN_PLACE, whole))

    def all_gather(self, vector: Array) -> None:
        if not isinstance(vector, np.ndarray):
            for rank in range(self.size):
                share = self.share(len(vector), rank)
                self.broadcast(vector[share.start : share.stop], root=rank)
            return
        with self._meeting(Errand.SHARE):
            self._wait(self.comm.Iallgatherv(self.mpi.IN_PLACE, self._by_rank(vector)))

    def _by_rank(self, vector: Array) -> list[Any]:
        """As MPI takes a vector that is cut into the ranks' shares."""
        shares = [self.share(len(vector), rank) for rank in range(self.size)]
        return [vector, ([len(share) for share in shares], [share.start for share in shares])]

    def broadcast(self, array: Array, root: int = 0) -> None:
        if not isinstance(array, np.ndarray):
            for piece in self._by_way_of_the_host(array):
                self.broadcast(piece, root)
            return
        data = array.reshape(-1, copy=False).view(np.uint8)
        with self._meeting(Errand.BROADCAST):
            for start in range(0, len(data), _PIECE):
                self._wait(self.comm.Ibcast(data[start : start + _PIECE], root=root))

    def agree(self, reason: str | None) -> str | None:
        with self._meeting(Errand.AGREE if reason is None else Errand.OBJECT) as errands:
            if Errand.OBJECT in errands:
                reason = self.comm.bcast(reason, root=errands.index(Errand.OBJECT))
        return reason

    def gather(self, value: Any) -> list[Any]:
        with self._meeting(Errand.GATHER):
            return list(self.comm.allgather(value))

    def tell_failure(self, failure: Failure) -> None:
        """Make the others raise this error at their next meeting."""
        errands = self._hear(Errand.FAILED)
        if Errand.LEFT not in errands:
            self.comm.bcast(failure, root=errands.index(Errand.FAILED))
        self.mid_exchange = False

    def leave(self) -> None:
        """Stay until every script has ended, so that none waits for this rank in vain."""
        while set(self._hear(Errand.LEFT)) != {Errand.LEFT}:
            pass

    def while_waiting(self) -> None:
        """Called between naps. It may raise to give up."""

    @contextmanager
    def _meeting(self, errand: int) -> Iterator[list[int]]:
        """The block is the exchange, and runs only if all have come for it."""
        errands = self._hear(errand)
        if len(set(errands)) > 1 and set(errands) != {Errand.AGREE, Errand.OBJECT}:
            told, self.mid_exchange = Told(self._trouble(errands)), False
            raise told
        yield errands
        self.mid_exchange = False

    def _trouble(self, errands: list[int]) -> BaseException:
        if Errand.LEFT in errands:
            gone = errands.index(Errand.LEFT)
            said = f"worker {gone} has ended its script while the others are training. Every rank "
            said += "must call train; with " + advice("workers", 1) + ", one may train alone."
            return WorkerError(said, gone)
        if Errand.FAILED in errands:
            failure: Failure = self.comm.bcast(None, root=errands.index(Errand.FAILED))
            return failure.error()
        odd = next(rank for rank in range(self.size) if errands[rank] != errands[0])
        return WorkerError(
            f"worker {odd} is out of step with worker 0. All must run the same versions of "
            "minnet and NumPy, on processors of one kind.",
            odd,
        )

    def _hear(self, errand: int) -> list[int]:
        self.mid_exchange = True
        self.errands[self.rank] = errand
        self._wait(self.comm.Iallgather(self.mpi.IN_PLACE, self.errands))
        return list(self.errands.tolist())

    def _wait(self, request: Any) -> None:
        """MPI's own wait spins, which would take the core from a rank that has work to do."""
        started = perf_counter()
        while not request.Test():
            waited = perf_counter() - started
            if waited > _EAGER:
                self.while_waiting()
                sleep(min(waited / 20, _LONGEST_NAP))
            elif sys.platform != "win32":
                os.sched_yield()


class Told(BaseException):
    """Carries an error that every rank knows of, past any handler that the trainer has."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

"""Starts local workers, notices when one dies, and ends them all.

MPICH's usual mpiexec listens on every interface. Its gforker opens no port, but cannot be relied on
to end a job or report how it ended; so the caller watches the workers, and they watch the caller.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Self

import psutil

from minnet.advice import advice
from minnet.errors import MissingExtraError, WorkerError
from minnet.workers.collective import PURPOSE, unlink_shared_memory
from minnet.workers.launchers import PREFIXES

GRACE = 3.0  # seconds for a worker to finish a checkpoint and end by itself
_TICK = 0.2  # seconds between looks at the processes
_LOG_TAIL = 2000  # bytes of the workers' own output shown when one dies
_SETTINGS = {
    # Nameless shared memory only. Left to itself, each rank listens on every interface.
    "UCX_TLS": "self,sysv,cma",
    "FI_PROVIDER": "shm" if sys.platform == "linux" else "sockets",
    "FI_SOCKETS_IFACE": "lo0",  # macOS
    "OPENBLAS_NUM_THREADS": "1",
}


class Crew:
    """`count` workers, which inherit a parcel's files. On leaving the block, none is running."""

    def __init__(self, count: int, descriptors: list[int]) -> None:
        self.count, self.descriptors = count, descriptors
        self.connections: dict[int, Connection] = {}  # by rank, until the worker has finished
        self.processes: dict[int, psutil.Process] = {}
        self._seen: set[psutil.Process] = set()  # all that the launcher has started
        self._last_change = self._deadline = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            # Through this door each worker hands in a connection of its own. No socket has a name.
            self._door, far_side = socket.socketpair(type=socket.SOCK_DGRAM)
            stack.enter_context(self._door)
            with far_side:
                self._launcher = self._launch(far_side.fileno())
            stack.callback(self._end)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def ready(self) -> list[int]:
        """The ranks that have something to say, after a short wait for any."""
        ready = wait([self._door, *self.connections.values()], _TICK)
        if self._door in ready:
            self._admit()
        if not ready:
            self._look()
        return [rank for rank, connection in self.connections.items() if connection in ready]

    def dismiss(self) -> None:
        """Tell every worker to unwind. They can still be heard, and have `GRACE` to end."""
        self._deadline = time.monotonic() + GRACE
        for connection in self.connections.values():
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as end:
                end.shutdown(socket.SHUT_WR)

    @property
    def time_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def lost(self, rank: int | None) -> WorkerError:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        output = self._log.read().decode(errors="replace").strip()
        who = "a worker died as it started" if rank is None else f"worker {rank} died"
        return WorkerError(
            f"{who}: it crashed or was killed, as the system does when memory runs out. The others "
            "have been stopped. With "
            + advice("checkpoint")
            + ", running again resumes."
            + (f"\nThe workers' last output:\n{output}" if output else ""),
            rank,
        )

    def _launch(self, door: int) -> "subprocess.Popen[bytes]":
        environment = {k: v for k, v in os.environ.items() if not k.startswith(PREFIXES)}
        paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
        environment |= _SETTINGS | {"PYTHONPATH": os.pathsep.join(paths)}
        if os.isatty(2):  # worker 0 draws the progress bar, and cannot see how wide that may be
            environment["TQDM_NCOLS"] = str(os.get_terminal_size(2).columns - 1)
        worker = [sys.executable, "-P", "-m", "minnet.workers.worker"]
        arguments = [str(number) for number in (os.getpid(), door, self.descriptors[0])]
        try:
            return subprocess.Popen(
                [find_launcher(), "-n", str(self.count), *worker, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(door, *self.descriptors),
                start_new_session=True,  # Ctrl-C goes to the caller, which decides
            )
        except OSError as error:
            raise WorkerError(f"the workers cannot be started: {error}") from error

    def _admit(self) -> None:
        if sys.platform != "win32":
            greeting, descriptors, _, _ = socket.recv_fds(self._door, 64, 1)
            if not descriptors:
                raise WorkerError("too many files are open for so many workers. Raise ulimit -n.")
            rank, process = map(int, greeting.split())
            os.set_inheritable(descriptors[0], False)
            self.connections[rank] = Connection(descriptors[0])
            with suppress(psutil.Error):  # if it has gone already, its connection says so
                self.processes[rank] = psutil.Process(process)

    def _look(self) -> None:
        """Find a death that closed no connection: there was none yet, or a fork still holds it."""
        for rank, connection in self.connections.items():
            if rank in self.processes and not alive(self.processes[rank]) and not connection.poll():
                raise self.lost(rank)
        if self._launcher.poll() is not None and not wait(list(self.connections.values()), 0):
            raise self.lost(None)
        if len(self.processes) < self.count:
            running = sum(map(alive, self._descendants()))
            if running < self.count and time.monotonic() - self._last_change > GRACE:
                raise self.lost(None)

    def _descendants(self) -> set[psutil.Process]:
        if self._launcher.poll() is None:
            with suppress(psutil.Error):
                found = set(psutil.Process(self._launcher.pid).children(recursive=True))
                if not found <= self._seen:
                    self._seen |= found
                    self._last_change = time.monotonic()
        return self._seen | set(self.processes.values())

    def _end(self) -> None:
        """Workers that were not dismissed, or are too busy to notice, are killed."""
        try:
            _wait_for(self._descendants(), self.time_left)
        finally:
            self._kill()
            for connection in self.connections.values():
                connection.close()

    def _kill(self) -> None:
        survivors = {process for process in self._descendants() if alive(process)}
        for process in survivors:  # so that none makes shared memory after it was looked at
            with suppress(psutil.Error):
                process.suspend()
        for process in survivors:
            unlink_shared_memory(process.pid)
            with suppress(psutil.Error):
                process.kill()
        _wait_for(survivors, GRACE)
        if sys.platform != "win32":
            # Let gforker collect them. It sleeps a second after each, unless a signal wakes it.
            deadline = time.monotonic() + 1
            while self._launcher.poll() is None and time.monotonic() < deadline:
                self._launcher.send_signal(signal.SIGCONT)
                time.sleep(0.005)
            if self._launcher.poll() is None:
                os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()


def _wait_for(processes: set[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def find_launcher() -> str:
    """MPICH's gforker; or its hydra, which does listen on a port, where that is all there is."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    folders = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    for name in ("mpiexec.gforker", "mpiexec.hydra"):
        if found := shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path()])):
            return found
    raise MissingExtraError(
        f"{PURPOSE} needs MPICH's launcher, which is not installed. In your copy of the minnet "
        'repository, run: pip install ".[mpi]". With another MPI, use its own mpiexec.'
    )

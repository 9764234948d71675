"""A team of threads that share out numbered jobs, and can take turns."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

from minnet.advice import advice
from minnet.backend import Backend
from minnet.errors import OutOfMemoryError


class _Abandoned(Exception):
    """Another thread failed, so the turn that this one waits for will never come."""


class Team:
    """The calling thread, which is number 0, `size - 1` others, and the `mover`."""

    def __init__(self, xp: Backend, size: int) -> None:
        self._xp, self.mover = xp, Mover()
        self._work: Callable[[int, int], None] | None = None
        self._queues: list[Iterator[int]] = []  # of jobs, one for each thread
        self._error: BaseException | None = None
        self._closing = False
        self._turn_taken = threading.Condition()
        self._go = [_held_lock() for _ in range(size)]
        self._done = [_held_lock() for _ in range(size)]
        self._threads = [
            threading.Thread(target=self._serve, args=(number,), name="minnet", daemon=True)
            for number in range(1, size)
        ]
        start_all(self._threads, self.close, cure="lower " + advice("threads"))

    def run(self, work: Callable[[int, int], None], jobs: int, threads: int) -> None:
        """Call work(thread, job) for each job, and wait for them all.

        Job j belongs to thread j % threads. A thread does its own jobs in order, and then any that
        the others have not begun. So a job may wait for earlier ones, without deadlock.
        """
        others = range(1, min(threads, jobs))
        self._work = work
        self._queues = [iter(range(number, jobs, threads)) for number in (0, *others)]
        for number in others:
            self._go[number].release()
        self._take_jobs(0)
        for number in others:
            self._done[number].acquire()
        self._work = None
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None

    def wait_for(self, turns: list[int], line: int, ticket: int) -> None:
        """Block until the counter `turns[line]` reaches `ticket`. `pass_turn` moves it on."""
        if turns[line] != ticket:
            with self._turn_taken:
                while turns[line] != ticket:
                    if self._error or self._closing:
                        raise _Abandoned
                    self._turn_taken.wait()

    def pass_turn(self, turns: list[int], line: int) -> None:
        with self._turn_taken:
            turns[line] += 1
            self._turn_taken.notify_all()

    def close(self) -> None:
        """End the threads, even in the middle of `run`, where Ctrl-C can leave them."""
        self.mover.close()
        with self._turn_taken:
            self._closing = True
            self._turn_taken.notify_all()
        for go in self._go:
            if go.locked():
                go.release()
        join_all(self._threads)
        self._threads, self._work, self._error = [], None, None

    def _serve(self, number: int) -> None:
        with self._xp.in_thread():
            while not self._closing and self._go[number].acquire() and not self._closing:
                self._take_jobs(number)
                self._done[number].release()

    def _take_jobs(self, number: int) -> None:
        try:
            for job in chain(*self._queues[number:], *self._queues[:number]):
                if self._error or self._closing or self._work is None:
                    break
                self._work(number, job)
        except BaseException as error:
            with self._turn_taken:
                self._error = self._error or error
                self._turn_taken.notify_all()


class Mover:
    """A thread that spills and loads beside the arithmetic. It starts when it is first needed."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "minnet mover")
        self._moving: dict[object, Future[None]] = {}

    def start(self, key: object, move: Callable[[], None]) -> None:
        if self._pool:
            try:
                self._moving[key] = self._pool.submit(move)
                return
            except RuntimeError:  # the system has no thread to spare, so make the moves in turn
                self.close()
        move()

    def wait(self, key: object) -> None:
        """For the last move that was started under this key. Its error is raised here."""
        if key in self._moving:
            self._moving.pop(key).result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._moving = None, {}


def start_all(threads: list[threading.Thread], close: Callable[[], None], cure: str) -> None:
    """Start the threads. If one fails to start, or on Ctrl-C, `close` ends the others."""
    try:
        for thread in threads:
            thread.start()
    except BaseException as error:
        close()
        if isinstance(error, RuntimeError):
            raise OutOfMemoryError("a thread cannot start; " + cure) from error
        raise


def join_all(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():  # it may never have started
            thread.join()


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock

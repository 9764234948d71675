"""A local worker: `python -m minnet.workers.worker CALLER DOOR PARCEL`, under MPI."""

import faulthandler
import io
import logging
import os
import signal
import socket
import sys
import threading
import time
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from minnet.advice import message_of
from minnet.backend import get_backend
from minnet.backend.cuda.hardware import LOCAL_RANKS
from minnet.model.model import Model
from minnet.planning import Plan
from minnet.training.loop import training_steps
from minnet.training.run import Epoch, Run
from minnet.training.steps import Update, Updates
from minnet.workers.collective import MpiPeers, Told, unlink_shared_memory
from minnet.workers.crew import GRACE, alive
from minnet.workers.failure import Failure
from minnet.workers.launchers import PREFIXES, launched_rank
from minnet.workers.parcel import Work, dump_reply, receive_weights, send_weights, unpack


class Abandoned(BaseException):
    """The caller has closed the connection, or died."""


class Caller:
    """The worker's end of its connection. Any thread may use it. Sums go over MPI."""

    def __init__(self, rank: int, door: int) -> None:
        self.classes: list[type] = []
        self.lock = threading.RLock()
        own, far_side = socket.socketpair()
        with socket.socket(fileno=door) as entrance, far_side:
            if sys.platform != "win32":
                socket.send_fds(entrance, [b"%d %d" % (rank, os.getpid())], [far_side.fileno()])
        self.connection = Connection(own.detach())

    def call(self, method: str, *arguments: object, weights: Model | None = None) -> None:
        """Call a method of the caller's `Director`, and send the weights after it if given.

        If nobody listens any more, carry on: there may be a checkpoint to finish.
        """
        with self.lock, suppress(OSError):
            self.connection.send_bytes(dump_reply((method, arguments), self.classes))
            if weights is not None:
                send_weights(self.connection, weights)

    def show(self, news: Epoch | Update) -> Any:
        """Hand the user an epoch or a step, and take back the answer and the edited weights."""
        with self.lock, suppress(EOFError, OSError):
            if isinstance(news, Epoch):
                self.call("epoch_ended", _without(news, "model"), weights=news.model)
            else:
                self.call("step_taken", _without(news, "model", "_fetch"), weights=news.model)
            while (answer := self.connection.recv()) == "gradients" and isinstance(news, Update):
                self.connection.send(news.gradients())
            receive_weights(self.connection, news.model)
            return answer

    def call_back(self, epoch: Epoch) -> None:
        if answer := self.show(epoch):
            epoch.history.update(answer.history)
            epoch.stop_reason = answer.stop_reason


class LocalPeers(MpiPeers):
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        super().__init__()

    def while_waiting(self) -> None:
        if self.caller.connection.poll():  # it sends nothing unasked, so this is the end
            raise Abandoned

    def agree(self, reason: str | None) -> str | None:
        reason = super().agree(reason)
        self.while_waiting()  # ranks that never have to wait must notice too
        return reason


class _FarStream(io.RawIOBase):
    """The progress bar, and what a user's layer or data prints, appear in the caller's output."""

    def __init__(self, caller: Caller, to_stderr: bool) -> None:
        self.caller, self.to_stderr = caller, to_stderr

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.caller.call("print", bytes(data).decode(errors="replace"), self.to_stderr)
        return len(data)


class _FarLog(logging.Handler):
    def __init__(self, caller: Caller) -> None:
        super().__init__()
        self.caller = caller

    def emit(self, record: logging.LogRecord) -> None:
        self.caller.call("announce", record.getMessage())


def main(caller_id: int, door: int, parcel: int) -> None:
    faulthandler.enable()
    if sys.platform != "win32":  # gforker sends these when a rank dies, but a save must go on
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    threading.Thread(target=_outlive_nobody, args=(caller_id,), daemon=True).start()
    rank = launched_rank()
    caller = Caller(rank, door)
    _relay_output(caller)
    try:
        peers = LocalPeers(caller)
        for name in [name for name in os.environ if name.startswith(PREFIXES)]:
            del os.environ[name]  # so that the user's code, and what it starts, joins nothing
        os.environ[LOCAL_RANKS[0]] = str(rank)  # by which it takes a card
        _train(unpack(parcel, caller.classes), peers, caller)
    except Abandoned:
        _end_now()
    except BaseException as error:
        error = error.error if isinstance(error, Told) else error
        caller.call("fail", Failure.of(error, rank, partial(dump_reply, classes=caller.classes)))
        caller.connection.poll(None)  # stay, or the others could be the first to be found dead
        _end_now()


def _train(work: Work, peers: LocalPeers, caller: Caller) -> None:
    request, start = work.request, None
    if work.start is not None:
        start = Model(request.network, request.schema, get_backend())
        start.slab.release()  # it is only read, so the shared weights can stand in
        start.vector = work.start
    request = replace(request, start=start)
    request = request.with_resources(callbacks=(caller.call_back,) * work.callbacks)
    budget = request.resources.budget or 0
    plan = Plan(request, request.layouts.nearest(budget), budget)  # the same as the caller's
    run = _shown(training_steps(plan, peers, work.watched), peers, caller)
    peers.agree(None)
    sys.stdout.flush()
    sys.stderr.flush()
    if run and peers.rank == 0:
        caller.call("take_run", _without(run, "model", "plan"), weights=run.model)
    caller.call("let_go", peers.rank)


def _shown(updates: Updates, peers: LocalPeers, caller: Caller) -> Run | None:
    """Let the caller see each step. There is no run if it leaves its loop early."""
    with closing(updates):
        while True:
            try:
                update = next(updates)
            except StopIteration as end:
                run: Run = end.value
                return run
            stop = peers.agree(caller.show(update) if peers.rank == 0 else None)
            peers.broadcast(update.model.vector)  # which the caller may have edited
            if stop:
                return None


def _without(record: Any, *names: str) -> Any:
    return replace(record, **dict.fromkeys(names))


def _relay_output(caller: Caller) -> None:
    def show(message: object, category: type[Warning], file: str, line: int, *_: object) -> None:
        caller.call("warn", message_of(message), category, file, line)

    warnings.simplefilter("default")  # the caller's filters decide
    warnings.showwarning = show  # type: ignore[assignment]
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_FarStream(caller, to_stderr), "utf-8", "replace", line_buffering=True)  # type: ignore[type-var]
        for to_stderr in (False, True)
    )
    log = logging.getLogger("minnet")
    log.setLevel(logging.INFO)
    log.addHandler(_FarLog(caller))
    log.propagate = False


def _outlive_nobody(caller_id: int) -> None:
    """End with the caller, even in the middle of a long step."""
    with suppress(psutil.Error):
        caller = psutil.Process(caller_id)
        while alive(caller):
            time.sleep(0.25)
        time.sleep(GRACE)
    _end_now()


def _end_now() -> NoReturn:
    """Without MPI_Finalize, which would wait for ranks that may be dead."""
    unlink_shared_memory(os.getpid())
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

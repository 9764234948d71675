"""The caller's side of `workers=4`. It computes nothing: it shows, calls back and collects."""

import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from minnet.backend import Array, get_backend
from minnet.errors import MinnetWarning, StorageError
from minnet.memory.spill import temporary_folder
from minnet.model.model import Model
from minnet.notices import announce, warn
from minnet.planning import Plan
from minnet.runtime.progress import shows_bar
from minnet.training.keeper import check_folder
from minnet.training.request import training_of
from minnet.training.run import Epoch, Run
from minnet.training.signals import HeldSignals, Terminated
from minnet.training.steps import Update, Updates, call_back, offer
from minnet.workers.crew import Crew
from minnet.workers.failure import Failure
from minnet.workers.parcel import Work, load_reply, pack, receive_weights, send_weights


def direct(plan: Plan, watched: bool) -> Updates:
    """With a checkpoint, Ctrl-C and SIGTERM take effect when the workers have saved and ended."""
    check_folder(plan)
    saving, signals = plan.request.resources.checkpoint is not None, HeldSignals(speaks=True)
    try:
        with ExitStack() as stack:
            descriptors, classes = _write_parcel(plan, watched, stack)
            if saving:
                stack.enter_context(signals)
            crew = stack.enter_context(Crew(plan.workers, descriptors))
            director = Director(plan, crew, classes)
            try:
                return (yield from director.serve(signals))
            except Exception:
                if saving:
                    director.let_rank_0_save()
                if not signals.pending:  # otherwise they died of the signal, as they were meant to
                    raise
        raise KeyboardInterrupt  # the program's own handler has returned, but the run has ended
    except Terminated as terminated:
        terminated.end_process()
        raise


def _write_parcel(plan: Plan, watched: bool, stack: ExitStack) -> tuple[list[int], list[type]]:
    request = training_of(plan)
    resources, start = request.resources, request.start
    if start and start.network.frozen_layers != request.network.frozen_layers:
        start = start.arranged(request.network, get_backend())
    sent = replace(request, start=None).with_resources(
        budget=plan.budget,
        threads=resources.most_threads,
        progress=shows_bar(resources.progress),
        callbacks=(),
    )
    work = Work(sent, start and start.host_vector(), bool(resources.callbacks), watched)
    # On a disk if there is one, where the system can drop pages that it has no room for.
    folder = Path(resources.spill_folder or temporary_folder()).expanduser()
    try:
        with ExitStack() as unless_written:
            parcel = pack(work, unless_written.enter_context(tempfile.TemporaryFile(dir=folder)))
            stack.push(unless_written.pop_all())
    except OSError as error:
        raise StorageError(
            f"the data that the workers share cannot be written in {folder} ({error}). Free some "
            'space, or pass arrays opened with np.load(path, mmap_mode="r"), which need none.'
        ) from error
    return parcel


class Director:
    """Serves the workers' calls: see `Caller` in worker.py."""

    def __init__(self, plan: Plan, crew: Crew, classes: list[type]) -> None:
        self.plan, self.crew, self.classes = plan, crew, classes
        self.resources = plan.request.resources
        self.run: Run | None = None
        self.unfinished = crew.count
        self.warned: set[tuple[object, ...]] = set()  # every worker may have the same to say

    @cached_property
    def model(self) -> Model:
        """Rank 0's weights, as of the last step or epoch that the user saw, or the end."""
        request = training_of(self.plan)
        return Model(request.network, request.schema, self.resources.backend, request.recipe.loss)

    def serve(self, signals: HeldSignals) -> Updates:
        passed_on = left = False
        while self.unfinished:
            for rank in self.crew.ready():
                method, arguments = self._receive(rank)
                if update := getattr(self, method)(*arguments):
                    try:
                        yield from offer(update)
                    except GeneratorExit:  # the workers have yet to save and end
                        left = True
                    self._answer("stop" if left else None)
            if signals.pending and not passed_on and 0 in self.crew.processes:
                passed_on = True
                with suppress(psutil.Error):  # rank 0 saves, and stops the others
                    self.crew.processes[0].terminate()
        self.crew.dismiss()
        if left:
            raise GeneratorExit
        assert self.run
        return self.run

    def let_rank_0_save(self) -> None:
        """After a failure it keeps the finished steps if it can, and says so."""
        if len(self.crew.processes) < self.crew.count or 0 not in self.crew.connections:
            return
        self.crew.dismiss()
        with suppress(Exception):  # the failure at hand matters more
            while self.crew.connections[0].poll(self.crew.time_left):
                method, arguments = self._receive(0)
                if method in ("announce", "print", "warn"):
                    getattr(self, method)(*arguments)

    # What the workers call

    def step_taken(self, update: Update) -> Update:
        return replace(update, model=self._receive_model(), _fetch=self._gradients)

    def epoch_ended(self, epoch: Epoch) -> None:
        shown = replace(epoch, model=self._receive_model())
        epoch.stop_reason = call_back(self.resources.callbacks, shown)
        self._answer(epoch)

    def take_run(self, run: Run) -> None:
        self.run = replace(run, model=self._receive_model(), plan=self.plan)

    def let_go(self, rank: int) -> None:
        self.crew.connections.pop(rank).close()
        self.unfinished -= 1

    def fail(self, failure: Failure) -> None:
        raise failure.error(partial(load_reply, classes=self.classes))

    def print(self, text: str, to_stderr: bool) -> None:
        print(text, end="", file=sys.stderr if to_stderr else sys.stdout, flush=True)

    announce = staticmethod(announce)

    def warn(self, text: str, category: type[Warning], file: str, line: int) -> None:
        if (text, category, file, line) not in self.warned:
            self.warned.add((text, category, file, line))
            if category is MinnetWarning:
                warn(text)
            else:
                warnings.warn_explicit(text, category, file, line)

    # The connections

    @contextmanager
    def _connection(self, rank: int) -> Iterator[Connection]:
        try:
            yield self.crew.connections[rank]
        except (EOFError, OSError):
            raise self.crew.lost(rank) from None

    def _receive(self, rank: int) -> Any:
        with self._connection(rank) as connection:
            return load_reply(connection.recv_bytes(), self.classes)

    def _receive_model(self) -> Model:
        with self._connection(0) as connection:
            receive_weights(connection, self.model)
        return self.model

    def _gradients(self) -> dict[str, Array]:
        with self._connection(0) as connection:
            connection.send("gradients")
            return dict(connection.recv())

    def _answer(self, answer: object) -> None:
        """With the weights, which the user may have edited."""
        with suppress(OSError):  # a death is reported at the next read
            self.crew.connections[0].send(answer)
            send_weights(self.crew.connections[0], self.model)

"""When a run is saved: after epochs, every few minutes, on a signal and on a failure."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

from minnet.advice import phrase
from minnet.errors import MinnetError, StorageError
from minnet.model.files import sole_writer
from minnet.notices import announce, warn
from minnet.optim import Position
from minnet.planning import Plan
from minnet.runtime.session import Session
from minnet.training.checkpoint import Checkpoint
from minnet.training.identity import changes, rounding_of
from minnet.training.objective import start_position
from minnet.training.peers import Peers
from minnet.training.request import Training, training_of
from minnet.training.signals import HeldSignals

BETWEEN_STEPS = 180.0  # seconds from one save to the next within an epoch
# An epoch is always saved if this many seconds have passed since the last save. Quicker ones are
# saved while all the saving so far has taken no more than a grace period plus a share of the run.
QUICK_EPOCHS, GRACE, SHARE = 1.0, 0.2, 0.05
DUE = "due"  # a reason to save, beside the name of a signal


def check_folder(plan: Plan) -> Position | None:
    """Where a training plan would resume, or None from the start. Nothing is written.

    Raises `DifferentRunError` if its checkpoint's folder holds another run.
    """
    request = plan.request
    if not isinstance(request, Training) or request.resources.checkpoint is None:
        return None
    return Checkpoint(request.resources.checkpoint, request).position()


class Keeper:
    """Without `checkpoint=`, nothing is kept. Every worker makes the same calls, in one order."""

    def __init__(self, at: Position) -> None:
        self.at = at

    def announce_start(self, finished: bool) -> None:
        pass

    def after_step(self) -> None:
        pass

    def after_epoch(self) -> None:
        pass

    def finish(self) -> None:
        pass

    def rescue(self) -> None:
        """The run has failed, and its state is whole. Other workers may be gone."""


@contextmanager
def keeping(plan: Plan, session: Session, peers: Peers) -> Iterator[Keeper]:
    """Resumes from the checkpoint, if there is one: `keeper.at` says where."""
    request = training_of(plan)
    folder = request.resources.checkpoint
    if folder is None:
        yield Keeper(start_position(request))
        return
    with ExitStack() as stack:
        checkpoint = Checkpoint(folder, request)
        if peers.rank == 0:
            stack.enter_context(sole_writer(checkpoint.folder))
        peers.agree(None)  # nobody reads until the folder is ours
        keeper = Saver(checkpoint, plan, session, peers)
        keeper.resume()
        with keeper.signals:
            yield keeper


class Saver(Keeper):
    def __init__(self, checkpoint: Checkpoint, plan: Plan, session: Session, peers: Peers) -> None:
        super().__init__(start_position(checkpoint.request))
        self.checkpoint, self.session, self.peers = checkpoint, session, peers
        self.signals = HeldSignals(speaks=peers.rank == 0)
        self.rounding = self.earlier_rounding = rounding_of(plan, peers.size)
        self.saved = str(self.at)  # the position that the disk holds
        self.announced = ""
        self.started = self.saved_when = monotonic()
        self.seconds_saving = 0.0

    def resume(self) -> None:
        if self.checkpoint.exists():
            self.at, self.earlier_rounding = self.checkpoint.read(self.session, self.peers)
        self.saved = str(self.at)
        if self.peers.agree(self.saved) != self.saved:
            raise StorageError(
                f"the workers do not see the same checkpoint in {self.checkpoint.folder}. "
                "Use a folder that all of their machines share."
            )

    def announce_start(self, finished: bool) -> None:
        if self.peers.rank or not self.at.begun:
            return
        if finished:
            announce(f"The run in {self.checkpoint.folder} has already finished.")
            return
        announce(f"Resuming from {self.checkpoint.folder}, after {self.at}.")
        if changed := changes(self.earlier_rounding, self.rounding):
            warn(
                f"Since this checkpoint, {'; '.join(changed)}. Training goes on, but its rounding "
                "will differ from that of an unbroken run."
            )

    def after_step(self) -> None:
        self._pause(due=monotonic() - self.saved_when >= BETWEEN_STEPS)

    def after_epoch(self) -> None:
        now = monotonic()
        cheap = self.seconds_saving <= GRACE + SHARE * (now - self.started)
        cheap = cheap and not self.checkpoint.request.recipe.folds  # whose fits are many and short
        self._pause(due=cheap or now - self.saved_when >= QUICK_EPOCHS)

    def finish(self) -> None:
        self._pause(due=True)

    def rescue(self) -> None:
        # Part of a first epoch is not kept: mending a bad file would make it a different run's.
        # Nor can workers save a state that they share out, now that one of them may be gone.
        whole = self.peers.rank == 0 and not self.checkpoint.request.shares_state
        if whole and self.at.epoch and not self.signals.urgent:
            with suppress(MinnetError):  # the failure at hand matters more
                self._save()
                self._announce_saved()

    def _pause(self, due: bool) -> None:
        """A point at which the run can be saved, and ended."""
        pending, wish = self.signals.pending, DUE if due and self.peers.rank == 0 else None
        name = self.peers.agree(signal.Signals(pending).name if pending else wish)
        if name:
            self._save()
        if name and name != DUE:
            self.peers.agree(None)  # one worker's end may end them all, so wait for the save
            self._announce_saved()
            self.signals.deliver(signal.Signals[name])
            if self.peers.size > 1:  # the others' handlers may not have returned
                raise KeyboardInterrupt

    def _save(self) -> None:
        if self.saved == str(self.at):
            return
        began = monotonic()
        self.checkpoint.write(self.session, self.peers, self.at, self.rounding)
        self.saved, self.saved_when = str(self.at), monotonic()
        self.seconds_saving += self.saved_when - began

    def _announce_saved(self) -> None:
        if self.peers.rank == 0 and self.at.begun and self.announced != self.saved:
            self.announced = self.saved
            again = phrase(" Run again to resume.", "")  # the command says how, by itself
            announce(f"Saved in {self.checkpoint.folder}, after {self.at}." + again)

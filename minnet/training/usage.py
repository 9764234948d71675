"""Measures what each epoch takes, and tells the user if it mostly waits for data."""

from time import perf_counter, process_time

from minnet.backend import system
from minnet.engine import Times
from minnet.notices import announce, some
from minnet.planning import Plan
from minnet.runtime.session import Session
from minnet.training.peers import Peers
from minnet.training.run import Usage

STARVED = 0.3  # of an epoch spent on data, past which the user is told
# Asking the system for the resident bytes would slow an epoch of fewer seconds, so few of them ask.
BRIEF, READ_EVERY = 0.02, 10


class Meter:
    def __init__(self, plan: Plan, session: Session, peers: Peers) -> None:
        self.plan, self.session, self.peers, self.speaks = plan, session, peers, peers.rank == 0
        self.usage: list[Usage] = []

    def tell_of_uncaptured(self) -> None:
        """A user's code may print, count or wait, so a GPU's graphs leave it out."""
        if self.speaks and not self.session.xp.host_arrays:
            steps = self.session.layout.schedules["training"].program.steps
            names = (step.name.split()[0] for step in steps if not (step.replay or step.transfer))
            if own := list(dict.fromkeys(names)):
                announce(
                    f"Your own code is not in the CUDA graph, and runs call by call: {some(own)}."
                )

    def start(self) -> None:
        self.before = vars(self.session.times).copy()
        self.started, self.cpu = perf_counter(), process_time()

    def stop(self, epoch: int) -> None:
        seconds = max(perf_counter() - self.started, 1e-9)
        spent = Times(
            **{use: now - self.before[use] for use, now in vars(self.session.times).items()}
        )
        cpu = (process_time() - self.cpu) / seconds
        skip = seconds < BRIEF and len(self.usage) % READ_EVERY
        resident = self.usage[-1].resident if skip else system.resident_bytes()
        readings = self.session.xp.readings()
        cards = tuple(self.peers.gather(readings)) if readings else ()
        self.usage.append(Usage(seconds, spent, resident, cpu, readings, cards))
        if self.speaks and seconds > 1 and spent.data > STARVED * seconds:
            self.speaks = False  # once is enough
            announce(
                f"Data loading is the bottleneck: {spent.data / seconds:.0%} of epoch {epoch} went "
                f"to waiting for samples. {self._cure()}."
            )

    def _cure(self) -> str:
        if not self.plan.request.source.slow:  # nothing is decoded, so nothing is read ahead
            return "The net is so small that copying rows rivals it; arrays in memory are quickest"
        if not self.plan.request.resources.prefetch:
            return "Leave prefetch on"
        if not self.plan.prefetch:
            return "A larger budget would leave room to read ahead"
        return "Smaller files or a faster disk would help"

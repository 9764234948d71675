"""A simulated GPU: the CuPy backend's own code, on a strict NumPy stand-in for CuPy."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from minnet.backend.cpu import NUMPY
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.profiles import Profile
from minnet.backend.sim.arrays import DeviceArray, live
from minnet.backend.sim.card import Card, Counts
from minnet.backend.sim.cublas import Cublas
from minnet.backend.sim.module import stand_in

__all__ = ["Card", "Counts", "Cublas", "SimBackend", "stand_in"]


class SimBackend(CupyBackend):
    """`card.counts` holds the transfers, launches and waits so far."""

    def __init__(self, profile: Profile) -> None:
        self.card = Card(profile)
        super().__init__(profile.backend, stand_in(self.card), Cublas(self.card))
        self.card_id = f"of process {os.getpid()}"

    @contextmanager
    def running(self) -> Iterator[None]:
        with NUMPY.running(), super().running():  # the host's BLAS stands in for cuBLAS
            yield

    @contextmanager
    def in_thread(self, tf32: bool = False) -> Iterator[None]:
        with NUMPY.in_thread(), super().in_thread(tf32):
            yield

    def sharing(self, workers: int) -> int:
        return 1  # each process simulates a card of its own

    def simulate(self, plain: Callable[..., None], /, **given: Any) -> None:
        arrays = {name: live(one) for name, one in given.items() if isinstance(one, DeviceArray)}
        self.card.enqueue(partial(self.card.compute, partial(plain, **given | arrays)), calls=0)

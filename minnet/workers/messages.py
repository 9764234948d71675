"""What a local worker tells its caller. Sums never come this way: they go over MPI."""

from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from minnet.backend import Array
from minnet.training.request import Training
from minnet.training.run import Epoch, Run

GRACE = 3.0  # seconds for a worker to finish a checkpoint and end by itself
GRADIENTS, GO, STOP = "gradients", "go", "stop"
_PIECE = 2**18


@dataclass(frozen=True)
class Work:
    """The one thing that the caller sends first, in the parcel."""

    request: Training  # with the budget and threads settled, and no callbacks or starting model
    start: Array | None  # that model's weights
    callbacks: bool
    watched: bool  # the caller wants each step


@dataclass(frozen=True)
class Printed:
    text: str
    to_stderr: bool


@dataclass(frozen=True)
class Announced:
    text: str


@dataclass(frozen=True)
class Warned:
    text: str
    category: type[Warning]
    file: str
    line: int


@dataclass(frozen=True)
class BarOpened:
    total: int
    unit: str
    done: int


@dataclass(frozen=True)
class BarMoved:
    steps: int
    postfix: str


@dataclass(frozen=True)
class EpochEnded:
    """The weights follow. The caller answers with the epoch and weights as callbacks left them."""

    epoch: Epoch  # without its model


@dataclass(frozen=True)
class StepTaken:
    """The weights follow. The caller may ask for GRADIENTS, then sends GO or STOP and weights."""

    number: int
    epoch: int
    loss: float


@dataclass(frozen=True)
class Finished:
    run: Run | None  # from rank 0, without its model and plan; the weights follow


def send_array(connection: Connection, array: Array) -> None:
    data = array.view(np.uint8)
    for start in range(0, len(data), _PIECE):
        connection.send_bytes(data[start : start + _PIECE].data)


def receive_array(connection: Connection, array: Array) -> None:
    data = array.view(np.uint8)
    for start in range(0, len(data), _PIECE):
        connection.recv_bytes_into(data[start : start + _PIECE].data)

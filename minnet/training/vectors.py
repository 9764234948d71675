"""A run's long vectors, read and written alike whether they are in the arena or spilled."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minnet.backend import Array
from minnet.model.container import PIECE, Stored
from minnet.runtime.session import Session
from minnet.training.peers import Peers


@dataclass(frozen=True)
class Vector:
    """One of a session's, by its name in the plan."""

    session: Session
    name: str

    def read(self, start: int, into: Array) -> None:
        if stored := self.session.stored.get(self.name):
            stored.read(start, into)
        else:
            self.session.xp.copyto(into, self.session.arrays[self.name][start : start + len(into)])

    def write(self, start: int, values: Array) -> None:
        if stored := self.session.stored.get(self.name):
            stored.write(start, values)
        else:
            kept = self.session.arrays[self.name]
            self.session.xp.copyto(kept[start : start + len(values)], values)

    def to_host(self, size: int) -> Array:
        """A NumPy copy of its first elements."""
        whole, start = self.for_a_file(size, Peers()), 0
        copy = np.empty(size, whole.array.dtype)
        for piece in whole.pieces(to_fill=False):
            self.session.xp.download(piece, copy[start : start + len(piece)])
            start += len(piece)
        return copy

    def for_a_file(self, size: int, owners: Peers) -> Stored:
        """The whole vector, of which each of the `owners` holds its share."""
        session, stored = self.session, self.session.stored.get(self.name)
        if owners.size > 1:  # the one buffer that is equally large on every worker
            dtype, exchange = session.arrays["weights"].dtype, session.arrays["exchange"]
            room = exchange[: len(exchange) - len(exchange) % dtype.itemsize].view(dtype)
        elif stored:
            room = session.spare(stored.tensor.dtype, PIECE)
        else:
            return Stored(session.arrays[self.name][:size], (size,))
        return _InPieces(room, (size,), self, owners)


@dataclass(frozen=True)
class _InPieces(Stored):
    """Passes through `array` a piece at a time. All the owners must go through it together."""

    vector: Vector
    owners: Peers

    def pieces(self, to_fill: bool) -> Iterator[Array]:
        for rank in range(self.owners.size):
            length, own = len(self.owners.share(self.shape[0], rank)), rank == self.owners.rank
            for start in range(0, length, len(self.array)):
                piece = self.array[: length - start]
                if not to_fill:
                    if own:
                        self.vector.read(start, piece)
                    self.owners.broadcast(piece, rank)
                yield piece
                if to_fill and own:
                    self.vector.write(start, piece)

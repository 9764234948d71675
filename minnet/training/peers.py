"""The processes that train together. Alone, there is nothing to agree on."""

from typing import Any

from minnet.backend import Array, Backend


class Peers:
    """One process. Workers replace these methods with their collective forms.

    Every process must make its exchanges in the same order.
    """

    rank = 0
    size = 1
    xp: Backend  # whose arrays are exchanged

    def share(self, count: int, rank: int | None = None) -> range:
        """A process's part of so many things, by default this one's. Parts differ by 1 at most."""
        rank = self.rank if rank is None else rank
        return range(rank * count // self.size, (rank + 1) * count // self.size)

    def all_reduce(self, array: Array, exchange: Array) -> None:
        """Replace a contiguous array by its sum over all processes. `exchange` is spare bytes."""

    def all_gather(self, vector: Array) -> None:
        """Give this process's `share` of a vector to the others, and take theirs."""

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Replace a contiguous array by that of one rank."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small value, in rank order."""
        return [value]

    def agree(self, reason: str | None) -> str | None:
        """A reason to stop that any process has, given to all."""
        return reason

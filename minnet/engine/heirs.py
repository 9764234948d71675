"""Lets a buffer take over the bytes of an equal one, though their lifetimes seem to overlap.

The packer places a buffer and its heirs as one. That is safe where each sample's rows are finished
with in the old buffer before they are written in the new.
"""

from minnet.engine.bands import lag_of
from minnet.engine.schedule import Buffer, Entry, Schedule


def hand_over(schedule: Schedule, behind: dict[Buffer, int]) -> None:
    """Let a tensor that a loop fills take the bytes of one of equal size that it is using up.

    Once a chunk of the old tensor has been read for the last time, its heir can be written there.
    """
    ending: dict[tuple[int, int], list[Buffer]] = {}
    whole = [buffer for buffer in schedule.buffers if buffer.whole_batch]
    for buffer in whole:
        ending.setdefault((buffer.last.pass_number, buffer.tensor.nbytes), []).append(buffer)
    for heir in whole:
        for buffer in ending.get((heir.first.pass_number, heir.tensor.nbytes), []):
            if schedule.passes[heir.first.pass_number].banded and not _trails(heir, buffer, behind):
                continue
            if not buffer.heir and buffer.last.time < heir.first.time and heir.start < buffer.end:
                buffer.heir = heir
                buffer.end = heir.start = heir.first.time
                break


def reuse_within(group: list[Entry], background: set[Buffer]) -> None:
    """Threads that run ahead are at different steps, so buffers cannot share bytes freely.

    But two of one size have each sample in the same place, and one can follow the other.
    """
    unused: dict[tuple[int, int], list[Buffer]] = {}
    for entry in group:
        own = [b for b in entry.buffers.values() if b.tensor.per_sample and not b.whole_batch]
        own = [buffer for buffer in own if buffer not in background]
        for heir in own:
            if heir.first is entry and (alike := unused.get((heir.tensor.nbytes, heir.size))):
                buffer = alike.pop()
                buffer.heir, buffer.end, heir.start = heir, entry.time, entry.time
        for buffer in own:
            if buffer.last is entry:
                unused.setdefault((buffer.tensor.nbytes, buffer.size), []).append(buffer)


def _trails(heir: Buffer, buffer: Buffer, behind: dict[Buffer, int]) -> bool:
    """Whether each band of `heir` lands on rows of `buffer` that will not be read again."""
    new, old = heir.tensor, buffer.tensor
    alike = (new.band_rows, new.row_bytes) == (old.band_rows, old.row_bytes)
    return alike and buffer in behind and behind[buffer] <= lag_of(heir)

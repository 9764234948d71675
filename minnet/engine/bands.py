"""Works out how a pass rolls down an image that is too large to hold, a band of rows at a time.

For each band, every step makes the next `band_rows` rows of its outputs. A convolution needs rows
below those that it makes, so it runs a few rows behind the step before it: that is its *lag*. The
rows that it needs from earlier bands are *carried* over. With bands of 4 rows and a 3x3 filter:

    band                0        1        2
    read, lag 0         0-3      4-7      8-11
    conv, lag 1         0-2      3-6      7-10     made from rows 0-3, 2-7 and 6-11

So the input's buffer is a *window* of 6 rows, of which the first 2 are carried. No row is made
twice, and each comes from the same pixels as in the whole image, so there is no seam.
"""

from collections.abc import Iterator

from minnet.engine.schedule import Buffer, Entry, Pass, Schedule
from minnet.engine.steps import Band, Step, Tensor
from minnet.shapes import ceil_div


def add_windows(schedule: Schedule) -> dict[Buffer, int]:
    """In passes that take bands, shrink each image's buffer to the rows that are in use.

    Returns how many rows behind each image is read, in the last such pass to read it.
    """
    lags = _least_lags(schedule.program.steps)
    behind: dict[Buffer, int] = {}
    for pass_ in (pass_ for pass_ in schedule.passes if pass_.banded):
        _assign_lags(pass_, lags)
        behind |= _looking_back(pass_)
        for buffer in (e.buffers[tensor] for e in pass_.loop for tensor in e.step.outputs):
            tensor = buffer.tensor
            if tensor.band_rows and not buffer.whole_batch:
                carried = behind[buffer] - lag_of(buffer) if buffer in behind else 0
                buffer.window = carried + tensor.band_rows
                if carried:
                    shape = (carried, *tensor.shape[1:])
                    rows = Tensor(f"{tensor.name} carried", shape, tensor.dtype, tensor.kind)
                    buffer.carry = Buffer(rows, pass_.loop[0], pass_.loop[-1])
                    schedule.buffers.append(buffer.carry)
    return behind


def lag_of(buffer: Buffer) -> int:
    """How many of its own rows behind it is written."""
    return buffer.first.lag * buffer.first.step.scale(buffer.tensor)


def band_numbers(pass_: Pass) -> range:
    """From the first at which any step reaches the image, to the last at which one is in it."""
    entries = [entry for entry in pass_.loop if entry.step.band_rows]
    first = min(entry.lag // entry.step.band_rows for entry in entries)
    return range(first, max(ceil_div(e.step.height + e.lag, e.step.band_rows) for e in entries))


def band_at(entry: Entry, number: int) -> Band | None:
    """The rows that an entry makes for the band of that number. None if they miss the image."""
    step = entry.step
    top = number * step.band_rows - entry.lag
    top, bottom = max(0, top), min(step.height, top + step.band_rows)
    halos = [min(above, top * scale) for _, _, scale, above, _ in step.images]
    return Band(top, bottom - top, step.height, max(halos)) if top < bottom else None


def is_interior(entry: Entry, number: int) -> bool:
    """Whether the band of that number, with its halo, is clear of the image's top and bottom."""
    step = entry.step
    top, margin = number * step.band_rows - entry.lag, max(map(max, step.halo.values()), default=0)
    return margin < top and top + step.band_rows + margin < step.height


def _least_lags(steps: list[Step]) -> dict[Step, int]:
    """The least lag of each step, were they all in one pass. This fixes where its bands are cut."""
    lags: dict[Step, int] = {}
    made: dict[Tensor, int] = {}  # each image's lag, in its own rows
    for step in steps:
        if step.band_rows:
            needs = [
                ceil_div(made.get(tensor, 0) + below, step.scale(tensor))
                for tensor, _, below in _images_read(step)
            ]
            lags[step] = lag = max(needs, default=0)
            made.update({tensor: lag * step.scale(tensor) for tensor in step.outputs})
    return lags


def _assign_lags(pass_: Pass, lags: dict[Step, int]) -> None:
    """Run each step as late as its readers allow, so that few rows are carried between bands.

    Where a step's bands are cut decides its rounding. So unless it is cheap, which means that it
    rounds each element alone, it moves only by whole bands, whichever pass repeats it.
    """
    latest: dict[Buffer, int] = {}  # the largest lag, in its own rows, that its readers allow
    entries = [entry for entry in pass_.loop if entry.step.band_rows]
    for entry in reversed([entry for entry in entries if entry.role != "spill"]):
        step, buffers, usual = entry.step, entry.buffers, lags.get(entry.step, 0)
        wanted = [tensor for tensor in step.outputs if buffers[tensor] in latest]
        entry.lag = min((latest[buffers[t]] // step.scale(t) for t in wanted), default=usual)
        if not (step.cheap or step.transfer):
            entry.lag -= (entry.lag - usual) % step.band_rows
        for tensor, _, below in _images_read(step):
            limit = entry.lag * step.scale(tensor) - below
            latest[buffers[tensor]] = min(limit, latest.get(buffers[tensor], limit))
    for entry in entries:
        if entry.role == "spill":  # it takes the rows that have just been made
            entry.lag = lag_of(entry.buffers[entry.step.inputs[0]])


def _looking_back(pass_: Pass) -> dict[Buffer, int]:
    """For each image that the pass reads: how many rows behind it is still needed."""
    behind: dict[Buffer, int] = {}
    for entry in pass_.loop:
        for tensor, above, _ in _images_read(entry.step):
            buffer, rows = entry.buffers[tensor], entry.lag * entry.step.scale(tensor) + above
            behind[buffer] = max(rows, behind.get(buffer, rows))
    return behind


def _images_read(step: Step) -> Iterator[tuple[Tensor, int, int]]:
    """Each with the rows that the step needs above and below its own."""
    for name, tensor, _, above, below in step.images:
        if name in step.reads:
            yield tensor, above, below

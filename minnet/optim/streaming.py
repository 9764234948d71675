"""An update for when the gradient and the optimizer's state are in the spill store.

The update treats each weight alone, so it can take the vectors a piece at a time and give the same
bits as it does with all of them in the arena.
"""

from collections.abc import Callable, Iterator
from functools import partial

from minnet.backend import Array, Backend
from minnet.engine import Job, Scratch, Step, Tensor
from minnet.shapes import ceil_div

FEWEST_PIECES = 16  # so that streaming saves most of the memory, however small the net


def piece_size(xp: Backend, weights: Tensor) -> int:
    """The elements of each vector that are in the arena at once."""
    return min(ceil_div(weights.size, FEWEST_PIECES), xp.block_bytes // weights.dtype.itemsize)


def streamed_update(
    xp: Backend, weights: Tensor, state: tuple[str, ...], update_step: Callable[..., Step]
) -> Step:
    """`update_step(xp, weights, gradient, **state)` makes the update for vectors in the arena."""
    size = piece_size(xp, weights)
    inner = {}  # by the length of the piece: the last may be shorter
    for length in (weights.size % size or size, size):
        piece = weights.view((length,))
        inner[length] = update_step(xp, piece, piece, **dict.fromkeys(state, piece))
    pieces = dict.fromkeys(("g", *state), Scratch(size, weights.dtype))
    return Step(
        inner[size].name,
        partial(
            _update, kernels={length: step.kernel for length, step in inner.items()}, state=state
        ),
        writes={"w": weights},
        scratch={**inner[size].scratch, **pieces},
        transfer=True,
    )


def streamed_extremes(xp: Backend, weights: Tensor, extremes: Tensor) -> Step:
    """Finds the stored gradient's largest and smallest value, and widens `extremes` to them."""
    return Step(
        "check gradients",
        partial(_extremes, size=weights.size),
        writes={"extremes": extremes},
        scratch={
            "g": Scratch(piece_size(xp, weights), weights.dtype),
            "found": Scratch(2, weights.dtype),
        },
        transfer=True,
    )


def _update(
    xp: Backend,
    job: Job,
    kernels: dict[int, Callable[..., None]],
    state: tuple[str, ...],
    w: Array,
    g: Array,
    **scratch: Array,
) -> None:
    stored = job.batch.values["stored"]
    for start, gradient in _gradient_pieces(job, g, len(w)):
        length = len(gradient)
        pieces = {name: scratch[name][:length] for name in state}
        for name, piece in pieces.items():
            stored[name].read(start, piece)
        kernels[length](xp, job, w=w[start : start + length], g=gradient, **scratch | pieces)
        for name, piece in pieces.items():
            stored[name].write(start, piece)


def _extremes(xp: Backend, job: Job, size: int, extremes: Array, g: Array, found: Array) -> None:
    largest, smallest = extremes[0:1], extremes[1:2]
    for _, gradient in _gradient_pieces(job, g, size):
        xp.max(gradient[None], axis=1, out=found[0:1])
        xp.min(gradient[None], axis=1, out=found[1:2])
        xp.maximum(largest, found[0:1], out=largest)
        xp.minimum(smallest, found[1:2], out=smallest)


def _gradient_pieces(job: Job, room: Array, size: int) -> Iterator[tuple[int, Array]]:
    """Each piece of the stored gradient in turn, loaded into `room`, with where it starts."""
    for start in range(0, size, len(room)):
        piece = room[: size - start]
        job.batch.values["stored"]["gradients"].read(start, piece)
        yield start, piece

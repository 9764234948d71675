"""Small sums about sizes, which every part of the engine needs."""

from math import prod

from minnet.backend import Array


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_step(length: int, most: int) -> int:
    """The step that cuts `length` into the fewest, most equal pieces of at most `most`."""
    return ceil_div(length, ceil_div(length, max(1, most)))


def slices(length: int, most: int) -> list[slice]:
    """Cuts `length` into pieces of `most`, and a last that may be shorter."""
    return [slice(start, min(start + most, length)) for start in range(0, length, most)]


def carve(scratch: Array, *shape: int) -> Array:
    """A view of the first elements of a flat buffer, in this shape."""
    return scratch[: prod(shape)].reshape(shape)


def as_rows(array: Array) -> Array:
    """A view as a matrix, with a row for each pixel or sample and a column for each channel."""
    return array.reshape(-1, array.shape[-1])


def shape_text(shape: tuple[int, ...]) -> str:
    """(180, 240, 3) as "180x240x3"."""
    return "x".join(map(str, shape)) or "1"

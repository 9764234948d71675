"""Masks as the user gets them: blank where the image has no data, and scored at its full size."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from minnet.backend import Array
from minnet.data import Schema, Source, Subset
from minnet.data.dataset import IGNORED, UNKNOWN
from minnet.data.images.pixels import resized_rows
from minnet.data.subset import whole_of
from minnet.data.targets import class_positions
from minnet.data.windows import Size
from minnet.engine import Band


def blanking(schema: Schema, source: Source, receive: Callable[..., None]) -> Callable[..., None]:
    """A receiver that hands on class -1, or probabilities of NaN, where there is no data."""
    data = source.dataset
    if not (schema.masks and data.measured and data.input_dtype.kind == "f"):
        return receive
    opened = lru_cache(1)(data.open)  # once for all of an image's bands

    def blank(start: int, out: Array, band: Band | None) -> None:
        top = band.top if band else 0
        for index, rows in enumerate(out, start):
            image = opened(index)
            same = image.size == (band.height if band else len(rows), rows.shape[1])
            for part, columns in Size(*rows.shape[:2]).blocks() if same else ():
                pixels = image.pixels(slice(top + part.start, top + part.stop), columns)
                rows[part][np.isnan(pixels).all(axis=2)] = np.nan if rows.ndim == 3 else IGNORED
        receive(start, out, band)

    return blank


def scoring(
    schema: Schema, source: Source, add: Callable[[int, Array, Array], None]
) -> Callable[..., None]:
    """A receiver that calls `add(start, guesses, targets)`, at the size of the masks as given."""
    whole, indices = whole_of(source.dataset)
    full = whole.unresized() if schema.masks and hasattr(whole, "unresized") else whole
    if full is whole:
        return lambda start, out, band, targets: add(start, out, targets)
    positions = class_positions(full.classes or [], schema.classes or [])
    positions = np.where(positions == IGNORED, UNKNOWN, positions)
    full = full if indices is None else Subset(full, indices)
    truth = Source(schema, full, schema.inputs, positions, True, None, 0)

    def enlarge(start: int, out: Array, band: Band | None, targets: Array) -> None:
        for index, rows in enumerate(out, start):
            sizes = source.size(index), truth.size(index)
            for top, guesses in resized_rows(rows, band.top if band else 0, *sizes):
                wanted = np.empty(guesses.shape, np.int16)
                truth.read_rows(index, slice(top, top + len(guesses)), None, wanted)
                add(index, guesses, wanted)

    return enlarge

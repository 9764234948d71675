"""Deriving a Schema from the training split."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.arrays import ArrayDataset
from minnet.data.dataset import Array, Dataset
from minnet.data.depth import measure_depth
from minnet.data.generated import Synthetic
from minnet.data.rows import LARGE_IMAGE, PIECE
from minnet.data.scaling import SCALES, Scaling, Seen, Statistics
from minnet.data.schema import Schema
from minnet.data.subset import whole_of
from minnet.errors import DataError, UsageError
from minnet.notices import announce, long_work, still_working


@long_work("measuring the data")
def fit_schema(train: Dataset, *, scale: str | None = "auto", dtype: Any = "float32") -> Schema:
    """What a model must remember of its training data, scaling and filling included."""
    if not isinstance(scale, str | None) or scale not in SCALES:
        raise UsageError(f'scale must be "auto", "minmax", "standard" or None, not {scale!r}')
    float_type = float_dtype(dtype)
    if train.target_shape is None:
        raise DataError(f"{train!r} can be predicted, but training needs targets")
    _check_labelled(train)
    images, details, seen = len(train.input_shape) == 3, train.details(), None
    width = train.input_shape[-1]
    if train.of_tokens or (images and scale in (None, "auto") and not train.measured):
        inputs = Scaling.uniform(width, _pixel_scale(train.input_dtype) if scale else 1.0)
        fill = np.zeros(width)
    else:
        statistics = Statistics(pieces(train, targets=False), width)
        inputs, fill = _fit_inputs(train, statistics, scale, float_type), statistics.mean
        if not images:
            seen = Seen(statistics.low, statistics.high, statistics.count < len(train))
    if images:
        details = details | (measured := measure_depth(train))
        peak = measured.get("pixel_peak", 0)
        if scale == "auto" and train.input_dtype.kind == "f" and peak > 100:
            announce(
                f"Float images are used as given, and these reach {peak:.3g}. "
                "Nets learn better from small values: try " + advice("scale", "standard") + "."
            )
    return Schema(
        classes=None if train.classes is None else list(train.classes),
        input_shape=tuple(map(int, train.input_shape)),
        target_shape=tuple(map(int, train.target_shape)),
        target_form=train.target_form,
        input_dtype=np.dtype(train.input_dtype).name,
        dtype=float_type,
        scale=scale,
        details=details,
        input_names=train.input_names,
        target_names=train.target_names,
        inputs=inputs,
        input_fill=fill,
        targets=_fit_targets(train, train.target_shape, scale, float_type),
        seen=seen,
    )


def _blocks(images: Dataset, indices: range, targets: bool = False) -> Iterator[Array]:
    """The pixels of those images, or of the images to predict, a few rows at a time."""
    for number, image in enumerate(map(images.open, indices), 1):
        for rows, columns in (images.target_size(image.size) if targets else image.size).blocks():
            still_working(f"image {number:,} of {len(indices):,}, row {rows.start:,}")
            yield (image.target if targets else image.pixels)(rows, columns)


def float_dtype(dtype: Any) -> np.dtype[Any]:
    """The type of a net's arithmetic. None is float32."""
    with suppress(TypeError, ValueError, SyntaxError):
        name = "float32" if dtype is None else np.dtype(dtype).name
        if name in ("float32", "float64"):
            return np.dtype(name)
    raise UsageError(f'dtype must be "float32" or "float64", not {dtype!r}')


def _check_labelled(train: Dataset) -> None:
    """Refuse data in which everything is ignored. Usually the first sample settles it."""
    if train.classes is None or isinstance(whole_of(train)[0], Synthetic):  # which ignores none
        return
    blocks = (block for index in range(len(train)) for block in train.target_blocks(index))
    if not any((block >= 0).any() for block in blocks):
        raise DataError("every label of the training data is ignored, so there is nothing to learn")


def _fit_inputs(
    train: Dataset, statistics: Statistics, scale: str | None, dtype: np.dtype[Any]
) -> Scaling:
    if scale is None:
        _check_range(statistics, dtype, "input")
        return Scaling.uniform(train.input_shape[-1])
    # Training can teach nothing about a constant column, so it stays zero whatever comes later.
    fitted = statistics.scaling(scale, if_constant=0.0)
    shift, factors = fitted.shift.copy(), fitted.scale.copy()
    if scale == "auto":  # standardising would make a rare category huge
        indicators = list(train.indicators)
        shift[indicators] = 0
        factors[indicators] = factors[indicators] != 0
    return Scaling(shift, factors)


def _fit_targets(
    train: Dataset, shape: tuple[int, ...], scale: str | None, dtype: np.dtype[Any]
) -> Scaling:
    if train.classes is not None:
        return Scaling.uniform(0)
    whole, _ = whole_of(train)
    given = whole.y if isinstance(whole, ArrayDataset) else None
    if len(shape) == 3 and scale == "auto":  # images, scaled as input images are
        given_dtype = given.dtype if given else getattr(whole, "given_dtype", np.dtype(float))
        return Scaling.uniform(shape[-1], _pixel_scale(given_dtype))
    if scale is None and not given:
        return Scaling.uniform(shape[-1])
    statistics = Statistics(pieces(train, targets=True), shape[-1])
    if scale is None:
        _check_range(statistics, dtype, "target")
        return Scaling.uniform(shape[-1])
    return statistics.scaling(scale, if_constant=1.0)


def _pixel_scale(dtype: np.dtype[Any]) -> float:
    return 1 / np.iinfo(dtype).max if dtype.kind == "u" and dtype.itemsize <= 2 else 1.0


def _check_range(statistics: Statistics, dtype: np.dtype[Any], what: str) -> None:
    largest = np.maximum(-statistics.low, statistics.high)
    if largest.max() > float(np.finfo(dtype).max):
        raise DataError(
            f"{what} column {largest.argmax()} reaches {largest.max():.3g}, which {dtype} cannot "
            "hold. Use " + advice("scale", "auto") + " or " + advice("dtype", "float64") + "."
        )


def pieces(train: Dataset, targets: bool) -> Iterator[Array]:
    """The inputs or the targets, in the same pieces whatever kind of data holds them."""
    whole, indices = whole_of(train)
    shape = (train.target_shape if targets else train.input_shape) or ()
    images = len(shape) == len(train.input_shape) == 3
    if images and (math.prod(shape) > LARGE_IMAGE or train.own_sizes):
        yield from _blocks(train, range(len(train)), targets)
        return
    if isinstance(whole, ArrayDataset):
        rows = whole.y if targets and whole.y else whole.x
        yield from rows.pieces(indices)
        return
    step = max(1, PIECE // math.prod(shape))
    for start in range(0, len(train), step):
        still_working(f"sample {start + 1:,} of {len(train):,}")
        part = range(start, min(len(train), start + step))
        yield np.array([train.target(i) if targets else train.sample(i)[0] for i in part])

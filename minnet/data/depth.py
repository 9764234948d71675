"""Keeping pixels on the scale that a model was trained on.

A 16-bit image does not say how many of those bits its camera uses. Only its values hint at that.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.arrays import ArrayDataset
from minnet.data.dataset import Array, Dataset
from minnet.data.scaling import Scaling
from minnet.data.schema import Schema
from minnet.data.subset import View, whole_of
from minnet.errors import DataError
from minnet.notices import still_working

DIM = 2**14  # 16-bit images that stay below this may be from a camera with fewer bits
BRIGHTER = 32  # images this many times brighter than others are on another scale
FEW, MANY = 16, 256  # images are read to find the brightest pixel; and the darkest images
RECORDED = ("white", "pixel_peak", "peak_bits")  # in a model's details


def measure_depth(train: Dataset) -> dict[str, Any]:
    """What a model must know of its images' brightness, beyond their own `details`."""
    details, found = train.details(), dict[str, Any]()
    worth_reading = train.input_dtype != np.uint8 or not train.slow
    if worth_reading and not (train.measured or "pixel_peak" in details):
        found["pixel_peak"] = max(_peaks(train, FEW))
    bits = _bits(details, train.input_dtype)
    fills = (details | found).get("pixel_peak", 0) >= DIM
    if (bits == 16 and fills) or (bits == 8 and "white" in details):  # that is, cut from 16
        found["peak_bits"] = _by_bits(_peaks(train, MANY, 2 ** (bits - 1))).tolist()
    return found


def with_depth_of(origin: Schema, schema: Schema) -> Schema:
    """For a model that has taken over the weights and scaling of an `origin`."""
    if _bits(origin.details, origin.input_dtype) != 16 or "pixel_peak" not in origin.details:
        return schema
    own = {name: fact for name, fact in schema.details.items() if name not in RECORDED}
    theirs = {name: fact for name, fact in origin.details.items() if name in RECORDED}
    return replace(schema, details=own | theirs)


def on_trained_scale(schema: Schema, data: Dataset) -> Schema:
    """The schema, with its scaling adjusted for images of another depth. Those whose scale cannot
    be known, and seems to be another, are refused."""
    data = source = whole_of(data)[0]  # a part of a split may be dark by chance
    while isinstance(source, View):
        source = source.whole
    dtype = source.x.dtype if isinstance(source, ArrayDataset) else source.input_dtype
    trained, given = _bits(schema.details, schema.input_dtype), _bits(source.details(), dtype)
    white = _white(schema.details, trained)
    own = getattr(source, "white", 255 if dtype == np.uint8 else 0)  # files may have been told
    if trained and given and (own or given != trained):
        own = own or _white({"pixel_peak": max(_peaks(data, FEW, DIM))}, given)
        white = white or own * (given == trained)
        if not (white and own):
            raise DataError(
                f"the model was trained on {trained}-bit images and these are {given}-bit, and "
                "the 16-bit ones are not known to fill their range. Convert them to the training "
                "images' depth; or read them from files, and say how many bits their camera gives, "
                "as in " + advice("bits", 12)
            )
        ratio, inputs = white / own, schema.inputs
        if ratio == 1:
            return schema
        inputs = Scaling(inputs.shift / ratio, inputs.scale * ratio)
        return replace(schema, inputs=inputs, input_fill=schema.input_fill / ratio)
    if not (trained and given):
        _check_brightness(schema.details, trained, data)
    if trained == 16 and white != 65_535:
        _check_not_deeper(schema.details.get("pixel_peak", DIM), data)
    if "peak_bits" in schema.details and (given or dtype.kind == "i"):
        _check_not_shallower(schema.details["peak_bits"], data, DIM >> (16 - trained))
    return schema


def _bits(details: Mapping[str, Any], dtype: Any) -> int:
    """8 or 16 for unsigned pixels, even if no-data has made floats of them; otherwise 0."""
    bits = details.get("bits") or 8 * np.dtype(dtype).itemsize * (np.dtype(dtype).kind == "u")
    return bits if bits in (8, 16) else 0


def _white(details: Mapping[str, Any], bits: int) -> int:
    """The value of white, or 0 if that is not known."""
    fills = details.get("pixel_peak", 0) >= DIM
    return 255 if bits == 8 else int(details.get("white", 65_535 * fills))


def _peaks(images: Dataset, most: int, enough: float = math.inf) -> Iterator[float]:
    """The largest magnitude in each of at `most` so many images, sought until it is `enough`."""
    for index in range(0, len(images), math.ceil(len(images) / most)):
        image, peak = images.open(index), 0.0
        for rows, columns in image.size.blocks():
            still_working(f"image {index + 1:,} of {len(images):,}, row {rows.start:,}")
            values = np.abs(image.pixels(rows, columns))
            peak = float(np.fmax.reduce(values, axis=None, initial=peak))  # which passes over NaN
            if peak >= enough:
                break
        yield peak


def _by_bits(peaks: Iterable[float]) -> Array:
    """How many of the peaks need 1 bit, 2 bits, and so on up to 16. Black images say nothing."""
    return np.bincount([int(peak).bit_length() for peak in peaks], minlength=17)[1:]


def _check_not_shallower(trained: list[int], data: Dataset, dim: int) -> None:
    """Refuse images that are all dim, if training seldom or never had any nearly as dark."""
    peaks = []
    for peak in _peaks(data, MANY, dim):
        if peak >= dim:
            return
        peaks.append(peak)
    # For each level: the images that stay below it, and those in training below twice that.
    these, those = _by_bits(peaks).cumsum()[:-1], np.cumsum(trained)[1:]
    if ((these > 4 * those) & (those < those[-1] / 10)).any():
        likely = 12 if max(peaks) < dim / 4 else 14
        raise DataError(
            "the model was trained on images that fill their range, and these are far darker, as "
            "from a camera with fewer bits. Read them from files with "
            + advice("bits", likely)
            + ", or with "
            + advice("bits", 16)
            + " if they are only dark; or give arrays of "
            "floats, on the training images' scale"
        )


def _check_not_deeper(trained: float, data: Dataset) -> None:
    """Refuse images that fill 16 bits, where training had a camera of 12 or 14."""
    bright = max(DIM, 4 * trained)
    # One bright image among dim ones shows nothing, so all that are looked at must be.
    if trained < DIM and all(peak > bright for peak in _peaks(data, 2)):
        raise DataError(
            f"the model was trained on 16-bit images that reach only {trained:,.0f}, and these "
            f"reach {max(_peaks(data, FEW)):,.0f}. Rescale them to the training camera's range; or "
            "if they are on its scale, and only brighter, read them from files with "
            + advice("bits", 16)
        )


def _check_brightness(details: Mapping[str, Any], bits: int, data: Dataset) -> None:
    """Refuse pixels from 0 to 1 where training had 0 to 255, and the reverse."""
    trained = details.get("pixel_peak", 255.0 if bits == 8 else None)
    if not isinstance(trained, float) or not trained > 0 or (data.measured and not bits):
        return
    given = max(_peaks(data, FEW))
    too_bright = given > (2 * 255 if bits == 8 else BRIGHTER * max(trained, 1))
    too_dark = trained > BRIGHTER and 0 < given <= 1 and data.input_dtype.kind == "f"
    if too_bright or (too_dark and max(_peaks(data, len(data))) <= 1):
        raise DataError(
            f"the model was trained on images that reach {trained:.3g}, and scales its inputs "
            f"itself, but these reach {given:.3g}. Give them on the scale, or with the bits, that "
            "the training images had."
        )

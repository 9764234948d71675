"""The options for images and masks: as the user gives them, and as a model remembers them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data.images.colors import read_colors, read_groups, read_names
from minnet.data.images.masks import MID_GREY
from minnet.data.images.pixels import BACKGROUNDS, parse_size
from minnet.data.windows import Size
from minnet.errors import DataError, UsageError

OWN = "own"  # the size that leaves each image as it is
EDITION = 2  # of the way that files are read. Records without one mean Reading.former
DEEP_BITS = (10, 12, 14, 16)  # of cameras, all kept in 16-bit files
CHOICES: dict[str, tuple[Any, ...]] = {
    "bits": (8, *DEEP_BITS, 32, 64),
    "pages": ("auto", "samples", "channels", "first"),
    "background": tuple(BACKGROUNDS),
}
FIRST_DEFAULTS = {"pages": "first", "background": "none"}  # all that minnet 0.1 could do
TABLE_OPTIONS = ("colors", "names", "groups")  # remembered as lists of pairs, never as paths
IMAGE_OPTIONS = ("size", "channels", "no_data", *CHOICES)


@dataclass(frozen=True)
class ImageOptions:
    """None leaves a choice to the files."""

    size: Size | str | None = None
    channels: int | None = None
    bits: int | None = None
    pages: str | None = None
    background: str | None = None
    no_data: tuple[float, ...] | None = ()  # see Reading
    bands: bool | None = None  # see PixelFormat
    white: int | None = None
    peak: float | None = None  # the brightest value seen in a model's 16-bit images
    for_model: bool = False  # the format is a model's
    former: bool = False

    def changed(self, **given: Any) -> "ImageOptions":
        """With the options that the user gave, checked. Those that are None stay as they are."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, choices in CHOICES.items():
            if given.get(name, choices[0]) not in choices:
                listed = ", ".join(map(str, choices))
                raise UsageError(advice(name) + f" is one of {listed}; not {given[name]!r}")
        if "channels" in given:
            if not isinstance(channels := given["channels"], int | np.integer) or channels < 1:
                raise UsageError(advice("channels") + f" is 1 or more, not {channels!r}")
            given |= {"channels": int(channels), "bands": None}
        if "size" in given:
            given["size"] = OWN if str(given["size"]).lower() == OWN else parse_size(given["size"])
        if "no_data" in given:
            given["no_data"] = _parse_no_data(given["no_data"])
        if (bits := given.get("bits")) in DEEP_BITS:  # a model keeps its depth, and learns theirs
            given |= {"white": 2**bits - 1, "bits": self.bits if self.for_model else 16}
        elif bits == 8:
            given["white"] = self.white or 65_535
        return replace(self, **given)

    @staticmethod
    def like(details: Mapping[str, Any]) -> "ImageOptions":
        """From a data set's `details()`, or from just the shape and type of a model's inputs."""
        shape = tuple(details.get("input_shape") or ())
        shape = (*shape, 1) if len(shape) == 2 else shape
        if len(shape) != 3:
            raise UsageError(
                f"this model takes inputs of shape {shape}, which no image file holds: "
                "an image is (height, width, channels)"
            )
        dtype, from_files = details.get("dtype", details.get("input_dtype")), "reader" in details
        floats = dtype in ("float32", "float64")
        settings: dict[str, Any] = {"bits": None if floats else 16 if dtype == "uint16" else 8}
        if from_files:  # a record without these keys is from before they were options
            settings |= FIRST_DEFAULTS
        settings |= {name: details[name] for name in CHOICES if name in details}
        # Masks are predicted at the image's size unless the training images were resized.
        size = details.get("size")
        own = size == OWN or (size is None and details.get("reader") == "segmentation")
        try:
            return replace(
                ImageOptions().changed(
                    size=OWN if own else shape[:2],
                    channels=shape[2],
                    no_data=details.get("no_data_values"),
                    **settings,
                ),
                bands=bool(details.get("bands")) if from_files else None,
                white=int(details.get("white", 0)) or None,
                peak=float(details.get("pixel_peak") or 0),
                for_model=True,
                former=from_files and "edition" not in details,
            )
        except (UsageError, TypeError, ValueError) as error:
            raise DataError("the model's record of how its images were read is damaged") from error


def _parse_no_data(marks: Any) -> tuple[float, ...] | None:
    if marks is False or str(marks).lower() in ("none", "[]"):
        return None
    try:
        listed = marks.split(",") if isinstance(marks, str) else np.ravel(marks)
        return tuple(float(str(mark)) for mark in listed)
    except ValueError:
        raise UsageError(
            advice("no_data") + f" is a pixel value, several of them, or none; not {marks!r}"
        ) from None


@dataclass(frozen=True)
class MaskOptions:
    """As `read_segmentation` describes them."""

    ignore: Any = None
    colors: Any = None
    groups: Any = None
    names: Any = None
    threshold: Any = None
    palette: str | None = None
    mask_suffix: str | None = None
    skip_unpaired: bool = False
    black_drawn: bool | None = None  # see MaskDecoder
    keeps_no_data: bool = False
    literal: bool | None = None  # as in minnet 0.1: specks are classes, and black is always 0

    def checked(self) -> "MaskOptions":
        """With the threshold as a grey level, and the three tables read."""
        threshold = self.threshold
        by_value = self.names is not None or threshold or self.palette == "indices"
        if self.colors is not None and by_value:
            raise UsageError(
                advice("colors") + " reads masks by colour, and names, a threshold or a palette's "
                "indices read them by value. Give one or the other"
            )
        if self.palette not in (None, "indices", "colors"):
            raise UsageError(f'palette is "indices" or "colors", not {self.palette!r}')
        if threshold is None or isinstance(threshold, bool):
            threshold = MID_GREY if threshold else None
        elif not isinstance(threshold, int | np.integer) or not 1 <= threshold <= 65_535:
            raise UsageError(f"threshold is the lowest white level, such as 128, not {threshold!r}")
        if not isinstance(self.mask_suffix, str | None):
            raise UsageError(f'mask_suffix is text such as "_L", not {self.mask_suffix!r}')
        return replace(
            self,
            threshold=None if threshold is None else int(threshold),
            names=None if self.names is None else read_names(self.names),
            colors=None if self.colors is None else read_colors(self.colors),
            groups=None if self.groups is None else read_groups(self.groups),
        )

    @staticmethod
    def like(details: Mapping[str, Any]) -> "MaskOptions":
        """The reverse of `Legend.remembered`, from a data set's `details()`."""
        try:
            saved = dict(details.get("options", {}))
            plain = vars(MaskOptions()).keys() - TABLE_OPTIONS
            options: dict[str, Any] = {name: saved[name] for name in plain if name in saved}
            options["literal"] = saved.get("literal", bool(saved) and "black_drawn" not in saved)
            options |= {name: dict(saved[name]) for name in TABLE_OPTIONS if saved.get(name)}
        except (TypeError, ValueError) as error:
            raise DataError("the model's record of how its masks were read is damaged") from error
        return MaskOptions(**options)

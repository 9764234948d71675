"""The options for images and masks: as the user gives them, and as a model remembers them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from minnet import older
from minnet.advice import advice
from minnet.data.images.colors import read_colors, read_groups, read_names
from minnet.data.images.raster import parse_size
from minnet.data.windows import Size
from minnet.errors import DataError, UsageError

OWN = "own"  # the size that leaves each image as it is
EDITION = 2  # of the way that files are read
MID_GREY = 128
DTYPES = {8: np.uint8, 16: np.uint16, 32: np.float32, 64: np.float64}  # by bits
DEEP_BITS = (10, 12, 14, 16)  # of cameras, all kept in 16-bit files
BACKGROUNDS = {"white": 1.0, "black": 0.0, "grey": 0.5, "none": None}  # as shares of white
CHOICES: dict[str, tuple[Any, ...]] = {
    "bits": (8, *DEEP_BITS, 32, 64),
    "pages": ("auto", "samples", "channels", "first"),
    "background": tuple(BACKGROUNDS),
}
IMAGE_OPTIONS = ("size", "channels", "no_data", *CHOICES)
TABLE_OPTIONS = ("colors", "names", "groups")  # remembered as lists of pairs, never as paths


@dataclass(frozen=True)
class ImageOptions:
    """How files become samples. Detection fills in what is empty, and reading obeys the result."""

    size: Size | str | None = None  # it stays None if the files have one size, and keep it
    channels: int = 0
    bits: int = 0
    pages: str = ""
    background: str = ""  # what shows through transparent pixels; "none" drops the alpha
    no_data: tuple[float, ...] | None = ()  # besides what files declare; None heeds only NaN
    bands: bool | None = None  # channels are the file's bands as they are, not grey or RGB
    gaps: bool = True  # files may mark pixels as without data, so whole numbers come as floats
    white: int = 0  # the 16-bit value that stands for 255, if `bits` has ever said so
    peak: float = 0  # the brightest value seen in 16-bit images: a model's, or else these
    scale_known: bool = False  # `bits` was given for these very files, or they are all 8-bit
    for_model: bool = False  # the options are a model's
    former: bool = False  # as before minnet 0.3, whose models and runs depend on it

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.gaps and self.bits <= 16 else DTYPES[self.bits])

    @property
    def resize_to(self) -> Size | None:
        return self.size if isinstance(self.size, Size) else None

    @property
    def heeds_gaps(self) -> bool:
        """Whether pixels without data are NaN, and are left out of resizing and of masks."""
        return self.dtype.kind == "f" and not self.former

    @property
    def clear_is_gap(self) -> bool:
        """Whether what is transparent in a map has no data, rather than alpha being a channel."""
        return self.channels in (0, 1, 3) and not self.bands and self.background != "none"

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
            depth = self.bits if self.for_model else 16
            given |= {"white": 2**bits - 1, "bits": depth, "scale_known": True}
        elif bits == 8:
            given |= {"white": self.white or 65_535, "scale_known": True}
        return replace(self, **given)

    def remembered(self) -> dict[str, Any]:
        """As JSON, which `like` reads back."""
        always = {name: getattr(self, name) for name in ("channels", "bands", *CHOICES)}
        at_times = {
            "edition": None if self.former else EDITION,
            "no_data_values": None if self.no_data == () else list(self.no_data or ()),
            "white": self.white or None,
            "pixel_peak": self.peak or None,
        }
        always["size"] = list(self.size) if isinstance(self.size, Size) else self.size
        return always | {name: value for name, value in at_times.items() if value is not None}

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
        details, dtype = older.image_record(details), details.get("dtype")
        bits = None if dtype in ("float32", "float64") else 16 if dtype == "uint16" else 8
        given = {"bits": bits} | {name: details[name] for name in CHOICES if name in details}
        # Masks are predicted at the image's size unless the training images were resized.
        size = details.get("size")
        own = size == OWN or (size is None and details.get("reader") == "segmentation")
        try:
            return replace(
                ImageOptions().changed(
                    size=OWN if own else shape[:2],
                    channels=shape[2],
                    no_data=details.get("no_data_values"),
                    **given,
                ),
                bands=details.get("bands"),
                white=int(details.get("white", 0)),
                peak=float(details.get("pixel_peak") or 0),
                scale_known=False,
                for_model=True,
                former=details.get("edition", EDITION) < EDITION,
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
    """As `read_segmentation` describes them. The last three are only ever remembered."""

    ignore: Any = None
    colors: Any = None
    groups: Any = None
    names: Any = None
    threshold: Any = None
    palette: str | None = None
    mask_suffix: str | None = None
    skip_unpaired: bool = False
    black_drawn: bool = False  # see Masks
    keeps_no_data: bool = False
    literal: bool = False  # as in minnet 0.1: specks are classes, and black is always 0

    def changed(self, **given: Any) -> "MaskOptions":
        """With the options that the user gave, checked, and with the three tables read."""
        if given.get("colors"):
            given = dict.fromkeys(("names", "palette", "threshold")) | given
        elif given.get("names") or given.get("threshold"):
            given["colors"] = None
        new = replace(self, **given)
        threshold = new.threshold
        by_value = new.names is not None or threshold or new.palette == "indices"
        if new.colors is not None and by_value:
            raise UsageError(
                advice("colors") + " reads masks by colour, and names, a threshold or a palette's "
                "indices read them by value. Give one or the other"
            )
        if new.palette not in (None, "indices", "colors"):
            raise UsageError(f'palette is "indices" or "colors", not {new.palette!r}')
        if threshold is None or isinstance(threshold, bool):
            threshold = MID_GREY if threshold else None
        elif not isinstance(threshold, int | np.integer) or not 1 <= threshold <= 65_535:
            raise UsageError(f"threshold is the lowest white level, such as 128, not {threshold!r}")
        if not isinstance(new.mask_suffix, str | None):
            raise UsageError(f'mask_suffix is text such as "_L", not {new.mask_suffix!r}')
        return replace(
            new,
            threshold=None if threshold is None else int(threshold),
            names=None if new.names is None else read_names(new.names),
            colors=None if new.colors is None else read_colors(new.colors),
            groups=None if new.groups is None else read_groups(new.groups),
        )

    @staticmethod
    def like(details: Mapping[str, Any]) -> "MaskOptions":
        """The reverse of `Legend.remembered`, from a data set's `details()`."""
        try:
            saved = older.mask_record(dict(details.get("options", {})))
            saved |= {name: dict(saved[name]) for name in TABLE_OPTIONS if saved.get(name)}
            return MaskOptions(**saved)
        except (TypeError, ValueError) as error:
            raise DataError("the model's record of how its masks were read is damaged") from error

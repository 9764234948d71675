"""The formats that are decoded whole, by Pillow: PNG, JPEG, BMP, GIF, WebP and PNM."""

import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minnet.data.dataset import Array
from minnet.data.images.files import FORMATS_TEXT, PathLike
from minnet.data.images.raster import (
    ORIENTATION_TAG,
    PIXEL_LIMIT,
    UPRIGHT,
    Raster,
    array_raster,
    check_pixels,
    reading,
)
from minnet.data.windows import Size
from minnet.errors import DataError

# Only these decoders see a file. Some of Pillow's others run programs. TIFF is for the colour
# spaces that Pillow converts to RGB, such as CMYK.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's name for so many channels
# Bytes 24 and 25 of a PNG give its depth and kind. Pillow would cut these kinds to 8 bits.
DEEP_PNG_BANDS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}
END_MARKERS = {"PNG": b"IEND\xaeB`\x82", "GIF": b"\x00;", "JPEG": b"\xff\xd9", "MPO": b"\xff\xd9"}
LENGTH_AT = {"BMP": 2, "WEBP": 4}  # where the header gives the file's length


class Picture(Raster):
    """Described from the open `file`, and if `eager` decoded too, which saves opening it again.

    With `labels`, palette indices stay, and no one value is transparent.
    """

    def __init__(
        self, path: PathLike, file: BinaryIO, labels: bool, page: int, eager: bool = False
    ) -> None:
        self.path, self._labels, self._page = path, labels, page
        image = self._open(file)
        self._describe(image, file)
        self.ends_properly = self.tiff or _ends_properly(
            image.format, file
        )  # tifffile checks those
        if self.lossy and not self.ends_properly:
            self.coverage = _appended_mask(path, file, self.stored_size)
        self._decoded = self._decode(image) if eager else None

    def _describe(self, image: Any, file: BinaryIO) -> None:
        from PIL.Image import Image

        self.stored_size, self.tiff = Size(image.height, image.width), image.format == "TIFF"
        with suppress(Exception):  # damaged EXIF data counts as none, as it does in a viewer
            # Not image.getexif(): a PNG's own method decodes every pixel to look behind them.
            exif = Image.getexif(image) if image.info or self.tiff else dict[int, Any]()
            orientation = int(exif.get(ORIENTATION_TAG, UPRIGHT))
            self.orientation = orientation if 1 <= orientation <= 8 else self.orientation
        if self.tiff:  # Pillow turns a TIFF as it loads, and only some versions say so beforehand
            self.stored_size = Size(height=image.tag_v2[257], width=image.tag_v2[256])
            self.stored_size, self.orientation = self.size, UPRIGHT
        grey = image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB"
        self.alpha = image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info
        self.dtype = np.dtype(np.uint8)
        if image.mode.startswith(("I", "F")):
            self.dtype, self.alpha = np.dtype(np.float32 if image.mode == "F" else np.uint16), False
        elif image.format == "PNG" and (bands := DEEP_PNG_BANDS.get(_bytes_at(file, 24, 2))):
            self.dtype, grey, self.alpha = np.dtype(np.uint16), bands == 2, bands != 3
        self.bands = 1 if grey else 3
        self.lossy = image.format in ("JPEG", "MPO")  # phones append further pictures to a JPEG
        self.animated = image.format in ("PNG", "GIF", "WEBP") and image.is_animated
        self.cut = self.bits == 8 and _is_deep(image)
        # Pillow holds 4 bytes a pixel: as decoded, converted and copied. Some decoders keep a
        # whole picture of their own as well, and the file.
        self.held_bytes = 12 * self.size.pixels
        if image.format in ("TIFF", "WEBP") or "progressive" in image.info or self.bits > 8:
            self.held_bytes += self.held_bytes + 2 * os.path.getsize(self.path)
        if self._labels and image.mode == "P":  # last, since this loads the image
            colors = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
            self.palette = np.pad(colors, ((0, 256 - len(colors)), (0, 0)))

    def decoded(self) -> Any:
        """A Pillow image, or an array for what Pillow would cut to 8 bits."""
        if self._decoded is None:  # cached_property would let only one thread decode at a time
            with reading(self.path), open(self.path, "rb") as file:
                self._decoded = self._decode(self._open(file))
        return self._decoded

    def _decode(self, image: Any) -> Any:
        if self.bits == 16 and self.stored_bands > 1:
            from imagecodecs import png_decode

            return png_decode(Path(self.path).read_bytes())[:, :, : self.stored_bands]
        image.load()
        mode = image.mode if self.bits > 8 or self.palette is not None else MODES[self.stored_bands]
        return image if image.mode == mode else image.convert(mode)

    def stored(self, rows: slice, columns: slice) -> Array:
        image, box = self.decoded(), (columns.start, rows.start, columns.stop, rows.stop)
        if isinstance(image, np.ndarray):
            return image[rows, columns]
        pixels = np.asarray(image if box == (0, 0, *image.size) else image.crop(box))
        return np.atleast_3d(pixels).astype(self.dtype, copy=False)

    def _open(self, file: BinaryIO) -> Any:
        """Given a name, Pillow would map raw files, and one that shrinks would kill the process."""
        from PIL import Image, UnidentifiedImageError

        try:
            image = Image.open(file, formats=FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise DataError(f"{self.path} is too large: {PIXEL_LIMIT}") from error
        except UnidentifiedImageError as error:
            raise DataError(
                f"{self.path} is not an image in a format that minnet reads ({FORMATS_TEXT}), "
                "or its start is missing. Convert, replace or remove it"
            ) from error
        if self._page:
            image.seek(self._page)
        self.clear = image.info.get("transparency")
        if self._labels:
            image.info.pop("transparency", None)
        check_pixels(self.path, Size(image.height, image.width))
        return image


def _ends_properly(kind: str, file: BinaryIO) -> bool:
    """Whether the file is as long as its header says, or ends with its format's end marker."""
    length = file.seek(0, os.SEEK_END)
    if kind in LENGTH_AT:
        return 0 < int.from_bytes(_bytes_at(file, LENGTH_AT[kind], 4), "little") <= length
    return _bytes_at(file, max(length - 8, 0), 8).endswith(END_MARKERS.get(kind, ()))


def _appended_mask(path: PathLike, file: BinaryIO, size: Size) -> Raster | None:
    """GDAL follows a JPEG with a compressed bit for each pixel, and then the JPEG's length."""
    length = file.seek(0, os.SEEK_END)
    end = int.from_bytes(_bytes_at(file, length - 4, 4), "little")
    if not 2 < end < length or _bytes_at(file, end - 2, 3) != END_MARKERS["JPEG"] + b"x":
        return None
    packed = zlib.decompressobj().decompress(_bytes_at(file, end, length), size.pixels // 8 + 1)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return array_raster(path, bits[: size.pixels].reshape(size))


def _is_deep(image: Any) -> bool:
    """Whether a PPM's highest value, or a TIFF's bits for each sample, take more than a byte."""
    if image.format == "PPM" and image.mode == "RGB":
        decoder, _, _, arguments = image.tile[0]
        return bool(decoder != "raw" and arguments[-1] > 255)
    return bool(image.format == "TIFF" and max(image.tag_v2.get(258, (1,))) > 8)


def _bytes_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)

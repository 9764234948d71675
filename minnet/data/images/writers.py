"""Writing predictions: masks, overlays and probability maps. A TIFF is never held whole."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from minnet.data.dataset import IGNORED, Array, Label
from minnet.data.images.colors import class_colors, palette_entries
from minnet.data.images.converting import converted, nearest
from minnet.data.images.files import JPEG_EXTENSIONS, TIFF_EXTENSIONS, PathLike
from minnet.data.images.opening import open_images
from minnet.data.images.options import ImageOptions
from minnet.data.images.raster import Raster, SizeLike, parse_size
from minnet.data.images.tiff import METADATA_TAG, NO_DATA_TAG, open_tiff
from minnet.data.windows import BLOCK_PIXELS, Size
from minnet.errors import StorageError, UsageError

SOFTWARE = "minnet"  # by which `minnet predict` tells its own files from photos
TILE = 256  # the side of a TIFF's tiles

ReadRows = Callable[[slice], Array]


@dataclass(frozen=True)
class Prediction:
    """One image's class indices or probabilities, which need not be in memory."""

    read: ReadRows
    size: Size  # as predicted
    full_size: Size  # as it is to be written
    photo: Callable[[], Raster] | None = None  # opens it

    def delivered(self, probabilities: bool = False) -> ReadRows:
        """At full size, with -1 or NaN where the photo has no data."""
        down, across = map(nearest, self.size, self.full_size)
        photo = self.photo and self.photo()

        def read(rows: slice) -> Array:
            taken = down[rows]
            part = self.read(slice(taken[0], taken[-1] + 1))
            part = part if probabilities or part.ndim == 2 else part.argmax(axis=2)
            part = part[np.ix_(taken - taken[0], across)]
            if photo and photo.has_gaps:
                part[photo.gaps(rows, self.full_size.whole[1])] = np.nan if probabilities else -1
            return np.asarray(part)

        return read


def write_mask(
    path: PathLike,
    indices: Array,
    classes: Sequence[Label],
    details: Mapping[str, Any] | None = None,
    size: SizeLike | None = None,
    *,
    photo: PathLike | None = None,
) -> None:
    """Write (H, W) class indices as a palette PNG or TIFF, of `size` or to lie over its `photo`.

    Given the photo, the mask has its size, its position on a map and its pixels without data.
    Pixels hold the values that the training masks had, or else the class indices; -1 becomes the
    highest value that no class has. Values above 255 need 16-bit grey, which has no palette.
    """
    if Path(path).suffix.lower() not in (".png", *TIFF_EXTENSIONS):
        raise UsageError(f"a mask is a PNG or a TIFF, so its name must end in .png or .tif: {path}")
    page = _page(path, indices, classes, details or {}, photo, size)
    if page.photo and page.photo().position.tags and Path(path).suffix.lower() == ".png":
        raise UsageError(f"a PNG cannot hold the position of {photo}. Name the mask .tif")
    write_masks(path, [page], classes, details or {})


def write_overlay(
    path: PathLike,
    photo_path: PathLike,
    indices: Array,
    classes: Sequence[Label],
    details: Mapping[str, Any] | None = None,
) -> None:
    """Write the upright photo, at its own size, mixed half and half with its classes' colours."""
    page = _page(path, indices, classes, details or {}, photo_path, None)
    write_overlays(path, [page], classes, details or {})


def _page(
    path: PathLike,
    indices: Array,
    classes: Sequence[Label],
    details: Mapping[str, Any],
    photo: PathLike | None,
    size: SizeLike | None,
) -> Prediction:
    indices = np.asarray(indices)
    if indices.ndim != 2 or indices.dtype.kind not in "iu" or indices.size == 0:
        raise UsageError(
            f"a mask is (height, width) class indices, not {indices.dtype} of {indices.shape}"
        )
    if indices.min() < IGNORED or indices.max() >= len(classes):
        raise UsageError(
            f"the mask holds {indices.min()} to {indices.max()}, and there are {len(classes)} "
            "classes. Pass class indices, not the labels themselves"
        )
    own, read = Size(*indices.shape), lambda rows: indices[rows].astype(np.int16)
    if photo is None:
        return Prediction(read, own, own if size is None else parse_size(size))
    if os.path.exists(path) and os.path.samefile(path, photo):
        raise UsageError(f"this would replace the photo {photo}. Write it elsewhere")
    options = ImageOptions.like({"input_shape": [1, 1, 3], **details})
    raster = open_images(photo, replace(options, former=False))[0]
    if size is not None and parse_size(size) != raster.size:
        raise UsageError(f"to lie over {photo}, a mask must be {raster.size}. Leave out its size")
    return Prediction(read, own, raster.size, lambda: raster)


def write_masks(
    path: PathLike, pages: Sequence[Prediction], classes: Sequence[Label], details: Any
) -> None:
    """One file, as `write_mask` describes it. Only a TIFF can have several pages."""
    known = {label: entry.get("value") for label, entry in palette_entries(details).items()}
    values: Any = [known.get(label) if isinstance(label, str) else label for label in classes]
    sound = all(value is not None and value % 1 == 0 and 0 <= value < 65_535 for value in values)
    values = list(map(int, values if sound else range(len(classes))))
    void = max(set(range(256)) - set(values), default=65_535)
    blocks = ((page.delivered(), page.full_size.blocks()) for page in pages)
    has_void = any((read(rows) == IGNORED).any() for read, some in blocks for rows, _ in some)
    palette = None
    if max(values) <= 255 and (void <= 255 or not has_void):
        palette = np.zeros((256, 3), np.uint8)
        palette[values] = class_colors(classes, details)
    lookup = np.array([*values, void]).astype("u2" if palette is None else "u1")  # -1 is the last

    def pixels(page: Prediction) -> ReadRows:
        indices = page.delivered()
        return lambda rows: lookup[indices(rows)]

    _save(Path(path), pages, pixels, palette, void if has_void else None)


def write_overlays(
    path: PathLike, pages: Sequence[Prediction], classes: Sequence[Label], details: Any
) -> None:
    from PIL import Image

    tints = [(*color, 128) for color in class_colors(classes, details)]
    lookup = np.array([*tints, (0, 0, 0, 0)], np.uint8)  # the last is for -1

    def pixels(page: Prediction) -> ReadRows:
        assert page.photo is not None
        shown, indices = _shown(page.photo(), details.get("background", "none")), page.delivered()

        def read(rows: slice) -> Array:
            photo, tint = Image.fromarray(shown(rows)), Image.fromarray(lookup[indices(rows)])
            photo.paste(tint, mask=tint)
            return np.asarray(photo)

        return read

    _save(Path(path), pages, pixels)


def write_probabilities(
    path: PathLike, pages: Sequence[Prediction], classes: Sequence[Label], details: Any
) -> None:
    """A float32 TIFF with a band for each class, named after it."""
    item = '<Item name="DESCRIPTION" sample="{}" role="description">{}</Item>'
    # GDAL escapes this text twice.
    items = "".join(item.format(at, escape(escape(str(one)))) for at, one in enumerate(classes))
    names = f"<GDALMetadata>{items}</GDALMetadata>".encode("ascii", "xmlcharrefreplace")
    tags = [(METADATA_TAG, "s", 0, names)]
    _save(Path(path), pages, lambda page: page.delivered(probabilities=True), None, np.nan, tags)


def is_prediction(path: PathLike) -> bool:
    """Whether minnet wrote this file."""
    from PIL.PngImagePlugin import PngImageFile

    with suppress(Exception), open_tiff(path) as file:  # what cannot be read is not minnet's
        return bool(file.pages.first.software == SOFTWARE)
    with suppress(Exception), PngImageFile(os.fspath(path)) as image:
        return image.info.get("Software") == SOFTWARE
    return False


def _shown(raster: Raster, background: str) -> ReadRows:
    """A photo as RGB bytes. Deeper pixels are stretched over the range that the photo uses."""
    deep, columns = raster.bits > 8, raster.size.whole[1]
    read = converted(raster, ImageOptions(None, 3, raster.bits, background=background, gaps=deep))
    if not deep:
        return lambda rows: read(rows, columns)
    low = high = np.nan
    for block in raster.size.blocks():
        values = read(*block).ravel()
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    factor = 255 / (high - low) if high > low else 0
    return lambda rows: np.nan_to_num((read(rows, columns) - low) * factor).round().astype(np.uint8)


def _save(
    path: Path,
    pages: Sequence[Prediction],
    pixels: Callable[[Prediction], ReadRows],
    palette: Array | None = None,
    void: float | None = None,
    tags: Sequence[Any] = (),
) -> None:
    """Written beside the file and renamed, so that a failure leaves no half of a picture."""
    from tifffile import TiffWriter

    suffix, partial = path.suffix.lower(), path.with_name(f".{secrets.token_hex(8)}.partial")
    if suffix not in (".png", *JPEG_EXTENSIONS, *TIFF_EXTENSIONS):
        raise UsageError(f"the name of a picture must end in .png, .jpg or .tif: {path}")
    tags = [*tags] if void is None else [*tags, (NO_DATA_TAG, "s", 0, str(void))]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix in TIFF_EXTENSIONS:
            # An ordinary TIFF ends at 4 GiB.
            each = pixels(pages[0])(slice(0, 1))[0, 0].nbytes
            big = each * sum(page.full_size.pixels for page in pages) > 3 * 2**30
            with TiffWriter(partial, bigtiff=big) as file:
                for page in pages:
                    place = page.photo().position.tags if page.photo else ()
                    _add_page(file, page.full_size, pixels(page), palette, [*tags, *place])
        else:
            _save_picture(partial, pages[0].full_size, pixels(pages[0]), palette, void, suffix)
        partial.replace(path)
        sidecars = pages[0].photo().position.beside(path) if pages[0].photo else {}
        for sidecar, text in sidecars.items():
            sidecar.write_bytes(text)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _save_picture(
    path: Path, size: Size, read: ReadRows, palette: Array | None, void: Any, suffix: str
) -> None:
    from PIL import Image
    from PIL.PngImagePlugin import PngInfo

    image = Image.new(Image.fromarray(read(slice(0, 1))).mode, (size.width, size.height))
    for rows, _ in size.blocks():
        image.paste(Image.fromarray(read(rows)), (0, rows.start))
    if palette is not None:
        image.putpalette(palette.tobytes())
    stamp = PngInfo()
    stamp.add_text("Software", SOFTWARE)
    clear = {} if void is None else {"transparency": void}  # map programs take it for no data
    image.save(path, "PNG" if suffix == ".png" else "JPEG", quality=90, pnginfo=stamp, **clear)


def _add_page(file: Any, size: Size, read: ReadRows, palette: Array | None, tags: Any) -> None:
    first = read(slice(0, 1))
    floats, bands = first.dtype.kind == "f", first[0, 0].size
    height = 16 if floats else TILE  # of a row of tiles, which is held whole

    def tiles() -> Iterator[Array]:
        for rows, _ in size.blocks(height * size.width):
            parts = Size(rows.stop - rows.start, size.width).blocks(BLOCK_PIXELS // bands)
            band = np.concatenate(
                [read(slice(rows.start + part.start, rows.start + part.stop)) for part, _ in parts]
            )
            yield from (band[:, left : left + TILE] for left in range(0, size.width, TILE))

    kind = "rgb" if first.ndim == 3 and not floats else "minisblack"
    file.write(
        tiles(),
        shape=(size.height, *first.shape[1:]),
        dtype=first.dtype,
        tile=(height, TILE),
        photometric=kind if palette is None else "palette",
        planarconfig="contig" if first.ndim == 3 else None,
        colormap=None if palette is None else palette.T * np.uint16(257),
        compression="zlib",
        compressionargs={"level": 3},  # on a speckled mask the usual 6 is far slower, for 2% less
        software=SOFTWARE,
        metadata=None,
        extratags=tags,
        maxworkers=1,
    )

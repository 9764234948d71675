"""Where predicted masks go: beside one another in a folder, each named after its image."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from minnet.backend import Array
from minnet.cli.outputs import check_outputs
from minnet.cli.reading import is_images
from minnet.data.images import MAX_PIXELS, Photos, find_photos, writers
from minnet.data.images.opening import Catalog
from minnet.data.images.pairing import Affix
from minnet.data.windows import Size, length
from minnet.errors import DataError, StorageError, UsageError
from minnet.model import Model
from minnet.notices import announce, counted

MASK, OVERLAY, PROBABILITIES = "", "_overlay", "_probabilities"  # how the files' names end
WRITERS = {
    MASK: writers.write_masks,
    OVERLAY: writers.write_overlays,
    PROBABILITIES: writers.write_probabilities,
}
SPOOLED_BYTES = 2**22  # of one file's predictions wait in memory, and any more on disk


def find_inputs(inputs: list[str], folder: Path) -> list[str]:
    """The files and folders to read, less earlier predictions if --out lies within one."""
    for path in inputs:
        if not is_images(path):
            raise DataError(f"this model reads images, and {path} is not one")
    out = Path(os.path.realpath(folder))
    if not any(out.is_relative_to(os.path.realpath(os.path.expanduser(p))) for p in inputs):
        return inputs
    files = [
        str(file)
        for file in find_photos(inputs)
        if not (file.resolve().is_relative_to(out) and writers.is_prediction(file))
    ]
    return files or inputs


def without_masks(inputs: list[str], details: dict[str, Any]) -> list[str]:
    """Leave out masks that lie beside their images, named as they were in training."""
    naming = details.get("naming")
    if not isinstance(naming, dict) or naming.get("images") == naming.get("masks"):
        return inputs
    before, _, after = str(naming.get("masks")).partition("NAME")
    affix, files = Affix(before, after), list(find_photos(inputs))
    present = {(file.parent, file.stem) for file in files}

    def is_mask(file: Path) -> bool:
        name = affix.key(file.name)
        if name is None:
            return False
        return (file.parent, str(naming.get("images")).replace("NAME", name)) in present

    images = [str(file) for file in files if not is_mask(file)]
    if len(images) in (0, len(files)):
        return inputs
    announce(f"Left out {counted(len(files) - len(images), 'mask')} named {naming['masks']}.")
    return images


def write_masks(
    model: Model,
    photos: Photos,
    folder: Path,
    endings: list[str],
    overwrite: bool,
    resources: dict[str, Any],
) -> None:
    """Each file has its image's name, size, pages and position, and is written once it is known."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out takes a folder for the masks, and {folder} is a file")
    # Even an older model's masks show where there is no data.
    options = replace(photos.catalog.options, former=False, gaps=True)
    catalog = replace(photos.catalog, options=options)
    files = catalog.files()
    stems = _stems([photos.paths.name(samples[0]) for samples in files], endings)
    targets, sidecars = [], list[Path]()
    for stem, samples in zip(stems, files, strict=True):
        photo = catalog.open(samples[0])
        # A PNG is made whole in memory, and has no place for pages, floats or a position.
        usual = ".tif" if photo.tiff or photo.size.pixels > MAX_PIXELS else ".png"
        names = {end: stem + end + (".tif" if end == PROBABILITIES else usual) for end in endings}
        targets.append({end: os.path.join(folder, name) for end, name in names.items()})
        sidecars += [
            file for name in names.values() for file in photo.position.beside(folder / name)
        ]
    outputs = [Path(path) for paths in targets for path in paths.values()]
    check_outputs(outputs + sidecars, photos.paths, overwrite)
    try:
        with tempfile.SpooledTemporaryFile(SPOOLED_BYTES, dir=str(folder)) as spool:
            collector = _Collector(model, catalog, spool, zip(files, targets, strict=True))
            probabilities = PROBABILITIES in endings
            model.predict_rows(photos, collector.receive, probabilities=probabilities, **resources)
            collector.write_file()
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write to {folder}: {error.strerror or error}") from error


class _Collector:
    """Gathers the rows predicted for one file in `spool`, and writes it when the next begins.

    `files` gives each file's samples, and its paths by their endings.
    """

    def __init__(
        self,
        model: Model,
        catalog: Catalog,
        spool: IO[bytes],
        files: Iterator[tuple[range, dict[str, str]]],
    ) -> None:
        self.schema, self.catalog, self.spool, self.files = model.schema, catalog, spool, files
        self.samples, self.paths = next(files)
        self.sizes: dict[int, Size] = {}  # of the samples' masks, as far as they have come
        self.pixel = np.dtype(np.int8 if self.schema.outputs < 128 else np.int16)
        if PROBABILITIES in self.paths:
            self.pixel = np.dtype((np.float32, self.schema.outputs))

    def receive(self, index: int, top: int, rows: Array) -> None:
        """rows are (n, width) class indices, or (n, width, classes) probabilities."""
        if index not in self.samples:
            self.write_file()
            self.samples, self.paths = next(self.files)
        Path(self.paths[MASK]).parent.mkdir(parents=True, exist_ok=True)
        for row in rows:
            self.spool.write(row.astype(self.pixel.base).tobytes())
        self.sizes[index] = Size(top + len(rows), rows.shape[1])

    def write_file(self) -> None:
        pages, start = [], 0
        for index, size in self.sizes.items():
            read, photo = partial(self._read, start, size.width), partial(self.catalog.open, index)
            pages.append(writers.Prediction(read, size, self.catalog.size(index), photo))
            start += size.pixels
        for ending, path in self.paths.items():
            WRITERS[ending](path, pages, self.schema.classes or [], self.schema.details)
        self.sizes.clear()
        self.spool.seek(0)

    def _read(self, start: int, width: int, rows: slice) -> Array:
        self.spool.seek((start + rows.start * width) * self.pixel.itemsize)
        stored = self.spool.read(length(rows) * width * self.pixel.itemsize)
        return np.frombuffer(stored, self.pixel.base).reshape(-1, width, *self.pixel.shape)


def _stems(names: list[str], endings: list[str]) -> list[str]:
    """a.jpg gives a.png; but beside a.bmp, it gives a.jpg.png. Some disks ignore case."""
    names = [os.path.basename(name) if os.path.isabs(name) else name for name in names]

    def clashes(stems: list[str]) -> list[bool]:
        uses = Counter((stem + ending).casefold() for stem in stems for ending in endings)
        return [any(uses[(stem + ending).casefold()] > 1 for ending in endings) for stem in stems]

    short = [os.path.splitext(name)[0] for name in names]
    choices = zip(names, short, clashes(short), strict=True)
    stems = [name if clash else stem for name, stem, clash in choices]
    if any(left := clashes(stems)):
        raise DataError(
            f"the mask of {names[left.index(True)]} would have the same name as another's. "
            "Give each image once, and rename any that differ only in case"
        )
    return stems

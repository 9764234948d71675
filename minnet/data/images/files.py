"""Finding image files and their copies, and keeping many names in little memory."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minnet.data.dataset import Array
from minnet.errors import DataError, UsageError
from minnet.notices import counted, some, still_working, warn

PathLike = str | os.PathLike[str]

JPEG_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif")
TIFF_EXTENSIONS = (".tif", ".tiff", ".btf", ".tf8", ".svs")
OTHER_EXTENSIONS = (".png", ".bmp", ".gif", ".webp", ".pbm", ".pgm", ".ppm", ".pnm")
EXTENSIONS = JPEG_EXTENSIONS + TIFF_EXTENSIONS + OTHER_EXTENSIONS
ANNOTATION_EXTENSIONS = (".npy", ".json", ".geojson", ".xml", ".txt")  # for masks only
UNREADABLE_EXTENSIONS = (".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm", ".dng", ".cr2", ".nef")
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
FORMATS_TEXT = "PNG, JPEG, TIFF, BMP, GIF, WebP and PNM"
# Roboflow and Augmentor give each copy of an image a random ending, after its old extension.
RANDOM_ENDING = re.compile(r"\.rf\.[0-9a-f]{32}.*|\.\w{3,4}_[0-9a-f]{8}-[-0-9a-f]{27}$")
# These words mark a copy only if the original is there too.
COPY_ENDING = re.compile(
    r"([-_ ]+(aug[a-z]*|copy|[hv]?flip[a-z]*|rot(ated?|ation)?)[-_ ]?\(?\d*\)?)+$", re.IGNORECASE
)
COMPARED_BYTES = 2**22  # from the middle of files of one length, to tell whether they are copies


class Paths(Sequence[Path]):
    """Files under one root, their names packed into a single string of bytes."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.root = root
        self.packed = os.fsencode("".join(names))
        self._starts = np.cumsum([0, *(len(os.fsencode(name)) for name in names)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return Path(self.file(range(len(self))[index]))

    def name(self, index: int) -> str:
        """A file's name below the root."""
        return os.fsdecode(self.packed[self._starts[index] : self._starts[index + 1]])

    def file(self, index: int) -> str:
        """A file's whole path, as text: quicker than a `Path`, which also interns its parts."""
        return os.path.join(self.root, self.name(index))

    @property
    def nbytes(self) -> int:
        return len(self.packed) + self._starts.nbytes


def absolute(path: PathLike) -> Path:
    """A path that stays right if the program changes its working folder."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a file or folder, and got a {type(path).__name__}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def find_images(folder: Path, skip: Path | None = None, masks: bool = False) -> list[str]:
    """The sorted names of the images in and below `folder`, with "/" between their parts.

    With `masks`, files that hold a mask in another form are listed too.
    """
    if not os.path.isdir(folder):
        problem = "is a file: give the folder" if os.path.exists(folder) else "does not exist"
        raise DataError(f"{folder} {problem}")
    closed = frozenset([] if skip is None else [os.path.realpath(skip)])
    found = sorted(_walk(str(folder), "", closed))
    wanted, sidecars = EXTENSIONS + ANNOTATION_EXTENSIONS * masks, (".aux.xml", "_rpc.txt")
    names = [n for n in found if n.lower().endswith(wanted) and not n.lower().endswith(sidecars)]
    unreadable = [name for name in found if name.lower().endswith(UNREADABLE_EXTENSIONS)]
    advice = f"minnet reads {FORMATS_TEXT} files"
    if masks:
        advice += ", and masks as .npy arrays or as the shapes that labelling tools save"
    if unreadable:
        advice = f"{advice}, so convert {some(unreadable)}"
    if not names:
        raise DataError(f"{folder} holds no images: {advice}")
    if unreadable:
        warn(f"left out {counted(len(unreadable), 'file')} in {folder}: {advice}")
    return names


def find_photos(photos: PathLike | Iterable[PathLike]) -> Paths:
    """The image files in a file, a folder or a list of either, under their common folder."""
    given = [photos] if isinstance(photos, str | os.PathLike) else list(photos)
    if not given:
        raise DataError("there are no photos to read: the list is empty")
    folders, files = set(), []
    for path in map(absolute, given):
        folders.add(folder := path if os.path.isdir(path) else path.parent)
        names = find_images(path) if folder is path else [path.name]
        files += [os.path.join(folder, name) for name in names]
    try:
        root = os.path.commonpath(list(folders))
    except ValueError:  # on different drives
        return Paths(Path(), files)
    return Paths(Path(root), [os.path.relpath(file, root) for file in files])


def finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """A function that tells which of these images a table, or a file of labels, means by a name.

    That may have a longer path, or lack the folder or the extension, as long as it fits no other.
    """
    ways = {}
    for name in names:
        file = name.rpartition("/")[2]
        stem = os.path.splitext(file)[0]
        number = stem.lstrip("0") or "0"  # a spreadsheet makes 7 of 007
        ways[name] = {file, os.path.splitext(name)[0], stem, number if stem.isdigit() else stem}
    uses = Counter(way for some_ways in ways.values() for way in some_ways)
    meant = {way: name for name in ways for way in ways[name] if uses[way] == 1}
    meant |= {name: name for name in ways}

    def find(given: str) -> str | None:
        parts = given.replace("\\", "/").split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((meant[tail] for tail in tails if tail in meant), None)

    return find


def related(paths: Paths) -> Array | None:
    """A key that the pages of a stack share, and an image with its copies; None if none does."""
    files = list(map(paths.file, range(len(paths))))
    stems = {file: os.path.splitext(file)[0] for file in files}
    lengths = {file: os.path.getsize(file) for file in stems}
    present, equally_long = set(stems.values()), Counter(lengths.values())
    names, first_with, same_as = {}, dict[object, str](), {}
    for file, stem in stems.items():
        plain = COPY_ENDING.sub("", stem)
        names[file] = name = RANDOM_ENDING.sub("", plain if plain in present else stem)
        if equally_long[lengths[file]] > 1:
            with open(file, "rb") as opened:
                opened.seek(max(0, lengths[file] - COMPARED_BYTES) // 2)
                contents = lengths[file], hashlib.sha1(opened.read(COMPARED_BYTES)).digest()
            if first_with.setdefault(contents, name) != name:
                same_as[name] = first_with[contents]
    originals = [same_as.get(names[file], names[file]) for file in files]
    distinct, keys = np.unique(originals, return_inverse=True)
    return keys if len(distinct) < len(files) else None


def is_junk(name: str) -> bool:
    """Whether a file or folder was left by an operating system or a tool."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _walk(folder: str, prefix: str, closed: frozenset[str]) -> Iterator[str]:
    """Follow links too, but never into a `closed` folder: those above this one, for a start."""
    closed |= {os.path.realpath(folder)}
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_junk(entry.name):
                    continue
                if not entry.is_dir():
                    yield prefix + entry.name
                elif os.path.realpath(entry.path) not in closed:
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", closed)
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror or error}") from error


def scanning(paths: Paths) -> Iterator[str]:
    """Each file in turn, with a line of explanation if the user is kept waiting."""
    for index in range(len(paths)):
        still_working(f"file {index + 1:,} of {len(paths):,} in {paths.root}")
        yield paths.file(index)

"""Matching each image with its mask, by name and never by order."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from minnet.advice import advice
from minnet.data.images.annotations import ITS_IMAGE, Drawing, read_annotations
from minnet.data.images.files import (
    ANNOTATION_EXTENSIONS,
    JPEG_EXTENSIONS,
    Paths,
    find_images,
    finder,
)
from minnet.errors import DataError
from minnet.notices import announce, counted, some

# A name may be cut on either side of a separator, and between a letter and a digit.
CUTS = re.compile(r"(?=[-_. ])|(?<=[-_. ])|(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)")
MASK_WORDS = re.compile(r"mask|label|seg|anno|truth|gt|^[-_. ][lpm]$", re.IGNORECASE)
NOTES = re.compile(r"(^|/)(readme[^/]*|classes\.txt|labels\.txt|notes\.json)$", re.IGNORECASE)
SAMPLED_NAMES = 200  # the naming scheme is worked out from about this many
TRIED_AFFIXES = 24  # of the images' names
ANY_NUMBER = "<n>"  # in an affix, as in the Label_<n>_ of MATLAB's Image Labeler


@dataclass(frozen=True)
class Affix:
    """The text around the part of a name that an image and its mask share."""

    prefix: str = ""
    suffix: str = ""

    def key(self, name: str) -> str | None:
        """The name without this affix and its extension, or None if it lacks the affix."""
        folder, slash, file = name.rpartition("/")
        match = self._pattern.fullmatch(file.rpartition(".")[0])
        return None if match is None else folder + slash + match[1]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        pattern = f"{re.escape(self.prefix)}(.*?){re.escape(self.suffix)}"
        return re.compile(pattern.replace(ANY_NUMBER, r"\d+"), re.DOTALL)

    @property
    def mask_likeness(self) -> int:
        """2 for an affix such as "_mask", 1 for any other, 0 for none."""
        text = self.prefix + self.suffix
        return 2 if MASK_WORDS.search(text) else int(bool(text))

    def __str__(self) -> str:
        return f"{self.prefix}NAME{self.suffix}"


@dataclass(frozen=True)
class Pairs:
    images: Paths
    masks: Paths  # masks[i] belongs to images[i]
    image_affix: Affix = Affix()
    mask_affix: Affix = Affix()
    listed: dict[str, Drawing] = field(default_factory=dict)  # by image, from a file about many


class _NoMasksError(DataError):
    """None of a folder's pictures is named as a mask."""


def pair_files(images: Path, masks: Path, suffix: str | None, skip_unpaired: bool) -> Pairs:
    """Pair the files of two folders, or of one that holds both. Two files are a pair already.

    `masks` may also be, or hold, files that each have the shapes of many images.
    """
    shared = os.path.realpath(images) == os.path.realpath(masks)
    if os.path.isfile(masks) and not shared:
        if masks.suffix.lower() in (".json", ".xml") and os.path.isdir(images):
            return _pair_listed(
                images, find_images(images), masks.parent, [masks.name], skip_unpaired
            )
        if os.path.isfile(images):
            return Pairs(Paths(images.parent, [images.name]), Paths(masks.parent, [masks.name]))
    found = [name for name in find_images(masks, images, masks=True) if not NOTES.search(name)]
    pictures = [name for name in found if not name.lower().endswith(ANNOTATION_EXTENSIONS)]
    image_names = pictures if shared and pictures else find_images(images, skip=masks)

    def pair(mask_names: list[str], mixed: bool) -> Pairs:
        """`mixed`: the masks are among the images."""
        if suffix is not None:
            mask_names = [name for name in mask_names if Affix(suffix=suffix).key(name) is not None]
        names = sorted({*image_names} - {*mask_names}) if mixed and suffix else image_names
        image, mask = _find_affixes(names, mask_names, mixed and not suffix, masks, suffix)
        if mixed:
            names, mask_names = _separate(names, mask_names, image, mask, masks)
        if mixed and suffix:  # other kinds of mask lack the images' affix
            names = [name for name in names if image.key(name) is not None]
        mask_of, image_of = _by_key(mask_names, mask, masks), _by_key(names, image, images)
        paired = {name: mask_of.get(key) for key, name in image_of.items()}
        spare = [name for key, name in mask_of.items() if key not in image_of]
        return Pairs(*_checked(images, masks, paired, spare, skip_unpaired), image, mask)

    # Beside masks that are pictures, other files are notes on them.
    problem = None
    if pictures:
        try:
            return pair(pictures, shared)
        except DataError as error:
            if not shared:
                raise
            problem = error
    others = {end: [n for n in found if n.lower().endswith(end)] for end in ANNOTATION_EXTENSIONS}
    for names in others.values():
        if names and names_pair_up(image_names, names):
            return pair(names, False)
    lists = others[".json"] + others[".xml"]
    if lists:
        try:
            return _pair_listed(images, image_names, masks, lists, skip_unpaired)
        except DataError:
            if isinstance(problem, _NoMasksError | None):
                raise
    if problem:
        raise problem
    return pair(found, False)


def names_pair_up(images: list[str], masks: list[str]) -> bool:
    """Whether most of the `masks` are named after one of the `images`."""
    try:
        image, mask = _find_affixes(images, masks, False, Path())
    except DataError:  # in more ways than one
        return True
    keys = set(map(image.key, images)) - {None}
    return 2 * sum(mask.key(name) in keys for name in masks) > len(masks)


def _pair_listed(
    images: Path, names: list[str], folder: Path, files: list[str], skip: bool
) -> Pairs:
    """Pair images with the `files` that list them. A name may count from the file's folder."""
    find, listed, spare = finder(names), dict[str, Drawing](), []
    file_of: dict[str, str | None] = dict.fromkeys(names)
    for file in files:
        drawings = read_annotations(str(folder / file))
        base = (folder / file).parent.as_posix()
        found = {key: find(f"{base}/{key}") for key in drawings if key != ITS_IMAGE}
        if any(found.values()) or len(files) == 1:  # others are of other splits
            spare += [key for key, name in found.items() if name is None] if found else [file]
        for key, name in ((key, name) for key, name in found.items() if name):
            if name in listed:
                raise DataError(
                    f"{name} is labelled twice, in {file_of[name]} and in {file}. Give the one "
                    f"file to read in place of {folder}, and list each image once"
                )
            listed[name], file_of[name] = drawings[key], file
    return Pairs(*_checked(images, folder, file_of, spare, skip), listed=listed)


def _checked(
    images: Path, masks: Path, mask_of: dict[str, str | None], spare: list[str], skip: bool
) -> tuple[Paths, Paths]:
    """The images that have a mask, and those masks. Any other file is named."""
    paired = {image: mask for image, mask in mask_of.items() if mask}
    lone = [image for image in mask_of if image not in paired]
    orphans = [f"no mask in {masks} for {some(lone)}"] * bool(lone)
    orphans += [f"no image in {images} for {some(spare)}"] * bool(spare)
    report = f"there is {', and '.join(orphans)}"
    if not paired:
        raise DataError(f"{report}. Name each mask after its image, as in a.png or a_mask.png")
    if orphans and not skip:
        raise DataError(f"{report}. Add what is missing, or pass " + advice("skip_unpaired", True))
    if orphans:
        announce(f"Left out {counted(len(lone) + len(spare), 'file')}: {report}.")
    return Paths(images, list(paired)), Paths(masks, list(paired.values()))


def _find_affixes(
    images: list[str], masks: list[str], mixed: bool, folder: Path, suffix: str | None = None
) -> tuple[Affix, Affix]:
    """Those of the images and of the masks that pair the most of a sample of the masks."""
    sample = _spread(masks)
    if mixed and len(set(map(Affix().key, sample))) <= 0.7 * len(sample):
        return Affix(), Affix()  # most names come twice, as in a.jpg with a.png
    common = Counter(affix for name in _spread(images) for affix, _ in _cuts(name))
    plainest = sorted(
        common, key=lambda one: (-common[one], str(one)[4:5].isalnum(), len(str(one)))
    )
    given = Affix(suffix=suffix or "")
    cuts = [(name, given, given.key(name) or "") for name in sample if suffix]
    cuts += [(name, *cut) for name in sample for cut in _cuts(name, numbered=True)]
    most, best, explained = (0, 0), (Affix(), Affix()), list[tuple[str, Affix, str]]()
    for image in plainest[:TRIED_AFFIXES]:
        keys, least = set(map(image.key, images)), image.mask_likeness + 1 if mixed else 0
        found = [cut for cut in cuts if cut[2] in keys and cut[1].mask_likeness >= least]
        served = Counter(mask for mask, _ in dict.fromkeys(cut[1:] for cut in found))
        for mask, count in served.most_common(1):  # of equals, the first and so the plainest
            if (score := (count, len({name for name, _, _ in found}))) > most:
                most, best, explained = score, (image, mask), found
        if most[0] == len(sample):
            break
    paired = {name: key for name, one, key in explained if one == best[1]}
    served_keys = set(paired.values())
    rest = Counter(one for name, one, key in explained if name not in paired and key in served_keys)
    kinds = [one for one in rest if 2 * rest[one] > len(paired) and ANY_NUMBER not in str(one)]
    if kinds:
        kinds = sorted([best[1], *kinds], key=str)
        likely = max(kinds, key=lambda one: ("label" in str(one).lower(), one.mask_likeness))
        raise DataError(
            f"{folder} has {len(kinds)} kinds of mask for each image: {some(kinds)}. Say which to "
            "read, as in " + advice("mask_suffix", likely.suffix)
        )
    return best


def _spread(names: list[str]) -> list[str]:
    """Runs of neighbouring names from all through the list: neighbours tend to share a key."""
    run = SAMPLED_NAMES // 10
    starts = range(0, len(names), max(len(names) // 10, run))
    return [name for start in starts for name in names[start : start + run]]


def _cuts(name: str, numbered: bool = False) -> Iterator[tuple[Affix, str]]:
    """Each affix that a name may have, with the key that it leaves. One without a letter is a
    numbering, and tells files apart. With `numbered`, a mask's affix may hold any number."""
    folder, slash, stem = name.rpartition(".")[0].rpartition("/")
    yield Affix(), folder + slash + stem
    for cut in (match.start() for match in CUTS.finditer(stem) if 0 < match.start() < len(stem)):
        head, tail = stem[:cut], stem[cut:]
        for prefix, key, suffix in (("", head, tail), (head, tail, "")):
            if any(map(str.isalpha, prefix + suffix)):
                yield (affix := Affix(prefix, suffix)), folder + slash + key
                general = Affix(*(re.sub(r"\d+", ANY_NUMBER, text) for text in (prefix, suffix)))
                if numbered and general != affix and affix.mask_likeness == 2:
                    yield general, folder + slash + key


def _separate(
    names: list[str], masks: list[str], image: Affix, mask: Affix, folder: Path
) -> tuple[list[str], list[str]]:
    """The images and the masks among the files of one folder."""
    if mask == image:  # a.jpg with a.png
        masks = [name for name in masks if not name.lower().endswith(JPEG_EXTENSIONS)]
    masks = [name for name in masks if mask.key(name) is not None]
    images = sorted({*names} - {*masks})
    if not (images and masks):
        raise _NoMasksError(
            f"cannot tell the masks from the images in {folder} ({some(names)}). Name them "
            "as in a.png and a_mask.png, or say how the masks' names end: "
            + advice("mask_suffix", "_L")
        )
    return images, masks


def _by_key(names: list[str], affix: Affix, folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        key = affix.key(name)
        if key is None:
            key = f"/{folder}/{name}"  # like no other key, so the file is reported as an orphan
        if key in found:
            raise DataError(
                f"{found[key]} and {name} in {folder} have the same name, so they cannot be "
                "paired. Remove or rename one"
            )
        found[key] = name
    return found

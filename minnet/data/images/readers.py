"""From folders to data sets: each reader detects what the options leave open, and says so."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from minnet.advice import advice, joined, phrase
from minnet.data.images.datasets import LabelledPhotos, Photos, Segmentation
from minnet.data.images.detecting import Inventory
from minnet.data.images.files import PathLike, Paths, absolute, find_images, find_photos
from minnet.data.images.labels import classified_names, read_labels
from minnet.data.images.legend import find_legend
from minnet.data.images.maskfiles import guess_pages, list_masks
from minnet.data.images.options import IMAGE_OPTIONS, OWN, ImageOptions, MaskOptions
from minnet.data.images.pairing import Affix, pair_files
from minnet.data.images.raster import SizeLike
from minnet.data.images.translation import KnownCodes
from minnet.errors import UsageError
from minnet.notices import announce, counted, some


def read_images(
    folder: PathLike,
    size: SizeLike | None = None,
    *,
    channels: int | None = None,
    bits: int | None = None,
    pages: str | None = None,
    background: str | None = None,
    no_data: Any = None,
    labels: PathLike | None = None,
    target: str | int | Sequence[str] | None = None,
    sheet: str | int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> LabelledPhotos:
    """Read a folder that has one subfolder of images per class, or whose labels are in a table.

    size: (height, width), by default the commonest; or "own", which resizes nothing.
    channels, bits: by default the most that any file has. 32 and 64 bits are floats. 10, 12 or
        14 says how much of a 16-bit file the camera uses, which matters beside 8-bit files.
    pages: whether a TIFF's pages are "samples" or "channels", or only the "first" counts.
    background: "white", "black" or "grey" shows through transparency; "none" drops it.
    no_data: pixel values that mean no data, besides what the files declare; False for none.
    labels, target: a table with each image's name and label; the column of the labels, or several
        columns of 0 and 1. The name may lack its folder, extension and leading zeros.
    sheet, separator, encoding: for that table, as in `read_table`.
    """
    if target is not None and labels is None:
        raise UsageError(advice("target") + " names a column of the table in " + advice("labels"))
    given = dict(locals())
    return cast(LabelledPhotos, read(ImageOptions(), {}, given.pop("folder"), **given))


def read_segmentation(
    images: PathLike,
    masks: PathLike,
    ignore: Any = None,
    size: SizeLike | None = None,
    colors: PathLike | Mapping[Any, Any] | None = None,
    groups: PathLike | Mapping[Any, Any] | None = None,
    *,
    names: PathLike | Mapping[Any, str] | Sequence[str] | None = None,
    threshold: int | None = None,
    palette: str | None = None,
    mask_suffix: str | None = None,
    skip_unpaired: bool = False,
    channels: int | None = None,
    bits: int | None = None,
    pages: str | None = None,
    background: str | None = None,
    no_data: Any = None,
) -> Segmentation:
    """Read images and their masks, paired by file name. The two may share a folder.

    For one image, such as a large TIFF, `images` and `masks` may be the two files. `masks` may
    also be a file of COCO, CVAT or VIA that outlines the objects of all the images.

    ignore: a mask value, class name or colour, or a list of them; False for none. By default,
        255 where the other values are class numbers. What a mask declares as no data is ignored
        as well, unless that is 0.
    size, channels, bits, pages, background, no_data: as in `read_images`.
    colors, names: a file or mapping that names the masks' colours, or their values.
    groups: each new class with its members. What is in no group is ignored.
    threshold: make black-and-white masks of 0 and 255, white from this grey level up.
    palette: whether the "indices" or the "colors" of palette masks are the labels.
    mask_suffix, skip_unpaired: how the masks' names end; leave out files with no partner.
    """
    absolute(masks)  # which refuses None
    return cast(Segmentation, read(ImageOptions(), {}, **locals()))


def read_photos(
    photos: PathLike | Iterable[PathLike],
    like: Mapping[str, Any],
    *,
    own_size: bool = False,
    **options: Any,
) -> Photos:
    """Read a file, a folder or a list of either, without labels, as a model's data was read.

    `like` is that data's `details()`, or just {"input_shape": [H, W, C]}. With `own_size` nothing
    is resized. The `options` size, bits, pages, background and no_data are as in `read_images`.
    """
    options |= {"size": OWN} if own_size else {}
    found = Inventory(find_photos(photos), ImageOptions.like(like).changed(**options))
    if losses := found.losses():
        announce("Read as the model's images were: " + joined("; ", losses) + ".")
    return Photos(found)


def read_like(
    like: Mapping[str, Any], images: PathLike, masks: PathLike | None = None, **changes: Any
) -> Photos:
    """Read labelled folders as the data whose `details()` are `like` was read.

    `changes` are reader options that take the place of the remembered ones.
    """
    return read(ImageOptions.like(like), like, images, masks, **changes)


def read(
    options: ImageOptions,
    like: Mapping[str, Any],
    images: PathLike,
    masks: Any = None,
    **given: Any,
) -> Photos:
    """What is `given`, unless None, takes the place of what `options` and `like` remember."""
    given = {name: value for name, value in given.items() if value is not None}
    paths = {"images": images, "masks": masks, "labels": given.get("labels")}
    arguments = given | {name: absolute(path) for name, path in paths.items() if path is not None}
    options = options.changed(**{name: given.pop(name, None) for name in IMAGE_OPTIONS})
    data: Photos
    if masks is not None:
        data = _segment(images, masks, options, like, given)
    elif like.get("reader") == Segmentation.reader:
        where = phrase("", " (--masks)")
        raise UsageError(f"this model labels pixels, so {images} needs its masks" + where)
    else:
        remembered = {"target": like.get("target"), "task": like.get("task")}
        data = _classify(images, options, **remembered | given)
    data.arguments, data.name = arguments, str(images)
    return data


def _classify(
    folder: PathLike, options: ImageOptions, task: Any, labels: Any = None, **table: Any
) -> LabelledPhotos:
    root, column = absolute(folder), None
    if labels:
        label_of, column = read_labels(labels, find_images(root), task, **table)
    else:
        label_of = {name: name.partition("/")[0] for name in classified_names(root)}
    found = Inventory(Paths(root, sorted(label_of)), options)
    names = map(found.catalog.paths.name, range(len(found.catalog.paths)))
    data = LabelledPhotos(found, [label_of[name] for name in names], column)
    data = data if task in (None, data.task) else data.with_task(task)
    if data.classes is not None:
        targets = f"{counted(len(data.classes), 'class')}: {some(data.classes, 12)}"
    elif data.target_names:
        targets = f"{len(data.target_names)} yes/no labels: {some(data.target_names, 12)}"
    else:
        targets = "labels that are quantities (" + advice("task", "classification") + " if not)"
    announce(f"{folder}: " + found.summary() + "; " + targets + ".")
    return data


def _segment(
    images: PathLike, masks: PathLike, image_options: ImageOptions, like: Any, given: Any
) -> Segmentation:
    options = MaskOptions.like(like).changed(**given)
    # Whoever says what these masks' codes mean is not second-guessed.
    told = any(given.get(name) for name in ("colors", "names", "groups", "palette"))
    known = KnownCodes(like) if "palette" in like and not told else None
    pairs = pair_files(
        absolute(images), absolute(masks), options.mask_suffix, options.skip_unpaired
    )
    pages = image_options.pages or guess_pages(pairs)
    found = Inventory(pairs.images, replace(image_options, pages=pages))
    legend = find_legend(list_masks(pairs, found.catalog, options.names or {}), options, known)
    naming = {"images": str(pairs.image_affix), "masks": str(pairs.mask_affix)}
    data = Segmentation(found, legend, naming)
    legend.check_classes_left(data.class_counts().counts)
    named = "" if pairs.mask_affix == Affix() else f" named {pairs.mask_affix}"
    of_masks = f".\n{masks}: masks{named} of " + legend.summary() + "."
    announce(f"{images}: " + found.summary() + of_masks)
    return data

"""The flags that say how data is read."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from minnet.cli import values
from minnet.cli.groups import Group, option

SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}

table = partial(option, "Tables")
image = partial(option, "Images and masks")
made_up = partial(option, "Data that you do not have (instead of DATA)")

Pages = Annotated[str | None, image("samples|channels|first", "What the pages of a TIFF are.")]
Background = Annotated[
    str | None, image("white|black|grey|none", "What shows through transparency.")
]


@dataclass(frozen=True)
class TableFlags(Group):
    target: Annotated[
        list[str] | None,
        table("COLUMNS", "What to predict: names, or positions from 0. Default: the last column."),
    ] = None
    labels: Annotated[str | None, table("FILE", "The targets, if they are kept apart.")] = None
    drop: Annotated[list[str] | None, table("COLUMNS", "Columns to leave out.")] = None
    keep: Annotated[list[str] | None, table("COLUMNS", "Identifiers to use as inputs.")] = None
    keep_together: Annotated[
        str | None, table("COLUMN", "Rows that share it stay on one side of every split.")
    ] = None
    categorical: Annotated[
        list[str] | None, table("COLUMNS", "Columns of numbers that are categories.")
    ] = None
    missing: Annotated[
        list[str] | None, table("VALUES", "Further marks of a missing cell, such as -200.")
    ] = None
    header: Annotated[str | None, table("yes|no|N", "Whether there is one, or its line.")] = None
    sheet: Annotated[str | None, table("NAME", "A workbook's sheet, or its position.")] = None
    variable: Annotated[str | None, table("NAME", "The inputs in a .mat or .npz file.")] = None
    separator: Annotated[str | None, table("MARK", "One character, or tab or space.")] = None
    decimal: Annotated[str | None, table("MARK", "The decimal mark: a point or a comma.")] = None
    dates: Annotated[str | None, table("dmy|mdy|ymd", "The order within dates.")] = None
    encoding: Annotated[str | None, table("NAME", "Such as cp1252.")] = None
    transpose: Annotated[
        bool | None, table(None, "Whether samples are the columns.", "--transpose/--no-transpose")
    ] = None
    cache: Annotated[str | None, table("FOLDER", "For a table too large for memory.")] = None

    def options(self) -> dict[str, Any]:
        """For `read_table`."""
        options = self.given()
        for name in ("target", "drop", "keep", "categorical", "missing"):
            if name in options:
                options[name] = tuple(values.items(options[name]))
        if self.target == ["none"]:
            options["target"] = False
        if self.header is not None:
            options["header"] = values.parse_header(self.header)
        if self.separator in SEPARATORS:
            options["separator"] = SEPARATORS[self.separator]
        return options


@dataclass(frozen=True)
class ImageFlags(Group):
    size: Annotated[
        str | None, image("HxW|own", "Resize to this height and width, or not at all.")
    ] = None
    channels: Annotated[int | None, image("N", "1 for grey, 3 for colour, or so many bands.")] = (
        None
    )
    bits: Annotated[
        int | None, image("8|12|16|32|64", "The depth of a pixel; from 32, floats.")
    ] = None
    no_data: Annotated[
        str | None,
        image("VALUE|none", "The pixel value that means no data. Default: as the files say."),
    ] = None
    pages: Pages = None
    background: Background = None


@dataclass(frozen=True)
class MaskFlags(Group):
    masks: Annotated[str | None, image("FOLDER", "A mask for each image, paired by name.")] = None
    ignore: Annotated[
        list[str] | None, image("LABELS", "Void mask values, class names or #rrggbb; or none.")
    ] = None
    colors: Annotated[str | None, image("FILE", "The class of each mask colour.")] = None
    names: Annotated[str | None, image("FILE", "The name of each mask value.")] = None
    groups: Annotated[str | None, image("FILE", "Classes to merge.")] = None
    threshold: Annotated[int | None, image("LEVEL", "Make masks white from this level up.")] = None
    palette: Annotated[
        str | None, image("indices|colors", "What the labels of palette masks are.")
    ] = None
    mask_suffix: Annotated[str | None, image("TEXT", "How masks' names end, such as _L.")] = None
    skip_unpaired: Annotated[
        bool, image(None, "Leave out files with no partner.", "--skip-unpaired/--no-skip-unpaired")
    ] = False

    def options(self) -> dict[str, Any]:
        """For `read_segmentation`, beside its two folders."""
        options = self.given()
        options.pop("masks", None)
        if self.ignore is not None:
            labels = [values.number_or_text(item) for item in values.items(self.ignore)]
            options["ignore"] = False if self.ignore == ["none"] else labels
        return options


@dataclass(frozen=True)
class TextFlags(Group):
    length: Annotated[int | None, option("Text", "N", "Tokens in a window. Default: 128.")] = None
    tokenizer: Annotated[
        str | None,
        option(
            "Text",
            "FILE",
            "A tokenizer.json or hf:NAME. Default: that of hf: weights, or characters.",
        ),
    ] = None


@dataclass(frozen=True)
class SyntheticFlags(Group):
    shape: Annotated[
        str | None, made_up("SHAPE", "Of a sample: 360x480x3 for images, 5626 for a table.")
    ] = None
    samples: Annotated[int, made_up("N", "How many. Default: 1000.")] = 1000
    classes: Annotated[
        int, made_up("N", "How many, or with --task regression the targets. Default: 10.")
    ] = 10

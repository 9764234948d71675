"""The flags that several commands share. Those of `train`'s options come from minnet/options.py."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from minnet.cli import values
from minnet.errors import UsageError
from minnet.optim import BY_NAME
from minnet.options import ONE_PASS, RECIPE, RESOURCES, Option

Group = dict[str, Any]  # each flag's annotation for Typer, by its name in Python
Row = tuple[str | None, str]  # a flag's metavar, which is None for a switch, and its help

LISTS = ("COLUMNS", "VALUES", "LABELS", "TENSOR=HOW")  # the metavars of flags that may be repeated
TYPES = {None: bool, "N": int, "X": float} | dict.fromkeys(LISTS, list[str])  # otherwise text
ALIASES = {"validation_masks": " --validation-labels"}


class Flags(dict[str, Any]):
    """Flags with their values as they were typed, by their names in Python."""

    def within(self, names: Iterable[str]) -> "Flags":
        return Flags({name: self[name] for name in names if name in self})

    def without(self, names: Iterable[str]) -> "Flags":
        return self.within(name for name in self if name not in names)

    def options(self, names: Iterable[str]) -> dict[str, Any]:
        """Those among `names`, as the keywords of a call."""
        return values.as_options(self.within(names))

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """A flag that would do nothing is a mistake, and the user should hear of it."""
        for name in self.within(names):
            raise UsageError(f"{values.flag_name(name)} cannot be used: {reason}")

    def __str__(self) -> str:
        words = []
        for name, value in self.items():
            if isinstance(value, bool):
                words.append(values.flag_name(name if value else f"no_{name}"))
            else:
                for item in value if isinstance(value, list) else [value]:
                    words += [values.flag_name(name), str(item)]
        return shlex.join(words)


def option(spellings: str, metavar: str | None, text: str, panel: str | None = None) -> Any:
    """`text` gives the default, where there is one."""
    return typer.Option(
        *spellings.split(), metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def _group(panel: str, **rows: Row) -> Group:
    group: Group = {}
    for name, (metavar, text) in rows.items():
        flag = values.flag_name(name)
        spellings = flag + ALIASES.get(name, "") if metavar else f"{flag}/--no-{flag[2:]}"
        kind: Any = TYPES.get(metavar, str) | None
        group[name] = Annotated[kind, option(spellings, metavar, text, panel)]
    return group


def _rows(table: Mapping[str, Option]) -> dict[str, Row]:
    return {name: (row.metavar, row.help) for name, row in table.items()}


def _settings(**meanings: str) -> dict[str, Row]:
    """Of the optimizers, each with the default of those that have it."""
    rows: dict[str, Row] = {}
    for name, text in meanings.items():
        usual = [f"{key} {vars(one)[name]:g}" for key, one in BY_NAME.items() if name in vars(one)]
        rows[name] = "X", f"{text} Default: {', '.join(usual)}."
    return rows


NET = _group(
    "Net",
    net=("NET", f"{values.NETS}. Default: one that suits the data."),
    activation=("NAME", "For feedforward: tanh (default), relu or sigmoid."),
    batch_norm=(None, "For cnn: add batch norm."),
    weights=("FILE", "Safetensors to begin with, or hf:timm/resnet18.a1_in1k."),
    start=("MODEL", "Begin with a saved model's net, weights and scaling."),
)
TRAINING = _group(
    "Recipe: decides the result",
    **_rows(RECIPE),
    validation_masks=("PATH", "The masks or labels of --validation."),
)
SETTINGS = _group(
    "The optimizer's settings",
    **_settings(
        lr="The learning rate.",
        weight_decay="Pulls the weights towards 0.",
        undecayed="How many of the last weights the decay leaves alone.",
        momentum="The share of the last step that carries on.",
        beta1="The decay of the gradient's mean.",
        beta2="The decay of its square's.",
        eps="Keeps the divisor from 0.",
        goal="Stop at this loss.",
        min_gradient="Stop at a gradient this short.",
        sigma="The length of the probe.",
        damping="At first.",
        tolerance="Stop at gains below this.",
    ),
    bayes=(None, "LM with Bayesian regularisation."),
)
RESOURCE = _group(
    "Resources: decide the time",
    **_rows(ONE_PASS),
    spill_folder=("FOLDER", "Spill, and to this folder."),
)
WORKERS = _group("Workers", workers=_rows(RESOURCES)["workers"])
TABLE = _group(
    "Tables",
    target=("COLUMNS", "What to predict: names, or positions from 0. Default: the last column."),
    labels=("FILE", "The targets, if they are kept apart."),
    drop=("COLUMNS", "Columns to leave out."),
    keep=("COLUMNS", "Identifiers to use as inputs."),
    keep_together=("COLUMN", "Rows that share it stay on one side of every split."),
    categorical=("COLUMNS", "Columns of numbers that are categories."),
    missing=("VALUES", "Further marks of a missing cell, such as -200."),
    header=("yes|no|N", "Whether there is one, or its line."),
    sheet=("NAME", "A workbook's sheet, or its position."),
    variable=("NAME", "The inputs in a .mat or .npz file."),
    separator=("MARK", "One character, or tab or space."),
    decimal=("MARK", "The decimal mark: a point or a comma."),
    dates=("dmy|mdy|ymd", "The order within dates."),
    encoding=("NAME", "Such as cp1252."),
    transpose=(None, "Whether samples are the columns."),
    cache=("FOLDER", "For a table too large for memory."),
)
IMAGE = _group(
    "Images",
    size=("HxW|own", "Resize to this height and width, or not at all."),
    channels=("N", "1 for grey, 3 for colour, or so many bands."),
    bits=("N", "A pixel's depth: 8, 12 or 16; for floats, 32 or 64."),
    no_data=("VALUE|none", "The pixel value that means no data. Default: as the files say."),
    pages=("samples|channels|first", "What the pages of a TIFF are."),
    background=("white|black|grey|none", "What shows through transparency."),
)
MASK = _group(
    "Masks",
    masks=("FOLDER", "A mask for each image, paired by name."),
    ignore=("LABELS", "Void mask values, class names or #rrggbb; or none."),
    colors=("FILE", "The class of each mask colour."),
    names=("FILE", "The name of each mask value."),
    groups=("FILE", "Classes to merge."),
    threshold=("N", "Make masks white from this level up."),
    palette=("indices|colors", "What the labels of palette masks are."),
    mask_suffix=("TEXT", "How masks' names end, such as _L."),
    skip_unpaired=(None, "Leave out files with no partner."),
)
TEXT = _group(
    "Text",
    length=("N", "Tokens in a window. Default: 128."),
    tokenizer=("FILE", "A tokenizer.json or hf:NAME. Default: that of hf: weights, or characters."),
)
MADE_UP = _group(
    "Data that you do not have (instead of DATA)",
    shape=("SHAPE", "Of a sample: 360x480x3 for images, 5626 for a table."),
    samples=("N", "How many. Default: 1000."),
    classes=("N", "How many, or with --task regression the targets. Default: 10."),
)
FILES = TABLE | IMAGE | MASK
JOB = NET | TRAINING | SETTINGS | RESOURCE | WORKERS | FILES | TEXT | MADE_UP

Overwrite = Annotated[
    bool, option("--overwrite", None, "Replace files that exist, but never an input.")
]
ReportRows = Annotated[
    bool, option("--report-rows", None, "Show 8 rows of a table's data in the report.")
]
SavedModel = Annotated[str, argument("MODEL", "A model file, or a run's folder.")]

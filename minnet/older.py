"""All that opens what earlier versions of minnet stored. The rest knows only today's forms.

`import minnet` loads this module, so it imports the rest only when it has something to open.
"""

import importlib
import json
import math
import re
import sys
from abc import ABC
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar
from weakref import WeakValueDictionary

# Checkpoints


def run_record(run: dict[str, Any], position: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2, a checkpoint held part of its recipe, and not which options were defaults."""
    if "options" not in run:
        return run
    old, rates = run["options"], position["rates"]
    optimizer = {"name": old["optimizer"], **run["optimizer"]} | ({"lr": rates[0]} if rates else {})
    later = {"undecayed": 0} if old["optimizer"] == "SCG" else {}
    schedule, _, length = (old.get("schedule") or "").partition(" over ")  # "cosine over 9 epochs"
    recipe = old | {
        "loss": old.get("loss") or ("cross_entropy" if old["task"] == "classification" else "mse"),
        "optimizer": {"weight_decay": 0.0} | later | optimizer,
        "schedule": schedule or None,
        "epochs": int(length.removesuffix(" epochs")) if length else None,
        **_as_it_was(old),
    }
    defaults_since_changed = ["patience", "monitor", "split"]
    return run | {"recipe": recipe, "chosen": defaults_since_changed}


def _as_it_was(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Up to 0.2, only patience kept the best epoch unasked, and splits knew no groups or dates."""
    watched = "loss" if recipe["validation"] is None else "val_loss"
    monitor = recipe.get("monitor") or (watched if recipe["patience"] else "last")
    return {"monitor": monitor, "split": "rows"}


def position(saved: dict[str, Any], scores: list[str]) -> dict[str, Any]:
    """0.1 did not record the mean IoU, so its epochs get NaN."""
    match saved:
        case {"history": {"loss": list(losses)} as history} if "val_mean_iou" in scores:
            history.setdefault("val_mean_iou", [math.nan] * len(losses))
    return saved


def is_newer(checkpoint: Path, model: Path) -> bool:
    """Up to 0.2, only their dates tell whether a run trained on after its model was saved."""
    return checkpoint.stat().st_mtime_ns > model.stat().st_mtime_ns


# A stored run's data


def as_begun(data: Any, schema: Mapping[str, Any]) -> Any:
    """Files that today's readers take otherwise, read again as a run with this schema read them."""
    from minnet.data import Dataset
    from minnet.data.arrays import seem_channels_first
    from minnet.data.convert import is_indexed, labelled
    from minnet.data.subset import Subset, whole_of
    from minnet.data.tables.table import Table

    if not isinstance(data, Dataset):
        if seem_channels_first(tuple(schema["input_shape"])) and is_indexed(data):  # now refused
            return labelled(data, "regression" if schema["classes"] is None else "classification")
        return _pair_as_recorded(data, schema["details"])
    whole, details = whole_of(data)[0], schema["details"]
    if isinstance(whole, Table):
        again: Dataset = _table_as_recorded(whole, details, schema["classes"])
    else:
        again = _images_as_recorded(whole, details)
    if again is whole or not isinstance(data, Subset):
        return data if again is whole else again
    return Subset(again, data.indices) if len(again) == len(whole) else data


# Images and masks

_FIRST_DEFAULTS = {"pages": "first", "background": "none", "bands": False}  # all that 0.1 could do


def image_record(details: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `details()` of image files, with what earlier versions had no need to record."""
    return {**_FIRST_DEFAULTS, "edition": 1, **details} if "reader" in details else details


def mask_record(options: dict[str, Any]) -> dict[str, Any]:
    """0.1 took specks for classes, and black for 0 even beside transparency."""
    return {"literal": bool(options) and "black_drawn" not in options} | options


def has_first_defaults(details: Mapping[str, Any], reader: str) -> bool:
    """Whether these are the `details()` of images that `reader` read as 0.1 did."""
    same = all(details.get(name, value) == value for name, value in _FIRST_DEFAULTS.items())
    return same and details.get("reader") == reader


def tiff_page(raster: Any, labels: bool) -> Any:
    """Up to 0.2, a TIFF gave what a viewer shows, and alpha after many bands was one of them."""
    import numpy as np

    kind, bits = getattr(raster.page.photometric, "name", ""), raster.page.bitspersample
    raster.bands += raster.mask_band
    raster.mask_band = raster.lerc = False
    if kind == "PALETTE":
        raster.use_palette(labels)
    elif bits in (2, 4):
        raster.gain = 255 // (2**bits - 1)
    if kind == "MINISWHITE" and raster.bits == 8:
        raster.lookup = np.arange(256, dtype=np.uint8)[::-1, None]
    return raster


def _images_as_recorded(data: Any, details: Mapping[str, Any]) -> Any:
    from minnet.data.images import Photos
    from minnet.data.images.options import ImageOptions
    from minnet.data.images.readers import read

    if not isinstance(data, Photos) or details.get("reader") != data.reader:
        return data
    if "edition" in details or not data.arguments:
        return data
    options = replace(ImageOptions.like(details), white=65_535, for_model=False)
    options = replace(options, size=None) if details.get("size") is None else options
    return read(options, details, **with_recorded_names(data.arguments, details))


def with_recorded_names(options: Mapping[str, Any], details: Mapping[str, Any]) -> Any:
    """0.2 took each line of `names` for one name, after its value if every line had one."""
    from minnet.data.decoding import read_text
    from minnet.data.images.files import absolute
    from minnet.errors import DataError

    recorded = dict(details.get("options", {}).get("names") or ())
    if "edition" in details or not (recorded and isinstance(options.get("names"), str | Path)):
        return options
    try:
        text = read_text(absolute(options["names"]))
        items = json.loads(text) if text.lstrip().startswith("[") else text.splitlines()
    except (DataError, ValueError):  # which today's reader explains
        return options
    lines = [str(item).strip() for item in items]
    numbered = [re.fullmatch(r"(\d+)[\s,;:=]+(.+)", line) for line in lines if line]
    names = {int(match[1]): match[2] for match in numbered if match}
    if not all(numbered):
        names = {value: line for value, line in enumerate(lines) if line}
    return {**options, "names": recorded} if names == recorded else options


def named_like(data: Any, details: Mapping[str, Any]) -> Any:
    """Masks whose `names` a model of 0.2 read otherwise, with the names that it knows."""
    from minnet.data.images import read_like

    arguments = with_recorded_names(data.arguments, details) if data.arguments else data.arguments
    if arguments is data.arguments or data.details()["palette"] == details["palette"]:
        return data
    return read_like(data.details(), **arguments)


class _ImageFiles(ABC):  # noqa: B024
    """A pickled data set of image files, which turns into today's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from minnet.data.images import datasets
        from minnet.data.images.annotations import read_drawings
        from minnet.data.images.maskfiles import Masks
        from minnet.data.images.opening import Catalog
        from minnet.data.images.options import OWN, ImageOptions

        kind = "LabelledPhotos" if "_labels" in state else "Photos"
        self.__class__ = getattr(datasets, "Segmentation" if "_palette" in state else kind)
        new = vars(self)
        new |= {"_kept": {}, "_to_keep": {}} | (state if "catalog" in state else _from_0_1(state))
        pixels = {"background": "none", "bands": False} | vars(new.pop("pixels"))
        size = OWN if pixels["size"] is None else pixels["size"] if new["_resized"] else None
        how = {"size": size, "pages": new["_pages"], "gaps": False, "former": True}
        options = ImageOptions(**pixels | how)
        images = new["catalog"] = Catalog(**vars(new["catalog"]), options=options)
        if "_palette" in state:
            files = Catalog(**vars(new.pop("mask_catalog")), options=options, labels=True)
            masks = Masks(files, images, **vars(new.pop("_decoder")))
            if masks.shape_names and files.paths[0].exists():  # labelme's
                drawings, _ = read_drawings(files.paths, images, masks.shape_names, {})
                masks = replace(masks, drawings=drawings)
            new |= {"mask_files": masks, "_fixed_bytes": new["_fixed_bytes"] + new["_mask_bytes"]}


def _from_0_1(state: dict[str, Any]) -> dict[str, Any]:
    """As 0.2 pickled it. 0.1 did not keep its files' sizes, so only unresized ones can be read."""
    import numpy as np

    sizes = np.tile(state["pixels"].size, (len(state["paths"]), 1))
    return {
        "catalog": SimpleNamespace(paths=state["paths"], sizes=sizes, pages={}),
        "mask_catalog": SimpleNamespace(paths=state.get("mask_paths"), sizes=sizes, pages={}),
        **{"_fixed_bytes": state["_decoder_bytes"], "_bytes_per_pixel": 0, "_mask_bytes": 0},
        **{"_pages": "first", "_column": None, "_distinct": state.get("classes")},
        **{"plain_codes": None, "target_shape": () if "_labels" in state else None},
        **state,
    }


def _pair_as_recorded(pair: Any, details: Mapping[str, Any]) -> Any:
    """For (DataFrame, y). 0.2 made inputs of its identifiers."""
    from minnet.data.arrays import is_pandas
    from minnet.data.tables import table_of_inputs
    from minnet.errors import DataError
    from minnet.notices import quietly

    first = pair[0] if isinstance(pair, tuple | list) and pair else None
    if "table" in details and is_pandas(first, "DataFrame"):
        with suppress(DataError), quietly():
            table = table_of_inputs(first, None, None, None)
            if (again := _table_as_recorded(table, details, None)) is not table:
                return again, *pair[1:]
    return pair


def _table_as_recorded(table: Any, details: Mapping[str, Any], classes: Any) -> Any:
    from minnet.data.layout import Layout
    from minnet.errors import DataError

    if "table" not in details or table.request.wanted:
        return table
    layout, ours = Layout.from_json(details["table"]), table.layout
    words, own = (
        tuple(c for c in of or () if isinstance(c, str)) for of in (classes, table.classes)
    )
    same = (ours.columns, ours.target_units, own) == (layout.columns, layout.target_units, words)
    if same and ours.former == layout.former:
        return table
    with suppress(DataError):  # the checkpoint then says that the data differs
        if changes := _recorded_reading(table.request, layout, words):
            return table.read_again(**changes)
    return table


def table_of_run(path: str, details: Mapping[str, Any], task: Any, options: Any) -> Any:
    """The table of a run that 0.2 began, which today's reader may refuse. None for any other."""
    from minnet.data.layout import Layout
    from minnet.data.tables.options import Options, Request
    from minnet.data.tables.reading import origin_of
    from minnet.data.tables.table import read
    from minnet.data.targets import check_task
    from minnet.errors import DataError

    if "table" in details and (layout := Layout.from_json(details["table"])).former:
        request = Request(origin_of(path), Options(**options), task=check_task(task))
        with suppress(DataError):
            if changes := _recorded_reading(request, layout, ()):
                table = read(replace(request, **changes))
                table.name = path
                return table
    return None


def _recorded_reading(request: Any, layout: Any, classes: tuple[str, ...]) -> dict[str, Any]:
    """Changes to the request: a run's record settles what it leaves open. Empty if they clash."""
    from minnet.data.layout import Column
    from minnet.data.tables.choice import choose_columns
    from minnet.data.tables.files import open_table
    from minnet.data.tables.grid import Grid
    from minnet.data.tables.options import Wanted

    then = {"words": Wanted(layout, (), classes).words, "former": layout.former}
    grid, options = open_table(replace(request, **then)), request.options
    if not isinstance(grid, Grid) or grid.width != layout.count:
        return {}
    if tuple(choose_columns(grid, options).targets) != layout.targets:
        return {}
    notations = _notations_of_0_2(grid, options.missing) if layout.former else {}
    notations |= dict(zip(layout.inputs, layout.columns, strict=True))
    for at, unit in zip(layout.targets, layout.target_units, strict=False):
        notations |= {at: Column(grid.names[at], unit=unit)} if unit in ("K", "M", "k") else {}
    if classes:
        notations[layout.targets[0]] = Column(grid.names[layout.targets[0]], "category")
    unused = set(range(grid.width)).difference(layout.inputs, layout.targets)
    options = replace(options, drop=(*options.drop, *unused))
    return then | {"options": options, "notations": notations}


def other_reading(details: Mapping[str, Any], differences: list[str]) -> str:
    """What a run's message on its `differences` adds, since the file itself may be the same."""
    former = details.get("table", {}).get("former", "table" in details)
    return f"{_MISREAD} " if former and any(" data " in text for text in differences) else ""


# How 0.2 read a table. The reader turns to these where a request is `former`.

_MISREAD = (
    "If the file is the same, minnet 0.2 misread it in a way that this version cannot repeat."
)
_TOTALS = {"total", "totals", "total:", "grand total", "sum", "summe", "gesamt"}
_PART = r"(\d{1,4}|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_TIME_OF_0_2 = r"\d\d?(:\d\d(:\d\d([.,]\d+)?)?|\.\d\d\.\d\d) ?([ap]m)?"
_ISO = r"\d{4}-\d\d-\d\d"
_DATE_OF_0_2 = (
    rf"{_ISO}([ t](?!24)[\d:.,]+(z| ?[-+][\d:]+)?)?"
    rf"|(?!{_ISO}){_PART}([-./]|\.? ){_PART}([-./]|[.,]? )\d{{1,4}}(,?[ t]{_TIME_OF_0_2})?"
)


def dialect_score(dialect: Any, regular: float, cells: list[str], words: list[str]) -> float:
    """It knew one way of quoting, and gave nothing for a header that fits."""
    if dialect.spaced or not dialect.is_usual:
        return 0
    unsplit = sum(any(mark in word for mark in "\t;,|") for word in words)
    score = 1 + regular - (len(words) + 2 * unsplit) / len(cells) / 4
    return score - 0.1 if dialect.separator == " " else score


def may_be_footer(body: Any, line: Any, label: str) -> bool:
    from minnet.data.tables.cells import is_value

    remark = line.filled == 1 < body.width != len(line.cells) and " " in label
    return label.lower() in _TOTALS - body.first_cells or (remark and not is_value(label))


def cell(kind: str, text: str) -> str:
    """The dash of 950,- was a minus sign. A duration was read as text, which rounds otherwise."""
    if kind == "time":
        return str(text)
    return "-" + text.replace("-", "") if re.fullmatch(r"[^-]*\d[.,]-\D*", text) else text


def _notations_of_0_2(grid: Any, missing: tuple[str, ...]) -> dict[int, Any]:
    first = next(grid.blocks(None), None)
    cells = enumerate(first.columns if first else ())
    columns = {at: _column_of_0_2(grid, at, column, missing) for at, column in cells}
    return {at: column for at, column in columns.items() if column}


def _column_of_0_2(grid: Any, position: int, cells: Any, missing: tuple[str, ...]) -> Any:
    """None for a column that is read today as it was: of flags, or of gaps."""
    import numpy as np

    from minnet.data.layout import Column
    from minnet.data.tables.cells import FLAGS, is_missing, is_value, parse_number, plain_numbers
    from minnet.data.tables.dates import Duration
    from minnet.data.tables.grid import coded

    name = grid.names[position]
    if isinstance(cells, np.ndarray):
        return Column(name)
    texts = [text for text in coded(cells).texts if not (is_missing(text) or text in missing)]
    if all(text.lower() in FLAGS for text in texts):
        return None
    in_days = isinstance(texts[0], Duration) and "sheet" not in grid.options
    if in_days or plain_numbers(texts, ".") is not None:
        return Column(name)
    for kind, order, form in (("date", "dmy", _DATE_OF_0_2), ("time", "", _TIME_OF_0_2)):
        fitting = [text for text in texts if re.fullmatch(form, text.lower()) and is_value(text)]
        if len(fitting) > 0.8 * len(texts):
            return Column(name, kind, order=order)
    known = [text for text in texts if not re.search(r"^[A-Za-z']|\^|[^\W\d]{6}|[\d$€£]/", text)]
    numbers = [q for text in known if (q := parse_number(text, ".") or parse_number(text, ","))]
    units = Counter(number.unit for number in numbers)
    unit = max(units, key=lambda unit: (unit in ("$", "€", "£"), units[unit]), default="")
    if len(numbers) < len(texts) or units.keys() - {"", unit}:
        return Column(name, "category")
    return Column(name, unit=unit)


# A table's pickle, which holds its path, its options and a fingerprint


def pickled_table(request: Any, fingerprint: str) -> Any:
    """Whichever reading gives the `fingerprint`. If none does, only a run opens, without it."""
    from minnet.data.tables.table import unpickled
    from minnet.errors import DataError

    for then in _readings(replace(request, former=True)):
        with suppress(DataError):
            return unpickled(then, fingerprint)
    try:
        return unpickled(request, fingerprint)
    except DataError as error:
        problem = f"{request.origin} has changed since it was read. {_MISREAD} Read it again."
        problem = problem if request.origin.exists() else str(error)
    if not _Training.opening:
        raise DataError(problem)
    for training in _Training.opening.values():
        training.lost = problem
    return _unread(problem)


def _readings(request: Any) -> Iterator[Any]:
    """0.2 guessed other encodings, and dropped an unnamed first column if it counted up."""
    from minnet.data.decoding import CODE_PAGES
    from minnet.data.tables.files import open_table
    from minnet.data.tables.grid import Grid
    from minnet.errors import DataError

    for encoding in (request.options.encoding, *CODE_PAGES):
        options = replace(request.options, encoding=encoding)
        with suppress(DataError):
            if not isinstance(grid := open_table(replace(request, options=options)), Grid):
                return
            then = replace(request, notations=_notations_of_0_2(grid, options.missing))
            if grid.header and grid.given_name(0) in ("", "Unnamed: 0"):
                yield replace(then, options=replace(options, drop=(*options.drop, 0)))
            yield replace(then, options=options)
            if not encoding and grid.options.get("encoding", "utf").startswith("utf"):
                return


class _Training(SimpleNamespace):
    """A pickled run's request. Pickle makes it, then opens its data, and then fills it in."""

    opening: ClassVar[WeakValueDictionary[int, Any]] = WeakValueDictionary()

    def __new__(cls) -> "_Training":
        training = super().__new__(cls)
        cls.opening[id(training)] = training
        return training

    def __setstate__(self, state: dict[str, Any]) -> None:
        del self.opening[id(self)]
        vars(self).update(state)


def _unread(problem: str) -> Any:
    """Stands for a table until the rest of its run has been unpickled."""
    import numpy as np

    from minnet.data import Dataset
    from minnet.errors import DataError

    class Unread(Dataset):
        input_shape, input_dtype = (1,), np.dtype(np.float64)

        def __len__(self) -> int:
            return 1

        def sample(self, index: int) -> Any:
            raise DataError(problem)

    return Unread()


@dataclass
class _NoPlan:
    """That of a run which opened without its data."""

    problem: str

    def __getattr__(self, name: str) -> Any:
        from minnet.errors import DataError

        raise AttributeError(name) if name.startswith("_") else DataError(self.problem)


# Pickles, which name each class by the module that it was in

_LAYERS = "activations branches convolution dense layer normalisation pooling"
MOVED = {
    **{f"nets.{name}": "layers" for name in _LAYERS.split()},
    "planning.options": "options",
    "planning.plans": "planning",
    "training.options": "options",
    "nets.sequential": "layers.sequential",
    "nets.loss": "losses",
    "nets.losses": "losses",
    "engine.executor": "engine",
    "data.images.decode": "data.windows",
}
# The modules whose classes have changed too. What a pickle finds there is defined below.
GONE = (
    *("kernels", "kernels.losses", "planning.training", "training.model"),
    *("training.plans", "training.problem", "training.training_request"),
    *(f"data.images.{name}" for name in ("catalog", "classes", "masks", "photos", "pixels")),
    "data.images.segmentation",
)


def stand_in_for_moved_modules() -> None:
    for old, new in (MOVED | dict.fromkeys(GONE)).items():
        sys.modules[f"minnet.{old}"] = _StandIn(f"minnet.{old}", new)


class _StandIn(ModuleType):
    def __init__(self, name: str, successor: str | None) -> None:
        super().__init__(name)
        self._successor = successor

    def __getattr__(self, name: str) -> Any:
        if name in _REPLACED:
            return _REPLACED[name]
        if self._successor and name[0].isupper():
            return getattr(importlib.import_module(f"minnet.{self._successor}"), name)
        raise AttributeError(f"{self.__name__} has gone, and stands only for old pickles")


def planned_again(old: Any, budget: int) -> Any:
    """The plan in a pickled run, made afresh from what its request held."""
    from minnet.losses import usual_loss
    from minnet.notices import warn
    from minnet.options import SEPARATE, Recipe
    from minnet.planning import Plan
    from minnet.training.request import Training

    if not isinstance(old, SimpleNamespace):  # a request to predict, of which only the loss differs
        request = replace(old, loss=_loss(old.loss))
        return Plan(request, request.layouts.nearest(budget), budget)
    if hasattr(old, "lost"):
        warn(f"This run opens with only its model and history. {old.lost}")
        return _NoPlan(old.lost)
    if hasattr(old, "problem"):  # as in 0.1
        old = SimpleNamespace(**vars(old) | vars(old.problem) | {"source": old.problem.train})
    recipe = {"loss": usual_loss(old.schema.task)} | vars(old.recipe)
    recipe |= _as_it_was(recipe) | {"freeze": old.network.frozen_layers or None}
    recipe["class_weights"] = None if old.class_weights is None else old.class_weights.tolist()
    if not isinstance(recipe["validation"], float | None):
        recipe["validation"] = SEPARATE
    recipe["loss"] = _loss(recipe["loss"])
    request = Training(
        *(old.purpose, old.network, old.source, old.resources, Recipe(**recipe), old.schema),
        *(old.validation, old.class_weights, old.start, getattr(old, "test", None)),
    )
    return Plan(request, request.layouts.nearest(budget), budget)


def _loss(old: Any) -> Any:
    """In 0.2, one class added up the losses on classes."""
    from minnet.losses import get_loss

    if not isinstance(old, SimpleNamespace):
        return old
    return get_loss("+".join(name for name, is_in in vars(old.added).items() if is_in))


def _model_of_0_1(network: Any, schema: Any, vector: Any) -> Any:
    from minnet.backend import get_backend
    from minnet.model import Model

    model = Model(network, schema, get_backend())
    model.vector[:] = vector
    return model


_REPLACED = {
    # These only carry their fields, to `planned_again` and to `_ImageFiles`.
    **dict.fromkeys(("Problem", "Recipe", "SoftmaxLoss", "Terms"), SimpleNamespace),
    "Training": _Training,
    **dict.fromkeys(("Catalog", "MaskDecoder", "PixelFormat"), SimpleNamespace),
    **dict.fromkeys(("ClassFolders", "LabelledPhotos", "Photos", "Segmentation"), _ImageFiles),
    "_from_vector": _model_of_0_1,
    "_planned_again": planned_again,
}

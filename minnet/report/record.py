"""All that a report shows, as plain data that is checked when it is read."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from minnet.checked import Rule, checked
from minnet.errors import DataError
from minnet.model.files import as_path
from minnet.planning.summary import Fate, LayerRow
from minnet.report.legend import KINDS

Count = Annotated[int, Rule("0 or more", lambda number: 0 <= number < 2**70)]
Positive = Annotated[int, Rule("1 or more", lambda number: 0 < number < 2**70)]
Share = Annotated[float, Rule("from 0 to 1", lambda number: 0 <= number <= 1)]
Amount = Annotated[float, Rule("0 or more", lambda number: number >= 0)]
Png = Annotated[str, Rule("in base 64", re.compile(r"[A-Za-z0-9+/]+=*").fullmatch)]
Color = Annotated[str, Rule("a colour such as #00ff00", re.compile("#[0-9a-f]{6}").fullmatch)]
Kind = Annotated[str, Rule(f"one of {', '.join(KINDS)}", KINDS.__contains__)]
NOT_EMPTY = Rule("a list with something in it", len)
NO_ROWS = "No rows of the table are shown. To see a few, ask with rows=True or --report-rows."


@dataclass(frozen=True, kw_only=True)
class TensorRecord:
    """What is true of a buffer wherever it lies. The plans of one report share these."""

    name: str
    kind: Kind
    shape: str
    size: Count
    resident: bool
    arithmetic: str
    why: str
    writer: str
    last_reader: str


@dataclass(frozen=True)
class Placement:
    tensor: Count  # a position in Record.tensors
    offset: Count
    start: Count
    end: Count
    in_use: list[Count] = field(default_factory=list)  # a start and an end, if not all that time


@dataclass(frozen=True)
class StepRecord:
    name: str
    stage: str  # "forward", "backward", "update", "validation", ...
    pass_number: Count
    role: str
    block: str = ""  # the outermost part of its layer's position


@dataclass(frozen=True, kw_only=True)
class PlanRecord:
    """One stop of the budget slider."""

    budget: Positive
    peak: Positive
    needs_spill: bool  # the user did not allow spilling, and this plan spills
    chunk_size: Count
    threads: Count
    prefetch: bool
    extra_work: Amount
    spill_bytes: Count
    spill_traffic: Count
    fates: dict[str, Fate]
    layers: list[LayerRow]
    steps: Annotated[list[StepRecord], NOT_EMPTY]
    buffers: Annotated[list[Placement], NOT_EMPTY]
    notes: list[str] = field(default_factory=list)  # on bands, frozen layers, spilled state, ...


@dataclass(frozen=True, kw_only=True)
class Picture:
    image: Png
    true: str = ""
    predicted: str = ""
    right: bool | None = None
    true_mask: Png | None = None
    predicted_mask: Png | None = None
    errors: Png | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    true: str
    predicted: str
    right: bool | None = None  # None for regression, or where there is no label


@dataclass(frozen=True, kw_only=True)
class TableRow(Verdict):
    inputs: list[str]
    others: list[Verdict] = field(default_factory=list)  # for the targets after the first


@dataclass(frozen=True, kw_only=True)
class Swatch:
    name: str
    color: Color


@dataclass(frozen=True, kw_only=True)
class Samples:
    note: str  # where they come from, or why there are none
    pictures: list[Picture] = field(default_factory=list)
    classes: list[Swatch] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    target: str = ""
    other_targets: list[str] = field(default_factory=list)
    rows: list[TableRow] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    """Of a class or a yes/no label. None stands for a share of nothing."""

    name: str
    count: Count | None
    recall: Share | None
    precision: Share | None
    iou: Share | None
    weak: bool = False  # in the data, and seldom or never right

    @property
    def never_predicted(self) -> bool:
        return self.precision is None and self.recall is not None


@dataclass(frozen=True, kw_only=True)
class Confusion:
    names: list[str]
    counts: list[list[Count]]  # true classes down, predicted ones across
    note: str = ""

    def __post_init__(self) -> None:
        if {len(self.counts), *map(len, self.counts)} != {len(self.names)}:
            raise ValueError("the confusion matrix does not have a row and a column for each class")


@dataclass(frozen=True, kw_only=True)
class TargetScore:
    """In the user's units. None stands for a figure that is not finite."""

    name: str
    rmse: float | None
    mae: float | None
    r2: float | None
    true: list[float]  # the points that are drawn
    predicted: list[float]
    margin: Amount | None = None  # to each side of a prediction, for a 90% interval

    def __post_init__(self) -> None:
        if len(self.true) != len(self.predicted):
            raise ValueError("a target's true and predicted values are not as many")


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How good a model is on some data."""

    headline: str = ""  # empty if it could not be scored
    note: str = ""  # which data that is, or why it could not be scored
    figures: dict[str, str] = field(default_factory=dict)
    baselines: list[str] = field(default_factory=list)  # sentences
    warning: str = ""
    unit: str = "samples"  # what is counted
    noun: str = "class"  # or "label"
    selection: str = ""  # which classes, targets or points are shown, where it is not all
    classes: list[ClassScore] = field(default_factory=list)
    confusion: Confusion | None = None
    targets: list[TargetScore] = field(default_factory=list)
    importance: dict[str, float] = field(default_factory=dict)  # by column, largest first
    fingerprint: str = ""  # of the samples that were scored


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    epochs: Count
    stop_reason: str
    best_epoch: Positive | None
    measured_peak: Count
    history: dict[str, list[float | None]]  # None stands for a value that is not finite
    seconds: dict[str, Amount]
    timed_epochs: Count
    readings: dict[str, str]  # of the machine
    samples: Samples
    quality: Quality | None = None
    trials: list[str] = field(default_factory=list)  # what was tried on the folds
    search_seconds: Amount = 0  # of all the fits on folds; `seconds` are of one
    repeat: str = ""  # the command or the call
    advice: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)  # for curves, by history key

    def __post_init__(self) -> None:
        if any(len(values) != self.epochs for values in self.history.values()):
            raise ValueError("the history does not have one entry for each epoch")
        if (self.best_epoch or 0) > self.epochs:
            raise ValueError("the best epoch is after the last")


@dataclass(frozen=True, kw_only=True)
class Record:
    format: Literal["minnet report 1"]
    purpose: str
    subject: str  # the net and the data
    facts: dict[str, str]  # backend, optimizer, ...
    minimum: Count
    outside: dict[str, Count]
    tensors: list[TensorRecord]
    plans: list[PlanRecord]  # from the leanest to the largest
    chosen: Count  # the one for the user's budget
    run: RunRecord | None
    frozen_from: Count = 0  # bytes into the weights
    frozen_bytes: Count = 0
    recipe: dict[str, str] = field(default_factory=dict)  # the net, the data and the options
    versions: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.chosen >= len(self.plans):
            raise ValueError("the chosen plan is not among the plans")
        for plan in self.plans:
            for buffer in plan.buffers:
                if buffer.tensor >= len(self.tensors):
                    raise ValueError("a buffer's tensor is not among the tensors")
                if not buffer.start < buffer.end <= len(plan.steps):
                    raise ValueError("a buffer's lifetime lies outside its plan's steps")
                if buffer.offset + self.tensors[buffer.tensor].size > plan.peak:
                    raise ValueError("a buffer lies outside its arena")


def to_json(record: object) -> str:
    """A record, or any part of one."""
    return json.dumps(
        record, default=vars, separators=(",", ":"), ensure_ascii=False, allow_nan=False
    )


def load_record(file: str | os.PathLike[str]) -> Record:
    path = as_path(file, "the record's file")
    try:
        return checked(Record, json.loads(path.read_bytes()))
    except OSError as error:
        raise DataError(f"cannot read the record {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path} is not a record that this minnet can draw ({error!s:.200}). It is damaged, or "
            "from another version; minnet train --out and minnet.report.save_record write a new "
            "one."
        ) from None

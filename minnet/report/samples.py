"""A few predictions of a trained model, beside the truth."""

import base64
import io
from collections.abc import Callable
from itertools import combinations, product
from typing import Any

import numpy as np
from PIL import Image

from minnet.backend import Array
from minnet.data import Dataset, Subset
from minnet.data.dataset import IGNORED
from minnet.data.images.colors import class_colors
from minnet.data.subset import Middles
from minnet.data.targets import class_positions
from minnet.data.windows import Size
from minnet.model.model import Model
from minnet.notices import some
from minnet.report.record import NO_ROWS, Picture, Samples, Swatch, TableRow, Verdict
from minnet.training.run import Run
from minnet.training.scores import number_text, output_names, parts_of, scoring_resources

MASKS, IMAGES, ROWS, COLUMNS, TARGETS = 4, 12, 8, 6, 4  # the most that are shown
LONGEST_SIDE = 384  # pixels
LARGE_PIXELS = 2**22  # of a larger image only the middle is read
RIGHT, WRONG, UNLABELLED = (255, 255, 255), (23, 32, 43), (170, 176, 184)
SALIENCE = np.array([1.4, 2, 1.7])  # how much the eye makes of a change in red, green and blue
LEAST_CONTRAST = 170  # between two classes' colours: about that of maroon and black


def sample_predictions(run: Run, rows: bool = False) -> Samples:
    """Pictures if the data is images. A table's rows may be private, so they need `rows`."""
    part, source = next(iter(parts_of(run.plan).items()))
    if source.dataset.of_tokens:
        return Samples(note="To see what a language model writes, call generate.")
    if len(source.dataset.input_shape) == 1 and not rows:
        return Samples(note=NO_ROWS)
    try:
        return _samples(run, source.dataset, part)
    except Exception as error:  # the data may be the user's own code, and may have gone since
        return Samples(note=f"No samples could be predicted for this report. {reason(error)}")


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def spaced(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(np.intp)


def evenly_spaced(data: Dataset, most: int) -> Dataset:
    return Subset(data, spaced(len(data), most))


class Thinned:
    """The images of `data`, with rows and columns skipped until under twice `side` are left.

    None is ever held whole. Of very large ones it takes the middle, if targets can be cut to match.
    """

    def __init__(self, data: Dataset, side: int) -> None:
        large = max(data.size(row).pixels for row in range(len(data))) > LARGE_PIXELS
        self.is_cut = large and data.target_size(data.size(0)) == data.size(0)
        self.data, self.side = Middles(data, 2 * LONGEST_SIDE) if self.is_cut else data, side

    def stride(self, row: int) -> int:
        return max(1, max(self.data.size(row)) // self.side)

    def image(self, row: int) -> Array:
        return self._read(row, self.data.open(row).pixels, self.data.size(row))

    def target(self, row: int) -> Array:
        size = self.data.target_size(self.data.size(row))
        return self._read(row, self.data.open(row).target, size)

    def predictions(
        self, model: Model, keep: Callable[[Array], Array], **options: Any
    ) -> list[Array]:
        """For each image, what `keep` makes of the rows that `Model.predict_rows` gives."""
        pieces: list[list[Array]] = [[] for _ in range(len(self.data))]

        def receive(row: int, top: int, rows: Array) -> None:
            pieces[row].append(np.array(keep(self._thin(row, top, rows))))

        model.predict_rows(self.data, receive, **options)
        return [np.concatenate(own) for own in pieces]

    def _read(self, row: int, read: Callable[[slice, slice], Array], size: Size) -> Array:
        pieces = [self._thin(row, block[0].start, read(*block)).copy() for block in size.blocks()]
        return np.concatenate(pieces)

    def _thin(self, row: int, top: int, rows: Array) -> Array:
        stride = self.stride(row)
        return rows[-top % stride :: stride, ::stride]


def _samples(run: Run, data: Dataset, part: str) -> Samples:
    model, schema = run.model, run.model.schema
    is_table, by_pixel = len(data.input_shape) == 1, len(schema.target_shape) > 1
    few = evenly_spaced(data, ROWS if is_table else MASKS if by_pixel else IMAGES)
    part = "training" if part == "folds" else part  # the final model has seen every fold
    seen = "trained on" if part == "training" else "did not train on"
    note = f"Evenly spaced samples of the {part} data, which this run {seen}."
    resources = scoring_resources(run.plan)

    def verdicts() -> list[list[Verdict]]:
        predict = model.predict_proba if schema.classes or model.loss.yes_no else model.predict
        outputs = enumerate(predict(few, **resources))
        return [_verdicts(model, few, few.target(row), output) for row, output in outputs]

    if is_table:
        return _table(model, few, verdicts(), note)
    small = Thinned(few, LONGEST_SIDE)
    note += f" Of each, the middle {small.data.size(0)} pixels are shown." * small.is_cut
    if by_pixel:
        return (_masks if schema.masks else _maps)(model, small, resources, note)
    pictures = [
        Picture(
            image=_photo(small.image(row)),
            true=", ".join(verdict.true for verdict in own),
            predicted=", ".join(verdict.predicted for verdict in own),
            right=own[0].right,
        )
        for row, own in enumerate(verdicts())
    ]
    return Samples(note=note, pictures=pictures)


def _verdicts(model: Model, data: Dataset, target: Any, output: Array) -> list[Verdict]:
    """One for a class or a set of yes/no labels; otherwise one for each of the first targets."""
    classes = model.schema.classes
    if model.loss.yes_no:
        names = np.array(output_names(model.schema))
        wanted, found = (list(names[np.ravel(values) > 0.5]) for values in (target, output))
        true, predicted = (some(labels) or "none" for labels in (wanted, found))
        return [Verdict(true=true, predicted=predicted, right=wanted == found)]
    if classes is None or data.classes is None:
        pairs = zip(np.ravel(target)[:TARGETS], np.ravel(output), strict=False)
        return [
            Verdict(true=number_text(true), predicted=number_text(guess)) for true, guess in pairs
        ]
    label = classes[int(output.argmax())]
    predicted = f"{label} ({output.max():.0%})"
    if target == IGNORED:
        return [Verdict(true="no label", predicted=predicted)]
    own = data.classes[int(target)]
    return [Verdict(true=str(own), predicted=predicted, right=bool(own == label))]


def _table(model: Model, data: Dataset, verdicts: list[list[Verdict]], note: str) -> Samples:
    schema, width = model.schema, data.input_shape[0]
    names = schema.input_names or [f"input {column}" for column in range(min(width, COLUMNS))]
    rows = [
        TableRow(
            inputs=["missing" if np.isnan(x) else number_text(x) for x in data[row][0][:COLUMNS]],
            **vars(first),
            others=others,
        )
        for row, (first, *others) in enumerate(verdicts)
    ]
    if width > COLUMNS:
        note += f" The first {COLUMNS} of {width:,} inputs are shown."
    targets = [str(name) for name in schema.target_names or [""]]
    if model.loss.yes_no:
        targets = ["labels"]
    elif schema.classes is None and schema.outputs > 1:
        targets = output_names(schema)
    target, *others = targets[: len(verdicts[0])]
    columns = list(names[:COLUMNS])
    return Samples(note=note, columns=columns, target=target, other_targets=others, rows=rows)


def _maps(model: Model, small: Thinned, resources: dict[str, Any], note: str) -> Samples:
    """For targets that are images of values, or of yes/no labels. Truth and guess share a scale."""
    pictures, yes_no = [], model.loss.yes_no

    def first_output(rows: Array) -> Array:
        return np.atleast_3d(rows if yes_no else model.schema.decode(rows))[..., 0]

    predictions = small.predictions(model, first_output, probabilities=yes_no, **resources)
    for row, prediction in enumerate(predictions):
        both = np.nan_to_num([np.atleast_3d(small.target(row))[..., 0], prediction])
        true, predicted = (both - both.min()) * (255 / (np.ptp(both) or 1))
        greys = [true, predicted, 255 - np.abs(true - predicted)]
        shown = [_png(grey.astype(np.uint8), smooth=True) for grey in greys]
        image = _photo(small.image(row))
        pictures.append(
            Picture(image=image, true_mask=shown[0], predicted_mask=shown[1], errors=shown[2])
        )
    return Samples(note=f"{note} The first output is drawn, higher in white.", pictures=pictures)


def _masks(model: Model, small: Thinned, resources: dict[str, Any], note: str) -> Samples:
    classes = model.schema.classes or []
    positions = np.array([*class_positions(small.data.classes or [], classes), IGNORED], np.int32)
    predictions = small.predictions(model, np.asarray, **resources)  # each (H, W)
    truths = [positions[small.target(row)] for row in range(len(predictions))]
    seen = sorted({int(at) for mask in truths + predictions for at in np.unique(mask)})
    colors = np.array([*class_colors(classes, model.schema.details), UNLABELLED], np.uint8)
    shown = [at for at in seen if at != IGNORED]
    colors[shown] = distinct_colors(colors[shown])
    pictures = []
    for row, (true, predicted) in enumerate(zip(truths, predictions, strict=True)):
        labelled = true != IGNORED
        outcome = np.where(labelled, true == predicted, 2)
        share = (outcome == 1).sum() / max(1, labelled.sum())
        right = "about " * (small.stride(row) > 1) + f"{share:.1%} of pixels right"
        picture = Picture(
            image=_photo(small.image(row)),
            true_mask=_png(colors[true], smooth=False),
            predicted_mask=_png(colors[predicted], smooth=False),
            errors=_png(np.array([WRONG, RIGHT, UNLABELLED], np.uint8)[outcome], smooth=False),
            predicted=right if labelled.any() else "no labelled pixels",
        )
        pictures.append(picture)
    names = [*map(str, classes), "unlabelled"]  # index -1 takes the last
    swatches = [Swatch(name=names[i], color="#" + colors[i].tobytes().hex()) for i in seen]
    return Samples(note=note, pictures=pictures, classes=swatches)


def distinct_colors(usual: Array) -> Array:
    """These (classes, 3) colours if no two are alike; or others, each furthest from the rest."""
    gaps = (np.linalg.norm(one - other) for one, other in combinations(usual * SALIENCE, 2))
    if all(gap >= LEAST_CONTRAST for gap in gaps):
        return usual
    levels = np.linspace(20, 240, 5 + round(len(usual) ** (1 / 3)), dtype=int)
    grid, chosen, room = np.array([*product(levels, repeat=3)]), [UNLABELLED], np.inf
    for _ in usual:
        room = np.minimum(room, np.linalg.norm((grid - chosen[-1]) * SALIENCE, axis=1))
        chosen.append(grid[np.argmax(room)])
    return np.array(chosen[1:])


def _photo(image: Array) -> str:
    """(H, W, C) of any type and range, stretched to bytes unless it is bytes already."""
    pixels = image[..., :3] if image.shape[-1] >= 3 else image[..., 0]
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64))
        pixels = ((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).astype(np.uint8)
    return _png(pixels, smooth=True)


def _png(pixels: Array, smooth: bool) -> str:
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    resample = Image.Resampling.LANCZOS if smooth else Image.Resampling.NEAREST
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), resample, reducing_gap=None)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()

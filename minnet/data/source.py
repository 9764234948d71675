"""Filling the engine's buffers with scaled samples."""

import math
import queue
import threading
from typing import Any

import numpy as np

from minnet.data.arrays import ArrayDataset
from minnet.data.dataset import IGNORED, Array, Dataset, Indices
from minnet.data.rows import ArrayRows
from minnet.data.scaling import BLOCK, Scaler, Scaling, Scratch, look_up
from minnet.data.schema import Schema
from minnet.data.subset import whole_of
from minnet.data.windows import OpenImage, Size

_SCRATCH = 16_384  # float64 values, or one row of a table if that is wider
_READERS = 4  # threads that can use scratch at once; any more wait their turn


class Source:
    """Data in a model's terms. `Schema.source` makes one.

    `inputs` is the scaling to apply, and `positions` the model's class for each of the data's.
    """

    def __init__(
        self,
        schema: Schema,
        dataset: Dataset,
        inputs: Scaling,
        positions: Array | None,
        targets: bool,
        augment: Any,
        seed: int,
    ) -> None:
        self._arguments = (schema, dataset, inputs, positions, targets, augment, seed)
        self.dataset, self.augment, self.seed = dataset, augment, seed
        self.slow = dataset.slow or augment is not None
        self.parallel = dataset.parallel
        whole, self._indices = whole_of(dataset)
        self.of_tokens = dataset.of_tokens
        self.origin = id(whole)  # the parts of a split share it
        by_sample = augment is not None or (dataset.masks and dataset.target_form == "one-hot")
        self._arrays = whole if isinstance(whole, ArrayDataset) and not by_sample else None

        self.x_shape: tuple[int, ...] = dataset.input_shape
        self._crop = None if augment is None or augment.crop is None else Size(*augment.crop)
        self.own_sizes = dataset.own_sizes and self._crop is None  # x_shape is then the largest
        if self._crop is not None:
            smallest = np.min(list(dataset.sizes()), axis=0).tolist()
            self.x_shape = tuple(augment.shape((*smallest, self.x_shape[-1])))
        dtype = dataset.input_dtype if self.of_tokens else schema.dtype  # tokens stay as they are
        self.x_dtype, self.x_scale = dtype, 1.0
        table = len(self.x_shape) == 1 and not self.of_tokens
        whole_pixels = not table and dataset.input_dtype.kind == "u"
        if whole_pixels and not inputs.shift.any() and (inputs.scale == inputs.scale[0]).all():
            self.x_dtype, self.x_scale = dataset.input_dtype, float(inputs.scale[0])
            inputs = Scaling.uniform(self.x_shape[-1])
        markers = schema.markers_as(dataset.input_dtype)
        incomplete = table and (not self._arrays or self._arrays.incomplete or markers is not None)
        incomplete = incomplete or (dataset.measured and dataset.input_dtype.kind == "f")
        fill = schema.input_fill if incomplete else None
        self._inputs = Scaler(inputs, dataset.input_dtype, schema.dtype, fill, markers)

        self.y_shape = dataset.target_shape if targets else None
        self.y_dtype: np.dtype[Any] | None = None
        self._lookup: Array | None = None  # entry i + 1 is the model's class for the data's class i
        if targets and positions is not None:
            self.y_dtype = np.dtype(np.int16 if dataset.masks else np.int32)
            self._lookup = np.array([IGNORED, *positions], self.y_dtype)
            if dataset.masks and augment is not None:
                self.y_shape = self.x_shape[:2]
        elif targets:
            self.y_dtype = dtype
        self._targets = Scaler(schema.targets, np.dtype(np.float64), schema.dtype)
        self._mask_lookup: Array | None = None  # the same, from the values in an array of masks
        if self._arrays and self._arrays.coding and dataset.masks and self._lookup is not None:
            self._mask_lookup = self._lookup[self._arrays.coding.mask_lookup + 1]

        self._scratch_size = max(_SCRATCH, self.x_shape[-1], schema.outputs)
        self._scratch: queue.SimpleQueue[Scratch] = queue.SimpleQueue()
        for _ in range(min(_READERS, len(self))):
            self._scratch.put(Scratch(self._scratch_size))
        self._lock = threading.Lock()
        self._opened: dict[tuple[int, int], OpenImage] = {}  # at most one, by index and epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __len__(self) -> int:
        """An epoch's samples. With augment's `repeat`, it goes through the data several times."""
        return len(self.dataset) * (1 if self.augment is None else int(self.augment.repeat))

    def size(self, index: int) -> Size:
        """One image's height and width, as the net sees it. Nothing is read."""
        return self._crop or self.dataset.size(index % len(self.dataset))

    def sizes(self) -> set[Size]:
        """Every size that `size` gives."""
        return {self._crop} if self._crop else self.dataset.sizes()

    def target_size(self, size: tuple[int, int]) -> Size:
        """That of the mask, or image to predict, that goes with an image of this size."""
        return self.dataset.target_size(Size(*size))

    def outside(self, window: tuple[int, int] | None = None) -> dict[str, int]:
        """Bytes held outside the arena, by purpose, with one reading thread.

        `window` is the most rows and columns that `read_rows` is asked for, if that is used.
        """
        part = self._crop if window is None else Size(*window)
        if part is not None and self.augment is not None and self.augment.contrast:
            part = max(part, Size(*self.x_shape[:2]).block, key=math.prod)  # read for its mean
        sizes = self.dataset.outside(part)
        vectors = 3 * 8 * self.x_shape[-1]
        sizes["scaling"] = _READERS * Scratch.nbytes(self._scratch_size) + vectors
        if self.augment is not None:
            relit = self.augment.brightness or self.augment.contrast  # that is done in floats
            value = max(self.dataset.input_dtype.itemsize, 4 if relit else 1)
            pixels = math.prod(part or self.x_shape[:2])
            sizes["augmentation"] = 3 * (value * self.x_shape[-1] + 2) * pixels
        return sizes

    def read_rows(
        self,
        index: int,
        rows: slice,
        x: Array | None,
        y: Array | None,
        epoch: int = 0,
        columns: slice = slice(None),
    ) -> None:
        """Fill x (rows, columns, channels) and y with a window of one image, as `read` would.

        y takes that window of a mask or of an image to predict, and any other target whole. The
        image stays open until another is asked for, so that it is decoded at most once.
        """
        with self._lock:
            if (index, epoch) not in self._opened:
                self._opened.clear()
                self._opened[index, epoch] = self._open(index, epoch)
            image = self._opened[index, epoch]
            self._read_window(image, rows, columns, x, y)

    def close(self) -> None:
        """Let go of the image that `read_rows` keeps open. Reading may go on afterwards."""
        with self._lock:
            self._opened.clear()

    def read(self, indices: Indices, x: Array, y: Array | None, epoch: int = 0) -> None:
        """Fill x (len(indices), *x_shape) and y (len(indices), *y_shape), both C-contiguous.

        With `own_sizes`, the samples must be of one size, and the arrays of that size.
        """
        if self._arrays is None:
            for position, index in enumerate(indices):
                target = None if y is None else y[position, ...]
                self._read_sample(int(index), x[position], target, epoch)
            return
        scratch = self._scratch.get()
        try:
            for start in range(0, len(indices), BLOCK):
                block = slice(start, start + BLOCK)
                rows = indices[block]
                if self._indices is not None:
                    rows = self._indices.take(rows, out=scratch.indices[: len(rows)], mode="clip")
                self._inputs.read(self._arrays.x, rows, x[block], scratch)
                if y is not None:
                    self._read_targets(self._arrays, rows, y[block], scratch)
        finally:
            self._scratch.put(scratch)

    def _read_targets(self, data: ArrayDataset, rows: Indices, y: Array, scratch: Scratch) -> None:
        assert data.y is not None
        if self._lookup is None:
            self._targets.read(data.y, rows, y, scratch)
        elif self._mask_lookup is None:
            assert data.codes is not None
            codes = data.codes.take(rows, out=scratch.codes[: len(rows)], mode="clip")
            look_up(self._lookup, codes, y, scratch)
        else:
            assert isinstance(data.y, ArrayRows)
            for position, row in enumerate(rows):
                mask = data.y.array[row].reshape(y.shape[1:])
                look_up(self._mask_lookup, mask, y[position], scratch)

    def _read_sample(self, index: int, x: Array, y: Array | None, epoch: int) -> None:
        if len(self.x_shape) == 3:
            self._read_window(self._open(index, epoch), slice(None), slice(None), x, y)
        else:
            self._write(*self.dataset.checked_sample(index), x, y)

    def _open(self, index: int, epoch: int) -> OpenImage:
        image = self.dataset.open(index % len(self.dataset))
        if self.augment is not None:
            image = self.augment.vary(image, self.dataset.masks, self.seed, epoch, index)
        return image

    def _read_window(
        self, image: OpenImage, rows: slice, columns: slice, x: Array | None, y: Array | None
    ) -> None:
        def within(size: Size) -> tuple[slice, slice]:
            return slice(*rows.indices(size.height)[:2]), slice(*columns.indices(size.width)[:2])

        given = None if x is None else image.pixels(*within(image.size))
        target = None if y is None else image.target(*within(self.dataset.target_size(image.size)))
        self._write(given, target, x, y)

    def _write(self, given: Any, target: Any, x: Array | None, y: Array | None) -> None:
        """Put one sample's input and target, in the model's terms, into x and y."""
        scratch = self._scratch.get()
        try:
            if x is not None:
                self._inputs.write(given, x, scratch)
            if y is not None and self._lookup is not None:
                look_up(self._lookup, np.asarray(target)[None], y[None], scratch)
            elif y is not None:
                self._targets.write(target, y, scratch)
        finally:
            self._scratch.put(scratch)

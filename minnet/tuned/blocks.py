"""Blocks for tuned kernels, which cut their work more finely than nets/blocks.py does.

The cuts decide the order of sums, and so the rounding. They therefore depend on shapes alone,
never on the budget or the threads.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from minnet.backend import Array, Backend
from minnet.engine import Band, Job, Tensor
from minnet.shapes import carve, ceil_div, even_step


def add_product(xp: Backend, a: Array, b: Array, total: Array, spare: Array, first: bool) -> None:
    """total = a @ b for a job's first block, and total += a @ b for the others."""
    if first:
        xp.matmul(a, b, out=total)
    else:
        product = carve(spare, *total.shape)
        xp.matmul(a, b, out=product)
        xp.add(total, product, out=total)


@dataclass(frozen=True)
class RowBlocks:
    """Treats each sample as `per_sample` rows of a matrix. A block is `step` of those rows."""

    per_sample: int
    step: int

    @classmethod
    def of(cls, x: Tensor, width: int, most: int) -> "RowBlocks":
        """x as rows of `width` values, in blocks of at most `most` rows.

        A block is whole samples if one fits, or else even pieces; and never more than a band.
        """
        per_sample = x.size // width
        if x.band_rows and (in_band := per_sample // x.shape[0] * x.band_rows) <= most:
            return cls(per_sample, in_band)
        whole_samples = most // per_sample * per_sample
        return cls(per_sample, whole_samples or even_step(per_sample, most))

    @property
    def samples(self) -> int:
        """The most whole samples in one block, and at least 1."""
        return max(1, self.step // self.per_sample)

    @property
    def rows(self) -> int:
        """The most rows that one sample has in one block."""
        return min(self.step, self.per_sample)

    def most(self, samples: int) -> int:
        """The most rows in one block, if a call has at most so many samples."""
        return min(self.step, self.per_sample * samples)

    def count(self, samples: int, band: Band | None = None) -> int:
        return ceil_div(self._length(samples, band), self.step)

    def _length(self, samples: int, band: Band | None) -> int:
        return self.per_sample // band.height * band.rows if band else self.per_sample * samples

    def __call__(self, job: Job, *arrays: Array) -> Iterable[list[Array]]:
        """For each of this job's blocks, the matching rows of every array."""
        rows, step = self._length(len(arrays[0]), job.band), self.step
        matrices = [array.reshape(rows, -1) for array in arrays]
        if rows <= step:
            return [matrices]
        numbers = job.share(ceil_div(rows, step))
        return ([matrix[n * step : (n + 1) * step] for matrix in matrices] for n in numbers)


@dataclass(slots=True)
class Region:
    """One block of `GridBlocks`: the same rectangle of cells in several consecutive samples."""

    first: int
    samples: int
    top: int
    rows: int
    left: int
    columns: int
    above: int = 0  # as in `Band`

    @property
    def cells(self) -> int:
        return self.samples * self.rows * self.columns

    def of(self, array: Array, scale: int = 1) -> Array:
        """This region of an (n, H, W, ...) array, where a cell is `scale` x `scale` pixels."""
        return array[
            self.first : self.first + self.samples,
            self.top * scale : (self.top + self.rows) * scale,
            self.left * scale : (self.left + self.columns) * scale,
        ]


@dataclass(frozen=True)
class GridBlocks:
    """Treats each sample as `height` x `width` cells, such as pooling windows or tiles.

    A block is several whole samples, several rows of one sample, or part of one row.
    """

    height: int
    width: int
    samples: int
    rows: int
    columns: int
    tile: int = 1  # a band's rows in one row of cells

    @classmethod
    def of(cls, height: int, width: int, cells: int, tile: int = 1) -> "GridBlocks":
        """Blocks of at most `cells` cells."""
        samples = max(1, cells // (height * width))
        samples = 1 << (samples.bit_length() - 1)  # so that it divides a grain
        return cls(
            height, width, samples, even_step(height, cells // width), even_step(width, cells), tile
        )

    @property
    def cells(self) -> int:
        """The most cells that one sample has in one block."""
        return self.rows * self.columns

    def count(self, samples: int, band: Band | None = None) -> int:
        return self._count(samples, self._height(band))

    def __call__(self, job: Job, samples: int) -> Iterator[Region]:
        """This job's blocks."""
        band = job.band
        return self._regions(
            job.share(self.count(samples, band)), samples, self._height(band), band
        )

    def all_of(self, cells: Array, band: Band | None) -> Iterator[Region]:
        """Every block of an (n, rows, ...) array of cells, with any halo that it has."""
        samples, height = cells.shape[:2]
        return self._regions(range(self._count(samples, height)), samples, height, band)

    def _height(self, band: Band | None) -> int:
        return ceil_div(band.rows, self.tile) if band else self.height

    def _count(self, samples: int, height: int) -> int:
        per_sample = ceil_div(height, self.rows) * ceil_div(self.width, self.columns)
        return ceil_div(samples, self.samples) * per_sample

    def _regions(
        self, numbers: range, samples: int, height: int, band: Band | None
    ) -> Iterator[Region]:
        down, across = ceil_div(height, self.rows), ceil_div(self.width, self.columns)
        for number in numbers:
            first = number // (down * across) * self.samples
            top, left = number // across % down * self.rows, number % across * self.columns
            yield Region(
                first,
                min(self.samples, samples - first),
                top,
                min(self.rows, height - top),
                left,
                min(self.columns, self.width - left),
                band.above if band else 0,
            )

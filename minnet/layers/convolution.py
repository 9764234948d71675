"""Convolutions (LeCun and others, "Gradient-Based Learning Applied to Document Recognition").

A *tap* is one place (a, b) in the filter. It has a matrix of weights, from the C channels of x to
the K of y, so a convolution is a sum of dense layers, each on a shifted image. windows.py does the
shifting: `unfold` copies out the pixels that each tap sees, and `fold` adds them back.
"""

from dataclasses import dataclass, replace
from fractions import Fraction

from minnet.backend import Array, Backend, Shape
from minnet.errors import UsageError
from minnet.layers.base import Arrays, Layer, Parameter, check_image, count
from minnet.layers.windows import Sliding, Windows, by_tap
from minnet.shapes import as_rows, ceil_div


@dataclass(frozen=True)
class Conv2d(Sliding):
    """y[i, j] = bias + Σ x[i stride + a - padding, j stride + b - padding] @ weight[a, b].

    a and b run over a square of `kernel_size`; in x, their steps are `dilation` pixels long. By
    default the padding is half that square's side, in zeros. With `channels=None`, y has as many
    as the data has outputs.
    """

    channels: int | None = count(None)
    kernel_size: int = count(3)
    stride: int = count(1)
    bias: bool = True
    padding: int | None = count(None, least=0, later=True)
    dilation: int = count(1, later=True)

    @property
    def windows(self) -> Windows:
        windows = Windows(self.kernel_size, self.stride, dilation=self.dilation)
        return replace(windows, padding=windows.span // 2 if self.padding is None else self.padding)

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        return (*self.windows.grid(shape), self.channels or 0)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        size, channels = self.kernel_size, self.channels or 0
        weight = {"weight": Parameter((size, size, shape[2], channels), std=None)}
        return weight | ({"bias": Parameter((channels,))} if self.bias else {})

    def scratch(self, shape: Shape) -> Arrays:
        """`taps` holds the pixels that each tap sees, and `term` one tap's term of the sum."""
        output = self.output_shape(shape)
        return {"taps": self.windows.scratch((*output[:2], shape[2])), "term": output}

    def forward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        y: Array,
        taps: Array,
        term: Array,
        bias: Array = None,
    ) -> None:
        """x (n, H, W, C), weight (size, size, C, K), y (n, H', W', K)."""
        xp.copyto(y, 0 if bias is None else bias)
        seen = self.windows.unfold(xp, x, taps)
        for pixels, matrix in zip(seen, _matrices(weight), strict=True):
            xp.matmul(as_rows(pixels), matrix, out=as_rows(term))
            xp.add(y, term, out=y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        dy: Array,
        taps: Array,
        dx: Array = None,
        dweight: Array = None,
        dbias: Array = None,
    ) -> None:
        """At each tap, these are the gradients of a dense layer that sees every pixel."""
        if dbias is not None:
            xp.sum(as_rows(dy), axis=0, out=dbias)
        if dweight is not None:
            seen = self.windows.unfold(xp, x, taps)
            for pixels, out in zip(seen, _matrices(dweight), strict=True):
                xp.matmul(as_rows(pixels).T, as_rows(dy), out=out)
        if dx is not None:  # `taps` is free again, and takes the gradients of those pixels
            for dpixels, matrix in zip(by_tap(taps), _matrices(weight), strict=True):
                xp.matmul(as_rows(dy), matrix.T, out=as_rows(dpixels))
            self.windows.fold(xp, by_tap(taps), out=dx)

    def sized_for(self, outputs: int) -> Layer:
        return replace(self, channels=self.channels or outputs)


@dataclass(frozen=True)
class ConvTranspose2d(Layer):
    """Each pixel of x adds a filter, weighted by itself, to a window of y: `Conv2d` run backward.

    `padding` is cut from each side of y, and `output_padding` put back below and to the right.
    Dumoulin and Visin, "A Guide to Convolution Arithmetic for Deep Learning" (arXiv:1603.07285).
    """

    channels: int | None = count(None)
    kernel_size: int = count(2)
    stride: int = count(2)
    bias: bool = True
    padding: int = count(0, least=0)
    output_padding: int = count(0, least=0)
    wants_batches = True

    @property
    def windows(self) -> Windows:
        return Windows(self.kernel_size, self.stride, self.padding)

    @property
    def row_scale(self) -> Fraction:
        return Fraction(self.stride)

    @property
    def reach(self) -> int | None:  # type: ignore[override]
        """A few rows of x give their own rows of y only if y has exactly `stride` times as many."""
        if self.kernel_size - 2 * self.padding + self.output_padding != self.stride:
            return None
        return ceil_div(
            max(self.padding, self.kernel_size - self.padding - self.stride), self.stride
        )

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        rest = self.kernel_size - 2 * self.padding + self.output_padding  # past the last stride
        return (*((side - 1) * self.stride + rest for side in shape[:2]), self.channels or 0)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        size, channels = self.kernel_size, self.channels or 0
        inputs = shape[2] * ceil_div(size, self.stride) ** 2  # that reach one pixel of y
        weight = {"weight": Parameter((size, size, channels, shape[2]), std=None, fan_in=inputs)}
        return weight | ({"bias": Parameter((channels,))} if self.bias else {})

    def scratch(self, shape: Shape) -> Arrays:
        return {"taps": self.windows.scratch((*shape[:2], self.channels or 0)), "term": shape}

    def forward(
        self, xp: Backend, x: Array, weight: Array, y: Array, taps: Array, bias: Array = None
    ) -> None:
        """x (n, H, W, C), weight (size, size, K, C), y (n, H', W', K)."""
        for pixels, matrix in zip(by_tap(taps), _matrices(weight), strict=True):
            xp.matmul(as_rows(x), matrix.T, out=as_rows(pixels))
        self.windows.fold(xp, by_tap(taps), out=y)
        if bias is not None:
            xp.add(y, bias, out=y)

    def backward(
        self,
        xp: Backend,
        x: Array,
        weight: Array,
        dy: Array,
        taps: Array,
        term: Array,
        dx: Array = None,
        dweight: Array = None,
        dbias: Array = None,
    ) -> None:
        """dx is the ordinary convolution of dy."""
        if dbias is not None:
            xp.sum(as_rows(dy), axis=0, out=dbias)
        if dx is not None:
            dx.fill(0)
        for tap, dpixels in enumerate(self.windows.unfold(xp, dy, taps)):
            if dweight is not None:
                xp.matmul(as_rows(dpixels).T, as_rows(x), out=_matrices(dweight)[tap])
            if dx is not None:
                xp.matmul(as_rows(dpixels), _matrices(weight)[tap], out=as_rows(term))
                xp.add(dx, term, out=dx)

    def sized_for(self, outputs: int) -> Layer:
        return replace(self, channels=self.channels or outputs)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_padding >= self.stride:
            raise UsageError("ConvTranspose2d: output_padding must be less than the stride")


def _matrices(weight: Array) -> Array:
    """The filters as one matrix for each tap."""
    return weight.reshape(-1, *weight.shape[2:])

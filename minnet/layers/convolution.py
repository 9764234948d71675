"""The convolution (LeCun and others, "Gradient-Based Learning Applied to Document Recognition")."""

from dataclasses import dataclass, replace

from minnet.backend import Array, Backend, Shape
from minnet.layers.base import Arrays, Layer, Parameter, check_count, check_image
from minnet.layers.windows import Windows, by_tap
from minnet.shapes import as_rows


@dataclass(frozen=True)
class Conv2d(Layer):
    """y[i, j] = bias + Σ x[i stride + a - padding, j stride + b - padding] @ weight[a, b].

    The sum is over a square of `kernel_size`, and the padding is `kernel_size // 2` zeros. With
    `channels=None` it has as many as the data has outputs.
    """

    channels: int | None = None
    kernel_size: int = 3
    stride: int = 1
    bias: bool = True

    @property
    def windows(self) -> Windows:
        return Windows(self.kernel_size, self.stride, padding=self.kernel_size // 2)

    @property
    def reach(self) -> int:  # type: ignore[override]
        return self.windows.reach

    def output_shape(self, shape: Shape) -> Shape:
        check_image(self, shape)
        height, width = ((n - self.kernel_size % 2) // self.stride + 1 for n in shape[:2])
        return (height, width, self.channels or 0)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        size, channels = self.kernel_size, self.channels or 0
        weight = {"weight": Parameter((size, size, shape[2], channels), std=None)}
        return weight | ({"bias": Parameter((channels,))} if self.bias else {})

    def scratch(self, shape: Shape) -> Arrays:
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
        for pixels, matrix in zip(self.windows.unfold(xp, x, taps), _each(weight), strict=True):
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
            for pixels, out in zip(self.windows.unfold(xp, x, taps), _each(dweight), strict=True):
                xp.matmul(as_rows(pixels).T, as_rows(dy), out=out)
        if dx is not None:
            for dpixels, matrix in zip(by_tap(taps), _each(weight), strict=True):
                xp.matmul(as_rows(dy), matrix.T, out=as_rows(dpixels))
            self.windows.fold(xp, by_tap(taps), out=dx)

    def sized_for(self, outputs: int) -> Layer:
        return replace(self, channels=self.channels or outputs)

    def __post_init__(self) -> None:
        check_count(self, "channels", optional=True)
        check_count(self, "kernel_size")
        check_count(self, "stride")


def _each(weight: Array) -> Array:
    """The filters as one (inputs, outputs) matrix for each tap."""
    return weight.reshape(-1, *weight.shape[2:])

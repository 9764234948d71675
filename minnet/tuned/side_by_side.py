"""Windows that lie side by side, so that folding them adds nothing up and one copy may do."""

from minnet.backend import Array, Backend
from minnet.layers import ConvTranspose2d
from minnet.layers.windows import Windows, by_tap
from minnet.nets.builder import Builder, Node
from minnet.nets.forms import Form
from minnet.tuned.chains import written_as


class SideBySide(Windows):
    def unfold(self, xp: Backend, images: Array, scratch: Array, border: float = 0) -> Array:
        taps = by_tap(scratch)
        if images.shape[1:3] != self._covered(taps):
            return super().unfold(xp, images, scratch, border)
        xp.copy_pixels(taps.reshape(self.size, self.size, *taps.shape[1:]), self._as_taps(images))
        return taps

    def fold(self, xp: Backend, taps: Array, out: Array) -> None:
        height, width = self._covered(taps)
        if out.shape[1:3] == (height, width):
            xp.copy_pixels(self._as_taps(out), taps.reshape(self.size, self.size, *taps.shape[1:]))
            return
        if out.shape[1] > height or out.shape[2] > width:
            out.fill(0)
        for tap, (pixels, rows, columns) in zip(taps, self.seen(out, taps), strict=True):
            xp.copy_pixels(pixels, tap[:, rows, columns])

    def _covered(self, taps: Array) -> tuple[int, int]:
        return self.size * taps.shape[2], self.size * taps.shape[3]

    def _as_taps(self, images: Array) -> Array:
        """A view as (size, size, n, rows, columns, channels)."""
        samples, height, _, channels = images.shape
        cut = images.reshape(samples, height // self.size, self.size, -1, self.size, channels)
        return cut.transpose(2, 4, 0, 1, 3, 5)


class Transposed(ConvTranspose2d):
    @property
    def windows(self) -> Windows:
        return SideBySide(self.kernel_size, self.stride)


def transposed(graph: Builder, node: Node) -> Form | None:
    layer = node.site.layer
    assert isinstance(layer, ConvTranspose2d)
    suits = layer.windows == Windows(layer.stride, layer.stride)
    return written_as(Transposed)(graph, node) if suits else None

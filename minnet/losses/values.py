"""Losses on values, and on yes/no labels."""

from minnet.backend import Array, Backend
from minnet.layers.activations import sigmoid
from minnet.losses.base import Loss


class SquaredError(Loss):
    """(y - targets)²."""

    name, task = "mse", "regression"

    def forward(self, xp: Backend, y: Array, targets: Array, loss: Array) -> None:
        xp.subtract(y, targets, out=loss)
        xp.square(loss, out=loss)

    def backward(self, xp: Backend, y: Array, targets: Array, dy: Array) -> None:
        xp.subtract(y, targets, out=dy)
        xp.multiply(dy, 2, out=dy)


class AbsoluteError(Loss):
    """|y - targets|."""

    name, task = "mae", "regression"

    def forward(self, xp: Backend, y: Array, targets: Array, loss: Array) -> None:
        xp.subtract(y, targets, out=loss)
        xp.absolute(loss, out=loss)

    def backward(self, xp: Backend, y: Array, targets: Array, dy: Array) -> None:
        xp.subtract(y, targets, out=dy)
        xp.sign(dy, out=dy)


class Huber(Loss):
    """Half the squared error up to an error of 1, and a straight line from there on."""

    name, task = "huber", "regression"

    def forward(self, xp: Backend, y: Array, targets: Array, loss: Array, slope: Array) -> None:
        self.backward(xp, y, targets, slope)
        xp.subtract(y, targets, out=loss)  # the loss is slope (2 error - slope) / 2
        xp.multiply(loss, 2, out=loss)
        xp.subtract(loss, slope, out=loss)
        xp.multiply(loss, slope, out=loss)
        xp.multiply(loss, 0.5, out=loss)

    def backward(self, xp: Backend, y: Array, targets: Array, dy: Array) -> None:
        xp.subtract(y, targets, out=dy)
        xp.minimum(dy, 1, out=dy)
        xp.maximum(dy, -1, out=dy)


class Binary(Loss):
    """The cross-entropy of a sigmoid on each output, for targets of 0 and 1."""

    name, task = "binary", "regression"
    yes_no = True

    def forward(self, xp: Backend, y: Array, targets: Array, loss: Array, term: Array) -> None:
        """max(y, 0) - y targets + log(1 + exp(-|y|)), a form that cannot overflow."""
        xp.maximum(y, 0, out=loss)
        xp.multiply(y, targets, out=term)
        xp.subtract(loss, term, out=loss)
        xp.absolute(y, out=term)
        xp.negative(term, out=term)
        xp.exp(term, out=term)
        xp.log1p(term, out=term)
        xp.add(loss, term, out=loss)

    def backward(self, xp: Backend, y: Array, targets: Array, dy: Array) -> None:
        """sigmoid(y) - targets."""
        sigmoid(xp, y, out=dy)
        xp.subtract(dy, targets, out=dy)

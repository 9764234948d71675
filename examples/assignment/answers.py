"""The assignment: six tasks, worth the same. Write your answers in this file, and run

    pytest examples/assignment/grade.py

Tasks 1 to 3 and 6 are to be done without calling minnet.
"""

from minnet.layers import Layer


def fixed_bytes(widths, optimizer):
    """Task 1 (lesson 1). The bytes of a dense net's weights, gradients and optimizer state.

    `widths` runs from the inputs to the outputs, as in [784, 256, 10]. `optimizer` is "sgd" (with
    no momentum), "adam" or "scg", which keeps three numbers for each weight. The weights of all the
    layers are one float32 vector. Each vector is rounded up to a multiple of 64 bytes.
    """
    raise NotImplementedError


def fullest_step(lifetimes):
    """Task 2 (lesson 2). The first step at which the most bytes are alive.

    Each lifetime is (start, end, size), alive from `start` up to, but not at, `end`.
    """
    raise NotImplementedError


def batch_variance(chunks):
    """Task 3 (lessons 3 and 4). The variance of a batch, as `np.var` gives it, from its chunks.

    `chunks` yields float64 vectors of any lengths above 0. You can loop over it only once, and have
    no room to keep the chunks. The values may be huge beside their spread.
    """
    raise NotImplementedError


def smallest_budget(plan, extra_work):
    """Task 4 (lesson 5). The fewest bytes in which the plan's job runs with at most `extra_work`.

    `extra_work` is a share, as `plan.extra_work` is: 0.25 allows a quarter more arithmetic.
    """
    raise NotImplementedError


class Softsign(Layer):
    """Task 5 (lesson 8). y = x / (1 + |x|).

    It must allocate nothing and run on the simulated GPU, and `backward` must not ask for `x`.
    """

    def forward(self, xp, x, y):
        raise NotImplementedError

    def backward(self, xp, y, dy, dx):
        raise NotImplementedError


def attend(query, tiles):
    """Task 6 (lesson 13). One query's attention, softmax(keys @ query) @ values, from its tiles.

    `tiles` yields pairs of float64 arrays: keys (count, d) and values (count, d). You can loop over
    it only once, and have no room to keep the tiles or their scores. The scores may be huge.
    """
    raise NotImplementedError

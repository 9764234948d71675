"""Programs with no arithmetic, small enough to schedule by hand."""

import numpy as np

from minnet.backend import get_backend
from minnet.engine import Program, Step, Tensor


def nothing(xp, job, **arrays):
    pass


class Toy:
    """Writes steps from names. A name in capitals is a sum, which has no axis of samples."""

    def __init__(self, **sizes):
        self.steps, self.tensors, self.sizes = [], {}, sizes

    def named(self, names):
        for name in names.split():
            shape, per_sample = (self.sizes.get(name, 64),), not name.isupper()
            kind = "gradients" if name.startswith("d") else "activations"
            tensor = Tensor(name, shape, np.dtype(np.uint8), kind, per_sample)
            self.tensors.setdefault(name, tensor)
        return {name: self.tensors[name] for name in names.split()}

    def step(self, name, reads="", writes="", sums="", **options):
        self.steps.append(Step(name, nothing, *map(self.named, (reads, writes, sums)), **options))

    def program(self, batch=4):
        return Program("toy", self.steps, get_backend("numpy"), batch)


def normalised_chain(depth, **sizes):
    """Layers f1, f2, ..., each followed by a batch norm n1, n2, ..., and their backward steps."""
    toy = Toy(**sizes)
    toy.step("read", writes="y0", transfer=True)
    for n in range(1, depth + 1):
        toy.step(f"f{n}", f"y{n - 1}", f"x{n}", cost=1000 * n)
        toy.step(f"sum{n}", f"x{n}", sums=f"S{n}")
        toy.step(f"n{n}", f"x{n} S{n}", f"y{n}", cheap=True)
    toy.step("loss", f"y{depth}", f"dy{depth}")
    for n in range(depth, 0, -1):
        toy.step(f"dsum{n}", f"x{n} dy{n}", sums=f"D{n}", backward=True)
        toy.step(f"dn{n}", f"x{n} dy{n} D{n}", f"dx{n}", backward=True)
        toy.step(f"df{n}", f"y{n - 1} dx{n}", f"dy{n - 1}", cost=1000 * n, backward=True)
    return toy

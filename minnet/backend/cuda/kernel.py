"""A few lines of CUDA C, which are compiled when they are first launched."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from minnet.errors import BackendError

BLOCK, MOST_BLOCKS = 128, 2**16  # threads in a block; past so many blocks, each thread repeats
C_TYPES = {"f4": "float", "f8": "double", "u1": "unsigned char", "u4": "unsigned"}
C_TYPES |= {"i1": "signed char", "i2": "short", "i4": "int", "i8": "long long"}
DTYPES = {name: np.dtype(code) for code, name in C_TYPES.items()}

SOURCE = """
{types}
extern "C" __global__ void minnet_{name}(const int threads, {parameters}) {{
    {constants}
    for (unsigned next = blockIdx.x * blockDim.x + threadIdx.x; next < threads;
            next += gridDim.x * blockDim.x) {{
        const int at = next;
        {code}
    }}
}}
"""


@dataclass(frozen=True, eq=False)
class Kernel:
    """`code` runs once for each `at` from 0 up to `threads`. Call it as (xp, threads, **given).

    `parameters` are declared as in C, and found by name among what is given; the rest is ignored.
    A pointer takes a contiguous array, or is null if none is given. A type of one letter, such as
    T, is that of its first array. A `constant` is an int or a matrix of tuples, and is compiled in.

    The simulator cannot run C. It gets the values from `plain(**given)`, which works on NumPy's
    arrays; without that, the caller must give them through `xp.simulate`.
    """

    name: str
    parameters: str
    code: str
    plain: Callable[..., None] | None = None

    def __call__(self, xp: Any, threads: int, /, **given: Any) -> None:
        if not threads:  # as in a band that lies past the end of a pool's output
            return
        types = dict(DTYPES)
        arguments: list[Any] = [np.int32(threads)]
        constants = []
        for kind, name in self.declared():
            if kind == "constant":
                constants.append((name, given[name]))
            elif not kind.endswith("*"):
                arguments.append(types[kind].type(given[name]))
            elif (array := given.get(name)) is None:
                arguments.append(np.uint64(0))
            else:
                wanted = types.setdefault(kind.removeprefix("const ")[:-1], array.dtype)
                if array.dtype != wanted or not array.flags.c_contiguous:  # C would not notice
                    raise BackendError(f"{name} of {self.name} must be contiguous {wanted}")
                arguments.append(array)
        letters = tuple((kind, dtype) for kind, dtype in types.items() if len(kind) == 1)
        compiled = _compiled(xp.library.RawKernel, self, letters, tuple(constants))
        with xp.device:
            compiled((min(MOST_BLOCKS, -(-threads // BLOCK)),), (BLOCK,), tuple(arguments))
        if self.plain:
            xp.simulate(self.plain, **given)

    def declared(self) -> Iterator[list[str]]:
        """Each parameter's type and name."""
        return (one.strip().rsplit(" ", 1) for one in self.parameters.split(","))


def kernel(parameters: str, code: str) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a `Kernel` of the NumPy function below it, which says what the code computes."""
    return lambda plain: Kernel(plain.__name__, parameters, code, plain)


@cache
def _compiled(
    raw_kernel: Any,
    kernel: Kernel,
    types: tuple[tuple[str, np.dtype[Any]], ...],
    constants: tuple[tuple[str, Any], ...],
) -> Any:
    passed = (f"{kind} {name}" for kind, name in kernel.declared() if kind != "constant")
    source = SOURCE.format(
        name=kernel.name,
        types="\n".join(f"typedef {C_TYPES[dtype.str[1:]]} {kind};" for kind, dtype in types),
        parameters=", ".join(passed).replace("*", "* __restrict__"),
        constants="\n".join(_definition(name, value) for name, value in constants),
        code=kernel.code,
    )
    return raw_kernel(source, f"minnet_{kernel.name}")


def _definition(name: str, value: Any) -> str:
    if not isinstance(value, tuple):
        return f"constexpr int {name} = {int(value)};"
    rows = str([list(row) for row in value]).replace("[", "{").replace("]", "}")
    return f"constexpr T {name}[{len(value)}][{len(value[0])}] = {rows};"

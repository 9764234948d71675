"""Checks a backend on the machine at hand. It makes its own data."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from minnet import layers
from minnet.api import build, gradients, plan, train
from minnet.backend import Backend, blas, get_backend
from minnet.data import synthetic
from minnet.nets import Sequential, cnn, feedforward, segnet
from minnet.testing.comparison import compare_backends, relative_errors
from minnet.testing.failure import CheckFailed
from minnet.testing.finite_differences import gradcheck
from minnet.testing.operations import check_operations
from minnet.training import Run

RTOL = 1e-7  # in float64, with room for what a few steps of training make of rounding
SINGLE_RTOL = 1e-3
NOT_SIMULATED = "The CUDA sources have not been run: the simulator takes their values from NumPy."


@dataclass(frozen=True)
class Case:
    name: str
    net: Sequential
    data: Any
    recipe: dict[str, Any] = field(default_factory=dict)

    def train(self, xp: str | Backend, **options: Any) -> Run:
        return train(self.net, self.data, backend=xp, progress=False, **self.recipe | options)


def selftest(backend: str | Backend = "numpy") -> dict[str, Any]:
    """Values, the same bits under other budgets and threads, and no allocation outside the arena.

    Returns a report that `json.dumps` takes. Only a backend that cannot be opened raises.
    """
    from minnet import __version__

    xp, cases = get_backend(backend), _cases()
    checks: dict[str, Callable[[], str]] = {"array operations": partial(check_operations, xp)}
    for case in cases:
        checks[f"values: {case.name}"] = partial(_values, xp, case)
        checks[f"training: {case.name}"] = partial(_training, xp, case)
        checks[f"no allocation outside the arena: {case.name}"] = partial(_allocations, xp, case)
    checks["float32 against float64"] = partial(_single_precision, xp, cases[0])
    checks["gradients against finite differences"] = partial(_slopes, xp, cases[0])
    checks["the same bits under three budgets"] = partial(_same_bits, xp)
    if xp.threaded:
        checks["the same bits on 1, 2 and 4 threads"] = partial(_same_on_threads, xp)
    results = [_run(name, check) for name, check in checks.items()]
    return {
        "passed": all(result["passed"] for result in results),
        "backend": xp.name,
        "simulated": xp.name.startswith("sim"),
        "not_checked": NOT_SIMULATED if xp.name.startswith("sim") else None,
        "device": _device_name(xp),
        "versions": {
            "minnet": __version__,
            "python": platform.python_version(),
            "numpy": np.__version__,
            "cupy": None if xp.host_arrays else getattr(xp.library, "__version__", None),
        },
        "seconds": sum(result["seconds"] for result in results),
        "checks": results,
    }


def _run(name: str, check: Callable[[], str]) -> dict[str, Any]:
    started = perf_counter()
    try:
        passed, detail = True, check()
    except Exception as error:  # the report is for finding out what went wrong, whatever it was
        passed, detail = False, f"{type(error).__name__}: {error}"
    return {"name": name, "passed": passed, "detail": detail, "seconds": perf_counter() - started}


def _device_name(xp: Backend) -> str:
    if xp.name.startswith("cupy"):
        properties = xp.library.cuda.runtime.getDeviceProperties(int(xp.name[5:] or 0))
        return str(properties["name"].decode(errors="replace"))
    return f"CPU ({platform.machine()})"


def _cases() -> list[Case]:
    """Every kind of layer. Inputs are continuous, so that no pool has a tie to break."""
    random = np.random.default_rng(0)
    table = random.normal(size=(50, 7)), random.normal(size=(50, 2))
    images = random.normal(size=(6, 13, 15, 3))
    masks, labels = random.integers(-1, 3, (6, 13, 15)), np.arange(6) % 3
    varied = Sequential(
        *(layers.Conv2d(16, 5), layers.Tanh(), layers.Conv2d(16, 7), layers.Sigmoid()),
        *(layers.Conv2d(8, 3, stride=2), layers.Dropout(0.25), layers.GlobalAvgPool()),
        *(layers.Flatten(), layers.Dense()),
    )
    residual = layers.Residual(layers.Conv2d(8, bias=False), layers.BatchNorm(), layers.ReLU())
    branching = Sequential(
        layers.Conv2d(8),
        layers.Skip(layers.MaxPool(3), residual, layers.Upsample()),
        layers.Conv2d(kernel_size=1),
    )
    steps = {"epochs": 1, "batch_size": 4, "task": "classification"}
    overlap = {"optimizer": "adamw", "loss": "focal+dice"}
    return [
        Case("dense, SCG", feedforward(9), table, {"epochs": 3, "task": "regression"}),
        Case("SegNet, Adam", segnet((16, 16)), (images, masks), steps),
        Case("convolutions, SGD", varied, (images, labels), steps | {"optimizer": "sgd"}),
        Case("branches, AdamW", branching, (images, masks), steps | overlap),
    ]


def _values(xp: Backend, case: Case) -> str:
    """NumPy's plain kernels are the oracle, so this means something for NumPy too."""
    model = build(case.net, case.data, task=case.recipe["task"], dtype="float64", backend="numpy")
    outputs = compare_backends(model, case.data, ("numpy", xp), rtol=RTOL).worst.error
    wanted = gradients(model, case.data, reference=True)[1]
    errors = relative_errors(gradients(model, case.data, backend=xp)[1], wanted)
    return _within(RTOL, errors | {"layers": outputs}, "NumPy's plain kernels")


def _training(xp: Backend, case: Case) -> str:
    wanted = case.train("numpy", dtype="float64", reference=True).model.state_dict()
    found = case.train(xp, dtype="float64").model.state_dict()
    return _within(RTOL, relative_errors(found, wanted), "weights trained on NumPy")


def _single_precision(xp: Backend, case: Case) -> str:
    found, wanted = (
        gradients(build(case.net, case.data, dtype=dtype, backend=backend), case.data)[1]
        for dtype, backend in (("float32", xp), ("float64", get_backend("numpy")))
    )
    return _within(SINGLE_RTOL, relative_errors(found, wanted), "float64 gradients")


def _slopes(xp: Backend, case: Case) -> str:
    return f"within {max(gradcheck(case.net, case.data, backend=xp).values()):.1e} of the slope"


def _within(rtol: float, errors: dict[str, float], oracle: str) -> str:
    worst = max(errors, key=lambda key: errors[key])
    if errors[worst] > rtol:
        raise CheckFailed(f"{worst} is {errors[worst]:.1e} from {oracle}; the limit is {rtol:g}")
    return f"within {errors[worst]:.1e} of {oracle}"


def _allocations(xp: Backend, case: Case) -> str:
    with xp.device_allocations() as sizes:
        run = case.train(xp, debug=True, epochs=1)  # which watches the host's allocations
    if sizes:
        raise CheckFailed(f"{len(sizes)} device arrays were made, of {sum(sizes):,} bytes in all")
    if run.memory.peak != run.plan.peak:
        raise CheckFailed(f"the peak was {run.memory.peak:,} bytes, not {run.plan.peak:,}")
    return f"none; the peak was the planned {run.plan.peak:,} bytes"


def _same_bits(xp: Backend) -> str:
    """Odd sizes put samples at every alignment, by which cuBLAS may choose its kernels."""
    data = synthetic(8, (21, 23, 3), 3, masks=True)
    recipe = {"epochs": 1, "batch_size": 8, "chunk_size": 1, "spill": True, "prefetch": False}
    case = Case("SegNet", segnet((9, 15)), data, recipe)
    roomy = plan(case.net, data, backend=xp, **recipe)
    budgets = (roomy.peak, (roomy.peak + roomy.minimum) // 2, roomy.minimum)
    runs = [case.train(xp, budget=budget) for budget in budgets]
    peaks = [run.memory.peak for run in runs]
    if len(set(peaks)) < len(peaks):
        raise CheckFailed(f"the budgets did not lead to three different plans: {peaks}")
    for peak, run in zip(peaks[1:], runs[1:], strict=True):
        _check_equal(runs[0], run, f"peaks of {peaks[0]:,} and {peak:,} bytes")
    return f"equal weights at peaks of {', '.join(map(str, peaks))} bytes"


def _same_on_threads(xp: Backend) -> str:
    """The products are large enough for a BLAS that is left alone to share them out."""
    data = synthetic(16, (32, 32, 3), 3)
    case = Case("CNN", cnn((64, 64)), data, {"epochs": 1, "batch_size": 16})
    alone = case.train(xp, threads=1)
    for threads in (2, 4):
        _check_equal(alone, case.train(xp, threads=threads), f"1 and {threads} threads")
    if blas.is_held():
        return "equal weights, with BLAS held to one thread"
    return "equal weights here, but this BLAS cannot be held to one thread, so they may not stay so"


def _check_equal(first: Run, second: Run, between: str) -> None:
    weights = second.model.state_dict()
    for key, array in first.model.state_dict().items():
        if array.tobytes() != weights[key].tobytes():
            raise CheckFailed(f"{key} differs between {between}")

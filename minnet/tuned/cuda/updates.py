"""The kernels of training/updating.py. They read its `Controls` on the card, and never wait."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from minnet.backend.cpu import NUMPY
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.kernel import Kernel
from minnet.optim import SGD, Adam, AdamW

CONTROLS = "enum {LR, NUMBER, MOMENTUM, LIMIT, LENGTH, SCALE, GO};"

JUDGE = Kernel(
    "judge",
    "const T* squares, const double* totals, double* controls, "
    "int count, double clip, double decay",
    CONTROLS
    + """
    const double loss = totals[0], weight = totals[1];
    if (weight > 0) {
        double sum = 0;
        for (int piece = 2; piece < count; ++piece) sum += squares[piece];
        const double length = sqrt(sum) / weight, clipped = fmin(1.0, clip / (length + 1e-6));
        const double bound = clipped * length + decay * sqrt(double(squares[0]))
            + sqrt(double(squares[1])) / weight;
        controls[LENGTH] = length;
        controls[SCALE] = clipped / weight;
        controls[GO] = isfinite(loss) && bound < controls[LIMIT];
    }
    """,
)
STATISTICS = Kernel(
    "move_statistics",
    "const double* controls, const T* seen, T* running, double own",
    CONTROLS
    + """
    const T kept = 1 - (own < 0 ? controls[MOMENTUM] : own);
    if (controls[GO]) running[at] = (running[at] - seen[at]) * kept + seen[at];
    """,
)

BEGIN = f"""
    {CONTROLS}
    if (!controls[GO]) return;
    const T lr = controls[LR];
    T gradient = g[at] * T(controls[SCALE]) + penalty * w[at];
"""
DESCENT = Kernel(
    "sgd",
    "const double* controls, const T* g, T* w, T* velocity, T penalty, T momentum",
    BEGIN
    + """
    if (velocity) gradient = velocity[at] = momentum * velocity[at] + gradient;
    w[at] -= lr * gradient;
    """,
)
ADAM = Kernel(  # 1 - β^t is found as -expm1(t log β), which keeps its digits in float32
    "adam",
    "const double* controls, const T* g, T* w, T* mean, T* square, T penalty, T decay, T eps, "
    "T beta1, T beta2, T log_beta1, T log_beta2",
    BEGIN
    + """
    const T t = controls[NUMBER];
    mean[at] = beta1 * mean[at] + gradient;
    square[at] = beta2 * square[at] + gradient * gradient;
    const T m = mean[at] * (expm1(log_beta1) / expm1(t * log_beta1));
    const T v = square[at] * (expm1(log_beta2) / expm1(t * log_beta2));
    w[at] = (1 - lr * decay) * w[at] - lr * (m / (sqrt(v) + eps));
    """,
)


def stand_in(plain: Callable[..., None], optimizer: Any) -> Callable[..., None] | None:
    """A launch that takes the arguments of that function. None for an optimizer of the user's."""
    if type(optimizer) not in (SGD, Adam, AdamW):
        return None
    decay = optimizer.weight_decay
    settings = vars(optimizer) | {"penalty": 0, "decay": 0}
    settings["decay" if optimizer.decoupled else "penalty"] = decay
    for name in settings.keys() & {"beta1", "beta2"}:
        settings[f"log_{name}"] = math.log(settings[name]) if settings[name] else -math.inf

    def launch(xp: CupyBackend, **given: Any) -> None:
        if "squares" in given:
            JUDGE(xp, 1, count=len(given["squares"]), **given)
        elif "running" in given:
            STATISTICS(xp, given["running"].size, **given)
        else:
            (ADAM if "mean" in given else DESCENT)(xp, given["w"].size, **settings, **given)
        xp.simulate(partial(plain, NUMPY), **given)

    return launch

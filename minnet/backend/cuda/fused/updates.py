"""The fused forms of training/updating.py. They read its `Controls` on the card, and never wait."""

import math
from typing import Any

from minnet.backend.base import Array, Backend
from minnet.backend.cuda.fused.kernel import Kernel, fuses

CONTROLS = "enum {LR, NUMBER, MOMENTUM, LIMIT, LENGTH, SCALE, GO};"

JUDGE = Kernel(
    "judge",
    reads="T squares, float64 totals",
    numbers="int32 count, float64 clip, float64 decay",
    writes="float64 controls",
    code=CONTROLS
    + """
        const double loss = totals[0], weight = totals[1];
        if (weight > 0) {
            double sum = 0;
            for (int piece = 2; piece < count; ++piece) sum += squares[piece];
            const double length = sqrt(sum) / weight, clipped = fmin(1.0, clip / (length + 1e-6));
            const double bound = clipped * length + decay * sqrt((double)squares[0])
                + sqrt((double)squares[1]) / weight;
            controls[LENGTH] = length;
            controls[SCALE] = clipped / weight;
            controls[GO] = isfinite(loss) && bound < controls[LIMIT];
        }
    """,
)

STATISTICS = Kernel(
    "move_statistics",
    reads="float64 controls, T seen",
    writes="T running",
    numbers="float64 own",
    code=CONTROLS
    + """
        const T kept = 1 - (own < 0 ? controls[MOMENTUM] : own);
        if (controls[GO]) running[at] = (running[at] - seen[at]) * kept + seen[at];
    """,
)

BEGIN = f"""
    {CONTROLS}
    const T lr = controls[LR];
    T gradient = g[at] * (T)controls[SCALE] + penalty * w[at];
"""

SGD = Kernel(
    "sgd",
    reads="float64 controls, T g",
    numbers="T penalty, T momentum",
    writes="T w, T velocity",
    code=BEGIN
    + """
        if (controls[GO]) {
            #if has_velocity
            gradient = velocity[at] = momentum * velocity[at] + gradient;
            #endif
            w[at] -= lr * gradient;
        }
    """,
)

# 1 - β^t is found as -expm1(t log β), which keeps its digits in float32.
ADAM = Kernel(
    "adam",
    reads="float64 controls, T g",
    numbers="T penalty, T decay, T beta1, T beta2, T log_beta1, T log_beta2, T eps",
    writes="T w, T mean, T square",
    code=BEGIN
    + """
        if (controls[GO]) {
            const T t = controls[NUMBER];
            mean[at] = beta1 * mean[at] + gradient;
            square[at] = beta2 * square[at] + gradient * gradient;
            const T m = mean[at] * (expm1(log_beta1) / expm1(t * log_beta1));
            const T v = square[at] * (expm1(log_beta2) / expm1(t * log_beta2));
            w[at] = (1 - lr * decay) * w[at] - lr * (m / (sqrt(v) + eps));
        }
    """,
)


@fuses("judge")
def judge(xp: Backend, **given: Any) -> None:
    JUDGE(xp, 1, count=len(given["squares"]), **given)


@fuses("move statistics")
def move_statistics(xp: Backend, **given: Any) -> None:
    STATISTICS(xp, given["running"].size, **given)


@fuses("SGD")
def sgd(xp: Backend, optimizer: Any, velocity: Array = None, **given: Any) -> None:
    settings = {"penalty": optimizer.weight_decay, "momentum": optimizer.momentum}
    SGD(xp, given["w"].size, velocity=velocity, **settings, **given)


@fuses("Adam")
@fuses("AdamW")
def adam(xp: Backend, optimizer: Any, **given: Any) -> None:
    decay = optimizer.weight_decay
    settings = {"penalty": 0, "decay": 0, "decay" if optimizer.decoupled else "penalty": decay}
    for name in ("beta1", "beta2"):
        settings[name] = beta = getattr(optimizer, name)
        settings[f"log_{name}"] = math.log(beta) if beta else -math.inf
    ADAM(xp, given["w"].size, eps=optimizer.eps, **settings, **given)

# %% [markdown]
# # 15. What more workers do and do not shrink
#
# Workers are processes that share each batch. Each finds the gradient of its own samples, and then
# they add those up. A plan with `workers` is that of one worker, and starts no process.

# %%
import numpy as np
from course import COLORS, MIB, check, panels, show

import minnet

net = minnet.transformer(128, 2, 4)
data = minnet.sequences(np.arange(8 * 64 + 1) % 50, 64)
options = {"optimizer": "adam", "batch_size": 8, "threads": 1, "budget": "256MiB"}
plans = {workers: minnet.plan(net, data, workers=workers, **options) for workers in (1, 2, 4, 8)}


def parts(plan):
    """The three long vectors, in MiB."""
    sizes = {name: plan.buffer(name).size for name in ("weights", "gradients")}
    return {k: size / MIB for k, size in (sizes | {"optimizer": plan.by_kind["optimizer"]}).items()}


print("workers   weights   gradients   optimizer   samples in flight   peak")
for workers, plan in plans.items():
    weights, gradients, state = parts(plan).values()
    print(
        f"{workers:7} {weights:9.2f} {gradients:11.2f} {state:11.2f}"
        f" {plan.chunk_size:19} {plan.peak / MIB:6.2f}"
    )

# %% [markdown]
# Every worker runs the whole net, so it needs all the weights and makes a gradient for each. Those
# never shrink. Adam treats each weight alone, so a worker can keep the state of one slice, update
# that, and pass the new weights round. This is the first stage of ZeRO (Rajbhandari and others,
# 2020). Its later stages share out the gradients and the weights too, for more traffic.
#
# The activations shrink because a worker has fewer samples, but a smaller chunk does the same for
# one process (lesson 3). And the machine as a whole needs more, not less.

# %%
one, eight = parts(plans[1]), parts(plans[8])
assert eight["weights"] == one["weights"] and eight["gradients"] == one["gradients"]
assert round(one["optimizer"] / eight["optimizer"]) == 8
assert plans[8].peak < plans[1].peak < 8 * plans[8].peak

figure, axes = panels(1)
labels, below = [str(workers) for workers in plans], np.zeros(len(plans))
for kind in one:
    sizes = [parts(plan)[kind] for plan in plans.values()]
    axes.bar(labels, sizes, bottom=below, color=COLORS[kind], label=kind)
    below += sizes
rest = [plan.peak / MIB for plan in plans.values()] - below
axes.bar(labels, rest, bottom=below, color=COLORS["activations"], label="activations and scratch")
axes.set(title="One worker's peak", xlabel="workers", ylabel="MiB")
axes.legend()
show(figure, "15-workers")

# %% [markdown]
# ## Predict
#
# Alone, Adam takes 16 bytes for each weight: the weight, its gradient and two numbers of state. How
# many does each of 4 workers take? And with ever more workers, what does that approach?

# %%
prediction_of_four = None  # your number
prediction_of_many = None

# %%
count = plans[1].buffer("weights").size / 4
many = minnet.plan(net, data, workers=64, **options)
of_four, of_many = (round(sum(parts(plan).values()) * MIB / count) for plan in (plans[4], many))
check(prediction_of_four, of_four)
check(prediction_of_many, of_many)

# %% [markdown]
# ## Solution
#
# It is 4 + 4 + 8 / workers. So no number of workers does better than halve it. To go lower on one
# machine, spill the gradient and the state, as in lesson 12.

# %%
assert (of_four, of_many) == (10, 8)

# %% [markdown]
# # 1. Where the bytes go
#
# Training needs far more memory than the net it trains. In this lesson you count that memory by
# hand, and hold each count against minnet's *plan*: the list of every buffer in a run, made before
# the run starts.
#
# The net has 784 inputs, 256 hidden units and 10 outputs. `reference=True` keeps every layer's
# output, as a textbook would. With `budget` and `threads` given, your plan is the same as everyone
# else's.

# %%
from course import COLORS, MIB, check, panels, show

import minnet
from minnet.memory import align

data = minnet.synthetic(256, (28, 28, 1), classes=10)
net = minnet.feedforward(256, activation="relu")
options = {"batch_size": 64, "budget": "256MiB", "threads": 1, "reference": True}

plan = minnet.plan(net, data, optimizer="adam", **options)
print(plan)

# %% [markdown]
# ## Weights and their gradients
#
# A dense layer has a weight for each input of each unit, and a bias for each unit. A float32 takes
# 4 bytes, and minnet rounds each buffer up to a multiple of 64. Every weight has one gradient.

# %%
count = (784 + 1) * 256 + (256 + 1) * 10
vector = align(count * 4, 64)

assert plan.buffer("weights").size == plan.buffer("gradients").size == vector
print(plan.explain("weights"))

# %% [markdown]
# ## The optimizer's state
#
# Plain SGD remembers nothing. Momentum remembers one number for each weight, and Adam two.

# %%
for optimizer, vectors in [(minnet.SGD(), 0), (minnet.SGD(momentum=0.9), 1), (minnet.Adam(), 2)]:
    state = minnet.plan(net, data, optimizer=optimizer, **options).by_kind["optimizer"]
    assert state == vectors * vector
    print(f"{state:>9,} bytes for {optimizer}")

# %% [markdown]
# ## Activations
#
# Backward needs what forward computed, so the layers' outputs wait in memory, with a row for each
# sample. In the map, time runs to the right and addresses run up. The first outputs to be made are
# the last to go.

# %%
first, last = plan.buffer("0.dense.out"), plan.buffer("2.dense.out")
assert first.size == 64 * 256 * 4
assert first.start < last.start < last.end < first.end

print(plan.explain("0.dense.out"))
show(plan.plot(), "1-arena")

# %% [markdown]
# Here they are small beside the weights. A convolution turns that round: it has few weights, and
# an output for every pixel of every sample.

# %%
convolutional = minnet.plan(minnet.cnn((16, 32)), data, optimizer="adam", **options)
assert plan.by_kind["activations"] < plan.by_kind["weights"]
assert convolutional.by_kind["activations"] > 20 * convolutional.by_kind["weights"]

figure, row = panels(2)
for axes, title, one in zip(row, ["Dense", "Convolutional"], [plan, convolutional], strict=True):
    kinds = [kind for kind, size in one.by_kind.items() if size]
    sizes = [one.by_kind[kind] / MIB for kind in kinds]
    axes.bar_label(axes.barh(kinds, sizes, color=[COLORS[kind] for kind in kinds]), fmt=" %.2f")
    axes.set(title=f"{title} net", xlabel="MiB at the peak", xlim=(0, 1.15 * max(sizes)))
show(figure, "1-kinds")

# %% [markdown]
# The plan is no estimate. The arena, the one block of memory that a run takes, records its own
# high-water mark, and the two agree to the byte.

# %%
run = minnet.train(net, data, optimizer="adam", epochs=1, **options)
assert run.memory.peak == plan.peak

# %% [markdown]
# ## Predict
#
# Put a second hidden layer of 256 units after the first. How many **more** bytes do the weights,
# their gradients and Adam's state take, all together?

# %%
prediction = None  # your number


# %%
def bytes_for_weights(plan):
    return sum(plan.buffer(name).size for name in ["weights", "gradients", "mean", "square"])


deeper = minnet.plan(minnet.feedforward((256, 256), "relu"), data, optimizer="adam", **options)
answer = bytes_for_weights(deeper) - bytes_for_weights(plan)
check(prediction, answer)

# %% [markdown]
# ## Solution
#
# The new layer has (256 + 1) × 256 weights. Each is there four times, at 4 bytes a time: itself,
# its gradient, and Adam's two averages. With Adam, a weight costs 16 bytes.

# %%
assert answer == (256 + 1) * 256 * 16

# %% [markdown]
# # 13. Why attention is quadratic, and need not be
#
# Attention gives each of T tokens a score for each of the T tokens, in every head. Backward needs
# those scores, so the textbook form keeps them.

# %%
import numpy as np
from course import BLUE, MIB, ORANGE, check, panels, show

import minnet

WIDTH, LAYERS, HEADS = 64, 2, 4


def text(length):
    return minnet.sequences(np.arange(length + 1) % 50, length)


def plan_for(length, blockwise):
    net = minnet.transformer(WIDTH, LAYERS, HEADS, blockwise=blockwise)
    return minnet.plan(net, text(length), batch_size=1, threads=1, budget="900MiB")


def scores_in(plan):
    return sum(buffer.size for buffer in plan.buffers if buffer.name.endswith(".scores"))


textbook = plan_for(512, blockwise=False)
assert scores_in(textbook) == LAYERS * HEADS * 512 * 512 * 4
print(f"The scores take {scores_in(textbook) / MIB} MiB of {textbook.peak / MIB:.1f}.")

# %% [markdown]
# ## A softmax in pieces
#
# A token's output is Σ exp(s) v / Σ exp(s), over its scores s. Both sums can be made a few keys at
# a time. To keep exp from overflowing, they are relative to the top score so far, and shrink
# whenever a higher one comes.

# %%
random = np.random.default_rng(0)
scores, values = 300 * random.normal(size=1000), random.normal(size=(1000, 8))

top, total, mixed = -np.inf, 0.0, 0.0
for start in range(0, 1000, 128):
    s, v = scores[start : start + 128], values[start : start + 128]
    before, top = top, max(top, s.max())
    shrink, weights = np.exp(before - top), np.exp(s - top)
    total, mixed = total * shrink + weights.sum(), mixed * shrink + weights @ v

whole = np.exp(scores - scores.max())
assert np.allclose(mixed / total, whole @ values / whole.sum())

# %% [markdown]
# Backward can make any tile of the scores again from the queries, the keys, and one number for each
# token and head: top + log(total). That is FlashAttention (Dao and others, 2022), and minnet's
# default. It is no approximation: the gradients differ only in their rounding.

# %%
gradients = {}
for blockwise in (False, True):
    net = minnet.transformer(WIDTH, LAYERS, HEADS, blockwise=blockwise)
    gradients[blockwise] = minnet.gradients(minnet.build(net, text(200)), text(200))[1]
assert all(np.allclose(gradients[True][k], g, atol=1e-5) for k, g in gradients[False].items())

# %% [markdown]
# ## Predict
#
# Double the length from 1,024 to 2,048. To the nearest whole number, by what factor does the peak
# grow in the textbook form? And blockwise?

# %%
prediction_textbook = None  # your number
prediction_blockwise = None

# %%
lengths = [256, 512, 1024, 2048]
kept = [plan_for(length, blockwise=False).peak / MIB for length in lengths]
tiled = [plan_for(length, blockwise=True).peak / MIB for length in lengths]
check(prediction_textbook, round(kept[-1] / kept[-2]))
check(prediction_blockwise, round(tiled[-1] / tiled[-2]))

# %% [markdown]
# ## Solution
#
# The scores grow with T², and soon outweigh all else. Without them, every tensor has one row for
# each token. The arithmetic is still quadratic, and there is a little more of it.

# %%
assert round(kept[-1] / kept[-2]) == 4 and round(tiled[-1] / tiled[-2]) == 2
assert scores_in(plan_for(2048, blockwise=True)) == 0

figure, axes = panels(1)
axes.plot(lengths, kept, "s-", color=ORANGE, label="textbook")
axes.plot(lengths, tiled, "o-", color=BLUE, label="blockwise")
axes.set(title="One sequence's training step", xlabel="tokens", ylabel="peak (MiB)", xlim=0, ylim=0)
axes.legend()
show(figure, "13-attention")

# %% [markdown]
# # 14. What a key-value cache costs, and what it saves
#
# A language model writes one token at a time. The plain way runs the whole text so far through the
# net, takes the last row of scores, and throws the rest away.

# %%
import time

import numpy as np
from course import BLUE, MIB, ORANGE, check, panels, show

import minnet

WIDTH, LAYERS, LENGTH = 64, 2, 1024
options = {"threads": 1, "budget": "256MiB"}
data = minnet.sequences(np.arange(LENGTH + 1) % 50, LENGTH)
model = minnet.build(minnet.transformer(WIDTH, LAYERS, heads=4), data)
prompt, count = [token % 7 for token in range(200)], 20

began, tokens, rows = time.perf_counter(), list(prompt), 0
for _ in range(count):
    rows += len(tokens)
    tokens.append(int(model.forward([tokens], **options)[0, -1].argmax()))
print(f"Without a cache: {rows:,} tokens through the net, in {time.perf_counter() - began:.2f} s")

# %% [markdown]
# But no token sees a later one, so nothing about the earlier tokens changes when one is added. All
# that the new token needs of them is their keys and values, in each layer. `generate` keeps those,
# and so each token goes through the net once.

# %%
began = time.perf_counter()
cached = model.generate(prompt, count, temperature=0, **options)
rows = len(prompt) + count - 1  # the last token is never read
print(f"With one: {rows:,} tokens through the net, in {time.perf_counter() - began:.2f} s")
assert cached.tolist() == tokens[len(prompt) :]


# %% [markdown]
# The price is memory that lasts for the whole call. In the map, the prompt fills the caches all at
# once, and each new token then needs next to nothing more.


# %%
def cache_of(plan):
    return sum(buffer.size for buffer in plan.buffers if buffer.name.endswith("cache"))


plan = model.plan(prompt, generate=count, **options)
for buffer in plan.buffers:
    if buffer.name.endswith("cache"):
        print(buffer.name, buffer.shape)
assert cache_of(plan) == 2 * LAYERS * rows * WIDTH * 4
show(plan.plot(), "14-arena")

# %% [markdown]
# ## Predict
#
# The same net, with 8 heads instead of 4, writes 1,024 tokens after a prompt of one. How many KiB
# does its cache take?

# %%
prediction = None  # your number

# %%
other = minnet.build(minnet.transformer(WIDTH, LAYERS, heads=8), data)
answer = cache_of(other.plan([0], generate=1024, **options)) // 1024
check(prediction, answer)

# %% [markdown]
# ## Solution
#
# Keys and values, times the layers, the tokens, the width and 4 bytes. The heads only cut the width
# up, so they do not count. Here the cache outgrows the weights, and a server needs one for each
# conversation. That is why large models let several heads share their keys and values.

# %%
assert answer == 2 * LAYERS * 1024 * WIDTH * 4 // 1024
counts = [1, 256, 512, 768, 1024]
caches = [cache_of(model.plan([0], generate=n, **options)) / MIB for n in counts]
weights = plan.buffer("weights").size / MIB
assert caches[-1] > weights

figure, (left, right) = panels(2)
left.plot(counts, caches, "o-", color=BLUE, label="cache")
left.axhline(weights, color=ORANGE, label="weights")
left.set(title="What it costs", xlabel="tokens written", ylabel="MiB")
right.plot(counts, [n * (n + 1) / 2 for n in counts], "s-", color=ORANGE, label="no cache")
right.plot(counts, counts, "o-", color=BLUE, label="cache")
right.set(title="What it saves", xlabel="tokens written", ylabel="through the net", yscale="log")
left.legend()
right.legend()
show(figure, "14-cache")

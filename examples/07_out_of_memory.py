# %% [markdown]
# # 7. Out of memory, on purpose
#
# Here are three ways to run out of memory on a GPU. You need no GPU to meet them: a `sim:` backend
# has a card's limits, and planning for it takes none of that memory. The budget comes from the
# simulated card, so it too is the same on every machine.
#
# ## The card is too small
#
# SegNet-Basic at batch 16 fits a card of 8 GiB. A laptop's card of 1 GiB refuses it, before the
# first step. Read the refusal: what holds the memory, and what would help?

# %%
import math

from course import check, show

import minnet
from minnet.layers import Conv2d, Dense, GlobalAvgPool


def plan_on(card, net, data, **options):
    return minnet.plan(net, data, backend=card, threads=1, **options)


def refusal(card, net, data, **options):
    """The error that planning raises, or None if there is a plan."""
    try:
        plan_on(card, net, data, **options)
    except (minnet.OutOfMemoryError, minnet.UsageError) as error:
        return error
    return None


net = minnet.segnet("basic")
streets = minnet.synthetic(16, (360, 480, 3), classes=11, masks=True)
assert refusal("sim:8gb", net, streets, batch_size=16) is None

error = refusal("sim:gt650m", net, streets, batch_size=16)
assert error.needed > error.budget
print(error)

# %% [markdown]
# A smaller batch does fit. But that changes what the net learns (lesson 4), while spilling does
# not (lesson 5).

# %%
assert refusal("sim:gt650m", net, streets, batch_size=4) is None

# %% [markdown]
# ## The validation peak
#
# You train on small crops, and validate on whole images. Training fits, and a program that
# allocates as it goes would fail only after the first epoch. A plan covers validation too, so the
# refusal comes at once.

# %%
small = minnet.segnet((16, 32))
crops = minnet.synthetic(64, (64, 64, 3), classes=11, masks=True)
assert refusal("sim:64MiB", small, crops) is None
error = refusal("sim:64MiB", small, crops, validation=streets)
print(error)

plan = plan_on("sim:gt650m", small, crops, validation=streets, budget=error.needed)
assert plan.steps[plan.peak_step].phase == "validation"
show(plan.plot(), "7-validation")

# %% [markdown]
# It is the images' size that matters, and not their number: ten times as many need no more.

# %%
more_streets = minnet.synthetic(160, (360, 480, 3), classes=11, masks=True)
assert refusal("sim:64MiB", small, crops, validation=more_streets).needed == plan.peak

# %% [markdown]
# ## The 2³¹ limit
#
# GPU libraries often count elements with a signed 32-bit integer, and so fail at 2³¹ of them
# however much memory is free. This batch's first activation is past that limit. In chunks, no
# buffer comes near it.

# %%
photos = minnet.synthetic(1024, (512, 512, 3), classes=10)
chunked = plan_on("sim:rtx8000", minnet.cnn(16), photos, batch_size=1024)

at_once = 1024 * 512 * 512 * 16
largest = max(math.prod(buffer.shape) for buffer in chunked.buffers)
assert 10 * largest < 2**31 < at_once
print(f"{at_once:,} elements at once; {largest:,} at most in chunks of {chunked.chunk_size}")

# %% [markdown]
# ## Predict
#
# Most libraries take at least one whole image at a time, and a `band_rows` as large as the image
# makes minnet do so. Take a convolution with 512 output channels, on a card of 48 GiB. What is the
# side, in pixels, of the smallest square image that is then refused?

# %%
prediction = None  # your number


# %%
def squares(side):
    return minnet.synthetic(2, (side, side, 1), classes=2)


wide = minnet.Sequential(Conv2d(512), GlobalAvgPool(), Dense())
fits, answer = 1, 4096
while answer - fits > 1:  # close in on it from both sides
    middle = (fits + answer) // 2
    if refusal("sim:rtx8000", wide, squares(middle), band_rows=middle):
        answer = middle
    else:
        fits = middle
check(prediction, answer)

# %% [markdown]
# ## Solution
#
# One image's output has side × side × 512 elements, which must stay below 2³¹. One pixel less a
# side, and the run needs under half the card: it was never memory that ran out. Left to itself,
# minnet takes such an image in bands of rows (lesson 11), and never meets the limit.

# %%
assert answer == math.sqrt(2**31 / 512)
assert plan_on("sim:rtx8000", wide, squares(answer - 1), band_rows=answer).minimum < 48 * 2**30 / 2
print(refusal("sim:rtx8000", wide, squares(answer), band_rows=answer))
assert plan_on("sim:rtx8000", wide, squares(answer)).bands > 1

# %% [markdown]
# # 5. Recompute or spill: time against memory
#
# A tensor that a later pass needs can be **kept**, which costs memory; **recomputed**, which costs
# arithmetic; or **spilled** to disk and read back, which costs traffic. We try all three on the
# first convolution's output in a small SegNet.

# %%
from course import BLUE, MIB, ORANGE, check, panels, same_bits, show

import minnet
from minnet.layers import Conv2d, ReLU

net = minnet.segnet((8, 16))
data = minnet.synthetic(64, (48, 64, 3), classes=4, masks=True)
options = {"epochs": 1, "threads": 1, "budget": "256MiB"}

runs = {}
for choice in ["keep", "recompute", "spill"]:
    force = {"0.conv2d.out": choice}
    runs[choice] = minnet.train(net, data, batch_size=32, force=force, spill=True, **options)

print("choice       peak MiB   extra work   traffic MiB   seconds")
for choice, run in runs.items():
    plan, seconds = run.plan, run.usage[0].seconds
    print(
        f"{choice:<10} {plan.peak / MIB:10.2f} {plan.extra_work:12.0%}"
        f" {plan.spill_traffic / MIB:13.1f} {seconds:9.2f}"
    )

# %% [markdown]
# Both remedies lower the peak, each at its own price, and neither changes a bit of the result.
# Only the seconds are your machine's own. Run the cell again to see how much of them is noise.

# %%
keep, recompute, spill = runs["keep"], runs["recompute"], runs["spill"]
assert recompute.plan.peak < keep.plan.peak and spill.plan.peak < keep.plan.peak
assert recompute.plan.extra_work > keep.plan.extra_work == spill.plan.extra_work
assert spill.plan.spill_traffic > keep.plan.spill_traffic == recompute.plan.spill_traffic
assert same_bits(keep.model, recompute.model) and same_bits(keep.model, spill.model)

# %% [markdown]
# A spilled tensor is written once, and read back in each pass that needs it.

# %%
reads = sum(step.role == "load" for step in spill.plan.steps)
size = 32 * 48 * 64 * 8 * 4  # samples, height, width, channels, bytes
assert spill.plan.spill_traffic == (1 + reads) * size
print(f"1 write and {reads} reads of {size / MIB} MiB in each step")

# %% [markdown]
# ## Let the planner choose
#
# You need not force anything. The planner lists ways to run, from the fastest to the leanest, and
# takes the first that fits the budget. Recomputing alone reaches a floor, because gradients are
# never recomputed. Spilling goes below it.

# %%
in_memory = minnet.plan(net, data, batch_size=32, **options)
with_disk = minnet.plan(net, data, batch_size=32, spill=True, **options)
assert with_disk.minimum < in_memory.minimum < in_memory.peak

floor = list(in_memory.alternatives())[-1]
gradients = [name for name in floor.choices if floor.buffer(name).kind == "gradients"]
assert {floor.choices[name] for name in gradients} == {"keep"}

figure, (left, right) = panels(2)
for plan, style, color, label in [
    (with_disk, "s", ORANGE, "spill=True"),
    (in_memory, ".-", BLUE, "recomputing only"),
]:
    ways = list(plan.alternatives())
    peaks = [way.peak / MIB for way in ways]
    left.plot(peaks, [100 * way.extra_work for way in ways], style, color=color, label=label)
    right.plot(peaks, [way.spill_traffic / MIB for way in ways], style, color=color)
left.set(title="The price in arithmetic", xlabel="peak (MiB)", ylabel="extra work (%)", xlim=0)
right.set(title="The price in traffic", xlabel="peak (MiB)", ylabel="MiB in each step", xlim=0)
left.legend()
show(figure, "5-time-for-memory")

# %% [markdown]
# To walk along these points with a slider, call `with_disk.report("plan.html")` and open the file.
#
# ## A deep stack
#
# Backward through n layers needs n outputs. Keep only every k-th, and make the rest again a segment
# at a time, just before its backward: that holds n / k + k, which is least at k = √n. The price is
# about one more forward pass, however deep the net (Chen and others, 2016). The planner finds this
# by itself. Here we count the outputs that are alive at once, allowing that much extra work.

# %%
image = minnet.synthetic(2, (64, 64, 3), classes=2, masks=True)
held = {}
for depth in (9, 36):
    stack = minnet.Sequential(*[Conv2d(8), ReLU()] * depth, Conv2d(None, 1))
    ways = minnet.plan(stack, image, batch_size=1, **options).alternatives()
    lean = min((way for way in ways if way.extra_work <= 0.4), key=lambda way: way.peak)
    outputs = [buffer for buffer in lean.buffers if buffer.name.endswith("conv2d.out")]
    held[depth] = max(sum(b.start <= new.start < b.end for b in outputs) for new in outputs)
    print(f"{depth} layers: {held[depth]} outputs at once, for {lean.extra_work:.0%} more work")
assert all(count <= 2 * depth**0.5 + 1 for depth, count in held.items())

# %% [markdown]
# ## Predict
#
# Take larger images, and double the batch from 16 to 32. To the nearest whole number, by what
# factor does the smallest possible budget grow, if spilling is allowed? And if it is not?

# %%
prediction_with_disk = None  # your number
prediction_in_memory = None


# %%
def leanest(batch_size, spill):
    photos = minnet.synthetic(32, (192, 256, 3), classes=4, masks=True)
    plan = minnet.plan(net, photos, batch_size=batch_size, spill=spill, **options)
    return list(plan.alternatives())[-1]


before, after = leanest(16, spill=True), leanest(32, spill=True)
growth_with_disk = after.peak / before.peak
growth_in_memory = leanest(32, spill=False).peak / leanest(16, spill=False).peak
check(prediction_with_disk, round(growth_with_disk))
check(prediction_in_memory, round(growth_in_memory))

# %% [markdown]
# ## Solution
#
# With a disk, nothing the size of the batch need stay in memory. The arena holds one chunk, and it
# is the file that doubles. Without one, the kept tensors double, and they are most of the peak.

# %%
assert "keep" not in after.choices.values()
assert after.spill_bytes == 2 * before.spill_bytes
assert round(growth_with_disk) == 1 and round(growth_in_memory) == 2
print(f"The minimum grew {growth_with_disk:.2f} times with a disk, {growth_in_memory:.2f} without.")

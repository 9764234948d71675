# %% [markdown]
# # 9. The whole engine
#
# minnet does four things. It writes a net out as **steps**, reads each tensor's **lifetime** off
# them, gives each tensor an **offset** in one block of memory, and **runs** the steps there. This
# lesson does all four for a dense net, with nothing but NumPy, and then checks the result against
# minnet. Each part names the file that does the same job in the real engine.
#
# ## Steps
#
# A tensor is only a name and a shape: it has no memory yet. A step is a function, with the names
# of the tensors that it reads and writes. (`engine/steps.py`)

# %%
import numpy as np

ITEM = 8  # bytes in a float64
RATE = 0.05  # the learning rate


class Program:
    def __init__(self):
        self.shapes = {}  # of every tensor, by name
        self.residents = []  # the tensors that outlive one run of the steps
        self.steps = []

    def tensor(self, name, shape, resident=False):
        self.shapes[name] = shape
        if resident:
            self.residents.append(name)
        return name

    def step(self, kernel, reads, writes):
        self.steps.append((kernel, reads, writes))

    def size(self, name):
        return int(np.prod(self.shapes[name])) * ITEM


# %% [markdown]
# The functions are *kernels*. Each is handed the arrays that it reads, then those that it writes,
# and allocates nothing: that is what `out=` is for. (`layers/`)


# %%
def dense(x, weight, bias, y):
    np.matmul(x, weight.T, out=y)
    y += bias


def dense_weights_backward(x, dy, dweight, dbias):
    np.matmul(dy.T, x, out=dweight)
    np.sum(dy, axis=0, out=dbias)


def dense_input_backward(weight, dy, dx):
    np.matmul(dy, weight, out=dx)


def tanh(x, y):
    np.tanh(x, out=y)


def tanh_backward(y, dy, dx):
    """The slope of tanh is 1 - y², so x is not needed."""
    np.square(y, out=dx)
    np.subtract(1, dx, out=dx)
    dx *= dy


def squared_error_backward(y, targets, dy):
    """The gradient of the mean of (y - targets)²."""
    np.subtract(y, targets, out=dy)
    dy *= 2 / y.size


def descend(gradient, weight):
    gradient *= RATE  # nothing reads it after this
    weight -= gradient


# %% [markdown]
# There is no autograd. We walk the layers forward and then back, and write down what each will do.
# Nothing is computed yet. (`nets/graph.py`)


# %%
def training_program(widths, batch):
    """`widths` runs from the inputs to the outputs. A tanh follows each layer but the last."""
    program = Program()
    tensor, step = program.tensor, program.step
    x = tensor("input", (batch, widths[0]), resident=True)
    targets = tensor("targets", (batch, widths[-1]), resident=True)

    inputs = []  # each layer's, for the way back
    for n, units in enumerate(widths[1:]):
        weight = tensor(f"weight {n}", (units, widths[n]), resident=True)
        bias = tensor(f"bias {n}", (units,), resident=True)
        inputs.append(x)
        x = tensor(f"sum {n}", (batch, units))
        step(dense, [inputs[n], weight, bias], [x])
        if n < len(widths) - 2:
            step(tanh, [x], [tensor(f"tanh {n}", (batch, units))])
            x = f"tanh {n}"

    def gradient_of(name):
        return tensor(f"d {name}", program.shapes[name])

    dy = gradient_of(x)
    step(squared_error_backward, [x, targets], [dy])
    for n, x in reversed(list(enumerate(inputs))):
        weight, bias = f"weight {n}", f"bias {n}"
        step(dense_weights_backward, [x, dy], [gradient_of(weight), gradient_of(bias)])
        if n:  # the first layer has nothing before it to pass a gradient to
            step(dense_input_backward, [weight, dy], [gradient_of(x)])
            dy = gradient_of(f"sum {n - 1}")
            step(tanh_backward, [x, f"d {x}"], [dy])
        step(descend, [f"d {weight}"], [weight])
        step(descend, [f"d {bias}"], [bias])
    return program


# %% [markdown]
# ## Lifetimes
#
# A tensor is alive from the first step that names it, up to and including the last. A resident is
# alive throughout. (`engine/lifetimes.py`)


# %%
def lifetimes(program):
    """For each tensor, (start, end): it is alive from `start` up to, but not at, `end`."""
    lives = dict.fromkeys(program.residents, (0, len(program.steps)))
    for time, (_, reads, writes) in enumerate(program.steps):
        for name in reads + writes:
            start, end = lives.get(name, (time, time))
            lives[name] = (start, max(end, time + 1))
    return lives


# %% [markdown]
# ## Offsets
#
# Two tensors may share bytes if they are never alive together. *First fit* takes them largest
# first, and drops each into the lowest gap that holds it. The top of the highest is the **peak**,
# and we know it before any array exists. (`memory/packing.py`)


# %%
def first_fit(program):
    """Returns an offset for each tensor, and the peak."""
    lives, offsets = lifetimes(program), {}
    for name in sorted(lives, key=program.size, reverse=True):
        (start, end), offset = lives[name], 0
        for other in sorted(offsets, key=offsets.get):  # from the bottom up
            together = start < lives[other][1] and lives[other][0] < end
            if together and offsets[other] < offset + program.size(name):
                offset = max(offset, offsets[other] + program.size(other))
        offsets[name] = offset
    return offsets, max(offsets[name] + program.size(name) for name in offsets)


# %% [markdown]
# ## The run
#
# One allocation, the *arena*, or a refusal. Every tensor is a view into it, and running the program
# is a loop of two lines. (`memory/arena.py`, `engine/runner.py`)


# %%
def allocate(program, budget):
    offsets, peak = first_fit(program)
    if peak > budget:
        raise MemoryError(f"this needs {peak:,} bytes, and the budget is {budget:,}")
    arena = np.empty(peak, np.uint8)
    return {
        name: np.ndarray(shape, np.float64, buffer=arena, offset=offsets[name])
        for name, shape in program.shapes.items()
    }


def run(program, arrays):
    for kernel, reads, writes in program.steps:
        kernel(*(arrays[name] for name in reads + writes))


# %% [markdown]
# That is the whole engine.
#
# ## Check it against minnet
#
# Start both from the same weights, and train both for 20 steps.

# %%
from course import COLORS, check, panels, show

import minnet

x = np.random.default_rng(0).normal(size=(64, 24))
y = np.sin(x[:, :3] + x[:, 3:6])
start = minnet.build(minnet.feedforward((32, 16)), (x, y), scale=None, dtype="float64")
names = {f"{kind} {n}": f"{2 * n}.{kind}" for n in range(3) for kind in ("weight", "bias")}

program = training_program([24, 32, 16, 3], batch=64)
arrays = allocate(program, budget=2**20)
arrays["input"][:], arrays["targets"][:] = x, y
for ours, theirs in names.items():
    arrays[ours][:] = start.state_dict()[theirs]
for _ in range(20):
    run(program, arrays)

options = {"batch_size": 64, "epochs": 20, "budget": "1MiB", "threads": 1}
trained = minnet.train(start, (x, y), optimizer=minnet.SGD(RATE), **options).model.state_dict()
for ours, theirs in names.items():
    assert np.abs(arrays[ours] - start.state_dict()[theirs]).max() > 1e-3  # it has moved,
    assert np.abs(arrays[ours] - trained[theirs]).max() < 1e-12  # and to the same place

# %% [markdown]
# Here is our arena, and beside it what the same tensors would take if none shared a byte.

# %%
lives, (offsets, peak) = lifetimes(program), first_fit(program)
sizes = [program.size(name) for name in lives]
stacked = dict(zip(lives, np.cumsum(sizes) - sizes, strict=True))
assert peak < sum(sizes)

KINDS = {"d": "gradients", "sum": "activations", "tanh": "activations"}
KINDS |= {"weight": "weights", "bias": "weights", "input": "inputs", "targets": "inputs"}
figure, row = panels(2)
titles = [f"First fit: {peak:,} bytes", f"No sharing: {sum(sizes):,} bytes"]
for axes, title, places in zip(row, titles, [offsets, stacked], strict=True):
    for name, (first, end) in lives.items():
        place, size = places[name], program.size(name)
        color = COLORS[KINDS[name.split()[0]]]
        axes.broken_barh([(first, end - first)], (place, size), color=color, edgecolor="w")
        if size > 7000:
            ink = "k" if color == COLORS["activations"] else "w"
            middle = (first + end) / 2, place + size / 2
            axes.text(*middle, name, ha="center", va="center", fontsize=6, color=ink)
    axes.set(title=title, xlabel="step", xticks=range(0, 20, 2), ylim=(0, sum(sizes)))
row[0].set_ylabel("address")
show(figure, "9-arena")

# %% [markdown]
# The real engine adds what a smaller budget needs: it runs the steps on a *chunk* of the batch at
# a time (lesson 3), in several *passes* if there is batch norm (lesson 4), and may repeat a step or
# spill its output instead of keeping it (lesson 5).
#
# ## Predict
#
# Take the widths `[10, 10, 10, 10]`, so that every layer's output has the same size. Just as the
# loss's gradient is written, how many tensors are alive that are not residents?

# %%
prediction = None  # your number

# %%
square = training_program([10, 10, 10, 10], batch=4)
now = [kernel for kernel, _, _ in square.steps].index(squared_error_backward)
alive = [name for name, (first, end) in lifetimes(square).items() if first <= now < end]
alive = [name for name in alive if name not in square.residents]
check(prediction, len(alive))

# %% [markdown]
# ## Solution
#
# Both tanh outputs are waiting for the way back. The last layer's output is being read, and its
# gradient written. The sums that went into the tanhs died at once, since `tanh_backward` asks for
# y and not for x. What a backward step asks for decides what must live.

# %%
assert alive == ["tanh 0", "tanh 1", "sum 2", "d sum 2"]

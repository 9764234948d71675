"""The work that speed.py times, written once for minnet and once for each peer.

Each function returns the seconds of several repeats, the first of which warms up.
"""

import gzip
import time
import warnings
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

import minnet
from minnet import layers

CHARACTERS, GPT_SIZE = 65, (128, 4, 4)  # of Shakespeare, and the width, layers and heads for him


@dataclass(frozen=True)
class Case:
    title: str
    net: minnet.Sequential | None  # None stands for `torch_unet`, which minnet imports
    work: str  # "train", "tokens", "predict", "scg", "lm" or "row"
    shape: tuple = ()  # of made-up inputs, with the samples first; if empty, a file is read
    batch: int = 4
    repeats: int = 1
    peers: tuple = ("torch-last",)  # "torch-last" has channels last; see PEERS in speed.py

    def data(self, args):
        if self.work == "lm":
            table = np.loadtxt(args.energy)
            return table[:, :-1], table[:, -1]
        if not self.shape:
            return [array[: args.samples] for array in read_fashion(Path(args.fashion))]
        random = np.random.default_rng(0)
        if self.work == "tokens":
            tokens = random.integers(0, CHARACTERS, (self.shape[0], self.shape[1] + 1))
            return tokens[:, :-1], tokens[:, 1:]
        if len(self.shape) == 2:
            return random.standard_normal(self.shape, np.float32), random.random((self.shape[0], 1))
        images = random.integers(0, 256, self.shape, np.uint8)
        return images, random.integers(0, 11, self.shape[:3])


def adam_step(name, net, batch=4, side=256, repeats=1):
    title = f"`{name}`, Adam step, batch {batch}, {side}x{side}"
    return Case(title, net, "train", (batch, side, side, 3), batch, repeats)


def one_image(name, net):
    return Case(f"`{name}`, predicting a 360x480 image", net, "predict", (1, 360, 480, 3), 1, 2)


def epoch(name, net, repeats, peers):
    return Case(f"`{name}`, Adam epoch, batch 128", net, "train", (), 128, repeats, peers)


def scg_iteration(rows, columns, repeats):
    title = f"SCG iteration on {rows} x {columns}, against two gradients"
    return Case(title, SMALL, "scg", (rows, columns), repeats=repeats, peers=("torch",))


VGG, BASIC, SMALL = minnet.segnet("vgg16"), minnet.segnet("basic"), minnet.feedforward(10)
SEGNETS = {"vgg16": ('segnet("vgg16")', VGG), "basic": ('segnet("basic")', BASIC)}
NARROW, WIDE = ((f"unet({w})", minnet.unet(w)) for w in [(16, 32, 64, 128), (64, 128, 256, 512)])
TABLE = {
    "unet": adam_step(*NARROW, repeats=5),
    "unet-wide": adam_step(*WIDE),
    "unet-imported": adam_step("imported U-Net", None, repeats=2),
    **{name: adam_step(*net) for name, net in SEGNETS.items()},
    **{f"{name}-predict": one_image(*net) for name, net in SEGNETS.items()},
    "cnn": epoch("cnn((32, 64))", minnet.cnn((32, 64)), 1, ("torch", "torch-last")),
    "dense": epoch(
        "feedforward((256, 128))",
        minnet.feedforward((256, 128)),
        9,
        ("torch", "torch-fused", "sklearn"),
    ),
    "transformer": Case(
        f"`transformer{GPT_SIZE}`, Adam step, batch 12, 64 tokens",
        minnet.transformer(*GPT_SIZE),
        "tokens",
        (12, 64),
        batch=12,
        repeats=100,
        peers=("torch", "torch-fused"),
    ),
    "scg": scg_iteration(500, 5626, repeats=100),
    "scg-650": scg_iteration(650, 8, repeats=800),
    "scg-3500": scg_iteration(3500, 10, repeats=500),
    "lm": Case('A whole `"lm"` fit, against L-BFGS', SMALL, "lm", repeats=3, peers=("sklearn",)),
    "row": Case("Predicting one row", SMALL, "row", (650, 8), repeats=1000, peers=("sklearn",)),
}
CASES = {
    **TABLE,
    "unet-wide-batch16": adam_step(*WIDE, batch=16),
    **{f"{name}-batch40": adam_step(*net, batch=40) for name, net in SEGNETS.items()},
    **{f"{name}-810": adam_step(*net, side=810) for name, net in SEGNETS.items()},
}


def read_fashion(folder):
    def read(name, header):
        with gzip.open(folder / name) as file:
            return np.frombuffer(file.read(), np.uint8, offset=header).copy()

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
    return images, read("train-labels-idx1-ubyte.gz", 8).astype(np.int64)


def timed(work, repeats):
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def with_minnet(case, x, y, threads, backend, budget=None, **more):
    resources = {"threads": threads, "backend": backend, "budget": budget, "progress": False}
    resources |= more
    if case.work == "row":
        model = minnet.build(case.net, (x, y), backend=backend)
        return timed(lambda: model.predict(x[:1]), case.repeats)
    if case.work == "lm":
        options = {"optimizer": "lm", "validation": 0.15, **resources}
        return timed(lambda: minnet.train(case.net, (x, y), **options), case.repeats)
    if case.work == "predict":
        model = minnet.build(case.net, (x, y), backend=backend)
        return timed(lambda: model.predict(x, **resources), case.repeats)
    recipe = {"optimizer": "adam", "batch_size": case.batch}
    if case.work == "scg":
        recipe = {"optimizer": minnet.SCG(min_gradient=0), "validation": None}
    net, ends = case.net or torch_unet(int(y.max()) + 1), [time.perf_counter()]
    callbacks = [lambda _: ends.append(time.perf_counter())]
    epochs = case.repeats + 1
    data = x, y
    if case.work == "tokens":
        data = minnet.sequences(np.append(x, y[-1, -1]), x.shape[1], CHARACTERS)
    minnet.train(net, data, epochs=epochs, callbacks=callbacks, **recipe, **resources)
    return [end - start for start, end in pairwise(ends)]


def with_torch(case, x, y, threads, backend, side):
    import torch
    from torch.nn import functional

    torch.set_num_threads(threads)
    device = "cuda" if backend.startswith("cupy") else "cpu"
    layout = torch.channels_last if side == "torch-last" else torch.contiguous_format
    outputs = 1 if case.work == "scg" else int(y.max()) + 1
    if case.work == "tokens":
        from gpt import GPT

        net = GPT(CHARACTERS, x.shape[1], *GPT_SIZE).to(device)
    else:
        net = torch_net(case.net, x.shape[1:], outputs) if case.net else torch_unet(outputs)
        net = net.to(device, memory_format=layout)
    x, y = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
    if x.ndim == 4:  # scaled beforehand, which spares PyTorch some work that minnet does
        x = (x.permute(0, 3, 1, 2) / 255).contiguous(memory_format=layout)

    def train():
        for batch in torch.randperm(len(x)).split(case.batch):
            optimizer.zero_grad()
            scores = net(x[batch].contiguous(memory_format=layout))
            labels = y[batch].flatten() if case.work == "tokens" else y[batch]
            loss = functional.cross_entropy(scores, labels)
            loss.backward()
            optimizer.step()
        loss.item()

    def two_gradients():
        for _ in range(2):
            net.zero_grad()
            loss = functional.mse_loss(net(x), y)
            loss.backward()
            loss.item()

    def predict():
        with torch.inference_mode():
            net(x).argmax(1).cpu()

    if case.work == "predict":
        fold_batch_norm(net.eval())
        return timed(predict, case.repeats)
    if case.work == "scg":
        y = y.float()
        return timed(two_gradients, case.repeats)
    optimizer = torch.optim.Adam(net.parameters(), fused=side == "torch-fused" or None)
    return timed(train, case.repeats)


def with_sklearn(case, x, y, threads):
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from threadpoolctl import threadpool_limits

    with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
        if case.work == "train":
            x = x.reshape(len(x), -1) / np.float32(255)
            model = MLPClassifier((256, 128), "tanh", batch_size=case.batch, alpha=0)
            return timed(lambda: model.partial_fit(x, y, classes=range(10)), case.repeats)
        x, y = (x - x.mean(0)) / x.std(0), (y.ravel() - y.mean()) / y.std()
        model = MLPRegressor(hidden_layer_sizes=(10,), activation="tanh", random_state=0)
        if case.work == "row":
            model.set_params(max_iter=1).fit(x, y)
            return timed(lambda: model.predict(x[:1]), case.repeats)
        model.set_params(solver="lbfgs", max_iter=1000, tol=0)
        return timed(lambda: model.fit(x, y), case.repeats)


def torch_net(net, shape, outputs):
    import torch
    from torch import nn

    from minnet.nets import Network

    class Chain(nn.Sequential):
        def forward(self, x):
            pools = []
            for module in self:
                if isinstance(module, nn.MaxUnpool2d):
                    x = module(x, *pools.pop())
                elif getattr(module, "return_indices", False):
                    size = x.shape[2:]
                    x, indices = module(x)
                    pools.append((indices, size))
                else:
                    x = module(x.flatten(1) if isinstance(module, nn.Linear) else x)
            return x

    class Skip(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, x):
            return torch.cat([x, self.body(x)], 1)

    network = Network(net, shape, outputs, "float32")

    def chain(items, prefix=""):
        return Chain(*(module(item, f"{prefix}{number}") for number, item in enumerate(items)))

    def module(item, position):
        if isinstance(item, layers.Skip):
            return Skip(chain(item.body, f"{position}.body."))
        site = network.site_at(position)
        inputs, width = site.input_shape, site.output_shape[-1]
        match site.layer:
            case layers.Dense():
                return nn.Linear(int(np.prod(inputs)), width)
            case layers.Conv2d(kernel_size=size, bias=bias):
                return nn.Conv2d(inputs[-1], width, size, padding=size // 2, bias=bias)
            case layers.MaxPool():
                unpooled = site.is_undone
                return nn.MaxPool2d(2, ceil_mode=True, return_indices=unpooled)
        return {
            layers.BatchNorm: lambda: nn.BatchNorm2d(width),
            layers.MaxUnpool: lambda: nn.MaxUnpool2d(2),
            layers.Upsample: lambda: nn.Upsample(scale_factor=2),
            layers.ReLU: lambda: nn.ReLU(inplace=True),
            layers.Tanh: nn.Tanh,
            layers.Flatten: nn.Flatten,
        }[type(site.layer)]()

    return chain(net)


def torch_unet(classes, widths=(32, 64, 128, 256)):
    """A U-Net as PyTorch's users write one: transposed convolutions, and padding before a join."""
    import torch
    from torch import nn

    def double(inputs, width):
        return nn.Sequential(
            *(
                nn.Conv2d(inputs, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(True),
            ),
            *(
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(True),
            ),
        )

    class Level(nn.Module):
        def __init__(self, inputs, width, below, *deeper):
            super().__init__()
            self.down = double(inputs, width)
            self.below = Level(width, below, *deeper) if deeper else double(width, below)
            self.up, self.out = nn.ConvTranspose2d(below, width, 2, 2), double(2 * width, width)

        def forward(self, x):
            x = self.down(x)
            y = self.up(self.below(nn.functional.max_pool2d(x, 2)))
            if y.shape != x.shape:
                y = nn.functional.pad(y, [0, x.shape[3] - y.shape[3], 0, x.shape[2] - y.shape[2]])
            return self.out(torch.cat([x, y], 1))

    return nn.Sequential(Level(3, *widths), nn.Conv2d(widths[0], classes, 1))


def fold_batch_norm(net):
    from torch import nn

    for index, module in enumerate(net):
        if isinstance(module, nn.BatchNorm2d):
            net[index - 1] = nn.utils.fuse_conv_bn_eval(net[index - 1], module)
            net[index] = nn.Identity()

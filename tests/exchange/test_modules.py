"""PyTorch modules in and out, held against the modules themselves."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_close, assert_same_bits
from support import extra

import minnet
from minnet.testing import compare_backends

torch = extra("torch")
nn, F = torch.nn, torch.nn.functional
torch.set_num_threads(1)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)
        with torch.no_grad():
            for vector in (t for t in self.state_dict().values() if t.ndim == 1):
                vector.uniform_(0.5, 1.5)
        self.double()

    def forward(self, x):
        return self.function(self, x)


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, **{"padding": 1} | options)


def plain(net, x):
    x = F.max_pool2d(F.relu(net.conv(x), inplace=True), 2)
    x = net.norm(F.dropout(x, 0.0, net.training).view(x.size(0), -1))
    return F.log_softmax(net.last(F.gelu(net.scale(net.hidden(x)))), dim=1)


def tangled(net, x):
    a = net.first(x)
    b, c = net.norm(net.left(a)), F.silu(net.right(a))
    b += c
    joined = torch.cat([b, a, c, F.leaky_relu(b, 0.2)], 1)
    small = F.pad(a[:, :, ::2, ::2], (0, 0, 0, 0, 6, 6)) + F.avg_pool2d(joined, 3, 2, 1)
    pooled = F.adaptive_max_pool2d(small, 1).flatten(1) + small.mean((2, 3))
    return net.last(pooled + F.adaptive_avg_pool2d(small, (2, 3)).amax((2, 3)))


def padding_unet(net, x):
    skip = net.down(x)
    up = net.up(net.bottom(F.max_pool2d(skip, 2)))
    down, across = (skip.shape[axis] - up.shape[axis] for axis in (2, 3))
    up = F.pad(up, [across // 2, across - across // 2, down // 2, down - down // 2])
    return net.last(torch.cat([up, skip], dim=1))


def resizing_unet(net, x):
    skip = net.down(x)
    up = net.bottom(F.avg_pool2d(skip, 2))
    up = F.interpolate(up, size=skip.shape[2:], mode="bilinear")
    return F.interpolate(net.last(torch.cat([skip, up], 1)), size=x.shape[2:])


def segnet(net, x):
    y, indices = F.max_pool2d(net.down(x), 2, return_indices=True)
    return net.last(F.max_unpool2d(torch.tanh(y), indices, 2, output_size=x.shape[2:]))


def unet(up):
    down = nn.Sequential(conv(3, 8, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    return Net(padding_unet, down=down, bottom=conv(8, 8), up=up, last=conv(16, 5))


MODULES = {
    "plain": lambda: Net(
        plain,
        conv=conv(3, 2, padding=0),
        norm=nn.BatchNorm1d(24, momentum=0.3),
        hidden=nn.Linear(24, 6, bias=False),
        scale=nn.LayerNorm(6),
        last=nn.Linear(6, 5),
    ),
    "tangled": lambda: Net(
        tangled,
        first=nn.Sequential(conv(3, 4, padding="same", dilation=2), nn.InstanceNorm2d(4)),
        left=conv(4, 4),
        norm=nn.Sequential(nn.BatchNorm2d(4, affine=False), nn.BatchNorm2d(4, momentum=0.01)),
        right=nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.GroupNorm(2, 4)),
        last=nn.Linear(16, 5),
    ),
    "transposed U-Net": lambda: unet(nn.ConvTranspose2d(8, 8, 2, 2)),
    "nearest U-Net": lambda: unet(nn.Upsample(scale_factor=2)),
    "bilinear U-Net": lambda: unet(nn.UpsamplingBilinear2d(scale_factor=2)),
    "resizing U-Net": lambda: Net(
        resizing_unet, down=conv(3, 4, stride=2), bottom=conv(4, 4), last=conv(8, 5)
    ),
    "SegNet": lambda: Net(segnet, down=conv(3, 4), last=conv(4, 5)),
}


def images(height=8, width=11):
    return np.random.default_rng(0).normal(size=(4, height, width, 3))


def output(module, x):
    return module(torch.from_numpy(x).movedim(-1, 1).contiguous())


def data_for(module, x):
    """The labels leave out some of the module's classes."""
    shape = output(copy.deepcopy(module), x).shape
    return x, np.arange(np.prod(shape) // shape[1]).reshape(-1, *shape[2:]) % 3 + 1


def assert_same_outputs(got, module, x):
    wanted = output(copy.deepcopy(module).eval(), x).detach().movedim(1, -1)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-10)


def state(module):
    return {k: t.numpy().copy() for k, t in module.state_dict().items() if t.ndim}


def one_step(module, data, **options):
    return minnet.train(module, data, optimizer=minnet.SGD(0.1), epochs=1, batch_size=4, **options)


@pytest.mark.parametrize("name", MODULES)
def test_outputs_and_a_step_agree(name):
    module = MODULES[name]()
    (x, y), before = data_for(module, images()), state(module)
    model = pickle.loads(pickle.dumps(one_step(module, (x, y)).model))
    assert_same_bits(state(module), before)
    trained = model.to_torch(copy.deepcopy(module))
    F.cross_entropy(output(module, x), torch.from_numpy(y)).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(state(trained), state(module), 1e-10)
    assert_same_outputs(model.forward(x), module, x)
    assert_same_outputs(model.forward(x), model.to_torch(), x)
    assert_same_bits(state(model.to_torch()), model.state_dict())
    if "U-Net" in name:
        assert_same_outputs(model.forward(images(13, 6)), module, images(13, 6))


def test_padding_that_would_differ_at_another_size_is_not_guessed():
    def lopsided(net, x):
        up = F.interpolate(F.max_pool2d(x, 2), scale_factor=2)
        up = F.pad(up, [x.shape[3] - up.shape[3], 0, x.shape[2] - up.shape[2], 0])
        return net.last(torch.cat([x, up], 1))

    module = Net(lopsided, last=conv(6, 5))
    model = minnet.build(module, data_for(module, images(8, 8)))
    with pytest.raises(minnet.UsageError, match="Skip joins"):
        model.forward(images(9, 9))


def traced_at(function, size):
    """The model is made at that size, and comes with its module."""
    module = Net(lambda net, x: function(net.first(x)), first=conv(3, 5))
    return minnet.build(module, data_for(module, images(*size))), module


FOLLOWED = {
    "ceil_mode": lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    "ceil_mode in a classifier": lambda x: F.avg_pool2d(x, 3, 3, ceil_mode=True).amax((2, 3)),
    "a pool as large as its input": lambda x: F.avg_pool2d(x, x.shape[2:]).flatten(1),
    "a join in a classifier": lambda x: (x + F.interpolate(x[..., ::3, ::3], x.shape[2:])).amax(
        (2, 3)
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_does_not_show_at_the_traced_size_holds_at_others(name):
    model, module = traced_at(FOLLOWED[name], (6, 6))
    assert_same_outputs(model.forward(images(7, 11)), module, images(7, 11))


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


NOT_FOLLOWED = {
    "a crop that takes all": lambda x: x[:, :, :6, :6],
    "a crop to a share": lambda x: x[:, :, : x.shape[2] // 2].mean((2, 3)),
    "a size that is twice this one": lambda x: F.interpolate(x, (12, 12)),
    "a size that is this one": lambda x: F.interpolate(x, (6, 6)),
    "a computed size": lambda x: F.interpolate(x, (3 * x.shape[2], 3 * x.shape[3])),
    "a pool that covers this size": lambda x: F.avg_pool2d(x, 6).view(len(x), 5),
    "an unpool that rounds down": unpooled,
    "a branch on the size": lambda x: x.relu() if x.shape[2] % 2 else x,
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_a_model_that_would_differ_from_its_module_refuses_other_sizes(name, tmp_path):
    model, module = traced_at(NOT_FOLLOWED[name], (6, 6))
    model = minnet.load(model.save(tmp_path))
    assert_same_outputs(model.forward(images(6, 6)), module, images(6, 6))
    with pytest.raises(minnet.UsageError, match="only images of 6x6, not 7x11"):
        model.forward(images(7, 11))


def test_an_imported_unet_keeps_the_three_promises_and_loads_without_pytorch(tmp_path):
    module = MODULES["transposed U-Net"]().float().eval()
    data = minnet.synthetic(4, (33, 10, 3), classes=5, masks=True)
    free = one_step(module, data, band_rows=8, chunk_size=1)
    least = free.plan.minimum
    tight = one_step(module, data, band_rows=8, chunk_size=1, budget=least)
    assert tight.memory.peak == tight.plan.peak <= least < free.plan.peak
    assert tight.plan.bands > 1 and not any(part.training for part in module.modules())
    assert_same_bits(free.model, tight.model)
    code = "import sys, minnet; sys.modules['torch'] = None; "
    code += "minnet.load(sys.argv[1]).predict(minnet.synthetic(1, (8, 8, 3), 5))"
    subprocess.run([sys.executable, "-c", code, tight.model.save(tmp_path)], check=True)


def test_only_bytes_are_scaled():
    module = nn.Sequential(nn.Flatten(), nn.Linear(12, 1)).double()
    pixels, y = np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3), np.linspace(50, 90.5, 4)[:, None]
    for x, seen in (
        (pixels, pixels / 255),
        (pixels * 1.0,) * 2,
        (pixels.reshape(4, 12) * 1.0,) * 2,
    ):
        assert_same_outputs(minnet.build(module, (x, y)).predict(x), module, seen)
    assert minnet.build(module, (x, y), scale="standard").scaling["input_shift"][0] == 18


def test_a_last_softmax_or_sigmoid_is_applied_once():
    x = images()
    masks, module = (x[..., 0] > 0).astype(int), nn.Sequential(conv(3, 2), nn.Softmax(1)).double()
    assert_same_outputs(minnet.build(module, (x, masks)).predict_proba(x), module, x)
    module = nn.Sequential(conv(3, 1), nn.Sigmoid()).double()
    binary = minnet.build(module, (x, masks[..., None] * 1.0), loss="binary")
    assert_same_outputs(binary.predict_proba(x), module, x)
    classes = minnet.build(module, (x, masks))
    assert_same_outputs(classes.predict_proba(x)[..., 1:], module, x)
    wanted = F.binary_cross_entropy(output(module, x)[:, 0], torch.from_numpy(masks * 1.0))
    assert classes.evaluate((x, masks))["loss"] == pytest.approx(wanted.item(), rel=1e-10)
    assert classes.to_torch(module) is module


def test_what_needs_no_gradient_stays_frozen():
    module = MODULES["transposed U-Net"]()
    module.down.requires_grad_(False)
    before = state(module)
    after = state(one_step(module, data_for(module, images())).model.to_torch(module))
    assert {key.split(".")[0] for key in before if (before[key] != after[key]).any()} == {
        "bottom",
        "up",
        "last",
    }


def test_dropout_is_on_in_training_and_takes_whole_channels():
    module = nn.Sequential(nn.Dropout2d(0.5), nn.Conv2d(8, 1, 1, bias=False)).eval()
    model = minnet.build(module, data := (np.ones((1, 5, 5, 8)), np.full((1, 5, 5, 1), 9.5)))
    gradient = minnet.gradients(model, data)[1]["1.weight"].ravel()
    assert 0 < np.count_nonzero(gradient) < 8 and len(np.unique(gradient.round(3))) == 2


def through_a_view(net, x):
    y = net.last(x)
    y[:, :1].relu_()
    return y


REFUSED = {
    r"(?s)import mul: .*test_modules.py\", line \d+\n.*x \* net": lambda net, x: x * net.last(x),
    "3 groups": lambda net, x: net.grouped(x),
    r"prelu in other \(PReLU\)": lambda net, x: net.other(x),
    "last.weight is used twice": lambda net, x: net.last(net.last(x)),
    "pads with 'reflect'": lambda net, x: F.pad(net.last(x), (1, 1, 1, 1), "reflect"),
    "not along the channels": lambda net, x: torch.cat([x, net.last(x)], 2),
    "mixes samples": lambda net, x: net.last(x).reshape(-1, 3),
    "only flattening": lambda net, x: net.last(x).reshape(len(x), 3, 11, 8),
    "broadcasts": lambda net, x: net.last(x) + x.mean((2, 3), keepdim=True),
    "a flattened image": lambda net, x: net.last(x)[:, :, :1].squeeze(2).flatten(1),
    "ceil_mode goes only": lambda net, x: F.avg_pool2d(net.last(x), 3, 2, 1, ceil_mode=True),
    "not square": lambda net, x: F.max_pool2d(net.last(x), (1, 2)),
    "one tensor, not 2": lambda net, x: (x, net.last(x)),
    "another view": through_a_view,
    r"(?s)cannot trace Net.*line \d+": lambda net, x: net.last(x) if x.sum() > 0 else x,
}


@pytest.mark.parametrize(("message", "function"), REFUSED.items(), ids=range(len(REFUSED)))
def test_anything_else_is_refused_by_name(message, function):
    module = Net(function, last=conv(3, 3), grouped=conv(3, 3, groups=3), other=nn.PReLU())
    with pytest.raises(minnet.UsageError, match=message):
        minnet.build(module, (images(), images()))


def test_a_module_that_does_not_suit_is_named():
    x, module = images()[:, 0, 0], nn.Sequential(nn.Linear(3, 2))
    with pytest.raises(minnet.DataError, match="2 outputs, and the data 3 classes"):
        minnet.plan(module, (x, ["a", "b", "c", "a"]))
    with pytest.raises(minnet.UsageError, match="import 1, as its momentum is None"):
        minnet.plan(nn.Sequential(module, nn.BatchNorm1d(2, momentum=None)), (x, x[:, :2]))
    with pytest.raises(minnet.UsageError, match="other layers than the model"):
        minnet.build(minnet.feedforward(2), (x, x[:, :2])).to_torch(module)


def test_a_module_is_a_party_to_its_comparison():
    module = MODULES["tangled"]()
    found = compare_backends(module, data_for(module, images()), ("numpy", "torch")).differences
    assert {one.backend for one in found} == {"torch", "the module"}


def test_the_modules_width_tells_labels_from_quantities():
    x = np.random.default_rng(0).normal(size=(40, 3))
    assert minnet.build(nn.Linear(3, 90), (x, np.arange(40) * 2)).classes == list(range(90))
    assert minnet.build(nn.Linear(3, 1), (x, np.arange(40) % 4)).classes is None


def test_a_model_comes_back_from_its_own_module():
    data = minnet.synthetic(4, (9, 8, 3), classes=3)
    model = minnet.build(minnet.cnn(4), data)
    assert_same_bits(minnet.build(model.to_torch(), data), model)

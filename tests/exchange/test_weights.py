import numpy as np
import pytest
from oracle import channels_first, torch_twin
from safetensors.numpy import save_file
from support import extra

import minnet
from minnet.exchange.pretrained import ENCODERS
from minnet.layers import Conv2d, MaxPool

RANDOM = np.random.default_rng(0)


def test_a_file_and_its_scaling_give_pytorch_the_same_predictions(tmp_path):
    torch, files = extra("torch"), extra("safetensors.torch")
    x = RANDOM.normal(50, 9, (40, 3))
    y = x[:, :2] * 100 + 7
    x[3, 1] = np.nan
    model = minnet.train(minnet.feedforward(5), (x, y), epochs=5, dtype="float64").model
    module = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    module.double().load_state_dict(files.load_file(model.save(tmp_path)))
    s = model.scaling
    inputs = (np.where(np.isnan(x), s["input_fill"], x) - s["input_shift"]) * s["input_scale"]
    outputs = module(torch.from_numpy(inputs)).detach().numpy()
    wanted = outputs / s["target_scale"] + s["target_shift"]
    np.testing.assert_allclose(model.predict(x), wanted, rtol=1e-12)


@pytest.mark.parametrize("masks", [False, True])
def test_weights_go_to_pytorch_and_come_back_changed(tmp_path, masks):
    torch, files = extra("torch"), extra("safetensors.torch")
    x = RANDOM.normal(3, 2, (6, 9, 7, 3))
    data = x, (x[..., 0] > 3).astype(int) if masks else np.arange(6) % 2
    net = minnet.segnet((4, 6)) if masks else minnet.cnn((4, 6), batch_norm=True)
    options = {"dtype": "float64", "scale": "standard"}
    model = minnet.train(net, data, epochs=2, **options).model
    twin = torch_twin(model)
    inputs = channels_first((x - model.scaling["input_shift"]) * model.scaling["input_scale"])

    def assert_equal_outputs(model):
        wanted = twin.eval()(inputs).detach()
        np.testing.assert_allclose(channels_first(model.forward(x)), wanted, rtol=0, atol=1e-10)

    assert_equal_outputs(model)
    twin.train()(inputs).square().mean().backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    files.save_file(twin.state_dict(), tmp_path / "torch.safetensors")
    for weights in (twin.state_dict(), tmp_path / "torch.safetensors"):
        assert_equal_outputs(minnet.build(net, data, weights=weights, **options))


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    """torchvision's vgg16_bn().features, with random weights, and its file."""
    torch, files = extra("torch"), extra("safetensors.torch")
    nn, modules, channels = torch.nn, [], 3
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        for width, count in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
            for _ in range(count):
                conv, norm = nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width)
                for vector in (conv.bias, norm.bias, norm.running_mean):
                    vector.uniform_(-0.3, 0.3)
                norm.weight.uniform_(2, 3)
                norm.running_var.uniform_(0.5, 1.5)
                modules, channels = [*modules, conv, norm, nn.ReLU()], width
            modules.append(nn.MaxPool2d(2))
    features = nn.Sequential(*modules).eval()
    path = tmp_path_factory.mktemp("vgg") / "vgg16_bn.safetensors"
    others = {"classifier.0.bias": torch.zeros(9, dtype=torch.bfloat16)}
    files.save_file(features.state_dict(prefix="features.") | others, path)
    return features.double(), path


def as_for_imagenet(images):
    return channels_first((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def test_a_segnet_encoder_starts_from_vgg16_bn(vgg):
    features, path = vgg
    x = RANDOM.integers(0, 256, (1, 32, 32, 3), np.uint8)
    data = x, x[..., 0] // 128
    model = minnet.build(minnet.segnet("vgg16"), data, weights=path, dtype="float64")
    wanted = features(as_for_imagenet(x)).detach().numpy()
    assert wanted.std() > 0.1
    got = channels_first(model.forward(x, layer=43))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-9 * wanted.max())


def test_a_grey_image_acts_as_three_equal_channels(vgg):
    features, path = vgg
    x = RANDOM.integers(0, 256, (2, 8, 8, 1), np.uint8)
    net = minnet.Sequential(*minnet.segnet("vgg16").layers[:43], minnet.layers.Dense())
    model = minnet.build(net, (x, np.arange(2)), weights=path)
    wanted = features[:3](as_for_imagenet(x)).detach()[..., 1:-1, 1:-1]
    got = channels_first(model.forward(x, layer=2))[..., 1:-1, 1:-1]
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * wanted.max())


def test_a_fourth_band_starts_without_effect_on_an_encoder_under_a_prefix(vgg):
    features, x = vgg[0], RANDOM.integers(0, 256, (2, 8, 8, 4), np.uint8)
    net = minnet.Sequential(*minnet.segnet("vgg16").layers[:43], minnet.layers.Dense())
    weights = features.state_dict(prefix="module.encoder.features.") | {"module.head.bias": [0]}
    got = channels_first(minnet.build(net, (x, np.arange(2)), weights=weights).forward(x, layer=2))
    wanted = features[:3](as_for_imagenet(x[..., :3])).detach()
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * wanted.max())


@pytest.mark.parametrize(("stored", "bands"), [("bfloat16", 1), ("float16", 4)])
def test_a_file_of_halves_under_a_prefix_for_other_bands(stored, bands, tmp_path, caplog):
    torch, files = extra("torch"), extra("safetensors.torch")
    x, y = RANDOM.normal(size=(2, 5, 5, bands)), np.arange(2)
    colour = x[..., [0, 0, 0]] if bands == 1 else x[..., :3]
    twin = torch_twin(minnet.build(minnet.cnn(4, True), (colour, y))).to(getattr(torch, stored))
    files.save_file(twin.state_dict(prefix="module."), path := tmp_path / "w.safetensors")
    with caplog.at_level("INFO", "minnet"):
        model = minnet.build(minnet.cnn(4, True), (x, y), 1, path, dtype="float64")
    wanted = twin.double().eval()(channels_first(colour)).detach()
    np.testing.assert_allclose(model.forward(x), wanted, rtol=0, atol=1e-10)
    assert "weights are for 3 channels" in caplog.text


def test_weights_that_do_not_suit_are_named(tmp_path):
    data = minnet.synthetic(2, (8, 8, 3), 2)
    small = minnet.Sequential(Conv2d(2), MaxPool(), minnet.layers.Dense())
    vgg = minnet.Sequential(*minnet.segnet("vgg16").layers[:43], minnet.layers.Dense())
    first = dict.fromkeys(ENCODERS[0].keys, np.zeros((64, 3, 3, 3)))
    first["features.0.bias"] = np.zeros(64)
    sides = (
        r"(?s)in the net: 0\.weight \(2, 3, 3, 3\).*in the weights: conv1\.weight \(6, 1, 5, 5\)"
    )
    (tmp_path / "w.pth").write_bytes(b"PK\3\4 and so on")
    save_file({"0.weight": np.zeros((2, 3, 3, 3), np.int8)}, tmp_path / "int.safetensors")
    for net, weights, message in [
        (small, first, r'must be minnet.segnet\("vgg16"\)'),
        (vgg, first, r"no features\.1\.weight of shape \(64,\), but one of \(64, 3, 3, 3\)"),
        (small, {"conv1.weight": np.zeros((6, 1, 5, 5))}, sides),
        (small, tmp_path / "w.pth", "unpickles nothing"),
        (small, tmp_path / "int.safetensors", "as I8"),
        (small, tmp_path / "absent", "no file"),
        (small, {}, "lack 0.weight"),
        (small, [1], "must be a state dict"),
    ]:
        with pytest.raises(minnet.MinnetError, match=message):
            minnet.build(net, data, weights=weights)


@pytest.mark.parametrize("as_file", [False, True])
def test_a_models_weights_bring_their_scaling(tmp_path, as_file):
    x = RANDOM.normal(50, 9, (40, 3))
    y = x[:, :2] * 100 + 7
    x[3, 1] = np.nan
    model = minnet.train(minnet.feedforward(5), (x, y), epochs=5, scale="minmax").model
    weights, others = model.save(tmp_path) if as_file else model, (x[:9] + 20, y[:9] * 2)
    again = minnet.build(model.net, others, weights=weights, dtype="float64")
    np.testing.assert_allclose(again.predict(x), model.predict(x), rtol=1e-5)
    refitted = minnet.build(model.net, others, weights=weights, scale="standard")
    means = np.nanmean(others[0], axis=0)
    np.testing.assert_allclose(refitted.scaling["input_shift"], means, rtol=1e-6)


def test_weights_from_8_bit_images_do_not_bring_their_scaling_to_16_bits():
    x, y = RANDOM.integers(0, 256, (4, 6, 6, 3), np.uint8), np.arange(4) % 2
    model, deep = minnet.build(minnet.cnn(2), (x, y)), x.astype(np.uint16) * 257
    again = minnet.build(model.net, (deep, y), weights=model)
    np.testing.assert_allclose(again.forward(deep), model.forward(x), rtol=1e-4, atol=1e-6)


NORMED = minnet.Sequential(minnet.layers.Dense(2), minnet.layers.BatchNorm(), minnet.layers.Dense())
ROWS = RANDOM.normal(size=(6, 3)), np.arange(6) % 2


def test_missing_running_statistics_get_a_warning():
    state = minnet.build(NORMED, ROWS).state_dict()
    trained = {key: array for key, array in state.items() if "running" not in key}
    with pytest.warns(minnet.MinnetWarning, match="lack 1.running_mean, 1.running_var"):
        minnet.build(NORMED, ROWS, weights=trained)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, [2]], "cannot be read as an array"),
        (["1", "2"], "not all finite"),
        ([1, np.nan], "not all finite"),
        ([1, 1e300], "not all finite numbers in float32"),
        ([1, -1], "some are negative"),
    ],
)
def test_unusable_weights_are_named(value, message):
    state = minnet.build(NORMED, ROWS).state_dict() | {"1.running_var": value}
    with pytest.raises(minnet.DataError, match=f"'1.running_var'.*{message}"):
        minnet.build(NORMED, ROWS, weights=state)


def test_bfloat16_tensors_are_read():
    torch, state = extra("torch"), minnet.build(NORMED, ROWS).state_dict()
    halves = {key: torch.from_numpy(array).bfloat16() for key, array in state.items()}
    loaded = minnet.build(NORMED, ROWS, seed=1, weights=halves).state_dict()
    np.testing.assert_array_equal(loaded["0.weight"], halves["0.weight"].float())

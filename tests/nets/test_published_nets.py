"""U-Nets and ResNet-18 against their PyTorch programs, and weights that were trained elsewhere."""

import numpy as np
import pytest
from nets.published import ResNet18, plain_unet, resnet_unet, torch
from nets_under_test import build
from oracle import assert_close, channels_first, torch_loss
from PIL import Image
from safetensors.numpy import load_file
from support import absent, extra, shared

import minnet
from minnet.cli import main
from minnet.exchange.pretrained import ENCODERS

PUBLISHED = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 9, 9, 3), np.uint8)


@pytest.mark.parametrize(
    ("net", "program", "size"),
    [
        (minnet.unet(), plain_unet, (19, 27)),
        (minnet.unet("resnet18"), resnet_unet, (35, 21)),
        (minnet.resnet18(), ResNet18, (33, 19)),
    ],
    ids=["unet", "unet on resnet18", "resnet18"],
)
def test_outputs_and_gradients_in_float64(net, program, size):
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    x = random.normal(size=(3, *size, 3))
    y = np.arange(3) if program is ResNet18 else random.integers(-1, 3, x.shape[:3])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = program(3).double()
        weights = [t for key, t in module.state_dict().items() if "num_batches" not in key]
        for tensor in weights:
            tensor += 0.4 * torch.rand(tensor.shape) if tensor.ndim == 1 else 0
    keys = [slot.key for slot in minnet.nets.Network(net, x.shape[1:], 3, "float64").slots]
    model = build(net, x, y, dict(zip(keys, weights, strict=True)))

    output = model.forward(x)
    wanted = module.eval()(channels_first(x)).detach().numpy()
    assert_close({"y": channels_first(output).numpy()}, {"y": wanted}, 1e-9)
    loss, found = minnet.gradients(model, (x, y))
    wanted = torch_loss(module.train(), x, y)
    wanted.backward()
    assert loss == pytest.approx(wanted.item(), rel=1e-9)
    gradients = [parameter.grad.numpy() for parameter in module.parameters()]
    assert_close(found, dict(zip(found, gradients, strict=True)), 1e-9)


@pytest.fixture(scope="module")
def published():
    hub = extra("huggingface_hub")
    try:
        return load_file(hub.hf_hub_download(PUBLISHED, "model.safetensors"))
    except OSError as error:
        absent(f"{PUBLISHED} cannot be downloaded: {error}")


def test_the_published_classifier_on_photographs(published):
    files = sorted(shared("camvid/val").glob("*.png"))[::60]
    x = np.stack([Image.open(file).resize((97, 71)) for file in files])
    model = minnet.build(
        minnet.resnet18(), minnet.synthetic(1000, (8, 8, 3), 1000), weights=f"hf:{PUBLISHED}"
    )
    module = ResNet18(1000)
    module.load_state_dict({key: torch.from_numpy(array) for key, array in published.items()})
    wanted = module.eval()(channels_first((x / 255 - MEAN) / DEVIATION).float()).detach()
    np.testing.assert_allclose(model.forward(x), wanted, rtol=0, atol=1e-3)


def test_new_classes_get_a_new_last_layer(published, capsys):
    data = PIXELS, ["cat", "dog"]
    weights = minnet.build(minnet.resnet18(), data, weights=published).state_dict()
    assert "a new last layer for 2 outputs" in capsys.readouterr().err
    np.testing.assert_array_equal(weights["18.body.3.weight"], published["layer4.1.conv2.weight"])
    assert weights["21.weight"].shape == (2, 512)


def test_the_command_trains_a_decoder_on_the_frozen_encoder(published, tmp_path):
    data = ["--shape", "9x9x3", "--samples", "2", "--classes", "2", "--validation", "0"]
    net = ["--net", "unet:resnet18", "--weights", f"hf:{PUBLISHED}", "--freeze", "encoder"]
    assert main(["train", *data, *net, "--epochs", "1", "--out", str(tmp_path)]) == 0
    model = minnet.load(tmp_path)
    deepest = model.state_dict()["3.body.5.body.4.body.4.body.0.shortcut.1.running_var"]
    np.testing.assert_array_equal(deepest, published["layer4.0.downsample.1.running_var"])
    np.testing.assert_allclose(model.scaling["input_shift"], 255 * MEAN)


@pytest.mark.parametrize(
    ("message", "net", "more"),
    [
        ("must be minnet.resnet18", minnet.cnn(), {}),
        ("have layer1.2.conv1.weight", minnet.resnet18(), {"layer1.2.conv1.weight": 0}),
        ("no conv1.weight of shape", minnet.resnet18(), {}),
    ],
)
def test_other_nets_and_weights_are_refused(message, net, more):
    weights = dict.fromkeys(ENCODERS[1].keys, np.ones(3)) | more
    with pytest.raises(minnet.MinnetError, match=message):
        minnet.build(net, (PIXELS, ["cat", "dog"]), weights=weights)


def test_a_name_that_the_hub_cannot_have_is_named():
    extra("huggingface_hub")
    with pytest.raises(minnet.DataError, match="cannot be fetched from hf:not a name"):
        minnet.build(minnet.cnn(), (PIXELS, ["cat", "dog"]), weights="hf:not a name")


@pytest.mark.parametrize("net", [minnet.cnn((2,)), minnet.unet((2, 2))], ids=["labels", "masks"])
def test_a_model_of_other_classes_gives_all_but_its_last_layer(net, capsys, tmp_path):
    before, after = (minnet.synthetic(6, (5, 5, 3), n, masks=len(net) > 5) for n in (2, 3))
    old = minnet.build(net, before, seed=1)
    new = minnet.build(net, after, weights=old.save(tmp_path)).state_dict()
    assert "a new last layer is drawn" in capsys.readouterr().err
    kept, drawn = old.state_dict(), minnet.build(net, after).state_dict()
    for key, array in new.items():
        np.testing.assert_array_equal(array, (drawn if key in list(new)[-2:] else kept)[key])

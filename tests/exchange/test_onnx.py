"""Exported models, run by ONNX Runtime."""

import json
import tracemalloc
import warnings

import numpy as np
import pytest
from nets_under_test import unsettled
from support import extra

import minnet
from minnet import Sequential, UsageError, layers
from minnet.cli import main
from minnet.layers import BatchNorm, Conv2d, Dense, Flatten, ReLU, Residual, Skip, Upsample

TABLE = np.random.default_rng(0).normal(50, 9, (12, 3))
LABELS = ["né", "b", "c"] * 4


def session_of(path):
    extra("onnx").checker.check_model(path, full_check=True)
    runtime = extra("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(path, options)


def assert_exports(model, predict, inputs, folder):
    session = session_of(model.export(folder / "model.onnx"))
    for x in inputs:
        found, wanted = session.run(None, {"input": x.astype(np.float32)})[0], predict(x)
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    return {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


OTHER_LAYERS = Sequential(
    Residual(Conv2d(3, 4, 2), layers.Sigmoid(), shortcut=[layers.MaxPool(3), layers.Tanh()]),
    Sequential(Upsample(), Upsample(), layers.Dropout()),
    *(Flatten(), BatchNorm(0.1), Skip(Dense(2)), Dense()),
)
NETS = {  # whether it makes masks, and the other sizes that it takes
    "cnn": (minnet.cnn((4, 4), batch_norm=True), False, []),
    "segnet": (minnet.segnet((4, 6)), True, [(8, 12), (1, 3)]),
    "segnet basic": (minnet.segnet(), True, [(18, 7)]),
    "unet": (minnet.unet((4, 4, 4)), True, [(8, 12), (2, 1)]),
    "unet on resnet18": (minnet.unet("resnet18"), True, [(34, 7)]),
    "resnet18": (minnet.resnet18(), False, [(34, 7)]),
    "averaging": (Sequential(Conv2d(4), layers.GlobalAvgPool(), Dense()), False, [(4, 6)]),
    "other layers": (OTHER_LAYERS, False, []),
}


@pytest.mark.parametrize(("net", "masks", "sizes"), NETS.values(), ids=NETS)
def test_nets_of_images(net, masks, sizes, tmp_path):
    x = pixels(3, 9, 11)
    data = x, x[..., 0] % 3 if masks else np.arange(3)
    weights = unsettled(minnet.build(net, data).state_dict())
    model = minnet.build(net, data, weights=weights, scale="standard")
    inputs = [x, *(pixels(1, *size) for size in sizes)]
    assert assert_exports(model, model.predict_proba, inputs, tmp_path)["size"] == [9, 11]


@pytest.mark.parametrize("targets", [0, [0], [0, 2]])
def test_values_in_the_users_units_with_gaps_filled(targets, tmp_path):
    x, y = np.where(TABLE > 62, np.nan, TABLE), 100 * TABLE[:, targets] + 7
    model = minnet.build(minnet.feedforward(4), (x, y), dtype="float64")
    assert np.isnan(x).any()
    assert_exports(model, model.predict, [x, x[:1]], tmp_path)


def test_yes_or_no_labels(tmp_path):
    data = TABLE, (TABLE > 50).astype(float)
    model = minnet.train(minnet.feedforward(4), data, loss="binary", epochs=1).model
    assert_exports(model, model.predict_proba, [TABLE], tmp_path)


def test_the_names_of_columns_and_classes(tmp_path):
    frame = extra("pandas").DataFrame({"size": TABLE[:, 0], "side": ["in", "out"] * 6})
    model = minnet.build(minnet.feedforward(4), (frame, LABELS))
    encoded = np.column_stack([frame["size"], frame["side"] == "in", frame["side"] == "out"])
    names = assert_exports(model, lambda _: model.predict_proba(frame), [encoded], tmp_path)
    assert names == {"columns": ["size", "side=in", "side=out"], "classes": ["b", "c", "né"]}


def test_a_name_that_is_not_utf_8_is_kept(tmp_path):
    model = minnet.build(minnet.feedforward(4), (TABLE, ["caf\udce9", "thé"] * 6))
    assert assert_exports(model, model.predict_proba, [TABLE], tmp_path)["classes"] == model.classes


@pytest.mark.parametrize(
    ("x", "y", "types"),
    [
        (TABLE, 1e40 * TABLE[:, 0] ** 0.01, ["float", "double"]),
        (TABLE * [1, 1, 1e-42], TABLE[:, 0], ["double", "float"]),
        (TABLE + np.array([0, 1.7e9, 0]), TABLE[:, 0] + 1e9, ["double", "double"]),
        (TABLE * [1e9, 0, 1e-9] + [0, 2000, 0], TABLE[:, 0], ["float", "float"]),
    ],
)
def test_values_that_float32_cannot_hold_go_in_float64(x, y, types, tmp_path):
    model = minnet.build(minnet.feedforward(4), (x, y))
    session = session_of(model.export(tmp_path / "model.onnx"))
    ends = session.get_inputs() + session.get_outputs()
    assert [end.type for end in ends] == [f"tensor({name})" for name in types]
    found = session.run(None, {"input": x.astype("f4" if types[0] == "float" else "f8")})[0]
    np.testing.assert_allclose(found, model.predict(x), rtol=0, atol=1e-4 * y.std())


class Leaky(ReLU):
    def forward(self, xp, x, y):
        xp.multiply(x, 0.1, out=y)
        xp.maximum(x, y, out=y)


def test_a_layer_of_the_users_is_refused_by_name(tmp_path):
    extra("onnx")
    model = minnet.build(Sequential(Residual(Leaky()), Dense()), (TABLE, LABELS))
    with pytest.raises(UsageError, match=r"layer 0\.body\.0, Leaky"):
        model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command(tmp_path):
    extra("onnx")
    saved = minnet.build(minnet.feedforward(4), (TABLE, LABELS)).save(tmp_path)
    before = saved.read_bytes()
    assert main(["export", str(tmp_path)]) == 0
    assert session_of(tmp_path / "model.onnx").get_inputs()[0].shape == ["batch", 3]
    for naming in ([str(tmp_path / "a.onnx")], ["--out", str(tmp_path / "b.onnx")]):
        assert main(["export", str(saved), *naming]) == 0
    assert len({file.read_bytes() for file in tmp_path.glob("*.onnx")}) == 1
    assert len(list(tmp_path.glob("*.onnx"))) == 3
    assert main(["export", str(saved), str(saved)]) == 2
    assert saved.read_bytes() == before


def test_saving_under_another_formats_name_warns(tmp_path):
    model = minnet.build(minnet.feedforward(4), (TABLE, LABELS))
    for name, other in {"m.onnx": "ONNX", "m.mat": "MATLAB", "m.PT": "PyTorch"}.items():
        with pytest.warns(minnet.MinnetWarning, match=f"safetensors.*no {other} file.*export"):
            assert minnet.load(model.save(tmp_path / name)).net == model.net
    with warnings.catch_warnings(action="error"):
        model.save(tmp_path / "m.v2")


def test_exporting_holds_no_copy_of_the_weights(tmp_path):
    extra("onnx")
    model = minnet.build(Sequential(Dense(1000), Dense(1000), Dense()), (TABLE, LABELS))
    model = model.on("numpy")
    tracemalloc.start()
    model.export(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.vector.nbytes / 4
    assert_exports(model, model.predict_proba, [TABLE], tmp_path)

"""The same raw samples give the same answer, however they reach a model."""

import csv
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import extra

import minnet
from minnet import Sequential, layers
from minnet.cli import main
from minnet.errors import DataError, MinnetWarning, OutOfMemoryError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal([0, 10, 500], [1, 2, 30], (40, 3)).round(2)
KINDS = np.array(["ash", "elm", "oak"])[np.arange(40) % 3]


def by_onnx(model, x, folder):
    session = extra("onnxruntime").InferenceSession(model.export(folder / "model.onnx"))
    return session.run(None, {"input": np.asarray(x, np.float32)})[0]


def frame_of(x, columns="abc"):
    return extra("pandas").DataFrame(x, columns=list(columns))


@pytest.mark.parametrize("marker", [-999, -99.9, 0])
def test_rows_with_marked_gaps(marker, tmp_path):
    raw = np.where(RANDOM.random(X.shape) < 0.15, marker, X)
    frame, y = frame_of(raw), X[:, 0] + 0.125
    frame.assign(y=y).to_csv(tmp_path / "train.csv", index=False)
    frame[["c", "a", "b"]].to_csv(tmp_path / "new.csv", index=False)
    table = minnet.read_table(tmp_path / "train.csv", missing=marker)
    model = minnet.build(minnet.feedforward(4), table)
    main(["predict", str(model.save(tmp_path)), str(tmp_path / "new.csv"), f"-o{tmp_path}/y.csv"])
    with open(tmp_path / "y.csv") as file:
        written = [float(row["y"]) for row in csv.DictReader(file)]
    swapped = minnet.read_table(frame[["b", "c", "a"]].assign(y=y))

    holed, weights = np.where(raw == marker, np.nan, raw), model.state_dict()
    scaled = np.nan_to_num((holed - np.nanmean(holed, 0)) / np.nanstd(holed, 0))
    hidden = np.tanh(scaled @ weights["0.weight"].T + weights["0.bias"])
    wanted = (hidden @ weights["2.weight"][0] + weights["2.bias"]) * y.std() + y.mean()
    answers = {
        "file": model.predict(tmp_path / "new.csv"),
        "command": written,
        "array": model.predict(raw),
        "float32": model.predict(raw.astype(np.float32)),
        "lists": model.predict(raw.tolist()),
        "object": model.predict(list(zip(raw, y, strict=True))),
        "DataFrame": model.predict(frame[["b", "a", "c"]]),
        "table": model.predict(minnet.read_table(tmp_path / "new.csv", target=False)),
        "loaded": minnet.load(tmp_path).predict(raw),
        "pickled": pickle.loads(pickle.dumps(model)).predict(raw),
        "weights": minnet.build(model.net, swapped, weights=model).predict(raw[:, [1, 2, 0]]),
        "weights, arrays": minnet.build(model.net, (raw, y), weights=model).predict(raw),
        "ONNX": by_onnx(model, raw, tmp_path),
    }
    for door, answer in answers.items():
        np.testing.assert_allclose(answer, wanted, atol=1e-4, err_msg=door)
    for data in ((raw, y), (frame, y), tmp_path / "train.csv"):
        assert model.evaluate(data)["mse"] == pytest.approx(np.mean((wanted - y) ** 2), rel=1e-4)


def test_an_estimators_model_knows_its_columns_and_labels(tmp_path):
    extra("sklearn")
    from minnet.sklearn import NetClassifier

    frame = frame_of(X)
    estimator = NetClassifier(4, epochs=5, random_state=0).fit(frame, KINDS)
    frame[["c", "a", "b"]].to_csv(tmp_path / "new.csv", index=False)
    model, wanted = minnet.load(estimator.model_.save(tmp_path)), estimator.predict_proba(frame)
    for given in (X, frame[["b", "a", "c"]], tmp_path / "new.csv"):
        np.testing.assert_allclose(model.predict_proba(given), wanted)
        assert model.predict(given).tolist() == estimator.predict(frame).tolist()
    np.testing.assert_allclose(by_onnx(model, X, tmp_path), wanted, atol=1e-4)


def test_categories_that_are_numbers_may_come_in_an_array():
    frame = frame_of(X).assign(b=np.arange(40) % 4 * 10, y=KINDS)
    model = minnet.build(minnet.feedforward(4), minnet.read_table(frame, categorical="b"))
    array = frame[["a", "b", "c"]].to_numpy()
    np.testing.assert_array_equal(model.forward(array), model.forward(frame))


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("size", [(8, 6), (40, 50)])
def test_images_that_training_resized(size, deep, tmp_path):
    shape, dtype = ((4, 29, 37), np.uint16) if deep else ((4, 29, 37, 3), np.uint8)
    images = RANDOM.integers(0, np.iinfo(dtype).max, shape, dtype)
    for index, image in enumerate(images):
        (tmp_path / "set" / str(index // 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / str(index // 2) / f"{index}.png")
    data = minnet.read_images(tmp_path / "set", size=size)
    model = minnet.build(minnet.feedforward(4), data, scale="standard")
    wanted = model.predict_proba(tmp_path / "set")
    raw = images.reshape(4, 29, 37, -1)
    answers = {
        "array": model.predict_proba(raw),
        "Pillow": model.predict_proba([Image.fromarray(image) for image in images]),
        "ONNX": by_onnx(model, raw, tmp_path),
    }
    for door, answer in answers.items():
        np.testing.assert_allclose(answer, wanted, atol=1e-3, err_msg=door)


@pytest.mark.parametrize("size", [None, (7, 9)])
@pytest.mark.parametrize(
    ("dtype", "mark", "tag"),
    [
        (np.float32, -9999, "-9999"),
        (np.float32, np.finfo(np.float32).min, "-3.40282e+38"),
        (np.uint16, 65535, "65535"),
        (np.uint8, 0, "0"),
    ],
)
def test_images_with_pixels_that_hold_no_data(dtype, mark, tag, size, tmp_path):
    raw = RANDOM.integers(0, 200, (4, 20, 24, 3)).astype(dtype)
    raw[:, :6], raw[:, 10, 10, 0] = mark, mark
    for index, image in enumerate(raw):
        path = tmp_path / "set" / str(index // 2) / f"{index}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, image, photometric="rgb", extratags=[(42113, "s", 0, tag, True)])
    model = minnet.build(minnet.feedforward(4), minnet.read_images(tmp_path / "set", size=size))
    wanted = model.predict_proba(tmp_path / "set")
    np.testing.assert_allclose(model.predict_proba(raw), wanted, atol=1e-5)
    np.testing.assert_allclose(by_onnx(model, raw, tmp_path), wanted, atol=2e-3)


NORMED = Sequential(layers.BatchNorm(), layers.Dense(4), layers.Dense(), layers.BatchNorm())
BESIDE = [layers.Skip(layers.Dense(2), layers.Tanh()), layers.Dense(4), layers.Dense()]
PAIR = Sequential(layers.Residual(*BESIDE, shortcut=layers.Dense()))  # as folds make them


@pytest.mark.parametrize("net", [minnet.feedforward(4), Sequential(layers.Dense()), NORMED, PAIR])
def test_weights_follow_the_names_of_columns_classes_and_targets(net, tmp_path):
    frame = frame_of(X)
    first = minnet.train(net, (frame, KINDS), epochs=2).model

    class Reversed(list):
        classes = ("oak", "elm", "ash")

    turned = Reversed(zip(X, 2 - np.arange(40) % 3, strict=True))
    second = minnet.build(net, turned, weights=first.save(tmp_path))
    np.testing.assert_allclose(second.forward(X)[:, ::-1], first.forward(X), atol=1e-5)

    y = frame_of(X * 3, "uvw")
    first = minnet.train(net, (frame, y), epochs=2).model
    second = minnet.build(net, (frame[["b", "c", "a"]], y[["w", "u", "v"]]), weights=first)
    np.testing.assert_allclose(second.predict(frame), first.predict(X)[:, [2, 0, 1]], atol=1e-3)


def test_the_mean_of_two_nets_is_adapted_to_new_classes_and_never_taken_by_halves():
    first = minnet.build(PAIR, (X, KINDS), seed=1)
    second = minnet.build(PAIR, (X, np.arange(40) % 2), weights=first)
    assert (second.state_dict()["0.body.1.weight"] == first.state_dict()["0.body.1.weight"]).all()
    with pytest.raises(DataError, match=r"its model\.net"):
        minnet.build(Sequential(*BESIDE), (X, KINDS), weights=first)


def test_weights_that_cannot_follow_the_names_are_refused():
    net, frame = Sequential(layers.Residual(layers.Dense(3)), layers.Dense()), frame_of(X)
    with pytest.raises(DataError, match="another order"):
        minnet.build(
            net, (frame[["b", "a", "c"]], KINDS), weights=minnet.build(net, (frame, KINDS))
        )


@pytest.mark.parametrize("cell", ["", "NA", "#REF!"])
def test_an_empty_column_is_refused_unless_training_had_gaps_in_it(cell, tmp_path):
    frame = frame_of(X).assign(tree=KINDS)
    frame.loc[0, "a"] = np.nan
    model = minnet.load(minnet.build(minnet.feedforward(2), (frame, X[:, 0])).save(tmp_path))
    path = tmp_path / "new.csv"
    for column in ("b", "tree"):
        frame.assign(**{column: cell}).to_csv(path, index=False)
        for given in (path, frame.assign(**{column: np.nan})):
            with pytest.raises(DataError, match=repr(column)):
                model.predict(given)
    with pytest.raises(DataError, match="column 1 "):
        minnet.build(minnet.feedforward(2), (X, KINDS)).evaluate((X * [1, np.nan, 1], KINDS))
    with pytest.raises(DataError, match="column 1 "):
        minnet.plan(minnet.feedforward(2), (X, KINDS), test=(X * [1, np.nan, 1], KINDS))
    frame.loc[1, "b"] = np.nan
    assert len(model.predict(frame.assign(a=np.nan))) == 40


def test_rows_far_outside_the_training_data_are_counted_and_marked(tmp_path):
    model = minnet.load(minnet.build(minnet.feedforward(2), (X, KINDS)).save(tmp_path))
    new = RANDOM.normal([0, 10, 500], [1, 2, 30], (50_000, 3))
    with warnings.catch_warnings(action="error"):
        model.predict(new)
    new[[7, 49_999], [2, 0]] = 5, 5000
    with pytest.warns(MinnetWarning, match="2 of 50,000 rows.* 5 in column 2"):
        model.predict(new)
    assert np.flatnonzero(model.out_of_range(new)).tolist() == [7, 49_999]
    further = minnet.train(model, (new[:40], KINDS), epochs=1, validation=0).model
    assert np.flatnonzero(further.out_of_range(new)).tolist() == [49_999]


def test_images_of_another_depth_are_converted_or_refused():
    bytes_, labels = RANDOM.integers(0, 256, (4, 6, 6, 1), np.uint8), [0, 1, 0, 1]
    twelve, sixteen = bytes_ * np.uint16(16), bytes_ * np.uint16(257)
    for trained, given in ((twelve, bytes_), (bytes_, twelve), (bytes_, twelve.astype(int))):
        with pytest.raises(DataError, match="bits"):
            minnet.build(minnet.cnn((2,)), (trained, labels)).predict(given)
    for trained, given in ((sixteen, bytes_), (bytes_, sixteen)):
        model = minnet.build(minnet.cnn((2,)), (trained, labels), scale="standard")
        np.testing.assert_allclose(model.forward(given), model.forward(trained), atol=1e-5)


def test_a_model_of_12_bit_images_refuses_those_that_fill_16_bits(tmp_path):
    twelve, labels = RANDOM.integers(0, 4096, (2, 6, 6), np.uint16), [0, 1]
    for folder, images in (("twelve", twelve), ("sixteen", twelve * 16)):
        for label, image in enumerate(images):
            (tmp_path / folder / str(label)).mkdir(parents=True)
            Image.fromarray(image).save(tmp_path / folder / str(label) / "a.png")
    for data in ((twelve, labels), minnet.read_images(tmp_path / "twelve")):
        model = minnet.build(minnet.feedforward(2), data)
        for given in (twelve * 16, tmp_path / "sixteen", minnet.read_images(tmp_path / "sixteen")):
            with pytest.raises(DataError, match="bits=16"):
                model.predict(given)
        brighter = minnet.read_images(tmp_path / "sixteen", bits=16)
        assert len(model.predict(brighter)) == len(model.predict(tmp_path / "twelve")) == 2


@pytest.mark.parametrize(("dtype", "mark"), [(np.uint16, 65535), (np.float32, -9999)])
def test_no_data_values_come_with_weights_and_hold_for_files_that_omit_them(dtype, mark, tmp_path):
    raw, net = RANDOM.integers(0, 200, (2, 6, 6, 1)).astype(dtype), minnet.feedforward(4)
    raw[:, :2] = mark
    for folder, tags in (("tagged", [(42113, "s", 0, str(mark))]), ("bare", [])):
        for label, image in enumerate(raw):
            (tmp_path / folder / str(label)).mkdir(parents=True)
            tifffile.imwrite(
                tmp_path / folder / str(label) / "a.tif", image[..., 0], extratags=tags
            )
    first = minnet.build(net, minnet.read_images(tmp_path / "tagged"))
    wanted, bare = first.predict_proba(tmp_path / "tagged"), minnet.read_images(tmp_path / "bare")
    for data in (bare, (raw, ["0", "1"])):
        second = minnet.load(minnet.build(net, data, weights=first).save(tmp_path / "second"))
        for given in (raw, bare, tmp_path / "bare"):
            np.testing.assert_allclose(second.predict_proba(given), wanted, atol=1e-6)
        trained = minnet.train(second, data, epochs=1, validation=0)
        again = minnet.train(first, data, epochs=1, validation=0)
        assert trained.history["loss"] == pytest.approx(again.history["loss"])


def test_one_large_image_is_never_copied_whole():
    x = RANDOM.random((1, 2000, 1000, 1), np.float32)
    masks = (x[..., 0] > 0.5).astype(np.float32)
    tracemalloc.start()
    data = minnet.data.as_dataset((x, masks))
    data.fingerprint()
    minnet.data.fit_schema(data, scale="standard").source(x, targets=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes
    x[0, 1500, 3] = np.nan
    with pytest.raises(DataError, match="sample 0 holds NaN"):
        minnet.data.as_dataset((x, masks))


def test_a_result_too_large_for_memory_is_refused():
    model = minnet.build(Sequential(layers.Conv2d(None, 1)), minnet.synthetic(1, (4, 4), 50, True))
    with pytest.raises(OutOfMemoryError, match="out="):
        model.predict_proba(minnet.synthetic(10**6, (256, 256), 50, masks=True))

"""Sources against plain NumPy arithmetic on the whole array."""

import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.reading import read_all
from hypothesis import given, settings
from hypothesis import strategies as st
from support import extra

from minnet.data import Schema, as_dataset, fit_schema, split, synthetic
from minnet.errors import DataError, MinnetWarning, UsageError

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(50, 9, (300, 70))
IMAGES = RANDOM.integers(0, 256, (20, 90, 100, 3), np.uint8)
MASKS = RANDOM.choice([-1, 0, 2, 15], (20, 90, 100))
HOLED = np.where(RANDOM.random(TABLE.shape) < 0.1, np.nan, TABLE)
LAYOUTS = {
    "float64": TABLE,
    "float32": TABLE.astype(np.float32),
    "float16": TABLE.astype(np.float16),
    "uint8": TABLE.astype(np.uint8),
    "int64": TABLE.astype(np.int64),
    "big-endian": TABLE.astype(">f4"),
    "fortran": np.asfortranarray(TABLE),
    "strided": TABLE[::-1, ::9],
    "missing": HOLED,
    "missing float32": HOLED.astype(np.float32),
    "wide": RANDOM.normal(size=(12, 20_000)),
    "long": RANDOM.normal(size=(9000, 2)),
}


def fitted(x, y, task=None, **options):
    data = as_dataset((x, y), task)
    return fit_schema(data, **options), data


@pytest.mark.parametrize("name", LAYOUTS)
def test_tables_are_standardised_by_the_training_split(name):
    x = LAYOUTS[name]
    train, held_out = split((x, np.arange(len(x)) % 3 * 2), 0.3)
    known = x[train.indices].astype(float)
    expected = (x[held_out.indices] - np.nanmean(known, 0)) / np.nanstd(known, 0)
    inputs, labels = read_all(fit_schema(train).source(held_out))
    np.testing.assert_allclose(inputs, np.nan_to_num(expected), atol=1e-5, rtol=1e-5)
    assert labels.tolist() == (held_out.indices % 3).tolist()


CASES = {name: (x, np.arange(len(x)) % 3, "auto") for name, x in LAYOUTS.items()} | {
    "values": (TABLE, TABLE[:, ::7] * 1.5, "auto"),
    "masks": (IMAGES, MASKS, "auto"),
    "strided masks": (IMAGES[:, ::2, :, ::-1], MASKS[:, ::2, :, None], "standard"),
    "float images": (IMAGES / 7, IMAGES[..., 0] / 3, "minmax"),
}


@pytest.mark.parametrize("name", CASES)
def test_reading_allocates_little_and_company_changes_no_bit(name):
    x, y, scale = CASES[name]
    train, _ = split((x, y), 0.1)
    source = fit_schema(train, scale=scale).source(train)
    inputs, targets = read_all(source)
    order = np.random.default_rng(1).permutation(len(source))
    shuffled_x, shuffled_y = np.empty_like(inputs), np.empty_like(targets)
    with np.errstate():
        np.setbufsize(1024)
        tracemalloc.start()
        source.read(order, shuffled_x, shuffled_y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 16 * 1024
    assert np.array_equal(shuffled_x, inputs[order]) and np.array_equal(shuffled_y, targets[order])
    source.read(np.array([5]), shuffled_x[:1], shuffled_y[:1])
    assert np.array_equal(shuffled_x[0], inputs[5]) and np.array_equal(shuffled_y[0], targets[5])


def test_threads_and_pickled_copies_read_the_same():
    schema, data = fitted(HOLED, TABLE[:, 0])
    source = schema.source(data)
    expected = read_all(source)[0]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(read_all, [source] * 15 + [pickle.loads(pickle.dumps(source))])
        assert all(np.array_equal(inputs, expected) for inputs, _ in results)


def test_an_object_gives_the_bits_that_its_arrays_give():
    y = TABLE[:, 0] / 3
    schema, data = fitted(TABLE, y)
    pairs = as_dataset(list(zip(TABLE, y, strict=True)))
    source = fit_schema(pairs).source(pairs)
    assert source.slow and not source.parallel
    for ours, theirs in zip(read_all(source), read_all(schema.source(data)), strict=True):
        assert np.array_equal(ours, theirs)


def test_integer_images_stay_integers():
    schema, data = fitted(IMAGES, MASKS)
    source = schema.source(data)
    x, y = read_all(source)
    assert (x.dtype, y.dtype, source.x_scale) == (np.uint8, np.int16, 1 / 255)
    assert np.array_equal(x, IMAGES) and np.array_equal(y == -1, MASKS == -1)
    assert np.array_equal(schema.decode(y)[y >= 0], MASKS[y >= 0])
    assert fit_schema(data, scale=None).source(data).x_scale == 1
    assert schema.source(IMAGES.astype(int), targets=False).x_dtype == np.uint8
    as_floats = read_all(schema.source(IMAGES.astype(float), targets=False))[0]
    np.testing.assert_allclose(as_floats, IMAGES / 255, rtol=1e-6)
    with pytest.raises(DataError, match=r"reach 255.*these reach 1"):
        schema.source(IMAGES / 255, targets=False)
    deep = schema.source(IMAGES.astype(np.uint16) * 257, targets=False)
    assert deep.x_scale == pytest.approx(1 / 65535)


def test_images_are_standardised_per_channel_on_request():
    schema, data = fitted(IMAGES, MASKS, scale="standard")
    expected = (IMAGES - IMAGES.mean((0, 1, 2))) / IMAGES.std((0, 1, 2))
    np.testing.assert_allclose(read_all(schema.source(data))[0], expected, atol=1e-5)


def test_no_scaling_changes_nothing_but_missing_cells():
    schema, data = fitted(HOLED, TABLE[:, :2], scale=None, dtype="float64")
    x, y = read_all(schema.source(data))
    missing = np.isnan(HOLED)
    assert np.array_equal(x[~missing], TABLE[~missing]) and np.array_equal(y, TABLE[:, :2])
    np.testing.assert_allclose(x, np.where(missing, np.nanmean(HOLED, 0), HOLED))


def test_large_offsets_survive_and_values_come_back():
    x = 1e12 + TABLE[:, :2]
    schema, data = fitted(x, x[:, 0])
    inputs, targets = read_all(schema.source(data))
    np.testing.assert_allclose(inputs, (x - x.mean(0)) / x.std(0), atol=1e-3)
    np.testing.assert_allclose(schema.decode(targets), x[:, 0], atol=1e-3, rtol=0)
    scaling = schema.scaling()
    by_hand = (x - scaling["input_shift"]) * scaling["input_scale"]
    assert np.array_equal(inputs, by_hand.astype(np.float32))


@pytest.mark.parametrize("scale", ["auto", "minmax", "standard"])
def test_a_constant_column_is_not_divided_by_zero(scale):
    x = np.column_stack([np.full(1000, 0.1), np.arange(1000)]).astype(np.float32)
    schema, _ = fitted(x, np.arange(1000) % 2, scale=scale)
    inputs, _ = read_all(schema.source([[0.2, 5], [9000, 5]], targets=False))
    assert np.abs(inputs).max() < 2


@pytest.mark.parametrize(
    "y",
    [
        np.array([-1, 1, 1, -1]),
        np.array([2.0, 4.0, 4.0, 2.0]),
        np.array(["b", "a", "=1", "a"]),
        np.array([True, False, True, True]),
        np.array([[7], [3], [3], [7]]),
        np.eye(3, dtype=np.float32)[[2, 0, 1, 1]],
    ],
)
def test_labels_are_mapped_and_mapped_back_after_saving(y):
    schema, data = fitted(TABLE[:4], y)
    meta, arrays = schema.to_saved()
    loaded = Schema.from_saved(json.loads(json.dumps(meta)), arrays)
    decoded = loaded.decode(read_all(loaded.source(data))[1])
    assert np.array_equal(decoded, y) and decoded.dtype.kind == y.dtype.kind


def test_a_new_label_is_named_and_marked():
    schema, _ = fitted(TABLE[:4], ["cat", "dog", "eel", "dog"])
    with pytest.warns(MinnetWarning, match="'bat'"):
        source = schema.source((TABLE[:3], ["eel", "bat", "dog"]))
    assert read_all(source)[1].tolist() == [2, -2, 1]
    assert read_all(schema.source((TABLE[:1], ["eel"])))[1].tolist() == [2]
    with pytest.raises(DataError, match="none of these labels"):
        schema.source((TABLE[:2], [0, 1]))


def test_masks_with_other_classes():
    schema, _ = fitted(IMAGES, MASKS)
    masks = np.array([[[15, 7], [-1, 2]]])
    with pytest.warns(MinnetWarning, match="7"):
        source = schema.source((IMAGES[:1, :2, :2], masks))
    assert read_all(source)[1].tolist() == [[[2, -2], [-1, 1]]]


def test_lone_samples_work_and_wrong_widths_do_not():
    schema, _ = fitted(TABLE, TABLE[:, 0])
    assert len(schema.source(TABLE[0], targets=False)) == 1
    assert len(schema.source((TABLE, TABLE[:, 0]), targets=False)) == 300
    with pytest.raises(DataError, match=r"70 columns.*69"):
        schema.source(TABLE[:, 1:], targets=False)
    with pytest.raises(DataError, match="shape"):
        schema.source((TABLE, TABLE[:, :2]))
    schema, _ = fitted(IMAGES, MASKS)
    assert schema.source(IMAGES[0, :50], targets=False).x_shape == (50, 100, 3)
    with pytest.raises(DataError, match="3 channels"):
        schema.source(IMAGES[..., 0], targets=False)


def test_augmentation_moves_image_and_mask_alike():
    masks = IMAGES[..., 0] // 64
    schema, data = fitted(IMAGES, masks)
    source = schema.source(data, augment="flip", seed=3)
    x, y = read_all(source)
    assert source.slow and not np.array_equal(x, IMAGES)
    assert np.array_equal(x[..., 0] // 64, y)
    schema, data = fitted(TABLE, TABLE[:, 0])
    with pytest.raises(UsageError, match="table"):
        schema.source(data, augment="flip")


def test_class_weights():
    y = np.array([0, 0, 0, 0, 0, 1, 1, 2])
    schema, data = fitted(TABLE[:8], y)
    oracle = extra("sklearn.utils.class_weight").compute_class_weight
    expected = oracle("balanced", classes=np.arange(3), y=y)
    np.testing.assert_allclose(schema.class_weights("balanced", data), expected)
    assert schema.class_weights({2: 5}, data).tolist() == [1, 1, 5]
    for wrong in ([1, 2], [1, -1, 1], [0, 0, 0], "inverse", {9: 1}):
        with pytest.raises(UsageError):
            schema.class_weights(wrong, data)
    masks = np.array([[[0, 0], [0, 1]], [[0, 2], [2, -1]]])  # frequencies 4/7, 1/4 and 2/3
    schema, data = fitted(IMAGES[:2, :2, :2], masks)
    np.testing.assert_allclose(schema.class_weights("median", data), [1, 16 / 7, 6 / 7])


def test_describing_a_million_images_reads_none():
    data = synthetic(10**6, (512, 512, 3), 11, masks=True)
    source = fit_schema(data).source(data)
    assert (len(source), source.x_shape, source.y_shape) == (10**6, (512, 512, 3), (512, 512))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("table"), inner),
    max_leaves=4,
)
SAVED = fitted(TABLE[:9, :2], TABLE[:9, 0])[0].to_saved()


@settings(max_examples=150)
@given(st.sampled_from([*SAVED[0], *SAVED[1]]), JSON)
def test_a_damaged_schema_is_refused_or_usable(key, value):
    meta, arrays = dict(SAVED[0]), dict(SAVED[1])
    (meta if key in meta else arrays)[key] = value
    try:
        schema = Schema.from_saved(meta, arrays)
    except DataError:
        return
    assert np.isfinite(read_all(schema.source(TABLE[:2, :2], targets=False))[0]).all()

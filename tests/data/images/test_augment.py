import json

import numpy as np
import pytest

from minnet.data.dataset import digest
from minnet.data.images import Augment
from minnet.data.windows import OpenImage
from minnet.errors import UsageError

MASK = np.arange(12 * 16, dtype=np.int16).reshape(12, 16)  # each pixel says where it came from
IMAGE = np.dstack([MASK + 1] * 3).astype(np.uint8)


def varied(augment, x, mask, *key):
    return augment.vary(OpenImage.of(x, mask), mask is not None, *key).whole()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (None, None),
        (False, None),
        ("", None),
        (Augment(), None),
        (True, Augment(flip=True, shift=True)),
        (["flip", "shift"], Augment(flip=True, shift=True)),
        ("flip", Augment(flip=True)),
        ("shift:1, flip-vertical", Augment(shift=1, flip_vertical=True)),
        ("flip,shift:10,crop:64x48", Augment(True, 10, (64, 48))),
        ("rotate90,brightness,contrast:.5", Augment(rotate90=True, brightness=0.2, contrast=0.5)),
        ("crop:4,repeat:3", Augment(crop=(4, 4), repeat=3)),
        ({"crop": 8}, Augment(crop=(8, 8))),
    ],
)
def test_every_spelling_parses_and_survives_json(spec, expected):
    assert Augment.parse(spec) == expected
    if expected is not None:
        assert {Augment.parse(json.loads(json.dumps(expected.to_dict())))} == {expected}


@pytest.mark.parametrize(
    "spec",
    ["spin", "crop", "crop:0", "shift:-1", "flip:2", "contrast:1", "repeat:0", 3, {"zoom": 2}],
)
def test_bad_specs_are_explained(spec):
    with pytest.raises(UsageError, match="augment"):
        Augment.parse(spec)


def test_shape_is_that_of_the_crop():
    assert Augment(flip=True).shape((12, 16, 3)) == (12, 16, 3)
    assert Augment(crop=(4, 6)).shape((12, 16, 3)) == (4, 6, 3)
    with pytest.raises(UsageError, match=r"13x6 is larger .* 12x16"):
        Augment(crop=(13, 6)).shape((12, 16, 3))
    with pytest.raises(UsageError, match="needs images"):
        Augment(flip=True).shape((12,))


@pytest.mark.parametrize("spec", [True, "shift:40", "flip,flip_vertical,rotate90,shift:3,crop:5x7"])
def test_image_and_mask_move_alike(spec):
    augment, shifted_in = Augment.parse(spec), 0
    for index in range(50):
        x, mask = varied(augment, IMAGE, MASK, 0, 1, index)
        assert (x.shape, x.dtype, mask.dtype) == (augment.shape(IMAGE.shape), np.uint8, np.int16)
        np.testing.assert_array_equal(x[:, :, 2], mask + 1)  # so 0 exactly where the mask is -1
        np.testing.assert_array_equal(varied(augment, IMAGE, None, 0, 1, index)[0], x)
        assert mask.max() >= 0
        shifted_in += mask.min() == -1
    assert shifted_in > 5


def outcomes(augment):
    return {varied(augment, IMAGE, MASK, 0, 0, index)[1].tobytes() for index in range(400)}


def test_the_outcomes_are_exactly_those_asked_for():
    assert outcomes(Augment(flip=True)) == {MASK.tobytes(), MASK[:, ::-1].tobytes()}
    assert outcomes(Augment(flip_vertical=True)) == {MASK.tobytes(), MASK[::-1].tobytes()}
    for augment, source, window in (
        (Augment(crop=(10, 13)), MASK, (10, 13)),
        (Augment(shift=2), np.pad(MASK, 2, constant_values=-1), MASK.shape),
        (Augment(shift=True), np.pad(MASK, ((1, 1), (2, 2)), constant_values=-1), MASK.shape),
    ):
        windows = np.lib.stride_tricks.sliding_window_view(source, window)
        assert outcomes(augment) == {each.tobytes() for row in windows for each in row}


def test_seed_epoch_and_index_each_change_the_draw():
    augment = Augment(flip=True, shift=5)
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, np.int64(1))]
    assert len({varied(augment, IMAGE, None, *key)[0].tobytes() for key in keys}) == 4


def test_an_unsigned_mask_can_still_be_marked():
    _, mask = varied(Augment(shift=5), IMAGE[:, :, 0], MASK.astype(np.uint8), 0, 0, 0)
    assert mask.min() == -1


def test_quarter_turns_are_taken_where_they_fit():
    half_turns = {MASK.tobytes(), np.rot90(MASK, 2).tobytes()}
    assert outcomes(Augment(rotate90=True)) == half_turns
    square = MASK[:, :12]
    turned = {varied(Augment(rotate90=True), square, None, 0, 0, n)[0].tobytes() for n in range(40)}
    assert turned == {np.rot90(square, turns).tobytes() for turns in range(4)}
    crops = outcomes(Augment(rotate90=True, crop=(12, 11)))
    assert np.rot90(MASK)[:12, :11].tobytes() in crops


@pytest.mark.parametrize("name", ["brightness", "contrast"])
def test_light_changes_by_one_factor_and_leaves_the_mask(name):
    image = IMAGE * np.array([1.0, 2.0, 3.0])
    pivot = image.mean(axis=(0, 1)) if name == "contrast" else 0
    factors = []
    for index in range(60):
        x, mask = varied(Augment(**{name: 0.3}), image, MASK, 0, 0, index)
        factors.append(((x - pivot) / (image - pivot))[0, 0, 0])
        np.testing.assert_allclose(x, pivot + factors[-1] * (image - pivot), rtol=1e-12)
        np.testing.assert_array_equal(mask, MASK)
    assert 0.7 <= min(factors) < 0.75 and 1.25 < max(factors) <= 1.3


def test_bright_pixels_saturate_and_what_is_shifted_in_stays_zero():
    augment, white = Augment(shift=3, brightness=0.2, contrast=0.2), np.full_like(IMAGE, 250)
    results = [varied(augment, white, MASK, 0, 0, index) for index in range(20)]
    assert all(x[mask >= 0].min() >= 200 and not x[mask < 0].any() for x, mask in results)
    assert max(x.max() for x, _ in results) == 255


def test_stored_runs_keep_their_record_and_their_draws():
    augment = Augment.parse("flip,flip_vertical,shift:3,crop:5x7")
    assert augment.to_dict() == {"flip": True, "shift": 3, "crop": [5, 7], "flip_vertical": True}
    parts = (part for index in range(20) for part in varied(augment, IMAGE, MASK, 1, 2, index))
    assert digest(*parts) == "5d5892211dcadd77797849448240403c"  # as in version 0.1.0

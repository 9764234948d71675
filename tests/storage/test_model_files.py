import copy
import errno
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same_bits
from safetensors.numpy import load_file, save_file
from storage.recipes import IMAGE_NET, table
from storage.tampering import edit, opened, scramble, seal

import minnet
from minnet.layers import Dense, Parameter
from minnet.memory.faults import fail
from minnet.model import container, description

IMAGES = minnet.synthetic(6, (8, 10, 3), 3)


@pytest.fixture
def saved(tmp_path):
    return minnet.build(IMAGE_NET, IMAGES).save(tmp_path / "m.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("masks", [False, True])
def test_a_model_comes_back_whole_and_safetensors_reads_it(tmp_path, monkeypatch, masks, dtype):
    monkeypatch.setattr(container, "PIECE", 7)  # every tensor is cut, along every axis
    data = minnet.synthetic(6, (8, 10, 3), 3, masks=masks)
    net = minnet.segnet((4,)) if masks else minnet.cnn((4,), batch_norm=True)
    model = minnet.train(net, data, epochs=1, dtype=dtype).model
    path = model.save(tmp_path / "new" / "folder" / "m.safetensors")
    again = minnet.load(path)
    assert again.net == net
    assert_same_bits(again, model)
    assert_same_bits(load_file(path), model)
    assert np.array_equal(again.predict_proba(data), model.predict_proba(data))


def test_columns_categories_classes_and_scaling_are_kept(tmp_path):
    rows = [f"{1000 + i},{'xy'[i % 2]},{('süß', 'sauer')[i > 9]}" for i in range(20)]
    (tmp_path / "t.csv").write_text("\n".join(["size,kind,taste", *rows]), "utf-8")
    (tmp_path / "new.csv").write_text("kind,size\ny,1001\nx,1018\n")
    model = minnet.train(
        minnet.feedforward(3), minnet.read_table(tmp_path / "t.csv"), epochs=50
    ).model
    assert model.save(tmp_path) == tmp_path / "model.safetensors"
    again = minnet.load(tmp_path)
    assert_same_bits(again.scaling, model.scaling)
    assert again.predict(tmp_path / "new.csv").tolist() == ["süß", "sauer"]


def test_a_model_trained_on_crops_comes_back(tmp_path):
    data = minnet.synthetic(4, (12, 12, 3), 2, masks=True)
    model = minnet.train(minnet.segnet((4,)), data, epochs=1, augment="crop:8x8").model
    assert np.array_equal(minnet.load(model.save(tmp_path)).forward(data), model.forward(data))


class Gain(minnet.Layer):
    def __init__(self, factor, **notes):
        self.factor, self.notes = factor, notes

    def parameters(self, shape):
        return {"shift": Parameter(shape, std=1.0)}

    def forward(self, xp, x, y, shift):
        xp.multiply(x, self.factor, out=y)
        xp.add(y, shift, out=y)

    def backward(self, xp, dy, dx, dshift):
        xp.multiply(dy, self.factor, out=dx)
        xp.sum(dy, axis=0, out=dshift)


@dataclass(frozen=True, slots=True)
class Slotted(minnet.Layer):
    width: int


def with_layers(*layers):
    return minnet.build(minnet.Sequential(*layers, Dense()), table())


def test_own_layers_reopen_only_through_layers(tmp_path):
    notes = {"pair": (1, [2.5, None]), "by_number": {3: "x"}, "tuple": np.int64(4)}
    model = with_layers(Gain(1.5, **notes))
    path = model.save(tmp_path)
    with pytest.raises(minnet.UsageError, match=r"layers=\[Gain\]"):
        minnet.load(path)
    with pytest.raises(minnet.UsageError, match="must list classes"):
        minnet.load(path, layers=[Gain(1)])
    again = minnet.load(path, layers=[Gain])
    assert vars(again.net[0]) == {"factor": 1.5, "notes": notes}
    assert np.array_equal(again.forward(table()[0]), model.forward(table()[0]))
    assert minnet.load(with_layers(Slotted(3)).save(tmp_path), [Slotted]).net[0] == Slotted(3)


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.float16, np.int64, np.uint8, np.bool_])
def test_a_numpy_number_keeps_its_type_and_so_its_rounding(tmp_path, kind):
    model = with_layers(Gain(kind(1.1)))
    again = minnet.load(model.save(tmp_path), layers=[Gain])
    assert type(again.net[0].factor) is kind and again.net[0].factor == kind(1.1)
    assert np.array_equal(again.forward(table()[0]), model.forward(table()[0]))


@pytest.mark.parametrize("tagged", [["object", 1], ["int8", 1.5], ["int8", 300], ["float16", 1e9]])
def test_a_number_that_its_type_cannot_hold_is_refused(tmp_path, monkeypatch, tagged):
    plain = description.settings_of

    def settings_of(layer):
        return plain(layer) | ({"factor": {"numpy": tagged}} if type(layer) is Gain else {})

    monkeypatch.setattr(description, "settings_of", settings_of)
    path = with_layers(Gain(1)).save(tmp_path)
    with pytest.raises(minnet.MinnetError, match="cannot be rebuilt"):
        minnet.load(path, layers=[Gain])


def test_an_own_layer_is_not_taken_for_the_built_in_of_its_name(tmp_path):
    own = type("Dense", (Gain,), {})
    again = minnet.load(with_layers(own(2.0)).save(tmp_path), layers=[own])
    assert [type(layer) for layer in again.net] == [own, Dense]
    with pytest.raises(minnet.UsageError, match="both named Gain"):
        with_layers(Gain(1), type("Gain", (Gain,), {})(1)).save(tmp_path)


def test_a_class_that_has_changed_is_named(tmp_path):
    path = with_layers(Gain(2.0)).save(tmp_path)
    with pytest.raises(minnet.UsageError, match="Has Gain changed"):
        minnet.load(path, layers=[type("Gain", (minnet.Layer,), {})])


@pytest.mark.parametrize("value", [np.zeros(2), print, {1}, [object()]])
def test_an_attribute_that_is_not_plain_is_named(tmp_path, value):
    with pytest.raises(minnet.UsageError, match=r"Gain\.factor cannot be saved"):
        with_layers(Gain(value)).save(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(minnet.StorageError, match="disk is full"):
        with_layers().save(saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


def test_bad_places_are_named(saved):
    with pytest.raises(minnet.StorageError, match="a file stands where a folder"):
        with_layers().save(saved / "m.safetensors")
    with pytest.raises(minnet.UsageError, match="kept for checkpoints"):
        with_layers().save(saved.with_name("checkpoint.safetensors"))
    for path, message in [(saved.parent, "holds neither"), ("absent", "no file"), (3, "a path")]:
        with pytest.raises(minnet.MinnetError, match=message):
            minnet.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: raw[:100], "ends inside its header"),
        (lambda raw: raw[:-1], "should have"),
        (lambda raw: raw + b"\0", "should have"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum"),
        (lambda raw: raw.replace(b"0.2", b"0.3", 1), "checksum"),
        (lambda raw: raw.replace(b'format":"1"', b'format":"2"'), "newer minnet"),
        (lambda raw: pickle.dumps({"weights": 1}), "unpickles nothing"),
        (lambda raw: b"a,b,c\n1,2,3\n", "not a safetensors file"),
    ],
)
def test_a_bad_file_gets_its_cause(saved, change, message):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(minnet.StorageError, match=message):
        minnet.load(saved)


def test_foreign_safetensors_are_sent_to_build(saved):
    save_file({"w": np.zeros(3, np.float16)}, saved)
    with pytest.raises(minnet.StorageError, match="minnet did not write"):
        minnet.load(saved)


def test_the_checksum_is_as_documented(saved):
    before = minnet.load(saved)
    seal(saved, *opened(saved))
    assert_same_bits(minnet.load(saved), before)


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_FILE_BYTES"])
def test_limits_hold_for_reading_and_writing(saved, monkeypatch, limit):
    monkeypatch.setattr(container, limit, 200)
    for action in (minnet.load, with_layers().save):
        with pytest.raises(minnet.StorageError, match="the limit is 200"):
            action(saved)


@pytest.mark.parametrize(
    ("opening", "filling", "ending"),
    [(b'{"a":[', b"[],", b"0]}"), (b'{"a":{"shape":[', b"0,", b"0]}}"), (b"{", b'"a":{},', b"}")],
)
def test_a_long_header_of_another_form_is_not_parsed(saved, monkeypatch, opening, filling, ending):
    header = opening + filling * container.LONG_HEADER + ending
    saved.write_bytes(len(header).to_bytes(8, "little") + header)
    monkeypatch.setattr(container, "_parsed", lambda text: pytest.fail("it was parsed"))
    with pytest.raises(minnet.StorageError, match="its header is unreadable"):
        minnet.load(saved)


def test_sound_headers_pass_the_check_of_long_ones(saved, monkeypatch):
    monkeypatch.setattr(container, "LONG_HEADER", 0)
    released = list((Path(__file__).parent / "format1").rglob("*.safetensors"))
    assert released
    seal(saved, *opened(saved))  # as the safetensors package writes it
    for path in (saved, *released):
        with container.reading(path) as file:
            assert file.entries


def test_a_claim_of_a_giant_net_allocates_nothing(saved):
    edit(saved, "minnet.model", lambda m: m["layers"][0]["settings"].update(channels=10**9))
    with fail("allocation") as allocations, pytest.raises(minnet.StorageError, match="its net"):
        minnet.load(saved)
    assert allocations.count == 0
    edit(saved, "minnet.model", lambda m: m.update(layers=m["layers"][2:3] * 10_001))
    with pytest.raises(minnet.StorageError, match="10,000 layers"):
        minnet.load(saved)


def test_saving_and_loading_copy_no_tensor(tmp_path):
    model = minnet.build(minnet.feedforward((1000, 1000)), table(), backend="numpy")
    tracemalloc.start()
    try:
        minnet.load(model.save(tmp_path), backend="numpy")
        assert tracemalloc.get_traced_memory()[1] < model.vector.nbytes / 6
    finally:
        tracemalloc.stop()


def test_random_damage_is_refused_or_harmless(saved):
    raw, wanted, chance = saved.read_bytes(), minnet.load(saved), random.Random(0)
    for _ in range(500):
        start = chance.randrange(len(raw))
        patch = chance.choice([b"", b"9", b"-", b'"', b"[" * 2000, chance.randbytes(3)])
        saved.write_bytes(raw[:start] + patch + raw[start + chance.choice([len(patch), 1]) :])
        with suppress(minnet.MinnetError):
            assert_same_bits(minnet.load(saved), wanted)


@pytest.mark.parametrize("images", [False, True])
def test_any_description_with_a_right_checksum_gives_a_model_or_a_minnet_error(saved, images):
    if not images:
        with_layers(Gain(2.0)).save(saved)
    raw, chance, opens = saved.read_bytes(), random.Random(1), 0
    for _ in range(300):
        saved.write_bytes(raw)
        edit(saved, "minnet.model", lambda value: scramble(value, chance))
        with suppress(minnet.MinnetError), warnings.catch_warnings(action="ignore"):
            model = minnet.load(saved, layers=[Gain])
            opens += 1
            if images:  # a user's own code may raise anything
                model.predict(IMAGES)
    assert 0 < opens < 150


def test_models_copy_and_pickle():
    model = with_layers()
    assert_same_bits(pickle.loads(pickle.dumps(model)), copy.deepcopy(model))


def test_report_and_testing_are_imported_when_first_used():
    script = (
        "import sys, minnet; assert not {'minnet.report', 'minnet.testing'} & set(sys.modules);"
        "minnet.report, minnet.testing, [getattr(minnet, name) for name in minnet.__all__];"
        "assert not hasattr(minnet, 'absent')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


class Private(minnet.Layer):
    __slots__ = ("__gain",)
    squash = np.tanh

    def __init__(self, gain):
        self.__gain = gain

    def forward(self, xp, x, y):
        xp.multiply(x, self.__gain, out=y)

    def backward(self, xp, dy, dx):
        xp.multiply(dy, self.__gain, out=dx)


def test_private_slots_are_saved(tmp_path):
    x, y = table()
    model = minnet.build(minnet.Sequential(Private(3.0), Dense()), (x, y))
    again = minnet.load(model.save(tmp_path), layers=[Private])
    np.testing.assert_array_equal(again.forward(x), model.forward(x))


def test_an_attribute_that_could_not_be_loaded_is_not_saved(tmp_path):
    layer = Private(3.0)
    layer.squash = None
    with pytest.raises(minnet.MinnetError, match=r"Private\.squash cannot be saved"):
        minnet.build(minnet.Sequential(layer, Dense()), table()).save(tmp_path)

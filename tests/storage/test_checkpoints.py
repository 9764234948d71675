import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from oracle import assert_same_bits
from PIL import Image
from storage import recipes
from storage.recipes import TABLE_NET, Watched, quick, table
from storage.tampering import edit, opened, scramble

import minnet
from minnet.backend import default_backend
from minnet.memory.faults import fail
from minnet.training import identity, keeper
from minnet.training.identity import DifferentRunError

FILE = "checkpoint.safetensors"
SCG = {"optimizer": "scg", "batch_size": None}


def in_new_process(*arguments):
    command = [sys.executable, recipes.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def position(folder):
    saved = json.loads(opened(folder / FILE)[0]["minnet.position"])
    return saved["epoch"], saved["batch"]


def assert_same_run(one, other):
    assert_same_bits(one.model, other.model)
    assert (one.history, one.stop_reason) == (other.history, other.stop_reason)


# Resuming


def test_three_epochs_and_three_in_a_new_process_under_another_budget(tmp_path):
    names = ("scg", "adam", "sgd")  # on the CPU, where even these runs have several plans
    for name in names:
        recipes.train(name, epochs=3, checkpoint=tmp_path / name, backend="numpy")
    child = in_new_process("resume_lean", tmp_path, "numpy")
    assert child.returncode == 0, child.stderr
    assert "rounding" not in child.stderr
    for name, line in zip(names, child.stdout.splitlines(), strict=True):
        whole, resumed = recipes.train(name, backend="numpy"), json.loads(line)
        assert resumed["ran"] == 3
        assert resumed["peak"] < whole.plan.peak
        assert resumed["history"] == whole.history
        assert_same_bits(minnet.load(tmp_path / name), whole.model)


def test_twenty_kills_at_random_moments(tmp_path):
    child = in_new_process("kill_at_random", tmp_path)
    assert child.returncode == 0, child.stderr
    whole, found = [recipes.killable(trial) for trial in range(10)], set()
    for trial in range(20):
        folder = tmp_path / str(trial)
        if trial % 7 > 1:
            assert position(folder)[0] >= trial % 7 - 1
            found.add(position(folder))
        assert_same_run(recipes.killable(trial, folder), whole[trial % 10])
        assert sorted(os.listdir(folder)) == [".lock", FILE]
    assert len(found) > 2


@pytest.mark.parametrize("name", ["scg", "adam", "sgd", "lm", "bayes", *recipes.OF_MASKS])
def test_a_run_resumes_from_every_step(tmp_path, monkeypatch, name):
    copies, replace = [], os.replace

    def keep_a_copy(source, target):
        replace(source, target)
        copies.append(target.read_bytes())

    epochs, steps = {"scg": (8, 1), "lm": (3, 1), "bayes": (3, 1)}.get(name, (2, 3))
    with monkeypatch.context() as patch:
        patch.setattr(keeper, "BETWEEN_STEPS", 0)
        patch.setattr(keeper, "QUICK_EPOCHS", 0)
        patch.setattr(os, "replace", keep_a_copy)
        whole = recipes.train(name, epochs=epochs, checkpoint=tmp_path)
    assert len(copies) == epochs * (steps + 1)
    for raw in copies:
        (tmp_path / FILE).write_bytes(raw)
        assert_same_run(recipes.train(name, epochs=epochs, checkpoint=tmp_path), whole)


def test_a_finished_run_returns_at_once_with_its_best_weights(tmp_path):
    options = SCG | {"epochs": 500, "validation": 0.3, "patience": 3}
    first = quick(tmp_path, **options)
    assert first.best_epoch < first.epochs < 500
    written = (tmp_path / FILE).stat()
    again = quick(tmp_path, **options)
    assert_same_run(again, first)
    assert (again.usage, again.best_epoch) == ([], first.best_epoch)
    assert (tmp_path / FILE).stat().st_ino == written.st_ino
    assert_same_bits(minnet.load(tmp_path), first.model)


def test_a_callbacks_edit_is_saved_and_its_stop_is_not_final(tmp_path):
    def halve(epoch):
        epoch.model.vector[:] *= 0.5

    options = {"backend": "numpy", "callbacks": [halve]}
    quick(tmp_path, backend="numpy", callbacks=[halve, lambda epoch: epoch.number == 2])
    assert position(tmp_path) == (2, 0)
    assert_same_run(quick(tmp_path, **options), quick(**options))


def test_what_a_callback_adds_to_the_history_is_resumed_with_it(tmp_path):
    def note(epoch):
        epoch.history.setdefault("own", []).append(epoch.number)

    quick(tmp_path, callbacks=[note, lambda epoch: epoch.number == 2])
    assert_same_run(quick(tmp_path, callbacks=note), quick(callbacks=note))


def test_a_diverged_run_stays_diverged(tmp_path):
    options = {"optimizer": minnet.SGD(lambda epoch: 0.1 if epoch < 2 else 1e30)}
    with pytest.warns(minnet.MinnetWarning, match="diverged in epoch 3"):
        assert_same_run(quick(tmp_path, **options), quick(tmp_path, **options))


def test_quick_epochs_are_saved_within_a_share_of_the_time(tmp_path, monkeypatch):
    clock, saves, replace = [0.0], [], os.replace

    def slow_replace(source, target):
        replace(source, target)
        clock[0] += 0.02
        saves.append(position(tmp_path)[0])

    def tick(epoch):
        clock[0] += 0.001 if epoch.number < 290 else 1

    monkeypatch.setattr(keeper, "monotonic", lambda: clock[0])
    monkeypatch.setattr(os, "replace", slow_replace)
    quick(tmp_path, epochs=300, batch_size=60, callbacks=tick)
    assert saves[:5] == [1, 2, 3, 4, 5]
    assert saves[-11:] == list(range(290, 301))
    assert len(saves) < 30


def test_saving_and_resuming_copy_no_tensor(tmp_path):
    options = {"net": minnet.feedforward((1400, 1400)), "batch_size": 60, "backend": "numpy"}
    weights = quick(tmp_path, epochs=1, **options).model.vector.nbytes
    tracemalloc.start()
    try:
        quick(tmp_path, epochs=2, **options)
        assert tracemalloc.get_traced_memory()[1] < weights / 4
    finally:
        tracemalloc.stop()


# Another run


def test_a_change_in_the_last_of_many_class_weights_shows():
    old, new = [1.0] * 11, [1.0] * 10 + [5.0]
    found = identity.changes({"class_weights": old}, {"class_weights": new})
    assert found == [f"class_weights was {old} and is now {new}"]


def one_cell_changed():
    x, y = table()
    x[31, 2] += 1e-3
    return x, y


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 8}, "batch_size was 16 and is now 8"),
        ({"optimizer": "sgd"}, "optimizer was 'Adam' and is now 'SGD'"),
        ({"optimizer": minnet.Adam(beta1=0.8)}, "beta1 was 0.9 and is now 0.8"),
        ({"optimizer": minnet.Adam(0.1)}, "lr in epoch 1 was 0.001 and is now 0.1"),
        ({"optimizer": minnet.Adam(lambda epoch: 1e-3 * (epoch < 1))}, "lr in epoch 2"),
        ({"epochs": 1}, "already reached epoch 2"),
        ({"validation": 0.2}, "validation was None and is now 0.2"),
        ({"patience": 2}, "patience"),
        ({"shuffle": False}, "shuffle"),
        ({"dtype": "float64"}, "dtype"),
        ({"scale": None}, "scale"),
        ({"class_weights": [1, 2]}, "class_weights"),
        ({"net": minnet.feedforward(7)}, r"layer 0 .* Dense\(units=6\) .* Dense\(units=7\)"),
        ({"net": minnet.feedforward((6, 6))}, "had 3 layers and now has 5"),
        ({"net": minnet.build(TABLE_NET, table(), backend="numpy")}, "starting model"),
        ({"data": table(61)}, "had 60 samples and now has 61"),
        ({"data": one_cell_changed()}, "training data has changed"),
    ],
)
def test_a_different_run_is_refused_with_the_one_difference(tmp_path, change, message):
    quick(tmp_path, epochs=2)
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(DifferentRunError, match=message) as refusal:
        quick(tmp_path, **change)
    assert len(refusal.value.differences) == 1
    assert (tmp_path / FILE).read_bytes() == before


def test_other_validation_data_starting_weights_or_an_unsampled_row_are_refused(tmp_path):
    altered = Watched()
    altered.x[1] += 1
    one, other = (minnet.build(TABLE_NET, table(), seed) for seed in (1, 2))
    for number, (name, then, now, message) in enumerate(
        [
            ("validation", table(20, 1), table(20, 2), "validation data has changed"),
            ("net", one, other, "starting model"),
            ("data", Watched(), altered, "training data has changed"),
        ]
    ):
        for epochs in (1, 2):
            quick(tmp_path / str(number), epochs=epochs, **{name: then})
        with pytest.raises(DifferentRunError, match=message):
            quick(tmp_path / str(number), **{name: now})


def test_lr_may_change_for_epochs_still_to_come(tmp_path):
    quick(tmp_path, epochs=2)
    later = minnet.Adam(lambda epoch: 1e-3 if epoch < 2 else 0.1)
    assert_same_run(quick(tmp_path, optimizer=later), quick(optimizer=later))


def test_check_folder_tells_without_writing(tmp_path):
    def check(folder, **changes):
        return keeper.check_folder(recipes.plan("scg", checkpoint=folder, **changes))

    assert check(tmp_path / "new") is None
    assert not os.listdir(tmp_path)
    recipes.train("scg", epochs=2, checkpoint=tmp_path)
    assert check(tmp_path).epoch == 2
    with pytest.raises(DifferentRunError, match="seed") as refusal:
        check(tmp_path, seed=3)
    assert len(refusal.value.differences) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reference": True}, "reference was False"),
        ({"chunk_size": 2}, "the grain was 16 and is now 2"),
        ({"backend": "sim"}, "the backend was 'numpy'"),
        ({}, "the BLAS kernel was"),
    ],
)
def test_other_rounding_gets_a_notice(tmp_path, monkeypatch, change, message):
    quick(tmp_path, epochs=2, backend="numpy")
    if not change:
        monkeypatch.setattr(identity, "blas_kernel", lambda: "another")
    with pytest.warns(minnet.MinnetWarning, match=f"{message}.*rounding will differ"):
        run = quick(tmp_path, **{"backend": "numpy"} | change)
    np.testing.assert_allclose(run.history["loss"], quick().history["loss"], rtol=1e-5)
    assert len(run.usage) == 2


def test_another_precision_gets_a_notice(tmp_path):
    quick(tmp_path, epochs=2, backend="sim")
    with pytest.warns(minnet.MinnetWarning, match="TF32 was.*rounding will differ"):
        quick(tmp_path, backend="sim", precision="tf32")


def test_a_damaged_checkpoint_is_refused_and_left(tmp_path):
    quick(tmp_path, epochs=2)
    damaged = (tmp_path / FILE).read_bytes()[:-2] + b"ab"
    (tmp_path / FILE).write_bytes(damaged)
    with pytest.raises(minnet.StorageError, match="checksum"):
        quick(tmp_path)
    assert (tmp_path / FILE).read_bytes() == damaged


@pytest.mark.parametrize("options", [{}, SCG])
def test_any_record_with_a_right_checksum_resumes_or_gives_a_minnet_error(tmp_path, options):
    quick(tmp_path, epochs=2, patience=5, **options)
    raw, chance, resumed = (tmp_path / FILE).read_bytes(), random.Random(0), 0
    for _ in range(80):
        (tmp_path / FILE).write_bytes(raw)
        key = chance.choice(["position", "position", "run", "model", "rounding"])
        edit(tmp_path / FILE, f"minnet.{key}", lambda value: scramble(value, chance))
        with suppress(minnet.MinnetError), warnings.catch_warnings(action="ignore"):
            quick(tmp_path, epochs=3, patience=5, **options)
            resumed += 1
    assert 0 < resumed < 60


# The folder


def test_an_unwritable_folder_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with fail("sample_read") as reads, pytest.raises(minnet.StorageError, match="cannot be writ"):
        quick(tmp_path / "file" / "run")
    assert reads.count == 0
    with pytest.raises(minnet.UsageError, match="checkpoint must be a path"):
        quick(True)


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    quick(tmp_path, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(minnet.StorageError, match="disk is full"):
        patch.setattr(os, "fsync", full)
        quick(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".lock", FILE]
    assert position(tmp_path) == (2, 0)
    assert_same_run(quick(tmp_path), quick())


def test_only_stale_temporaries_are_removed(tmp_path):
    for name in (f".{FILE}.0a1b2c3d.partial", "notes.partial"):
        (tmp_path / name).touch()
    quick(tmp_path, epochs=1)
    assert sorted(os.listdir(tmp_path)) == [".lock", FILE, "notes.partial"]


def test_a_second_run_in_the_folder_is_refused_while_the_first_goes_on(tmp_path):
    def intrude(epoch):
        with pytest.raises(minnet.StorageError, match="another run is training"):
            quick(tmp_path)

    assert_same_run(quick(tmp_path, callbacks=intrude), quick())


# Signals


@pytest.fixture
def handlers():
    """As in a terminal, whatever started the tests; and afterwards they must be as they were."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    outer = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in outer.items()} == usual


def ctrl_c_at(*counts):
    return Watched(lambda count: count in counts and signal.raise_signal(signal.SIGINT))


def step_of_sample_20():
    """Where a run stops for it. A GPU reads a batch while the step before it is under way."""
    return (2, 2 if minnet.backend.default_backend().host_arrays else 1)


def test_ctrl_c_saves_after_the_step(tmp_path, handlers):
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path, threads=1, **ctrl_c_at(20).from_epoch(3))
    assert position(tmp_path) == step_of_sample_20()
    assert_same_run(quick(tmp_path, data=Watched()), quick(data=Watched()))


def test_a_second_ctrl_c_does_not_wait(tmp_path, handlers):
    data = ctrl_c_at(20, 21)
    quick(tmp_path, data=data, epochs=1)
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path, threads=1, **data.from_epoch(3))
    assert (data.count, position(tmp_path)) == (21, (2, 0))


def test_sigterm_saves_and_then_ends_the_process(tmp_path):
    child = in_new_process("terminate_in_epoch_three", tmp_path)
    assert child.returncode == (3 if sys.platform == "win32" else -signal.SIGTERM), child.stderr
    assert "Traceback" not in child.stderr
    assert position(tmp_path) == (2, 2)
    with_numpy = {"data": Watched(), "backend": "numpy"}
    assert_same_run(quick(tmp_path, **with_numpy), quick(**with_numpy))


def test_the_programs_own_handler_runs_after_the_save(tmp_path, handlers):
    seen = []
    usual = signal.signal(signal.SIGINT, lambda number, frame: seen.append(position(tmp_path)))
    run = quick(tmp_path, threads=1, **ctrl_c_at(20).from_epoch(3))
    signal.signal(signal.SIGINT, usual)
    assert (seen, run.epochs) == ([step_of_sample_20()], 4)


def test_it_works_off_the_main_thread(tmp_path, handlers):
    def look(epoch):
        assert threading.current_thread() is not threading.main_thread()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    with ThreadPoolExecutor(1) as pool:
        pool.submit(quick, tmp_path, callbacks=look, backend=default_backend()).result()
    assert position(tmp_path) == (4, 0)


# Failures


@pytest.mark.parametrize("options", [{}, SCG | {"chunk_size": 16}])
def test_a_failed_read_anywhere_keeps_epochs_that_were_too_quick_to_save(
    tmp_path, monkeypatch, options
):
    monkeypatch.setattr(keeper, "GRACE", -1e9)
    monkeypatch.setattr(keeper, "QUICK_EPOCHS", 1e9)
    options = options | {"validation": 0.25, "epochs": 6, "patience": 9}
    with fail("sample_read") as reads:
        whole = quick(**options)
    for count in range(reads.count // 2, reads.count, 14):
        folder = tmp_path / str(count)
        with fail("sample_read", at=count), pytest.raises(minnet.DataError):
            quick(folder, **options)
        assert position(folder)[0] >= 1
        assert_same_run(quick(folder, **options), whole)


@pytest.fixture
def photos(tmp_path):
    noise = np.random.default_rng(0)
    for index in range(40):
        path = tmp_path / "photos" / "ab"[index % 2] / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(0, 255, (16, 16, 3), np.uint8)).save(path)
    return tmp_path / "photos"


def train_on(photos, folder=None, **changes):
    return quick(folder, minnet.cnn((2,)), minnet.read_images(photos), **changes)


@pytest.mark.parametrize("keep", [True, False])
def test_a_truncated_image_is_named_and_finished_epochs_are_kept(tmp_path, photos, keep):
    victim, folder = photos / "a" / "02.png", tmp_path / "run" if keep else None
    sound, whole = victim.read_bytes(), train_on(photos)

    def truncate(epoch):
        if epoch.number == 2:
            victim.write_bytes(sound[:300])

    with pytest.raises(minnet.DataError, match=r"02\.png") as failure:
        train_on(photos, folder, callbacks=truncate)
    victim.write_bytes(sound)
    if keep:
        resumed = train_on(photos, folder)
        assert_same_run(resumed, whole)
        assert len(resumed.usage) == 2
    else:
        run = failure.value.run
        assert run.history["loss"] == whole.history["loss"][:2]
        assert run.model.evaluate(minnet.read_images(photos))["loss"] < whole.history["loss"][0]


def test_an_image_that_was_bad_from_the_start_can_be_removed(tmp_path, photos):
    victim = photos / "a" / "02.png"
    victim.write_bytes(victim.read_bytes()[:300])
    with pytest.raises(minnet.DataError, match=r"02\.png"):
        train_on(photos, tmp_path / "run")
    victim.unlink()
    assert train_on(photos, tmp_path / "run").epochs == 4


def test_a_folder_gives_its_newest_weights_whatever_the_dates(tmp_path):
    first = quick(tmp_path, epochs=1).model
    first.save(tmp_path)
    later = quick(tmp_path, epochs=2).model
    os.utime(tmp_path / FILE, (0, 0))
    assert_same_bits(minnet.load(tmp_path), later)
    other = quick(epochs=3).model
    os.utime(other.save(tmp_path), (0, 0))
    os.utime(tmp_path / FILE)
    assert_same_bits(minnet.load(tmp_path), other)

"""However a run ends, it leaves nothing behind, and the next one works."""

import errno
import os
import shutil
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from budget.tools import MIB, bits, images, nothing_left

import minnet
from minnet import layers
from minnet.backend import system
from minnet.engine import planner
from minnet.memory import SpillFile, fail, live_arenas

NET = minnet.Sequential(layers.Conv2d(4), layers.BatchNorm(), layers.Conv2d(None, 1))
DATA = minnet.synthetic(4, (9, 9, 3), 3, masks=True)
ERRORS = {
    "allocation": minnet.OutOfMemoryError,
    "spill_write": minnet.StorageError,
    "spill_read": minnet.StorageError,
    "sample_read": minnet.DataError,
}


@pytest.fixture
def options(small, tmp_path):
    """A run with threads, readers, a spill file and validation."""
    force = {"0.conv2d.out": "spill", "input": "spill"}
    resources = {"threads": 2, "backend": small, "spill": tmp_path, "force": force}
    yield resources | {"epochs": 1, "batch_size": 3, "validation": DATA}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ERRORS)
def test_each_event_of_training_fails_in_turn(options, kind):
    with fail(kind) as events:
        run = minnet.train(NET, DATA, **options)
    assert run.plan.threads == 2
    assert run.plan.prefetch
    assert events.count >= 4
    for number in range(1, events.count + 1):
        with nothing_left(), fail(kind, number), pytest.raises(ERRORS[kind]) as kept:
            minnet.train(NET, DATA, **options)
        assert f" {number} failed" in str(kept.value)
    assert bits(minnet.train(NET, DATA, **options)) == bits(run)


BLOCK = layers.Residual(layers.Conv2d(2), layers.BatchNorm())
BRANCHING = minnet.Sequential(layers.Conv2d(2), layers.Skip(BLOCK), layers.Conv2d(None, 1))
MASKS, ROWS = images(2, (6, 4, 3)), (np.eye(3), np.arange(3) / 2)
DICE = {"optimizer": "adamw", "schedule": "cosine", "loss": "cross_entropy+dice"}
SPILLED = {"force": {"0.conv2d.out": "spill"}}
RECIPES = {
    "branches and Dice": (BRANCHING, MASKS, DICE | SPILLED),
    "frozen, state spilled": (BRANCHING, MASKS, {"freeze": [0], "force": {"optimizer": "spill"}}),
    "bands": (BRANCHING, images(1, (6, 4, 3)), SPILLED | {"band_rows": 3}),
    "lm": (minnet.feedforward(2), ROWS, {"optimizer": "lm"}),
    "bayes": (minnet.feedforward(2), ROWS, {"optimizer": minnet.LM(bayes=True)}),
}


def fail_every_event(net, data, options):
    """Returns the run, which the failures must not change, and the kinds that it met."""
    with ExitStack() as stack:
        seen = [stack.enter_context(fail(kind)) for kind in ERRORS]
        run = minnet.train(net, data, **options)
    for events in seen:
        for number in range(1, events.count + 1):
            told = pytest.raises((ERRORS[events.kind], Warning), match=f" {number} failed")
            with nothing_left(), fail(events.kind, number), told:
                minnet.train(net, data, **options)
    assert bits(minnet.train(net, data, **options)) == bits(run)
    return run, {events.kind for events in seen if events.count}


@pytest.mark.filterwarnings("error:The model is trained, but")  # only its scores are lost
@pytest.mark.parametrize("name", RECIPES)
def test_each_event_of_every_other_kind_of_run_fails_in_turn(name, tmp_path):
    net, data, options = RECIPES[name]
    options = options | {"epochs": 1, "threads": 1, "spill": tmp_path}
    run, kinds = fail_every_event(net, data, options)
    assert kinds == (set(ERRORS) if "force" in options else {"allocation", "sample_read"})
    assert (run.plan.bands > 1) == (name == "bands")
    assert not list(tmp_path.iterdir())


def test_each_event_fails_in_turn_where_spills_overlap_the_arithmetic(monkeypatch):
    schedule = planner.schedule
    monkeypatch.setattr(planner, "schedule", lambda p, way: schedule(p, replace(way, overlap=True)))
    options = SPILLED | {"epochs": 1, "threads": 1, "chunk_size": 1}
    run, kinds = fail_every_event(NET, MASKS, options)
    assert kinds == set(ERRORS)
    assert any(entry.background for entry in run.plan.layout.schedules["training"].entries())


@pytest.mark.parametrize("kind", ["allocation", "sample_read"])
def test_each_event_of_evaluation_fails_in_turn_and_spares_the_model(small, kind):
    model = minnet.build(NET, DATA, backend=small)
    with fail(kind) as events:
        loss = model.evaluate(DATA, threads=2)["loss"]
    assert events.count >= 4
    for number in range(1, events.count + 1):
        with nothing_left(), fail(kind, number), pytest.raises(ERRORS[kind]):
            model.evaluate(DATA, threads=2)
    assert model.evaluate(DATA)["loss"] == loss


def test_the_arena_is_gone_inside_the_except_block():
    net, data = minnet.feedforward(1500), images(4, (40, 40, 3), masks=False)
    options = {"optimizer": "adam", "epochs": 1}
    peak, arenas, before = (
        minnet.plan(net, data, **options).peak,
        live_arenas(),
        system.resident_bytes(),
    )
    assert peak > 100 * MIB
    try:
        with fail("sample_read", 1):
            minnet.train(net, data, **options)
    except minnet.DataError as error:
        assert error.__traceback__
        assert live_arenas() == arenas
        assert system.resident_bytes() - before < peak / 8
        retry = minnet.train(net, data, **options)
    assert retry.memory.peak == peak


class Interrupting(layers.Layer):
    """Presses Ctrl-C from one of the team's threads, or raises there, during a backward step."""

    def __init__(self, act):
        self.act, self.once = act, threading.Lock()

    def forward(self, xp, x, y):
        xp.copyto(y, x)

    def backward(self, xp, dy, dx):
        xp.copyto(dx, dy)
        time.sleep(0.002)  # so that every thread gets a grain
        if threading.current_thread() is not threading.main_thread() and self.once.acquire(False):
            self.act()
            time.sleep(0.02)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def run_short():
    raise MemoryError


@pytest.mark.parametrize(
    ("act", "error"), [(press_ctrl_c, KeyboardInterrupt), (run_short, MemoryError)]
)
@pytest.mark.parametrize("threads", [2, 4])
def test_ctrl_c_or_an_error_in_the_middle_of_a_threaded_step(options, act, error, threads):
    net = minnet.Sequential(*NET[:2], Interrupting(act), NET[2])
    options |= {"threads": threads, "epochs": 50, "batch_size": 4}
    with nothing_left(), pytest.raises(error):
        minnet.train(net, DATA, **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert minnet.train(net, DATA, **options | {"epochs": 1}).stop_reason.startswith("finished")


@pytest.mark.parametrize("failing", [1, 2, 3])  # the team's thread, then each of two readers
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_ctrl_c_or_a_refusal_while_threads_start(options, monkeypatch, error, failing):
    start, asked = threading.Thread.start, []

    def start_or_fail(thread):
        asked.append(thread)
        if len(asked) < failing or error is KeyboardInterrupt:
            start(thread)
        if len(asked) == failing:
            raise error

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    expected = minnet.OutOfMemoryError if error is RuntimeError else error
    many = minnet.synthetic(40, (9, 9, 3), 3, masks=True)  # so that no reader ends by itself
    with nothing_left(), pytest.raises(expected):
        minnet.train(NET, many, **options)


def test_ctrl_c_while_the_spill_file_is_reserved(options, monkeypatch):
    def interrupt(descriptor, nbytes):
        raise KeyboardInterrupt

    monkeypatch.setattr(system, "reserve_file", interrupt)
    with nothing_left(), pytest.raises(KeyboardInterrupt) as kept:
        minnet.train(NET, DATA, **options)
    assert kept.value.__traceback__  # which holds the file, were it not closed


def test_a_disk_too_small_is_refused_before_the_first_step(options, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    for call in (minnet.plan, minnet.train):
        with nothing_left(), fail("sample_read") as reads:
            with pytest.raises(minnet.StorageError, match=r"Spilling needs .* has 100 B free"):
                call(NET, DATA, **options)
            assert reads.count == 0


def test_a_disk_that_fills_up_during_a_run(options, monkeypatch):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(epoch):
        monkeypatch.setattr(SpillFile, "_limit_cache", full)

    with nothing_left(), pytest.raises(minnet.StorageError, match=r"No space left.*another disk"):
        minnet.train(NET, DATA, **options | {"epochs": 2, "callbacks": fill})


def test_a_spill_folder_in_ram_is_warned_of(options, monkeypatch):
    monkeypatch.setattr(system, "in_ram", lambda folder: True)
    with pytest.warns(minnet.MinnetWarning, match="is in RAM"):
        minnet.train(NET, DATA, **options)

"""Spills and loads that run beside the arithmetic."""

import threading

import pytest
from budget.tools import assert_sound, bits, images, nothing_left, small_backend, train_within

import minnet
from minnet.memory import SpillFile, fail, spill

NET, DATA = minnet.segnet((8, 8)), images(7)
OPTIONS = {"batch_size": 7, "epochs": 2, "threads": 2, "backend": small_backend()}
OPTIONS |= {"recompute": False, "force": {"optimizer": "keep"}}  # so that activations spill


@pytest.fixture(scope="module")
def overlapping():
    plans = minnet.plan(NET, DATA, spill=True, **OPTIONS).alternatives()
    found = [plan for plan in plans if plan.layout.schedules["training"].policy.overlap]
    return found[-1]


def test_another_thread_moves_the_rows_and_the_bits_stay(overlapping, monkeypatch):
    movers, read = set(), SpillFile.read

    def watched(*arguments):
        movers.add(threading.current_thread())
        read(*arguments)

    monkeypatch.setattr(SpillFile, "read", watched)
    assert_sound(overlapping)
    with nothing_left():
        run = train_within(NET, DATA, spill=True, budget=overlapping.peak, **OPTIONS)
    assert movers - {threading.current_thread()}
    assert bits(run) == bits(minnet.train(NET, DATA, **OPTIONS))


@pytest.mark.parametrize("more", [{}, {"band_rows": 4}, {"debug": True}], ids=str)
def test_rows_lie_in_their_page_as_they_do_in_a_large_file(more, monkeypatch):
    net, data = minnet.segnet((3,)), images(3, (13, 9, 3))
    options = {"batch_size": 3, "epochs": 1, "chunk_size": 1, "backend": small_backend()} | more
    expected, skews, transfer = bits(minnet.train(net, data, **options)), set(), SpillFile._transfer

    def watched(file, action, offset, data, address):
        skews.add((address - offset) % spill.PAGE)
        transfer(file, action, offset, data, address)

    monkeypatch.setattr(spill, "CACHE_LIMIT", 0)
    monkeypatch.setattr(SpillFile, "_transfer", watched)
    force = dict.fromkeys(["input", "0.conv2d.out", "targets"], "spill")
    run = train_within(net, data, force=force, **options)
    assert_sound(run.plan)
    assert any(entry.background for entry in run.plan.layout.schedules["training"].entries())
    assert (skews, bits(run)) == ({0}, expected)


def test_where_no_thread_can_start_the_rows_are_moved_in_turn(overlapping, monkeypatch):
    start, refused = threading.Thread.start, []

    def start_all_but_the_mover(thread):
        if "mover" in thread.name:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_all_but_the_mover)
    with nothing_left():
        run = train_within(NET, DATA, spill=True, budget=overlapping.peak, **OPTIONS)
    assert refused
    assert bits(run) == bits(minnet.train(NET, DATA, **OPTIONS))


@pytest.mark.parametrize("kind", ["spill_write", "spill_read"])
def test_a_move_that_fails_in_the_background_ends_the_run(overlapping, kind):
    with nothing_left(), fail(kind, at=5), pytest.raises(minnet.StorageError):
        minnet.train(NET, DATA, spill=True, budget=overlapping.peak, **OPTIONS)

"""A run records where its time went. Sleeping sets a floor on a wait; no speed is asserted."""

import time

import numpy as np

import minnet
from minnet.runtime.feed import Feed

SAMPLES, NAP = 8, 0.15


class Slow:
    classes = (0, 1)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        time.sleep(self.nap)
        return np.full((4, 4, 1), index, np.uint8), index % 2


def train_with_naps(nap):
    data = Slow()
    data.nap = nap
    return minnet.train(minnet.cnn(2), data, epochs=1, prefetch=False, progress=False)


def test_slow_reading_is_recorded_and_pointed_out(capsys):
    run = train_with_naps(NAP)
    assert SAMPLES * NAP <= run.times.data <= run.usage[0].seconds
    said = capsys.readouterr().err
    assert "Data loading is the bottleneck" in said and "Leave prefetch on" in said


def test_the_cure_for_waiting_on_arrays_is_not_a_larger_budget(monkeypatch, capsys):
    read = Feed.read
    monkeypatch.setattr(Feed, "read", lambda *given: (time.sleep(1.1), read(*given)))
    minnet.train(minnet.feedforward(2), (np.eye(4), [0, 1, 0, 1]), batch_size=4, epochs=1)
    said = capsys.readouterr().err
    assert "bottleneck" in said and "budget" not in said


def test_each_epoch_counts_only_the_kinds_of_work_in_its_plan():
    net, data = minnet.segnet((4, 8)), minnet.synthetic(4, (8, 8, 3), classes=3, masks=True)
    force = {"0.conv2d.out": "recompute", "4.conv2d.out": "spill"}
    plain = minnet.train(net, data, epochs=2)
    forced = minnet.train(net, data, epochs=2, force=force, spill=True, backend="numpy")
    assert plain.times.spill == plain.times.workers == 0
    assert len(forced.usage) == 2
    for usage in forced.usage:
        spent = [usage.times.data, usage.times.compute, usage.times.recompute, usage.times.spill]
        assert min(spent) > 0
        assert sum(spent) <= usage.seconds
        assert usage.resident >= forced.memory.peak

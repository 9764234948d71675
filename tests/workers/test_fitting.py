"""Refusals, which come before any worker starts."""

import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import minnet
from minnet.backend import get_backend, system
from minnet.errors import MissingExtraError

MIB = 2**20
NET, DATA = minnet.segnet((16, 32)), minnet.synthetic(64, (96, 96, 3), 4, masks=True)


@pytest.fixture(autouse=True)
def small_machine_and_no_launch(monkeypatch):
    monkeypatch.setattr(
        system, "available_memory", lambda: system.Headroom(700 * MIB, "free memory")
    )
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a worker was started"))


@pytest.mark.parametrize("call", [minnet.plan, minnet.train])
@pytest.mark.parametrize("budget", [None, "200MiB"])
def test_too_many_workers_are_refused_with_the_count_that_fits(call, budget):
    options = {"batch_size": 32, "budget": budget, "threads": 1}
    with pytest.raises(minnet.OutOfMemoryError, match="16 workers need") as caught:
        call(NET, DATA, workers=16, **options)
    assert caught.value.needed > caught.value.budget == 700 * MIB
    count = int(re.search(r"workers=(\d+)", str(caught.value))[1])
    plan = minnet.plan(NET, DATA, workers=count, **options)
    assert 1 < count * plan.peak < plan.machine_bytes <= 700 * MIB
    with pytest.raises(minnet.OutOfMemoryError):
        minnet.plan(NET, DATA, workers=count + 1, **options)


def test_a_smaller_budget_is_offered_where_it_would_do():
    options = {"batch_size": 64, "workers": 6, "threads": 1}
    with pytest.raises(minnet.OutOfMemoryError, match="6 workers need") as caught:
        minnet.plan(NET, DATA, budget="1GiB", **options)
    budget = re.search(r'budget="(\S+)"', str(caught.value))[1]
    assert minnet.plan(NET, DATA, budget=budget, **options).machine_bytes <= 700 * MIB


def test_the_budget_is_per_worker():
    least = minnet.plan(NET, DATA, workers=2, batch_size=8).minimum
    assert least < minnet.plan(NET, DATA, batch_size=8).minimum
    assert "2 workers" in str(minnet.plan(NET, DATA, workers=2, batch_size=8, budget=least))
    with pytest.raises(minnet.OutOfMemoryError) as caught:
        minnet.train(NET, DATA, workers=2, batch_size=8, budget=least - 1)
    assert caught.value.needed == least


def test_workers_that_share_a_card_share_its_memory(monkeypatch):
    xp = get_backend("sim:8gb")
    alone = minnet.plan(NET, DATA, workers=2, backend=xp)
    monkeypatch.setattr(xp, "sharing", lambda workers: workers)
    assert minnet.plan(NET, DATA, workers=2, backend=xp).budget < alone.budget / 2
    with pytest.raises(minnet.OutOfMemoryError, match="2 workers would share one card"):
        minnet.plan(NET, DATA, workers=2, backend=xp, budget="4GiB")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(MissingExtraError, match=r"\.\[mpi\]"):
        minnet.train(NET, DATA, workers=2)


def test_data_that_cannot_be_sent_is_explained():
    class Locked(list):
        lock = threading.Lock()

    with pytest.raises(minnet.UsageError, match=r"cannot be sent to workers.*lock"):
        minnet.train(minnet.feedforward(2), Locked([(np.ones(2), 0.5)] * 4), workers=2)

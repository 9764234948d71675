import gc

import pytest
from budget.tools import small_backend

from minnet.backend import using
from minnet.engine import grains


@pytest.fixture(autouse=True, scope="module")
def no_garbage():
    """Other modules' arenas and files must not go while `nothing_left` is counting."""
    gc.collect()


@pytest.fixture(autouse=True)
def on_the_cpu():
    """These tests are about threads, files and the host's memory."""
    with using("numpy"):
        yield


@pytest.fixture
def small(monkeypatch):
    """A backend on which small nets use many chunks, parts and threads, as large ones do."""
    monkeypatch.setattr(grains, "GRAIN_COST", 20e3)
    monkeypatch.setattr(grains, "PART_COST", 20e3)
    monkeypatch.setattr(grains, "THREAD_COST", 2e3)
    monkeypatch.setattr("minnet.engine.lifetimes.THREAD_COST", 2e3)
    monkeypatch.setattr("minnet.engine.lifetimes.RUN_AHEAD_COST", 500)
    monkeypatch.setattr("minnet.engine.lifetimes.TINY_STEP_COST", 20)
    return small_backend()

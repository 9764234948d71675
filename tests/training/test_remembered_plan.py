"""A model plans again only when the plan could differ."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minnet
from minnet.memory import fail, live_arenas
from minnet.runtime import remembered

X = np.random.default_rng(0).normal(size=(40, 5))


@pytest.fixture
def model():
    return minnet.build(minnet.feedforward(4), (X, np.arange(40) % 3))


@pytest.fixture
def plans(monkeypatch):
    """A list that grows by one for each plan made."""
    made, make = [], remembered.make_plan
    monkeypatch.setattr(remembered, "make_plan", lambda *a, **k: made.append(1) or make(*a, **k))
    return made


def test_row_after_row_is_planned_once(model, plans):
    rows = [model.predict_proba(row) for row in X[:5]]
    assert len(plans) == 1
    np.testing.assert_allclose(np.concatenate(rows), model.predict_proba(X[:5]), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f8"])
def test_each_row_gets_its_own_answer_whatever_came_before(dtype):
    rows = X[:6].astype(dtype)
    rows[2, 1] = np.nan
    model = minnet.build(minnet.feedforward(4), (rows.astype(float), np.arange(6) % 2))
    for row in rows:
        expected = model.on(model.backend).predict_proba(row)
        np.testing.assert_array_equal(model.predict_proba(row[None]), expected)
    with pytest.raises(minnet.DataError, match="holds inf"):
        model.predict(np.full((1, 5), np.inf, dtype))


def test_other_work_is_planned_afresh(model, plans):
    assert model.predict(X[:1]).shape == (1,)
    assert model.predict(X[:2]).shape == (2,)
    assert model.predict_proba(X[:2]).shape == (2, 3)
    assert model.forward(X[:2], layer=0).shape == (2, 4)
    with pytest.raises(minnet.OutOfMemoryError):
        model.forward(X[:2], layer=0, budget=100)
    assert len(plans) == 5


def test_a_large_plan_is_checked_against_what_is_free_now(model, plans, monkeypatch):
    monkeypatch.setattr(remembered, "SMALL_ARENA", 0)
    monkeypatch.setattr(remembered, "MOST_KEPT", 0)
    model.predict(X)
    model.predict(X)
    assert len(plans) == 1
    monkeypatch.setattr(type(model.backend), "available", lambda *_: (100, "free memory"))
    with pytest.raises(minnet.OutOfMemoryError, match="free memory"):
        model.predict(X)


def test_no_data_or_arena_is_held(model):
    rows, arenas = X.copy(), live_arenas()
    for _ in range(3):  # the later calls use a kept session, and record their calls
        model.predict(rows)
    alive = weakref.ref(rows)
    del rows
    gc.collect(1)
    assert alive() is None
    assert live_arenas() <= arenas


def test_threads_can_share_a_model(model):
    pieces = [X[start : start + 1 + start // 8 % 2] for start in range(32)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.predict_proba, pieces))
    for piece, found in zip(pieces, together, strict=True):
        np.testing.assert_array_equal(found, model.predict_proba(piece))


def test_a_kept_session_gives_what_a_new_one_would(model, monkeypatch):
    made, make = [], remembered.Session
    monkeypatch.setattr(remembered, "Session", lambda *a, **k: made.append(1) or make(*a, **k))
    labels = np.arange(40) % 3
    for number, row in enumerate(X[:4]):
        model.vector[:] *= 1.5
        data = row[None], labels[number : number + 1]
        assert model.evaluate(data)["loss"] == model.on(model.backend).evaluate(data)["loss"]
    assert len(made) == (1 + 4 if model.backend.host_arrays else 0)  # only the CPU keeps them


def test_a_model_with_a_kept_session_goes_without_the_collector():
    model = minnet.build(minnet.feedforward(4), (X, X[:, 0]), backend="numpy")
    for row in X[:3]:
        model.predict(row)
    alive = weakref.ref(model._last_run._idle["run"].session)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_every_allocation_of_a_repeated_prediction_can_fail(model):
    with fail("allocation") as counted:
        expected = model.predict_proba(X[:1])
    model.predict_proba(X[:1])
    with fail("allocation", at=counted.count), pytest.raises(minnet.OutOfMemoryError):
        model.predict_proba(X[:1])
    np.testing.assert_array_equal(model.predict_proba(X[:1]), expected)

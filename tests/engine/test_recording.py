"""Keeping and recording calls changes the time and nothing else."""

import threading
import tracemalloc
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from oracle import assert_same_bits

import minnet
from minnet.backend import get_backend
from minnet.backend.cpu import NumpyBackend
from minnet.engine import Batch, Job, recording, runner
from minnet.engine.binding import Binder
from minnet.engine.runner import Runner
from minnet.engine.threads import Team
from minnet.layers import BatchNorm, Conv2d, Dense, Dropout, MaxPool, ReLU, Tanh

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (10, 13, 11, 3), np.uint8), np.arange(10) % 3
NET = minnet.Sequential(
    Conv2d(8), BatchNorm(), ReLU(), Conv2d(16), MaxPool(), Dropout(0.3), Dense(9), Tanh(), Dense()
)


def train(net=NET, data=IMAGES, **options):
    options = {"epochs": 3, "batch_size": 4, "chunk_size": 2, "backend": "numpy"} | options
    return minnet.train(net, data, optimizer="adam", **options)


@pytest.mark.parametrize(
    "room", [150_000, recording.MOST_ROOM], ids=["room for some", "room for all"]
)
def test_replayed_steps_give_the_same_weights(monkeypatch, room):
    """With dropout and Adam, which differ at each step, and a short last batch."""
    monkeypatch.setattr(recording, "MOST_ROOM", 0)
    plain = train().model.state_dict()
    monkeypatch.setattr(recording, "MOST_ROOM", room)
    assert_same_bits(train().model.state_dict(), plain)


def test_a_kernel_is_not_called_once_it_is_recorded(monkeypatch):
    from minnet.tuned.cpu import dense

    calls, own = [], dense._own
    monkeypatch.setattr(dense, "_own", lambda *given: calls.append(1) or own(*given))
    counts = []
    train(epochs=4, callbacks=[lambda _: counts.append(len(calls))])
    assert 0 < counts[1] == counts[3]


def test_a_layer_of_the_users_is_called_every_time():
    class Counted(minnet.Layer):
        calls = 0

        def forward(self, xp, x, y):
            Counted.calls += 1
            xp.copyto(y, x)

        def backward(self, xp, dy, dx):
            xp.copyto(dx, dy)

    counts = []
    net = minnet.Sequential(Dense(4), Counted(), Dense())
    train(net, epochs=4, callbacks=[lambda _: counts.append(Counted.calls)])
    assert counts[3] - counts[2] == 5


UNRECORDABLE = {
    "an element": lambda xp, job, x, y: xp.multiply(x, x[0, 0], out=y),
    "a value on the host": lambda xp, job, x, y: y.fill(xp.to_host(x).max()),
    "a copy": lambda xp, job, x, y: xp.copyto(y.reshape(-1), x.T.reshape(-1)),
    "a new array": lambda xp, job, x, y: xp.copyto(y, np.exp(x)),
    "a conversion": lambda xp, job, x, y: xp.copyto(y, np.array(x)),
    "an operator": lambda xp, job, x, y: xp.copyto(y, x + 1),
    "the step's number": lambda xp, job, x, y: y.fill(job.batch.number),
    "the chunk's place": lambda xp, job, x, y: y.fill(job.position),
}


@pytest.mark.parametrize("kernel", UNRECORDABLE.values(), ids=UNRECORDABLE)
def test_a_kernel_that_needs_more_than_shapes_is_left_whole(kernel):
    def is_recorded(kernel):
        xp, arrays = get_backend("numpy"), {"x": np.ones((2, 3)), "y": np.zeros((2, 3))}
        call = partial(kernel, xp, Job(Batch(2, 2), 0), **arrays)
        return recording.Recorder(xp, room=10_000).record(call, allowed=True) != [call]

    assert is_recorded(lambda xp, job, x, y: xp.exp(x[1:].T, out=y[1:].T))
    assert not is_recorded(kernel)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_kept_calls_stay_within_what_the_plan_allows_for_them(monkeypatch, threads):
    monkeypatch.setattr(recording, "MOST_ROOM", 200_000)  # less than this net would record
    made, make, held = [], Runner.__init__, []
    monkeypatch.setattr(Runner, "__init__", lambda *a, **k: made.append(a[0]) or make(*a, **k))

    def measure(_):
        before = tracemalloc.get_traced_memory()[0]
        made[0]._kept.clear()
        held.append(before - tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        run = train(epochs=1, batch_size=10, callbacks=[measure], threads=threads)
    finally:
        tracemalloc.stop()
    assert 50_000 < held[0] <= 200_000 <= run.plan.outside["recorded calls"]


def test_a_long_loop_reuses_the_calls_of_one_chunk(monkeypatch):
    model, x = train(epochs=1).model, np.tile(IMAGES[0], (4, 1, 1, 1))[:37]
    bound, bind = [], Binder.bind
    monkeypatch.setattr(Binder, "bind", lambda *given: bound.append(1) or bind(*given))
    reused, fewer = model.forward(x, chunk_size=2), len(bound)
    monkeypatch.setattr(runner, "REPAYS_RECORDING", 100)
    assert (model.forward(x[:-2], chunk_size=2)[:34] == reused[:34]).all()
    assert fewer < (len(bound) - fewer) / 2


def test_a_step_is_handed_to_the_backend_whole_and_once():
    class Capturing(NumpyBackend):
        def capture(self, calls):
            captured.append(len(calls))
            return super().capture(calls)

    captured, counts = [], []
    net = minnet.Sequential(*[Dense(4), BatchNorm(), ReLU()] * 3, Dense())
    options = {"batch_size": 10, "chunk_size": None, "backend": Capturing()}
    run = train(net, callbacks=[lambda _: counts.append(len(captured))], **options)
    computed = [s for s in run.plan.steps if s.phase == "training" and s.role == "compute"]
    assert max(captured) == len(computed)
    assert counts[0] == counts[-1]


def test_the_allowance_for_recordings_is_small_beside_a_large_run():
    data = minnet.synthetic(64, (256, 256, 3), 11, masks=True)
    plan = minnet.plan(minnet.unet(), data, batch_size=4, validation=0.25, backend="numpy")
    assert plan.outside["recorded calls"] < 9 * 2**20


def test_a_free_thread_takes_over_the_jobs_of_a_busy_one():
    last_done, ran = threading.Event(), {}

    def work(thread, job):
        ran[job] = thread
        if job == 0:
            assert last_done.wait(10)
        elif job == 4:
            last_done.set()

    with closing(Team(get_backend("numpy"), 2)) as team:
        team.run(work, jobs=5, threads=2)
    assert sorted(ran) == [0, 1, 2, 3, 4]
    assert ran[2] == ran[4] != ran[0]

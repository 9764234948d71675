"""A run in a process that forks, is short of addresses, or has a BLAS that is hard to hold."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import minnet
from minnet.advice import advice_in
from minnet.backend import blas, get_backend, names, system
from minnet.backend.cuda import backend as cuda
from minnet.engine import planner, recording
from minnet.memory import faults
from minnet.planning.request import Inference
from minnet.runtime import progress
from minnet.testing import CheckFailed, self_test

MIB = 2**20
X = np.random.default_rng(0).normal(size=(40, 4))
DATA = X, np.arange(40) % 2
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_child(check):
    """Whether `check` is true in a forked child. One that hangs is ended, and fails."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@forks
@pytest.mark.parametrize(("owner", "name"), [(Inference, "make_layouts"), (planner, "schedule")])
def test_a_child_forked_while_a_thread_plans_can_predict(monkeypatch, owner, name):
    model, inside, forked = minnet.build(minnet.feedforward(3), DATA), *events(2)
    usual = getattr(owner, name)

    def stalling(*arguments):
        if threading.current_thread() is thread:
            inside.set()
            forked.wait()
        return usual(*arguments)

    monkeypatch.setattr(owner, name, stalling)
    thread = threading.Thread(target=model.predict, args=(X,))
    thread.start()
    inside.wait()
    try:
        assert in_child(lambda: len(model.predict(X)) == len(X))
    finally:
        forked.set()
        thread.join()


def events(count):
    return [threading.Event() for _ in range(count)]


@forks
@pytest.mark.parametrize(
    "lock",
    [
        blas._lock,
        names._lock,
        system.retired_lock,
        cuda._accelerators,
        faults._lock,
        progress._drawing,
    ],
    ids=["blas", "names", "slabs", "cub", "faults", "bar"],
)
def test_a_child_never_finds_a_lock_held(lock):
    taken, forked = events(2)

    def hold():
        with lock:
            taken.set()
            forked.wait(0.05)

    thread = threading.Thread(target=hold)
    thread.start()
    taken.wait()
    assert in_child(lambda: lock.acquire(blocking=False))
    forked.set()
    thread.join()


@forks
def test_a_child_gets_back_the_blas_threads_that_another_threads_run_held():
    libraries, xp, (inside, forked) = ThreadpoolController(), get_backend("numpy"), events(2)

    def run():
        with xp.running():
            inside.set()
            forked.wait()

    def restored():
        with xp.running():
            pass
        return {library.get_num_threads() for library in blas._libraries()} == {2}

    with libraries.limit(limits=2, user_api="blas"):
        thread = threading.Thread(target=run)
        thread.start()
        inside.wait()
        try:
            assert in_child(restored) or not blas._libraries()
        finally:
            forked.set()
            thread.join()


def blas_threads():
    """Asked of threadpoolctl afresh, for the libraries that minnet knows of."""
    known = {library.filepath for library in blas._libraries()}
    return {found["num_threads"] for found in threadpool_info() if found["filepath"] in known}


@pytest.fixture
def two_blas_threads():
    if not blas._libraries():
        pytest.skip("threadpoolctl cannot see this BLAS")
    with threadpool_limits(2, "blas"):  # which gives the setting to the main thread
        yield


def test_any_thread_trains_to_the_same_bits(two_blas_threads):
    data, seen = (np.random.default_rng(0).normal(size=(1001, 700)), np.arange(1001) % 3), set()

    def weights():
        watch = [lambda epoch: seen.update(blas_threads())]
        run = minnet.train(minnet.feedforward(90), data, epochs=2, callbacks=watch, backend="numpy")
        return [values.tobytes() for values in run.model.state_dict().values()]

    with ThreadPoolExecutor(1) as pool:
        assert weights() == pool.submit(weights).result()
    assert seen == {1}


def test_the_last_of_two_overlapping_runs_gives_the_blas_threads_back(two_blas_threads):
    runs = [get_backend("numpy").running() for _ in range(2)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(runs[0].__enter__).result()
        second.submit(runs[1].__enter__).result()
        first.submit(runs[0].__exit__, None, None, None).result()
        assert blas_threads() == {1}
        second.submit(runs[1].__exit__, None, None, None).result()
        assert blas_threads() == {2}
        with threadpool_limits(1, "blas"):  # no living thread has kept the setting for itself
            assert blas_threads() == {1}


class PerThreadBlas(threading.local):
    internal_api, threads = "mkl", 4

    def get_num_threads(self):
        return self.threads

    def set_num_threads(self, threads):
        self.threads = threads


def test_a_blas_with_a_setting_for_each_thread_is_held_in_each(monkeypatch):
    library, xp = PerThreadBlas(), get_backend("numpy")
    monkeypatch.setattr(blas, "_libraries", lambda: [library])

    def inside_and_after():
        with xp.in_thread():
            inside = library.threads
        return inside, library.threads

    with blas.one_thread_in_process(), ThreadPoolExecutor(1) as pool:
        assert inside_and_after() == pool.submit(inside_and_after).result() == (1, 4)


def test_a_blas_that_ignores_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(PerThreadBlas, "set_num_threads", lambda self, threads: None)
    monkeypatch.setattr(blas, "_libraries", lambda: [PerThreadBlas()])
    with (
        pytest.warns(minnet.MinnetWarning, match="mkl keeps 4 threads"),
        blas.one_thread_in_this_thread(),
    ):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce ulimit -v")
def test_more_threads_than_ulimit_has_room_for_are_lowered():
    code = """if True:
        import resource, numpy as np, psutil, minnet
        room = psutil.Process().memory_info().vms + 900 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        data = np.eye(8), np.arange(8) % 2
        print(minnet.train(minnet.feedforward(3), data, threads=32, epochs=2).stop_reason)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.startswith("finished"), done.stderr
    assert "ulimit -v leaves too little for threads=32. The plan is for 2" in done.stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_many_cores_under_an_address_limit_are_lowered_quietly(monkeypatch, recwarn, workers):
    monkeypatch.setattr(system, "usable_cores", lambda: 64)
    monkeypatch.setattr(system, "address_space", lambda: 2000 * MIB)
    plan = minnet.plan(minnet.feedforward(3), DATA, backend="numpy", workers=workers)
    assert plan.request.resources.threads == 8
    assert not recwarn


def test_a_refusal_under_an_address_limit_counts_what_one_thread_leaves(monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 64)
    monkeypatch.setattr(system, "address_space", lambda: 600 * MIB)
    net, data = minnet.feedforward(500), (np.zeros((8, 10_000)), np.arange(8) % 2)
    with pytest.raises(minnet.OutOfMemoryError, match=r"the budget is 1\.00 MiB") as refusal:
        minnet.plan(net, data, backend="numpy", budget="1MiB")
    first = advice_in(refusal.value)[0]
    assert first.option == "budget"
    assert minnet.plan(net, data, backend="numpy", budget=first.value).peak > 50 * MIB


def test_accelerate_is_held_in_each_thread_and_then_set_back(monkeypatch):
    class Setting(threading.local):
        mode = 0

    setting, seen = Setting(), set()
    accelerate = SimpleNamespace(
        BLASGetThreading=lambda: setting.mode,
        BLASSetThreading=lambda mode: setattr(setting, "mode", mode),
    )
    monkeypatch.setattr(blas, "_accelerate", lambda: accelerate)
    xp = get_backend("numpy")

    def matmul(a, b, out):
        seen.add((threading.get_ident(), setting.mode))
        np.matmul(a, b, out=out)

    monkeypatch.setitem(vars(xp), "matmul", matmul)
    monkeypatch.setattr(recording, "MOST_ROOM", 0)  # or only the NumPy calls inside it would run
    data = minnet.synthetic(16, (48, 48, 3), 2)
    minnet.train(minnet.cnn((32, 32)), data, epochs=1, threads=2, backend=xp)
    assert [mode for _, mode in seen] == [blas.SINGLE_THREADED] * 2
    assert setting.mode == 0


def test_the_selftest_says_when_blas_cannot_be_held_and_checks_the_bits(monkeypatch):
    xp = get_backend("numpy")
    monkeypatch.setattr(blas, "is_held", lambda: False)
    assert "cannot be held" in self_test._same_on_threads(xp)

    def matmul(a, b, out):
        np.matmul(a, b, out=out)
        if threading.current_thread() is not threading.main_thread():
            np.multiply(out, 1.001, out=out)

    monkeypatch.setitem(vars(xp), "matmul", matmul)
    monkeypatch.setattr(recording, "MOST_ROOM", 0)  # or only the NumPy calls inside it would run
    with pytest.raises(CheckFailed, match="differs between 1 and 2 threads"):
        self_test._same_on_threads(xp)


def test_a_blas_that_threadpoolctl_cannot_see_is_not_called_held(monkeypatch):
    monkeypatch.setattr(blas, "_libraries", list)
    monkeypatch.setattr(blas, "_accelerate", lambda: None)
    assert not blas.is_held()

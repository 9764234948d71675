"""`workers=2` from this process, with real workers."""

import gc
import os
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import psutil
import pytest

import minnet
from minnet.data.tables import store
from minnet.errors import WorkerError
from minnet.layers import BatchNorm, Dense, Dropout, ReLU

pytestmark = pytest.mark.usefixtures("nothing_left")

NET = minnet.Sequential(Dense(8), BatchNorm(), ReLU(), Dropout(0.2), Dense())
RANDOM = np.random.default_rng(1)
X, Y = RANDOM.normal(size=(40, 5)), RANDOM.integers(0, 3, 40)


class Data:
    """Calls `act` at a worker's read number `when`. The caller's own reads do not count."""

    classes = 3

    def __init__(self, act=None, when=0):
        self.act, self.when, self.reads, self.caller = act, when, 0, os.getpid()

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if os.getpid() != self.caller:
            self.reads += 1
            if self.act and self.reads == self.when:
                self.act(sys.modules["mpi4py.MPI"].COMM_WORLD.rank)
        return X[index], Y[index]


class Unlucky(Exception):
    def __init__(self, why, number):
        super().__init__(f"{why} {number}")
        self.number = number


def workers():
    return [p for p in psutil.Process().children(recursive=True) if p.ppid() != os.getpid()]


def test_the_caller_sees_callbacks_bar_warnings_and_prints(capsys):
    def speak(rank):
        print(f"hello from {rank}")
        warnings.warn("both say this", FutureWarning, stacklevel=1)

    seen, ports = [], []

    def watch(epoch):
        seen.append((os.getpid(), epoch.model.predict_proba(X)))
        family = psutil.Process().children(recursive=True)
        ports.append([len(family), [c for p in family for c in p.net_connections("inet")]])
        epoch.model.vector[:8] = 0.5
        return epoch.number == 2

    model = minnet.build(NET, Data(), seed=5, dtype="float64")
    options = {"batch_size": 7, "optimizer": minnet.SGD(lr=lambda epoch: 0.1 / (1 + epoch))}
    with pytest.warns(FutureWarning, match="both say this") as caught:
        run = minnet.train(
            model, Data(speak, 1), workers=2, callbacks=watch, progress=True, **options
        )
    output = capsys.readouterr()
    assert len(caught) == 1
    assert sorted(output.out.splitlines()) == ["hello from 0", "hello from 1"]
    assert "12/60" in output.err
    assert ports == [[3, []]] * 2
    assert [process for process, _ in seen] == [os.getpid()] * 2
    assert (run.rank, run.epochs, run.plan.workers) == (0, 2, 2)
    assert run.memory.peak == run.plan.peak

    alone = minnet.train(model, Data(), callbacks=watch, **options)
    np.testing.assert_allclose(run.model.vector, alone.model.vector, rtol=0, atol=1e-9)
    np.testing.assert_allclose(seen[0][1], seen[2][1], rtol=0, atol=1e-9)


def test_runs_with_and_without_validation_share_the_data_and_leave_no_memory():
    x = np.random.default_rng(2).random((2000, 4096), np.float32)  # 31 MiB
    data, net = (x, np.arange(2000) % 2), minnet.feedforward(4)
    options = {"workers": 2, "epochs": 1, "batch_size": 200}
    private = []

    def measure(epoch):
        memory = [worker.memory_info() for worker in workers()]
        private.append(max(one.rss - one.shared for one in memory))

    first = minnet.train(net, (x[:400], data[1][:400]), callbacks=measure, **options).model.vector
    gc.collect()
    before = psutil.Process().memory_info().rss
    minnet.train(net, data, validation=0.2, callbacks=measure, **options)
    least = minnet.plan(net, (x[:400], data[1][:400]), **options).minimum
    again = minnet.train(net, (x[:400], data[1][:400]), budget=least, **options)
    assert psutil.Process().memory_info().rss - before < x.nbytes / 8
    assert private[1] - private[0] < x.nbytes / 3
    assert again.memory.peak == least
    assert again.model.vector.tobytes() == first.tobytes()


def test_bayes_sums_its_hessian_across_workers_and_the_scores_come_back():
    data, net = (X[:, 1:], np.sin(X[:, :2])), minnet.feedforward(3)
    options = {"optimizer": "bayes", "epochs": 4, "test": 0.2, "dtype": "float64"}
    shared, alone = (minnet.train(net, data, workers=count, **options) for count in (2, 1))
    assert shared.memory.peak == shared.plan.peak
    np.testing.assert_allclose(shared.model.vector, alone.model.vector, rtol=0, atol=1e-8)
    assert shared.scores["test"]["rmse"] == pytest.approx(alone.scores["test"]["rmse"])


def test_an_error_arrives_as_itself_with_the_workers_number():
    def fail(rank):
        if rank == 1:
            raise Unlucky("unlucky", 13)

    with pytest.raises(Unlucky) as caught:
        minnet.train(NET, Data(fail, 30), workers=3)
    assert str(caught.value) == "worker 1: unlucky 13"
    assert (caught.value.worker, caught.value.number) == (1, 13)
    assert "in fail" in caught.value.__notes__[-1]


def test_a_worker_killed_mid_epoch_resumes_to_the_same_bits(tmp_path, nothing_left, capsys):
    def die(rank):
        if rank == 1:
            (tmp_path / "died").write_text(repr(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"workers": 2, "epochs": 3, "batch_size": 8, "prefetch": False}
    when = 16 + 20 + 10  # the checkpoint's fingerprint, an epoch's share, and half of the next
    with pytest.raises(WorkerError, match="worker 1 died") as caught:
        minnet.train(NET, Data(die, when), checkpoint=tmp_path / "run", **options)
    assert time.time() - float((tmp_path / "died").read_text()) < 10
    assert caught.value.worker == 1
    nothing_left()
    resumed = minnet.train(NET, Data(), checkpoint=tmp_path / "run", **options)
    assert "Resuming" in capsys.readouterr().err
    unbroken = minnet.train(NET, Data(), **options)
    assert len(resumed.usage) == 2
    assert resumed.history == unbroken.history
    assert resumed.model.vector.tobytes() == unbroken.model.vector.tobytes()


def test_a_worker_that_cannot_start_is_reported_with_its_output(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('this numpy is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerError, match=r"(?s)died as it started.*this numpy is broken"):
        minnet.train(NET, (X, Y), workers=2)


SCRIPT = """
import sys
import numpy as np
import minnet

class Double(minnet.Layer):
    def output_shape(self, shape):
        return shape

    def forward(self, xp, x, y):
        xp.multiply(x, 2, out=y)

    def backward(self, xp, dy, dx):
        xp.multiply(dy, 2, out=dx)

x = np.random.default_rng(0).normal(size=(64, 3))
net = minnet.Sequential(minnet.layers.Dense(4), Double(), minnet.layers.Dense())
say = lambda epoch: print(epoch.number, flush=True) if epoch.number == 1 else None
minnet.train(net, (x, x), workers=2, epochs=10**6, batch_size=8, callbacks=say,
             checkpoint=sys.argv[1] or None)
"""


@pytest.mark.parametrize(
    ("number", "saving"),
    [
        (signal.SIGINT, False),
        (signal.SIGINT, True),
        (signal.SIGTERM, True),
        (signal.SIGKILL, False),
    ],
)
def test_workers_end_with_an_unguarded_script(number, saving, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "run" if saving else ""]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as script:
        try:
            assert script.stdout.readline() == "1\n", script.stderr.read()
            family = psutil.Process(script.pid).children(recursive=True)
            script.send_signal(number)
            _, errors = script.communicate(timeout=10)
        finally:
            script.kill()  # or a failure would wait for all its epochs
    assert script.returncode == -number
    assert ("Saved in" in errors) == saving
    assert "WorkerError" not in errors
    deadline = time.monotonic() + 10 * (number == signal.SIGKILL)
    while any(map(running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_model_that_a_callback_kept_outlives_ctrl_c():
    kept = []

    def keep_and_interrupt(epoch):
        kept.append((epoch.model, epoch.model.predict_proba(X)))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        minnet.train(NET, (X, Y), workers=2, callbacks=keep_and_interrupt)
    [(model, before)] = kept
    assert (model.predict_proba(X) == before).all()


def test_workers_share_a_large_tables_file(tmp_path, monkeypatch):
    path = tmp_path / "t.csv"
    np.savetxt(path, np.column_stack([X, Y]), delimiter=",")
    options = {"epochs": 2, "batch_size": 8, "validation": 0.2, "dtype": "float64"}
    alone = minnet.train(NET, minnet.read_table(path), **options).model.state_dict()
    monkeypatch.setattr(store, "MEMORY_LIMIT", 100)
    table = minnet.read_table(path)
    path.unlink()
    shared = minnet.train(NET, table, workers=2, **options).model.state_dict()
    assert isinstance(table.x, store.FileRows)
    for key in ("0.weight", "1.running_var", "4.weight"):
        np.testing.assert_allclose(shared[key], alone[key], rtol=1e-7)


def test_workers_train_a_net_that_branches_from_a_model_with_its_encoder_frozen():
    data = minnet.synthetic(6, (7, 9, 3), 3, masks=True)
    start = minnet.build(minnet.unet((4, 4)), data, dtype="float64")
    options = {"epochs": 2, "batch_size": 3, "freeze": "encoder", "optimizer": "sgd"}
    alone, shared = (minnet.train(start, data, workers=n, **options).model for n in (1, 2))
    for key, array in alone.state_dict().items():
        np.testing.assert_allclose(shared.state_dict()[key], array, atol=1e-12)
    np.testing.assert_array_equal(shared.state_dict()["3.weight"], start.state_dict()["3.weight"])


SHARED = {"optimizer": "adam", "clip": 0.5, "batch_size": 8, "dtype": "float64"}


def test_each_worker_keeps_its_slice_of_the_state_and_any_number_resumes(tmp_path):
    alone = minnet.train(NET, (X, Y), epochs=3, **SHARED)
    first = minnet.train(NET, (X, Y), epochs=1, workers=3, checkpoint=tmp_path, **SHARED)
    assert first.plan.buffer("mean").shape == (-(-alone.model.network.trained // 3),)
    assert "Each keeps its slice of the optimizer's state" in str(first.plan)
    spilled = {"workers": 2, "force": {"optimizer": "spill"}}
    for epochs, options in ((2, spilled), (3, {})):
        with pytest.warns(minnet.MinnetWarning, match="workers was"):
            run = minnet.train(NET, (X, Y), epochs=epochs, checkpoint=tmp_path, **SHARED, **options)
        assert len(run.usage) == 1
    np.testing.assert_allclose(run.model.vector, alone.model.vector, rtol=0, atol=1e-8)


def test_slices_move_to_the_same_bits_as_one_update_of_the_whole():
    start, adam = minnet.build(NET, (X, Y)), minnet.Adam(0.01)
    weights = {key: start.state_dict()[key] for key in minnet.gradients(start, (X, Y))[1]}
    state = {key: {name: np.zeros_like(w) for name in adam.state} for key, w in weights.items()}
    for step in minnet.steps(start, (X, Y), workers=3, optimizer=adam, batch_size=8, epochs=1):
        for key, gradient in step.gradients().items():
            adam.update(np, adam.lr, step.number, weights[key], gradient, **state[key])
            assert step.model.state_dict()[key].tobytes() == weights[key].tobytes(), key
    assert step.number == 5


def test_steps_come_from_workers_and_leaving_the_loop_saves(tmp_path):
    seen = {1: [], 2: []}
    for count, found in seen.items():
        folder = tmp_path / str(count)
        for step in minnet.steps(NET, (X, Y), workers=count, checkpoint=folder, **SHARED):
            step.model.vector[:4] = 0.5
            found.append([step.loss, *step.gradients()["0.weight"].flat, *step.model.vector])
            if step.number == 3:
                break
        assert minnet.load(folder).vector.tobytes() == step.model.vector.tobytes()
    np.testing.assert_allclose(seen[2], seen[1], rtol=0, atol=1e-8)


def test_workers_on_cards_train_as_those_on_the_cpu_do(tmp_path):
    """With starting weights, a callback and a checkpoint, each of which passes through the host."""
    start = minnet.build(NET, (X, Y), dtype="float64")
    recipe = {"epochs": 2, "batch_size": 16, "optimizer": "adam", "callbacks": lambda epoch: None}
    run = minnet.train(start, (X, Y), workers=2, backend="sim", checkpoint=tmp_path, **recipe)
    wanted = minnet.train(start, (X, Y), backend="numpy", **recipe).model.state_dict()
    for name, weights in run.model.state_dict().items():
        np.testing.assert_allclose(weights, wanted[name], atol=1e-7)
    assert [card["memory"] >= run.plan.peak for card in run.usage[-1].cards] == [True, True]

"""What only CuPy's own code can show."""

import os
import subprocess
import sys
import textwrap
from functools import partial

import mockgpu
import numpy as np
import pytest
from nets_under_test import resized

import minnet
from minnet.backend import Backend, get_backend
from minnet.backend.sim.card import Counts
from minnet.layers import Dense, Layer
from minnet.testing import selftest

TABLE = np.random.default_rng(0).normal(size=(12, 5)), np.arange(12) % 2


def launches():
    return sum(mockgpu.stats[:4])  # kernels, products, copies and fills


def in_new_process(code):
    code = "import mockgpu, numpy as np, minnet, minnet.backend" + textwrap.dedent(code)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_selftest_passes():
    report = selftest("cupy")
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert report["device"] == "mock H100"


def train_with_debug(forward):
    own = type("Own", (Layer,), {"forward": forward, "backward": backward})
    net = minnet.Sequential(Dense(4), own(), Dense())
    return minnet.train(net, TABLE, optimizer="sgd", epochs=1, debug=True, backend="cupy")


def backward(self, xp, dy, dx):
    xp.copyto(dx, dy)


def test_debug_does_not_blame_a_layer_for_compiling_its_kernel():
    get_backend("cupy")
    modules = mockgpu.stats[7]

    def forward(self, xp, x, y):
        xp.expm1(x, out=y)

    run = train_with_debug(forward)
    assert run.stop_reason.startswith("finished")
    assert mockgpu.stats[7] > modules


def test_debug_names_a_layer_that_allocates_on_the_device():
    with pytest.raises(minnet.UsageError, match=r"1\.own allocated .* outside the arena"):
        train_with_debug(lambda self, xp, x, y: xp.copyto(y, x + x))


def test_a_second_card_is_used_without_touching_the_first():
    """In a new process, since the first card may not have been selected even once."""
    printed = in_new_process("""
        mockgpu.setting("ndev", 2)
        mockgpu.setting("busy0", 1)
        data = np.eye(6), np.arange(6) % 2
        run = minnet.train(minnet.feedforward(3), data, epochs=20, backend="cupy:1")
        print(run.model.predict(data[0]).tolist(), mockgpu.touched[0])
        from minnet.backend.devices import list_devices
        print([device.free > 0 for device in list_devices()[1:]])
    """)
    assert printed == "[0, 1, 0, 1, 0, 1] 0\n[False, True]\n"


def test_a_worker_takes_the_card_at_its_rank_on_the_machine():
    printed = in_new_process("""
        import os
        mockgpu.setting("ndev", 4)
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "6"
        own, named = (minnet.backend.get_backend(name) for name in ("cupy", "cupy:1"))
        print(own.name, own.sharing(8), named.name, named.sharing(8), mockgpu.touched[0])
    """)
    assert printed.split() == ["cupy:2", "2", "cupy:1", "8", "0"]


def test_a_card_that_the_thread_was_using_is_selected_again():
    printed = in_new_process("""
        mockgpu.setting("ndev", 3)
        import cupy
        cupy.cuda.driver.ctxGetCurrent = lambda: 1  # the mock has no contexts
        data = np.eye(6), np.arange(6) % 2
        for own in (0, 2):
            cupy.cuda.runtime.setDevice(own)
            model = minnet.train(minnet.feedforward(3), data, epochs=1, backend="cupy:1").model
            model.on("numpy").on("cupy:1").evaluate(data)
            print(cupy.cuda.runtime.getDevice())
    """)
    assert printed.split() == ["0", "2"]


def test_the_simulator_counts_as_many_launches_as_cupy_makes():
    net, data = minnet.segnet((9, 15)), minnet.synthetic(8, (21, 23, 3), 3, masks=True)
    sim = get_backend("sim")

    def second_step(backend, count):
        seen = []
        options = {"batch_size": 8, "chunk_size": 2, "callbacks": lambda _: seen.append(count())}
        minnet.train(net, data, epochs=2, backend=backend, **options)
        return seen[1] - seen[0]

    gpu, graphs = get_backend("cupy"), mockgpu.stats[8]
    call_by_call = resized(gpu, capture=partial(Backend.capture, gpu))
    assert second_step(call_by_call, launches) == second_step(sim, lambda: sim.card.counts.launches)
    assert second_step(gpu, launches) == 0  # they are all in the step's two graphs
    assert mockgpu.stats[8] == graphs + 2


def test_a_step_of_vgg16_segnet_takes_under_1500_kernels_and_moves_under_80_gib(monkeypatch):
    sim, data = get_backend("sim"), minnet.synthetic(16, (256, 256, 3), 11, masks=True)
    monkeypatch.setattr(sim.card, "dry", True)
    monkeypatch.setattr(sim.card, "counts", Counts())
    monkeypatch.setattr("minnet.nets.Network.initialise", lambda *arguments: None)
    minnet.train(minnet.segnet("vgg16"), data, batch_size=16, epochs=1, backend=sim)
    assert 500 < sim.card.counts.launches <= 1500
    assert sim.card.counts.kernel_bytes <= 80 * 2**30

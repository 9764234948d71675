"""The CuPy backend's own code, on the stand-in."""

import ctypes
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import extra

import minnet
from minnet import Arena, BackendError, OutOfMemoryError, UsageError
from minnet.backend import Profile, devices, get_backend, names, simulate, system
from minnet.backend.cuda import hardware, products
from minnet.backend.sim import Card, Cublas, stand_in
from minnet.testing.operations import check_operations

MIB, GIB = 2**20, 2**30


@pytest.fixture(autouse=True)
def fake_cublas(monkeypatch):
    """`open_gpu` then finds the cuBLAS of the latest fake CuPy."""
    monkeypatch.setattr(products, "load_cublas", lambda: fake_cupy.cublas)


def fake_cupy(**runtime):
    card = Card(Profile("fake", GIB))
    cupy, fake_cupy.cublas = stand_in(card), Cublas(card)
    vars(cupy.cuda.runtime).update(runtime)
    return cupy


def failing(cupy, status):
    def call(*arguments):
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    return call


def test_products_are_right_on_a_real_column_major_blas():
    """The stand-in for cuBLAS could share a misreading with the backend. Fortran's BLAS cannot."""
    capsule = extra("scipy.linalg.cython_blas").__pyx_capi__["dgemm"]
    api = ctypes.PYFUNCTYPE
    name = api(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = api(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    fortran = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(pointer(capsule, name(capsule)))

    def dgemm(handle, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        m, n, k, lda, ldb, ldc = (ctypes.byref(ctypes.c_int(v)) for v in (m, n, k, lda, ldb, ldc))
        ta, tb = ((b"N", b"T")[turn] for turn in (ta, tb))
        fortran(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)

    def stacked(handle, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, count):
        for at in range(0, 8 * count, 8):
            inputs = a + at * sa, lda, b + at * sb, ldb
            dgemm(handle, ta, tb, m, n, k, alpha, *inputs, beta, c + at * sc, ldc)
        return 0

    cupy = fake_cupy()
    fake_cupy.cublas.cublasDgemmStridedBatched = stacked
    assert "agree" in check_operations(hardware.GpuBackend("cupy", cupy, fake_cupy.cublas))


def test_a_stack_longer_than_one_launch(sim, device):
    values = np.arange(70_000).reshape(-1, 1, 1)
    out = device(np.zeros_like(values))
    sim.matmul(device(values), device([[2]]), out=out)
    assert np.array_equal(sim.to_host(out), 2 * values)


def test_a_bad_product_never_reaches_cublas(sim, device):
    a, b, out = (device(np.ones((4, 4))) for _ in range(3))
    launches = sim.card.counts.launches
    for operands, message in [
        ((a, b[:3], out), "that fit"),
        ((a, b, out[:3]), "that fit"),
        ((a[None], b, out), "that fit"),
        ((a[0], b, out[0]), "that fit"),
        ((a, b, out.view("int32")), "all float32"),
        ((a, b, a), "among the bytes"),
        ((a[:, ::2], b[:2], out), "would copy"),
        ((a, np.ones((4, 4), "float32"), out), "host array"),
    ]:
        with pytest.raises(BackendError, match=message):
            sim.matmul(*operands)
    assert sim.card.counts.launches == launches


def test_in_place_through_an_equal_view_needs_no_copy(sim, device):
    a = device([[1, 2], [3, 4]])
    sim.add(a[0], a[1], out=a[0])
    sim.copyto(a[1], a[1])
    assert sim.to_host(a).tolist() == [[4, 6], [3, 4]]


def test_cub_is_left_as_it_was_found(sim, device):
    a, out = device(np.ones((2, 3))), device([0, 0])
    sim.sum(a, axis=1, out=out)
    with pytest.raises(ValueError):
        sim.sum(a, axis=0, out=out)
    assert sim.card.accelerators == {"routine": ["cub"], "reduction": ["cub"]}


def test_uploads_from_reused_memory_do_not_drain_the_device(sim):
    host = np.empty(MIB, "float32")
    with Arena(20 * host.nbytes, sim) as arena:
        rows, waits = arena.alloc((20, len(host))), sim.card.counts.waits
        for number, row in enumerate(rows):
            host.fill(number)
            sim.upload(host, row)
        assert sim.card.counts.waits == waits
        assert (sim.to_host(rows) == np.arange(20)[:, None]).all()


def test_memory_returns_on_release_or_after_the_last_view():
    xp = simulate(Profile("returns", 8 * MIB))
    slab = xp.allocate(MIB)
    view = slab.view(0, (4,), "uint8")
    slab.release()
    slab.release()
    assert xp.memory() == (8 * MIB, 8 * MIB)
    view = xp.allocate(MIB).view(0, (4,), "uint8")[1:]
    assert xp.memory()[0] == 7 * MIB
    del view
    assert xp.memory()[0] == 8 * MIB
    xp.allocate_host(100)
    assert not xp.card.pinned


@pytest.mark.parametrize(("offset", "length"), [(-4, 1), (2, 1), (0, 65), (256, 1)])
def test_a_view_stays_inside_its_slab(sim, offset, length):
    with pytest.raises(UsageError, match="holds no"):
        sim.allocate(256).view(offset, (length,), "float32")


def test_a_simulated_slab_is_committed_only_as_it_is_used(sim):
    before = system.resident_bytes()
    with Arena("512MiB", sim):
        assert system.resident_bytes() - before < 64 * MIB


def test_another_user_of_the_card_is_noticed():
    xp = simulate(Profile("shared", 32 * MIB))
    net, data = minnet.feedforward(300), minnet.synthetic(8, (32, 32, 1), 2)
    alone = minnet.plan(net, data, backend=xp)
    assert alone.budget < 32 * MIB
    with Arena(30 * MIB, xp):
        with pytest.raises(OutOfMemoryError, match="free memory of sim:shared"):
            minnet.train(net, data, backend=xp)
        with pytest.raises(OutOfMemoryError, match="device refused"):
            Arena(3 * MIB, xp)


def test_backends_are_made_once_and_pickle_to_themselves(monkeypatch):
    card = hardware.GpuBackend("cupy:1", fake_cupy(), fake_cupy.cublas)
    monkeypatch.setitem(names._opened, "cupy:1", card)
    mine = simulate(Profile("mine", GIB, free=MIB))
    assert get_backend("sim:mine") is mine
    assert get_backend("sim:1.5GiB").memory() == (1536 * MIB, 1536 * MIB)
    for xp in (mine, get_backend("sim"), get_backend("sim:1.5GiB"), get_backend("numpy")):
        assert pickle.loads(pickle.dumps(xp)) is get_backend(xp.name)
    assert pickle.loads(pickle.dumps(card)) is card


@pytest.mark.parametrize("name", ["gpu", "sim:", "sim:h100", "cupy:", "cupy:-1", "", None, 0])
def test_an_unknown_name_lists_the_known(name):
    with pytest.raises(UsageError, match="sim:gt650m"):
        get_backend(name)


@pytest.mark.parametrize(
    "fields", [("gt650m", MIB), ("a b", MIB), ("a", "1GiB"), ("a", -1), ("a", MIB, GIB)]
)
def test_a_bad_profile_is_refused(fields):
    with pytest.raises(UsageError):
        simulate(Profile(*fields))


@pytest.mark.parametrize(
    ("installed", "cure"),
    [
        ([], r'pip install ".\[cuda12\]" or ".\[cuda13\]"'),
        (["cupy-cuda12x"], r'run: pip install "cupy-cuda12x\[ctk\]"$'),
        (["cupy-cuda13x"], r'run: pip install "cupy-cuda13x\[ctk\]"$'),
        (["cupy"], "that this CuPy was built for"),
        (["cupy-cuda13x", "cupy-cuda12x"], "cupy-cuda12x and cupy-cuda13x conflict"),
    ],
)
def test_advice_on_a_missing_cupy_follows_what_is_installed(monkeypatch, installed, cure):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name in installed])
    with pytest.raises(minnet.MissingExtraError, match=cure):
        minnet.train(minnet.feedforward(), (np.eye(4), np.arange(4.0)), backend="cupy:99")
    assert [device.backend for device in devices.list_devices()] == ["numpy"]


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "no NVIDIA driver"),
        (35, 11_040, "CUDA 11.4, which is too old"),
        (100, 12_000, "finds no GPU"),
        (999, 12_000, "cannot start"),
    ],
)
def test_no_driver_and_no_device(status, driver, message):
    cupy = fake_cupy(driverGetVersion=lambda: driver)
    cupy.cuda.runtime.getDeviceCount = failing(cupy, status)
    with pytest.raises(BackendError, match=message):
        hardware.open_gpu(cupy, 0)


def test_opening_a_gpu_tries_it_first(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name == "cupy-cuda13x"])
    cupy = fake_cupy()
    assert hardware.open_gpu(cupy, 0).name == "cupy"
    with pytest.raises(BackendError, match="no GPU 1; this machine has cupy:0"):
        hardware.open_gpu(cupy, 1)
    fake_cupy.cublas.cublasSgemmStridedBatched = lambda *arguments: 0
    with pytest.raises(BackendError, match="product wrong"):
        hardware.open_gpu(cupy, 0)
    del fake_cupy.cublas
    with pytest.raises(BackendError, match=r"cupy-cuda13x\[ctk\]"):
        hardware.open_gpu(cupy, 0)


def test_nvml_readings_are_listed_and_recorded_each_epoch(monkeypatch):
    nvml, cupy = extra("pynvml"), fake_cupy()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(nvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(nvml, "nvmlDeviceGetHandleByPciBusId", lambda bus: bus)
    monkeypatch.setattr(nvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=40))
    monkeypatch.setattr(nvml, "nvmlDeviceGetPowerUsage", lambda _: 75_000)
    gpu = devices.list_devices()[1]
    assert (gpu.backend, gpu.total, gpu.utilisation, gpu.power) == ("cupy:0", GIB, 0.4, 75)

    def no_meter(card):
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(nvml, "nvmlDeviceGetPowerUsage", no_meter)
    data, xp = minnet.synthetic(8, (4, 4, 1), 2), hardware.open_gpu(cupy, 0)
    xp.tuning = "cpu"  # only SimBackend gives the CUDA kernels their values
    run = minnet.train(minnet.feedforward(2), data, optimizer="sgd", epochs=2, backend=xp)
    assert len(run.usage) == 2
    for usage in run.usage:
        assert usage.cards == (usage.device,)
        assert usage.device.pop("memory") > run.plan.peak
        assert usage.device == {"utilisation": 0.4}


def test_the_profiles_are_listed_on_request():
    listed = {device.backend: device for device in devices.list_devices(simulated=True)}
    assert 0 < listed["numpy"].free <= listed["numpy"].total
    for name, total, free in [("gt650m", 1, 1), ("8gb", 8, 6.8), ("rtx8000", 48, 43.1)]:
        card = listed[f"sim:{name}"]
        assert (card.total, card.free / GIB) == (total * GIB, pytest.approx(free, abs=0.05))
        assert card.limits["shared memory per block"] == 49_152

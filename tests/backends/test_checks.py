"""Each check in minnet.testing passes what is right and fails what is wrong."""

import json

import numpy as np
import pytest

import minnet
from minnet import layers
from minnet.backend import Profile
from minnet.backend.sim import SimBackend
from minnet.testing import (
    BackendsDiffer,
    CheckFailed,
    assert_peak_below,
    compare_backends,
    gradcheck,
    self_test,
    selftest,
)

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(12, 4)), RANDOM.normal(size=(12, 2))


class Scale(layers.Layer):
    """y = gain x, with each result multiplied by a factor that should be 1."""

    def __init__(self, y=1.0, dx=1.0, dgain=1.0, everywhere=True):
        self.y, self.dx, self.dgain, self.everywhere = y, dx, dgain, everywhere

    def parameters(self, shape):
        return {"gain": layers.Parameter(shape, mean=1.0)}

    def forward(self, xp, x, gain, y):
        xp.multiply(x, gain, out=y)
        self.spoil(xp, y, self.y)

    def backward(self, xp, x, gain, dy, dx, dgain):
        xp.multiply(x, dy, out=dx)
        xp.sum(dx, axis=0, out=dgain)
        xp.multiply(dy, gain, out=dx)
        self.spoil(xp, dx, self.dx)
        self.spoil(xp, dgain, self.dgain)

    def spoil(self, xp, array, factor):
        if self.everywhere or not xp.host_arrays:
            array *= factor


def around(layer):
    return minnet.Sequential(layers.Dense(5), layers.Tanh(), layer, layers.Dense())


def test_gradcheck_passes_a_right_layer(minnet_backend):
    errors = gradcheck(Scale(), shape=(3,), backend=minnet_backend)
    assert set(errors) == {"0.weight", "0.bias", "1.gain", "2.weight", "2.bias"}
    assert 0 < max(errors.values()) < 1e-5


@pytest.mark.parametrize("factor", [1.001, 0.0, float("nan")])
@pytest.mark.parametrize(("fault", "key"), [("dx", "0.weight"), ("dgain", "2.gain")])
def test_gradcheck_fails_a_wrong_layer(fault, key, factor):
    layer = Scale(**{fault: factor})
    with pytest.raises(CheckFailed, match=rf"^Scale\.backward .*: {fault} by [^,]*$"):
        gradcheck(layer, shape=(3,), backend="numpy")
    with pytest.raises(CheckFailed, match=rf"{key} by .*2 \(Scale\)"):
        gradcheck(around(layer), TABLE, backend="numpy")


def test_gradcheck_blames_forward_for_a_loss_that_is_not_finite():
    class Broken(Scale):
        def forward(self, xp, y):
            y.fill(np.nan)

    with pytest.raises(CheckFailed, match=r"^Broken\.forward"):
        gradcheck(Broken(), shape=(3,), backend="numpy")


def test_gradcheck_fails_a_layer_that_mixes_samples():
    class Centre(layers.Layer):
        def forward(self, xp, x, y):
            y[...] = x - x.mean(axis=0)

        def backward(self, xp, dy, dx):
            dx[...] = dy - dy.mean(axis=0)

    with pytest.raises(CheckFailed, match=r"^Centre\.forward .* must not mix"):
        gradcheck(Centre(), shape=(3,), backend="numpy")


def test_gradcheck_passes_layers_that_know_the_whole_batch():
    for layer in (layers.BatchNorm(), layers.Dropout(0.3)):
        assert max(gradcheck(layer, shape=(3,)).values()) < 1e-5


def test_gradcheck_leaves_a_model_as_it_was():
    model = minnet.build(around(Scale()), TABLE)
    before = model.state_dict()
    gradcheck(model, TABLE, directions=1)
    np.testing.assert_equal(model.state_dict(), before)


def test_compare_backends_passes_a_right_net_on_all_that_are_present():
    comparison = compare_backends(around(Scale()), TABLE)
    assert comparison.first is None
    assert len([d for d in comparison.differences if d.backend == "sim"]) == 4 + 1 + 5
    assert "All agree" in str(comparison)


@pytest.mark.parametrize(
    ("fault", "layer", "what"),
    [("y", 2, "output"), ("dgain", 2, "gradient of 2.gain"), ("dx", 0, "gradient of 0.bias")],
)
def test_compare_backends_names_where_they_part_and_by_how_much(fault, layer, what):
    net = around(Scale(**{fault: 1.001}, everywhere=False))
    with pytest.raises(BackendsDiffer, match=f"layer {layer} ") as caught:
        compare_backends(net, TABLE, ("numpy", "sim"))
    first = caught.value.comparison.first
    assert (first.backend, first.layer, first.what) == ("sim", layer, what)
    assert first.error == pytest.approx(1e-3)
    assert compare_backends(net, TABLE, ("numpy", "sim"), rtol=0.1).first is None


def test_compare_backends_fails_on_nan():
    net = around(Scale(dx=float("nan"), everywhere=False))
    with pytest.raises(BackendsDiffer, match="off by inf"):
        compare_backends(net, TABLE, ("numpy", "sim"), rtol=1e9)


def test_assert_peak_below_holds_to_the_byte():
    net = minnet.feedforward(5)
    run = minnet.train(net, TABLE, epochs=1)
    for subject in (run, run.plan):
        assert assert_peak_below(run.memory.peak, subject) == run.memory.peak
        with pytest.raises(CheckFailed, match=r"above the limit.*weights"):
            assert_peak_below(run.memory.peak - 1, subject)
    assert assert_peak_below(run.plan.minimum, net, TABLE) == run.plan.minimum
    for options in ({}, {"budget": "1MiB"}):
        with pytest.raises(CheckFailed):
            assert_peak_below(run.plan.minimum - 1, net, TABLE, **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gradcheck(Scale()),
        lambda: gradcheck(around(Scale())),
        lambda: gradcheck(Scale(), shape=(3,), rtol=float("nan")),
        lambda: compare_backends(around(Scale()), TABLE, "sim"),
        lambda: compare_backends(around(Scale()), TABLE, ["sim"]),
        lambda: compare_backends(around(Scale()), TABLE, rtol=float("nan")),
    ],
)
def test_a_check_that_could_not_fail_is_refused(call):
    with pytest.raises(minnet.UsageError):
        call()


def test_selftest_passes_on_sim():
    report = json.loads(json.dumps(selftest("sim")))
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert report["passed"] and report["simulated"]
    assert "CUDA sources have not been run" in report["not_checked"]
    assert set(report["checks"][0]) == {"name", "passed", "detail", "seconds"}


def test_selftest_reports_each_kind_of_fault(monkeypatch):
    class Faulty(SimBackend):
        drift = 1e-2

        def matmul(self, a, b, out, add=False):
            super().matmul(a, b, out, add)
            self.drift *= 0.9999
            out *= 1 + self.drift
            self.library.cuda.get_allocator()(512)

    cases = self_test._cases()[:1]
    monkeypatch.setattr(self_test, "_cases", lambda: cases)
    report = selftest(Faulty(Profile("faulty", 2**28)))
    assert not report["passed"]
    symptoms = ["matmul", "first to part", "trained on NumPy", "512 B outside the arena"]
    symptoms += ["float64 gradients", "slope", "differs between peaks"]
    for check, symptom in zip(report["checks"], symptoms, strict=True):
        assert not check["passed"]
        assert symptom in check["detail"]


def test_gradcheck_of_one_layer_says_nothing_of_its_own_data(capsys):
    gradcheck(minnet.layers.Tanh(), shape=(5,))
    assert capsys.readouterr().err == ""

"""The stand-in against the real CuPy package, which imports without a GPU."""

import inspect
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support import extra

from minnet import BackendError
from minnet.backend import Profile, get_backend, present_backends
from minnet.backend.base import ELEMENTWISE
from minnet.backend.cuda.memory import DeviceSlab, Selection
from minnet.backend.cuda.products import Operand
from minnet.backend.sim import Card, Device, Event, SimBackend, Stream, stand_in
from minnet.testing import self_test, selftest

STAND_IN = stand_in(Card(Profile("twin", 2**30)))


def parameters(function):
    """Cython's functions have their signatures in their docstrings."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return declared(function.__doc__)


def declared(text):
    inside = re.search(r"\((.*?)\)", text)[1]
    return [part.split("=")[0].split()[-1] for part in inside.split(",") if part.strip()]


def members(namespace, path=()):
    for name, value in vars(namespace).items():
        if not isinstance(value, SimpleNamespace):
            yield (*path, name), value
        else:
            yield from members(value, (*path, name))


def assert_same_call(ours, theirs):
    """Keywords exist, and positions mean the same."""
    theirs = [name for name in parameters(theirs) if name != "self"]
    own = [p for p in inspect.signature(ours).parameters.values() if p.name != "self"]
    assert {p.name for p in own} <= set(theirs)
    positional = [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == theirs[: len(positional)]


def test_every_name_and_keyword_of_the_stand_in_is_cupys():
    """The backend runs on the stand-in, so these are all that it uses."""
    cupy = extra("cupy")
    for path, ours in members(STAND_IN):
        theirs = cupy
        for name in path:
            theirs = getattr(theirs, name)
        if name in ELEMENTWISE - {"copyto"}:
            assert isinstance(theirs, cupy.ufunc)
            assert theirs.nin == getattr(np, name).nin
        elif name not in ("CUDARuntimeError", "ndarray"):
            assert_same_call(ours, theirs)
    for ours in (Device, Event, Stream):
        theirs = getattr(cupy.cuda, ours.__name__)
        assert {name for name in vars(ours) if name[0] != "_"} <= set(dir(theirs))
    assert {name for name in vars(STAND_IN.ndarray) if name[0] != "_"} <= set(dir(cupy.ndarray))
    for name in ("set", "get", "fill", "swapaxes", "view", "sum", "max", "min", "argmax"):
        assert_same_call(getattr(STAND_IN.ndarray, name), getattr(cupy.ndarray, name))


def test_cupy_switches_cub_as_the_backend_expects():
    core = extra("cupy")._core
    for kind in ("routine", "reduction"):
        read, write = (getattr(core, f"{verb}_{kind}_accelerators") for verb in ("get", "set"))
        before = read()
        kept = list(before)
        write([])
        assert read() == []
        write(before)
        assert read() == kept


def slab_pair(nbytes):
    """The backend's slab on the stand-in, and on real CuPy over an address that is never read."""
    cupy = extra("cupy")
    runtime = SimpleNamespace(malloc=lambda size: 2**40, free=lambda address: None)
    cuda = SimpleNamespace(
        runtime=runtime,
        UnownedMemory=cupy.cuda.UnownedMemory,
        MemoryPointer=cupy.cuda.MemoryPointer,
    )
    modules = STAND_IN, SimpleNamespace(cuda=cuda, ndarray=cupy.ndarray)
    return [DeviceSlab(module, Selection(STAND_IN, 0), nbytes) for module in modules]


def layout(array, origin):
    """The stride of an axis of length 1 means nothing, and the libraries choose it differently."""
    strides = [stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
    flags = array.flags.c_contiguous, array.flags.f_contiguous
    return array.shape, array.dtype, strides, flags, array.data.ptr - origin.data.ptr


def as_operand(array, origin):
    try:
        operand = Operand.of(array)
    except BackendError:
        return None
    return operand.address - origin.data.ptr, operand.by_columns, operand.leading, operand.stride


@hypothesis_settings(max_examples=150)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_arena_views_have_cupys_strides_and_contiguity(shape, data):
    cupy = extra("cupy")
    origins = [slab.view(256, tuple(shape), "float32") for slab in slab_pair(2048)]
    ours, real = origins
    for _ in range(4):
        kind = data.draw(st.sampled_from(["slice", "row", "new axis", "transpose", "reshape"]))
        axis = data.draw(st.integers(0, ours.ndim - 1))
        if kind == "transpose":
            order = data.draw(st.permutations(range(ours.ndim)))
            ours, real = ours.transpose(*order), real.transpose(*order)
        elif kind == "reshape":
            rows = data.draw(st.sampled_from([n for n in (1, 2, 3, 4, 6) if ours.size % n == 0]))
            try:
                real = real.reshape(rows, -1, copy=False)
            except ValueError:
                with pytest.raises(BackendError, match="needs a copy"):
                    ours.reshape(rows, -1)
            else:
                ours = ours.reshape(rows, -1)
        else:
            start = data.draw(st.integers(0, ours.shape[axis] - 1))
            cut = slice(start, None, data.draw(st.sampled_from([1, 2, -1])))
            last = {"slice": cut, "row": start if ours.ndim > 1 else cut, "new axis": None}[kind]
            index = (*[slice(None)] * axis, last)
            ours, real = ours[index], real[index]
        assert layout(ours, origins[0]) == layout(real, origins[1])
        ours_end, real_end = (origin.reshape(-1)[1:2] for origin in origins)
        assert STAND_IN.may_share_memory(ours, ours_end) == cupy.may_share_memory(real, real_end)
        if ours.ndim in (2, 3):
            assert as_operand(ours, origins[0]) == as_operand(real, origins[1])


def test_windows_casts_and_rows_are_views_in_cupy_too():
    found = []
    for slab in slab_pair(2048):
        raw = slab.view(0, (4, 512), "uint8")
        floats = raw[1][256:].view("float32").reshape(8, 8)
        windows = type(get_backend("sim")).windows(
            SimpleNamespace(library=slab.cupy), floats, (3, 6, 8), (32, 32, 4)
        )
        found.append([layout(view, raw) for view in (floats, windows, floats[1, 2], *floats.T)])
    assert found[0] == found[1]


def test_cupy_computes_each_call_of_the_kernels_in_the_same_type_as_numpy():
    """CuPy picks a ufunc's loop by rules of its own, and can be asked without a device."""
    cupy, slab = extra("cupy"), slab_pair(256)[1]
    xp, calls = SimBackend(Profile("recording", 2**28)), {}

    def record(name, function, *inputs, out):
        kinds = tuple(getattr(value, "dtype", type(value)) for value in inputs)
        calls[name, kinds, out.dtype] = inputs
        return function(*inputs, out=out)

    for name in ELEMENTWISE - {"copyto"}:
        setattr(xp, name, partial(record, name, getattr(xp, name)))
    for case in self_test._cases():
        for reference in (True, False):
            case.train(xp, epochs=1, reference=reference).model.evaluate(case.data)
    assert len(calls) > 30
    for (name, kinds, out), inputs in calls.items():
        arguments = [
            slab.view(0, (1,), value.dtype)
            if isinstance(value, STAND_IN.ndarray)
            else cupy._core._scalar.CScalar(value)
            for value in inputs
        ]
        loop = getattr(cupy, name)._ops.guess_routine(name, {}, arguments, None, None)
        wanted = getattr(np, name).resolve_dtypes((*kinds, None))[-1]
        assert np.dtype(loop.out_types[0]) == wanted, (name, kinds)
        assert np.can_cast(wanted, out, "same_kind")


def test_cupy_says_why_it_cannot_run_or_passes_the_selftest():
    extra("cupy")
    if "cupy" in present_backends():
        report = selftest("cupy")
        assert report["passed"], report
    else:
        with pytest.raises(BackendError, match="NVIDIA driver"):
            get_backend("cupy")

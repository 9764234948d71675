"""Finds a backend by its name. Each is made once, and pickles as a way to find it again."""

import copyreg
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minnet.backend import system
from minnet.backend.base import Backend
from minnet.backend.cpu import NUMPY
from minnet.backend.cuda.hardware import GpuBackend, import_cupy, open_gpu, own_card, why_no_gpu
from minnet.backend.sim import SimBackend
from minnet.backend.sim.card import Profile
from minnet.errors import UsageError

GIB = 2**30
BUILT_IN = (
    Profile("", 16 * GIB),
    Profile("gt650m", 1 * GIB),
    Profile("8gb", 8 * GIB, free=int(6.8 * GIB)),
    Profile("rtx8000", 48 * GIB, free=int(43.1 * GIB)),
)

_lock = system.fork_safe_lock()
_opened: dict[str, Backend] = {}
_profiles = {profile.backend: profile for profile in BUILT_IN}
_defaults: list[str | Backend] = ["numpy"]


def get_backend(backend: str | Backend = "numpy") -> Backend:
    """The backend of that name. One that cannot be had is an error, never a fall-back."""
    if isinstance(backend, Backend):
        return backend
    if backend == "numpy":
        return NUMPY
    name = backend if isinstance(backend, str) else ""
    if match := re.fullmatch(r"cupy(?::([0-9]{1,4}))?", name):
        return _gpu(int(match[1]) if match[1] else own_card(import_cupy()))
    if name.startswith("sim:") and (profile := _sized(name[4:])):
        return simulate(profile)
    if name in _profiles:
        return simulate(_profiles[name])
    names = ", ".join(f'"{known}"' for known in ("numpy", "cupy", "cupy:1", *_profiles))
    raise UsageError(f'there is no backend {backend!r}; use {names}, or a size as in "sim:2GiB"')


def simulate(profile: Profile) -> Backend:
    """The backend for a simulated card, which from now on is also found as "sim:" + its name."""
    if not isinstance(profile, Profile):
        raise UsageError(f"simulate takes a minnet.backend.Profile, not {profile!r}")
    name = profile.backend
    with _lock:
        if _profiles.setdefault(name, _sized(profile.name) or profile) != profile:
            raise UsageError(f"{name} is already {_profiles[name]}. Choose another name.")
        if name not in _opened:
            _opened[name] = SimBackend(profile)
        return _opened[name]


def _sized(name: str) -> Profile | None:
    """The card that a name such as "512MiB" or "1.5GiB" describes."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([MG])iB", name)
    return match and Profile(name, int(float(match[1]) * (2**20 if match[2] == "M" else GIB)))


def profiles() -> list[Profile]:
    return list(_profiles.values())


def _gpu(index: int) -> Backend:
    name = f"cupy:{index}"
    with _lock:
        if name not in _opened:
            _opened[name] = open_gpu(import_cupy(), index)
        return _opened[name]


def present_backends() -> list[str]:
    """The names of those that can run here: NumPy, the simulator, and CuPy if there is a GPU."""
    return ["numpy", "sim"] if why_no_gpu() else ["numpy", "sim", "cupy"]


def default_backend() -> Backend:
    """The one that a call with no `backend=` runs on: NumPy, except inside `using`."""
    return get_backend(_defaults[-1])


@contextmanager
def using(backend: str | Backend) -> Iterator[Backend]:
    """Make a backend the default, in every thread, for the length of a `with` block."""
    chosen = get_backend(backend)
    _defaults.append(chosen)
    try:
        yield chosen
    finally:
        _defaults.pop()


def _how_to_find(xp: Backend) -> Any:
    if isinstance(xp, SimBackend):
        return simulate, (xp.card.profile,)
    return get_backend, (xp.name,)


copyreg.pickle(GpuBackend, _how_to_find)
copyreg.pickle(SimBackend, _how_to_find)

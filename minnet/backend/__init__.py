"""The only code that knows NumPy from CuPy."""

from minnet.backend.base import Array, Backend, Shape
from minnet.backend.names import default_backend, get_backend, present_backends, simulate, using
from minnet.backend.sim.card import Profile
from minnet.backend.slab import Slab

__all__ = [
    "Array",
    "Backend",
    "Profile",
    "Shape",
    "Slab",
    "default_backend",
    "get_backend",
    "present_backends",
    "simulate",
    "using",
]

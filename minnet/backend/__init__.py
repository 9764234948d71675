"""The only code that knows NumPy from CuPy."""

from minnet.backend.base import Array, Backend, Shape, Slab
from minnet.backend.names import default_backend, get_backend, present_backends, simulate, using
from minnet.backend.profiles import Profile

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

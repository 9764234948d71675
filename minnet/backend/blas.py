"""Holds NumPy's BLAS to one thread, since its thread count changes the rounding.

Some libraries have one setting for the process, and others one for each thread.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from minnet.backend import system
from minnet.notices import warn

ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
SINGLE_THREADED = 1  # of Accelerate's enum BLAS_THREADING

_lock = system.fork_safe_lock()
_running: list[int] = []  # the thread of each run in progress
_usual: dict[Any, int] = {}  # each library's threads, while they are held to one


@contextmanager
def one_thread_in_process() -> Iterator[None]:
    """For the libraries whose setting is the process's. The last run to end sets it back."""
    thread = threading.get_ident()
    try:
        with _lock:
            _running.append(thread)
            for library in _libraries():
                if not _is_per_thread(library):
                    _usual.setdefault(library, library.get_num_threads())
                    _set_threads(library, 1)
        yield
    finally:
        with _lock:
            _running.remove(thread)
            while _usual and not _running:
                _set_threads(*_usual.popitem())


@contextmanager
def one_thread_in_this_thread() -> Iterator[None]:
    """For the others, among them Apple's Accelerate, which threadpoolctl cannot see."""
    with ExitStack() as afterwards:
        for library in filter(_is_per_thread, _libraries()):
            afterwards.callback(_set_threads, library, library.get_num_threads())
            _set_threads(library, 1)
        if accelerate := _accelerate():
            afterwards.callback(accelerate.BLASSetThreading, accelerate.BLASGetThreading())
            accelerate.BLASSetThreading(SINGLE_THREADED)
        yield


def _is_per_thread(library: Any) -> bool:
    """From version 3.7, threadpoolctl sets MKL, and OpenBLAS on OpenMP, for the caller alone."""
    on_openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    return bool(on_openmp or library.internal_api == "mkl")


def _set_threads(library: Any, threads: int) -> None:
    """From version 3.8, threadpoolctl gives OpenBLAS's setting to the first thread that changes
    it, and silently ignores the others. So take it for this one change, and then let it go.
    """
    if library.get_num_threads() == threads:
        return
    let_go = getattr(library, "clear_controlling_thread", lambda force: None)
    let_go(force=True)
    library.set_num_threads(threads)
    let_go(force=False)
    if threads == 1 and (found := library.get_num_threads()) != 1:
        warn(
            f"{library.internal_api} keeps {found} threads where minnet asked for one, so the last "
            "digits of the result may depend on the machine's threads"
        )


def is_held() -> bool:
    """Whether a run can hold this machine's BLAS to one thread."""
    with _lock:
        return bool(_accelerate() if _built_with() == "accelerate" else _libraries())


@cache
def blas_kernel() -> str:
    """NumPy's BLAS, its version and the kernel that it chose for this processor."""
    with _lock:
        loaded = [library.info() for library in _libraries()]
    # SciPy's wheels bring a BLAS of their own, which training never calls.
    own = [library for library in loaded if "numpy" in library["filepath"]] or loaded
    keys = ("internal_api", "version", "architecture")
    names = {" ".join(str(library[key]) for key in keys if library.get(key)) for library in own}
    return ", ".join(sorted(names)) or "the system's"


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _built_with() -> str:
    config: Any = np.show_config(mode="dicts")
    return str(config["Build Dependencies"]["blas"]["name"]).lower()


@cache
def _accelerate() -> Any:
    """The library, if NumPy uses it and it has the setting, which came with macOS 15."""
    if _built_with() != "accelerate":
        return None
    library = ctypes.CDLL(ACCELERATE)
    return library if hasattr(library, "BLASSetThreading") else None


def _forget_other_threads() -> None:
    _running[:] = [thread for thread in _running if thread == threading.get_ident()]


system.in_forked_child(_forget_other_threads)

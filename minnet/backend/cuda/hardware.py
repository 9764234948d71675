"""Opens a real GPU, or says what is missing."""

import importlib
import os
from contextlib import suppress
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.backend.base import Backend
from minnet.backend.cuda import products
from minnet.backend.cuda.backend import CupyBackend
from minnet.errors import BackendError, MinnetError, MissingExtraError

PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
OLD_DRIVER, NO_DEVICE = 35, 100  # cudaErrorInsufficientDriver, cudaErrorNoDevice
LOCAL_RANKS = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
INSTEAD = (
    advice("backend", "numpy")
    + " trains on the CPU, and "
    + advice("backend", "sim")
    + " simulates a GPU."
)


class GpuBackend(CupyBackend):
    """A real card, as opposed to a simulated one."""

    def readings(self) -> dict[str, float]:
        return super().readings() | gauges(self.card_id)

    def sharing(self, workers: int) -> int:
        """Workers take the cards in turn, unless they were given one by number."""
        cards = count_devices(self.library) if self.device.id == own_card(self.library) else 1
        return -(-workers // cards)


def gauges(bus_id: str) -> dict[str, float]:
    """A card's utilisation, from 0 to 1, and its power in watts: whichever NVML can give."""
    found = {}
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)  # its numbers are not CUDA's
            with suppress(pynvml.NVMLError):
                found["utilisation"] = pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100
            found["power"] = pynvml.nvmlDeviceGetPowerUsage(card) / 1000  # small cards lack it
    return found


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise MissingExtraError(
            advice("backend", "cupy")
            + f" needs CuPy, which cannot be imported ({error}). "
            + _how_to_install()
        ) from error


def _how_to_install() -> str:
    """CuPy's packages for different versions of CUDA conflict, so name the one that is here."""
    from importlib import metadata

    installed = [name for name in PACKAGES if any(metadata.distributions(name=name))]
    if len(installed) > 1:
        return f"{' and '.join(installed)} conflict. Uninstall them all, and install one again."
    if installed == ["cupy"]:  # from conda, or built from source
        return "If CUDA's libraries are missing, install those that this CuPy was built for."
    if installed:
        return f'If CUDA\'s libraries are missing, run: pip install "{installed[0]}[ctk]"'
    return (
        'In a clone of minnet, run pip install ".[cuda12]" or ".[cuda13]", for the CUDA version '
        'that nvidia-smi shows; otherwise pip install "cupy-cuda12x[ctk]" or "cupy-cuda13x[ctk]"'
    )


def count_devices(cupy: Any) -> int:
    """At least one; otherwise an error with the reason."""
    runtime = cupy.cuda.runtime
    try:
        count = int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status != NO_DEVICE:
            raise BackendError(f"{_driver_trouble(runtime, error)} " + INSTEAD) from error
        count = 0
    if not count:
        raise BackendError(
            "the NVIDIA driver finds no GPU. Look at nvidia-smi, and at CUDA_VISIBLE_DEVICES if "
            "it is set. " + INSTEAD
        )
    return count


def own_card(cupy: Any) -> int:
    """The one that "cupy" means: the first, or for a worker, the one at its rank on the machine."""
    ranks = (os.environ.get(name, "") for name in LOCAL_RANKS)
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0) % count_devices(cupy)


def why_no_gpu() -> str | None:
    """The reason that no GPU can be used, or None if one can."""
    try:
        count_devices(import_cupy())
    except MinnetError as error:
        return str(error)
    return None


def _driver_trouble(runtime: Any, error: Any) -> str:
    if error.status != OLD_DRIVER:
        return f"CUDA cannot start ({error}). Look at nvidia-smi."
    version = runtime.driverGetVersion()
    if not version:
        return "CuPy is installed, but there is no NVIDIA driver. Install one if you have a GPU."
    return (
        f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, which is too old "
        "for this CuPy. Update the driver."
    )


def open_gpu(cupy: Any, index: int) -> GpuBackend:
    count = count_devices(cupy)
    if index >= count:
        names = ", ".join(f"cupy:{number}" for number in range(count))
        raise BackendError(f"there is no GPU {index}; this machine has {names}")
    try:
        name = f"cupy:{index}" if index else "cupy"
        backend = GpuBackend(name, cupy, products.load_cublas(), index)
        with backend.running():
            _warm_up(backend)
    except MinnetError:
        raise
    except Exception as error:  # CuPy's import, compiler and cuBLAS errors share no other base
        raise BackendError(
            f"GPU {index} is there, but CuPy cannot compute on it ({error}). {_how_to_install()}"
        ) from error
    return backend


def _warm_up(xp: Backend) -> None:
    """Load cuBLAS and the compiler now: they may be missing, and they take memory."""
    slab = xp.allocate(512)
    try:
        ones, product = (slab.view(offset, (4, 4), np.float32) for offset in (0, 256))
        ones.fill(1)
        xp.matmul(ones, ones, out=product)
        if not (xp.to_host(product) == 4).all():
            raise BackendError(f"{xp.name} got a 4x4 matrix product wrong, so it is not used")
    finally:
        slab.release()

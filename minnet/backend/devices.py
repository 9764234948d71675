"""What this machine has to compute on."""

import platform
from dataclasses import dataclass
from typing import Any

from minnet.backend import system
from minnet.backend.cuda import hardware
from minnet.backend.cuda.backend import CupyBackend
from minnet.backend.cuda.memory import Selection
from minnet.backend.names import get_backend, profiles


@dataclass(frozen=True)
class Device:
    name: str
    backend: str  # what to pass as `backend=`
    total: int  # bytes
    free: int
    limits: dict[str, int]
    utilisation: float | None = None  # from 0 to 1
    power: float | None = None  # watts


def list_devices(simulated: bool = False) -> list[Device]:
    """The CPU, each GPU, and on request the profiles of `sim`."""
    devices = [_cpu()]
    if hardware.why_no_gpu() is None:
        cupy = hardware.import_cupy()
        for index in range(hardware.count_devices(cupy)):
            readings = hardware.gauges(cupy.cuda.Device(index).pci_bus_id)
            devices.append(_gpu(cupy, index, f"cupy:{index}", readings))
    for profile in profiles() if simulated else ():
        devices.append(_gpu(get_backend(profile.backend).library, 0, profile.backend, {}))
    return devices


def _cpu() -> Device:
    import psutil

    total, free = psutil.virtual_memory().total, system.available_memory().bytes
    limits = {"cores": system.usable_cores()}
    if (addresses := system.address_space()) is not None:
        limits["address space left"] = addresses
    return Device(f"CPU ({platform.machine()})", "numpy", total, free, limits)


def _gpu(cupy: Any, index: int, backend: str, readings: dict[str, float]) -> Device:
    runtime = cupy.cuda.runtime
    properties = runtime.getDeviceProperties(index)
    try:
        with Selection(cupy, index):
            free, total = runtime.memGetInfo()
    except runtime.CUDARuntimeError:  # too full to open, or another process has it alone
        free, total = 0, properties["totalGlobalMem"]
    limits = {
        "shared memory per block": properties["sharedMemPerBlock"],
        "threads per block": properties["maxThreadsPerBlock"],
        "elements per call": CupyBackend.largest_call,
    }
    name = properties["name"].decode(errors="replace")
    return Device(name, backend, total, free, limits, **readings)

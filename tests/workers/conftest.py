import os
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support import extra

import minnet.backend


@pytest.fixture(scope="package", autouse=True)
def quick_starts(tmp_path_factory):
    """Where bytecode is not written, every worker would compile minnet anew."""
    extra("mpi4py")
    extra("cloudpickle")
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(autouse=True)
def on_the_cpu():
    with minnet.backend.using("numpy"):
        yield


def lasting(files):
    """A test in another process may be starting MPI, whose file goes once its ranks have met."""
    deadline = time.monotonic() + 10
    while (left := [file for file in files if file.exists()]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def shared_memory():
    """Without joblib's semaphores, which a scikit-learn search in another test process may hold."""
    return {path for path in Path("/dev/shm").glob("*") if not path.name.startswith("sem.loky-")}


@pytest.fixture
def nothing_left(tmp_path, monkeypatch):
    """The test leaves no process, temporary file, shared-memory file or open descriptor."""
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    this = psutil.Process()
    descriptors, shared = this.num_fds(), shared_memory()

    def check():
        marked = [p for p in psutil.process_iter(["environ"]) if p != this and p.info["environ"]]
        assert [p for p in marked if p.info["environ"].get("TMPDIR") == str(temporary)] == []
        assert list(temporary.iterdir()) == []
        assert lasting(shared_memory() - shared) == []
        assert this.num_fds() <= descriptors

    yield check
    check()

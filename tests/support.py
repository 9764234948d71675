"""What tests need from outside: the shared data and optional packages."""

import importlib
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
no_skips = False  # conftest.py sets it from --no-skips


def absent(reason):
    """Skip the test, unless this run must have everything."""
    if no_skips:
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def shared(path):
    """A file or folder of the shared data."""
    if not (SHARED / path).exists():
        absent(f"the shared data has no {path}")
    return SHARED / path


def extra(module):
    """An optional package."""
    try:
        return importlib.import_module(module)
    except ImportError:
        absent(f"{module} is not installed")

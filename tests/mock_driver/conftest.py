"""These tests run the real CuPy on the mock driver in tests/mockgpu, which must be loaded first:

    pytest -p mockgpu --minnet-backend cupy tests/mock_driver

Plain `pytest` leaves them out, since compiling their kernels takes minutes.
"""

import sys

if "mockgpu" not in sys.modules:
    collect_ignore_glob = ["test_*.py"]

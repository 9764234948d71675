"""The NumPy backend's ways of cutting a product, whichever of them this machine would choose."""

import numpy as np
import pytest

from minnet.backend import cpu


@pytest.fixture(params=[False, True], ids=["whole", "strips"])
def xp(request):
    backend = cpu.NumpyBackend()
    backend.strips = request.param
    return backend


@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [
        (3, 5, 7),
        (37, 5626, 10),
        (70, 800, 10),
        (90, 1, 7),
        (10, 32, 5626),
        (1001, 64, 33),
        (480, 64, 64),
        (50, 300, 200),
        (64, 300, 96),
    ],
)
def test_a_product_is_the_sum_of_its_terms(xp, rows, terms, columns, turned):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((rows, terms)), random.standard_normal((terms, columns))
    out = np.full((rows, columns), np.nan)
    xp.matmul(
        np.asfortranarray(a) if "a" in turned else a,
        np.asfortranarray(b) if "b" in turned else b,
        out=out,
    )
    np.testing.assert_allclose(out, np.einsum("ij,jk->ik", a, b), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("columns", [5, 2 * 432, 1001])
def test_a_transform_covers_every_column(xp, columns):
    random = np.random.default_rng(0)
    matrix, x = random.standard_normal((64, 36)), random.standard_normal((3, 36, columns))
    out = np.full((3, 64, columns), np.nan)
    xp.transform(matrix, x, out=out)
    np.testing.assert_allclose(out, np.einsum("ij,njk->nik", matrix, x), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("kernel", "strips"),
    [("openblas 0.3.31 SkylakeX", True), ("openblas 0.3.31 Haswell", False), ("mkl 2025", False)],
)
def test_strips_are_for_kernels_that_multiply_in_place(monkeypatch, kernel, strips):
    monkeypatch.setattr(cpu, "blas_kernel", lambda: kernel)
    backend = cpu.NumpyBackend()
    with backend.running():
        assert backend.strips is strips

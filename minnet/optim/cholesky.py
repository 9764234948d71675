"""Solving Levenberg-Marquardt's normal equations without leaving the arena. All is float64."""

import numpy as np

from minnet.backend import Array, Backend
from minnet.engine import Job
from minnet.shapes import carve, even_step

TILE = 32  # rows of the squares on a large matrix's diagonal, which the host factors: 8 KiB
SMALL = 128  # rows of the largest matrix for `solve_small`: 128 KiB


def solve_small(a: Array, shift: float, b: Array, x: Array, spare: Array) -> None:
    """(a + shift I) x = b, on the host. LAPACK copies the matrix. A singular one gives NaN."""
    np.copyto(spare, a.reshape(-1))
    spare[:: len(a) + 1] += shift
    try:
        x[:] = np.linalg.solve(spare.reshape(a.shape), b)
    except np.linalg.LinAlgError:
        x.fill(np.nan)


def inverse_cholesky(xp: Backend, a: Array, shift: float, r: Array, spare: Array) -> None:
    """Fill r with L⁻¹, where L Lᵀ = a + shift I. So rᵀr is that matrix's inverse.

    It goes down by bands of rows, each made from the finished rows above it, as `numpy.linalg`
    would copy the whole matrix out of the arena. A matrix that is not positive definite gives NaN.
    """
    r.fill(0)
    height = even_step(len(a), TILE)
    for top in range(0, len(a), height):
        band = slice(top, top + height)
        rows, above = len(a[band]), r[:top, :top]
        tile = carve(spare, rows, rows)
        left, product = carve(spare[tile.size :], 2, rows, top)
        if top:
            xp.matmul(a[band, :top], above.T, out=left)  # L's band, left of the diagonal
            xp.matmul(left, left.T, out=tile)
            xp.subtract(tile, a[band, band], out=tile)
        else:
            xp.negative(a[band, band], out=tile)
        xp.upload(_invert_tile(xp.to_host(tile), shift), tile)
        xp.copyto(r[band, band], tile)
        if top:
            xp.matmul(left, above, out=product)
            xp.negative(tile, out=tile)
            xp.matmul(tile, product, out=r[band, :top])


def cholesky_spare(size: int) -> int:
    """The elements of `spare` that `inverse_cholesky` needs for a matrix of so many rows."""
    return 2 * even_step(size, TILE) * size


def _invert_tile(tile: Array, shift: float) -> Array:
    """L⁻¹ where L Lᵀ = shift I - tile, in place."""
    np.negative(tile, out=tile)
    tile.reshape(-1)[:: len(tile) + 1] += shift
    try:
        tile[:] = np.linalg.inv(np.linalg.cholesky(tile))
    except np.linalg.LinAlgError:
        tile.fill(np.nan)
    return tile


def solve(xp: Backend, job: Job, r: Array, b: Array, x: Array, spare: Array) -> None:
    """x = rᵀr b."""
    xp.matmul(r, b[:, None], out=spare[:, None])
    xp.matmul(spare[None], r, out=x[None])


def trace(xp: Backend, job: Job, r: Array, out: Array) -> None:
    """The trace of rᵀr, which is the sum of r's squares."""
    xp.matmul(r.reshape(1, -1), r.reshape(-1, 1), out=out[None])

"""Eigenvectors and QR in forms that the TPU compiler can take at any size.

For a TPU, JAX unrolls both over the matrix, and compiling takes minutes from 512 rows on. The forms here are loops
around one small decomposition and a few products, so the program does not grow with the matrix. Other platforms use
their own libraries.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A TPU multiplies float32 in bfloat16 by default, which would drown the small eigenvalues.
matmul = functools.partial(jnp.matmul, precision="highest")

DIRECT_ROWS = 256
"""Up to this many rows, JAX's own forms compile in seconds."""
PANEL = 128
"""The size of the small decompositions, which is the width of a TPU's registers."""
_BLOCK = PANEL // 2
"""The rows in a block of `block_jacobi`. A pair of blocks makes one small decomposition."""
_MAX_SWEEPS = 20

Eigenpairs = tuple[jax.Array, jax.Array]
"""The eigenvalues in rising order, and the eigenvectors as columns."""


def eigh(matrix: jax.Array) -> Eigenpairs:
    """Returns the eigenvalues of a positive semi-definite matrix in rising order, and its eigenvectors as columns."""
    # Eigensolvers lose their way on tiny, singular or all-zero matrices. Scaling and shifting avoids those, and changes
    # no eigenvector.
    scale = largest_magnitude(matrix)
    shift = 1e-6
    shifted = matrix / scale + shift * _identity_like(matrix)
    if len(matrix) <= DIRECT_ROWS:
        values, vectors = _library_eigh(shifted)
    else:
        values, vectors = lax.platform_dependent(shifted, tpu=block_jacobi, default=_library_eigh)
    return scale * jnp.maximum(values - shift, 0), vectors


def orthonormalize(matrix: jax.Array) -> jax.Array:
    """Returns the Q of a square matrix's QR decomposition. Q is orthogonal even if the matrix is singular."""
    if len(matrix) <= DIRECT_ROWS:
        return _library_q(matrix)
    q: jax.Array = lax.platform_dependent(matrix, tpu=blocked_householder, default=_library_q)
    return q


def largest_magnitude(matrix: jax.Array) -> jax.Array:
    """Returns the largest magnitude in a matrix, or a tiny number that is safe to divide by if all elements are 0."""
    return jnp.maximum(jnp.max(jnp.abs(matrix)), 1e-30)


def _library_eigh(matrix: jax.Array) -> Eigenpairs:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


def _library_q(matrix: jax.Array) -> jax.Array:
    q, _ = jnp.linalg.qr(matrix)
    return q


class _Rotated(NamedTuple):
    """A symmetric matrix on its way to a diagonal one."""

    matrix: jax.Array
    rotation: jax.Array
    """The product of all rotations so far. Its rows become the eigenvectors."""


class _Sweeps(NamedTuple):
    """The carry of the outer loop of `block_jacobi`."""

    finished: int
    previous_error: jax.Array
    """The norm of the elements off the diagonal before the last sweep."""
    rotated: _Rotated


@jax.custom_jvp
def block_jacobi(matrix: jax.Array) -> Eigenpairs:
    """Computes `eigh` for a matrix whose eigenvalues are not negative, and whose elements are at most about 1.

    The rows form blocks. A round pairs the blocks off, and rotates each pair to the eigenvectors of its own small
    matrix. In a sweep of rounds every two blocks meet once. Sweeps go on until nothing is left off the diagonal.
    """
    size = len(matrix)
    padded = _pad_to_panels(matrix, diagonal=-1)  # below every eigenvalue, so the padding's eigenvectors sort first
    padding = len(padded) - size
    pairs_by_round = _tournament(len(padded) // _BLOCK)

    def one_round(rotated: _Rotated, pairs: jax.Array) -> tuple[_Rotated, None]:
        return _rotate_pairs(rotated, pairs), None

    def sweep(sweeps: _Sweeps) -> _Sweeps:
        error = _off_diagonal_norm(sweeps.rotated.matrix)
        rotated, _ = lax.scan(one_round, sweeps.rotated, jnp.asarray(pairs_by_round))
        return _Sweeps(sweeps.finished + 1, error, rotated)

    def should_continue(sweeps: _Sweeps) -> jax.Array:
        error = _off_diagonal_norm(sweeps.rotated.matrix)
        norm = jnp.linalg.norm(matrix)
        # An error that is small and hardly shrinks any more comes from rounding, and further sweeps will not remove it.
        is_stalled = (error < 1e-4 * norm) & (error > 0.7 * sweeps.previous_error)
        return (sweeps.finished < _MAX_SWEEPS) & (error > 1e-6 * norm) & ~is_stalled

    no_error_yet = jnp.full_like(padded[0, 0], jnp.inf)
    start = _Sweeps(0, no_error_yet, _Rotated(padded, _identity_like(padded)))
    diagonalized = lax.while_loop(should_continue, sweep, start).rotated

    rising_order = jnp.argsort(jnp.diagonal(diagonalized.matrix))[padding:]
    vectors = diagonalized.rotation[rising_order, :size].T
    # Hundreds of rotations add up their rounding errors. One Newton step makes the vectors orthonormal again.
    vectors = 1.5 * vectors - 0.5 * matmul(vectors, matmul(vectors.T, vectors))
    values = jnp.sum(vectors * matmul(matrix, vectors), axis=0)  # vᵀ A v for each vector
    return values, vectors


@block_jacobi.defjvp
def _differentiate_as_library_eigh(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[Eigenpairs, Eigenpairs]:
    # A loop that runs until it is done has no reverse derivative.
    eigenpairs, eigenpair_tangents = jax.jvp(_library_eigh, primals, tangents)
    return eigenpairs, eigenpair_tangents


def _rotate_pairs(rotated: _Rotated, pairs: jax.Array) -> _Rotated:
    """Diagonalizes the small matrix of each pair of blocks, and leaves the blocks in the pairs' order."""
    size = len(rotated.matrix)
    block_count = size // _BLOCK
    all_tiles = rotated.matrix.reshape(block_count, _BLOCK, block_count, _BLOCK)
    pair_tiles = all_tiles[pairs[:, :, None], :, pairs[:, None, :], :]  # (pairs, 2, 2, _BLOCK, _BLOCK)
    _, pair_rotations = _library_eigh(pair_tiles.swapaxes(2, 3).reshape(-1, PANEL, PANEL))

    def rotate_rows(matrix: jax.Array) -> jax.Array:
        rows_by_pair = matrix.reshape(block_count, _BLOCK, size)[pairs].reshape(-1, PANEL, size)
        return matmul(pair_rotations.mT, rows_by_pair).reshape(matrix.shape)

    # The matrix is symmetric, so a transpose and a second rotation of the rows rotate its columns.
    return _Rotated(rotate_rows(rotate_rows(rotated.matrix).T), rotate_rows(rotated.rotation))


def _off_diagonal_norm(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.norm(matrix * (1 - _identity_like(matrix)))


def _tournament(block_count: int) -> np.ndarray:
    """Returns the pairs of each round of a sweep. A block is named by the place where the round before has left it.

    The block with the lower number is first in its pair, and gets the smaller eigenvalues. So the sweeps also sort,
    and the small decompositions soon stop moving rows between blocks.
    """
    # A round robin: the last block stays put, and the others stand on a circle that turns by one in each round.
    last = block_count - 1
    block_orders = []
    for turn in range(last):
        pairs = [(turn, last)]
        for distance in range(1, block_count // 2):
            pairs.append(((turn + distance) % last, (turn - distance) % last))
        block_orders.append(np.sort(pairs).ravel())

    places = []
    for previous_order, order in itertools.pairwise([block_orders[-1], *block_orders]):
        place_of_block = np.argsort(previous_order)
        places.append(place_of_block[order])
    return np.reshape(places, (last, -1, 2))


def blocked_householder(matrix: jax.Array) -> jax.Array:
    """Computes `orthonormalize` one panel of columns at a time, with each panel's reflections joined as I - Y T Yᵀ."""
    padded = _pad_to_panels(matrix, diagonal=1)

    def one_panel(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        r, q = carry
        y, t = _panel_reflections(r, index * PANEL)
        r = r - matmul(y, matmul(t.T, matmul(y.T, r)))
        q = q - matmul(matmul(matmul(q, y), t), y.T)
        return r, q

    _, q = lax.fori_loop(0, len(padded) // PANEL, one_panel, (padded, _identity_like(padded)))
    result: jax.Array = q[: len(matrix), : len(matrix)]
    return result


def _panel_reflections(matrix: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns Y and T for the reflections that clear the panel at column `start` below the diagonal."""
    size = len(matrix)
    panel = lax.dynamic_slice_in_dim(matrix, start, PANEL, axis=1)
    # A loop needs one shape for every panel. So the finished rows are not cut off, but become zeros at the bottom.
    is_unfinished = jnp.arange(size)[:, None] >= start
    panel = jnp.roll(jnp.where(is_unfinished, panel, 0), -start, axis=0)

    # The raw form is transposed, and holds each reflection's vector below the diagonal, without its leading 1.
    packed, taus = jnp.linalg.qr(panel, mode="raw")
    y = jnp.tril(packed.T, -1) + jnp.eye(size, PANEL, dtype=panel.dtype)
    y = jnp.roll(y, start, axis=0)

    coupling = taus[:, None] * jnp.triu(matmul(y.T, y), 1)
    t = lax.linalg.triangular_solve(coupling, jnp.diag(taus), left_side=True, unit_diagonal=True)
    return y, t


def _pad_to_panels(matrix: jax.Array, diagonal: float) -> jax.Array:
    """Pads a square matrix to a whole number of panels, with this value on the new part of the diagonal."""
    padding = -len(matrix) % PANEL
    new_diagonal = jnp.pad(jnp.full(padding, diagonal, matrix.dtype), (len(matrix), 0))
    return jnp.pad(matrix, (0, padding)) + jnp.diag(new_diagonal)


def _identity_like(matrix: jax.Array) -> jax.Array:
    # Under `shard_map`, a loop's first value must vary like the matrix. The zeros give the identity that type.
    return jnp.zeros_like(matrix) + jnp.eye(len(matrix), dtype=matrix.dtype)

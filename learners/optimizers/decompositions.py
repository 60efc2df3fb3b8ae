"""Eigenvectors and QR in forms that the TPU compiler can take at any size.

For a TPU, JAX unrolls both over the matrix, and compiling takes minutes from 512 rows on. The forms here are loops
around one small decomposition and a few products, so the program does not grow with the matrix. Other platforms use
their own libraries.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A TPU multiplies float32 in bfloat16 by default, which would drown the small eigenvalues.
matmul = functools.partial(jnp.matmul, precision="highest")

DIRECT_ROWS = 256
"""Up to this size, JAX's own forms compile in seconds."""
PANEL = 128
"""The size of the small decompositions: the width of a TPU's registers."""
_MAX_SWEEPS = 20

Eigenpairs = tuple[jax.Array, jax.Array]
_Rotated = tuple[jax.Array, jax.Array]
"""A matrix after some rotations, and those rotations' product."""


def eigh(matrix: jax.Array) -> Eigenpairs:
    """The rising eigenvalues of a positive semi-definite matrix, and its eigenvectors as columns."""
    # Scaled and shifted, because eigensolvers lose their way on tiny, singular or all-zero matrices.
    scale, shift = size_of(matrix), 1e-6
    shifted = matrix / scale + shift * _identity_like(matrix)
    if len(matrix) <= DIRECT_ROWS:
        values, vectors = _library_eigh(shifted)
    else:
        values, vectors = lax.platform_dependent(shifted, tpu=block_jacobi, default=_library_eigh)
    return scale * jnp.maximum(values - shift, 0), vectors


def orthonormalize(matrix: jax.Array) -> jax.Array:
    """The Q of a square matrix's QR decomposition. It is orthogonal even if the matrix is singular."""
    if len(matrix) <= DIRECT_ROWS:
        return _library_q(matrix)
    q: jax.Array = lax.platform_dependent(matrix, tpu=blocked_householder, default=_library_q)
    return q


def size_of(matrix: jax.Array) -> jax.Array:
    """Its largest element, or a tiny number to divide by if all are 0."""
    return jnp.maximum(jnp.max(jnp.abs(matrix)), 1e-30)


def _library_eigh(matrix: jax.Array) -> Eigenpairs:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


def _library_q(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.qr(matrix)[0]


@jax.custom_jvp
def block_jacobi(matrix: jax.Array) -> Eigenpairs:
    """`eigh` for a matrix whose eigenvalues are not negative, and whose elements are at most about 1.

    The rows form blocks. A round pairs the blocks off, and rotates each pair to the eigenvectors of its own small
    matrix. In a sweep of rounds every two blocks meet once. Sweeps go on until nothing is left off the diagonal.
    """
    padded = _padded(matrix, diagonal=-1)  # below every eigenvalue, so the padding's eigenvectors sort first
    size, block = len(padded), PANEL // 2
    count = size // block

    def one_round(carry: _Rotated, pairs: jax.Array) -> tuple[_Rotated, None]:
        rest, rows = carry
        tiles = rest.reshape(count, block, count, block)[pairs[:, :, None], :, pairs[:, None, :], :]
        _, rotations = _library_eigh(tiles.swapaxes(2, 3).reshape(-1, PANEL, PANEL))

        def rotate(x: jax.Array) -> jax.Array:
            return matmul(rotations.mT, x.reshape(count, block, size)[pairs].reshape(-1, PANEL, size)).reshape(x.shape)

        return (rotate(rotate(rest).T), rotate(rows)), None

    def off_diagonal(x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(x * (1 - _identity_like(x)))

    def sweep(carry: tuple[int, jax.Array, _Rotated]) -> tuple[int, jax.Array, _Rotated]:
        done, _, rotated = carry
        return done + 1, off_diagonal(rotated[0]), lax.scan(one_round, rotated, jnp.asarray(_tournament(count)))[0]

    def makes_progress(carry: tuple[int, jax.Array, _Rotated]) -> jax.Array:
        done, before, (rest, _) = carry
        now, whole = off_diagonal(rest), jnp.linalg.norm(matrix)
        at_rounding_level = (now < 1e-4 * whole) & (now > 0.7 * before)
        return (done < _MAX_SWEEPS) & (now > 1e-6 * whole) & ~at_rounding_level

    first = (0, jnp.full_like(padded[0, 0], jnp.inf), (padded, _identity_like(padded)))
    _, _, (rest, rows) = lax.while_loop(makes_progress, sweep, first)
    vectors = rows[jnp.argsort(jnp.diagonal(rest))[size - len(matrix) :], : len(matrix)].T
    # Hundreds of rotations add up their rounding. One Newton step makes the vectors orthonormal again.
    vectors = 1.5 * vectors - 0.5 * matmul(vectors, matmul(vectors.T, vectors))
    return jnp.sum(vectors * matmul(matrix, vectors), axis=0), vectors


# A loop that runs until it is done has no reverse derivative.
block_jacobi.defjvp(lambda primals, tangents: jax.jvp(_library_eigh, primals, tangents))


def _tournament(count: int) -> np.ndarray:
    """For each round, the pairs of blocks, by the places at which the round before has left them.

    The block with the lower number is first in its pair, and gets the smaller eigenvalues. So the sweeps also sort,
    and the small decompositions soon stop moving rows between blocks.
    """
    last = count - 1
    rounds = [
        np.sort([(turn, last), *(((turn + k) % last, (turn - k) % last) for k in range(1, count // 2))]).ravel()
        for turn in range(last)
    ]
    places = [np.argsort(before)[now] for before, now in itertools.pairwise([rounds[-1], *rounds])]
    return np.reshape(places, (last, -1, 2))


def blocked_householder(matrix: jax.Array) -> jax.Array:
    """`orthonormalize`, a panel of columns at a time, with each panel's reflections joined as I - Y T Yᵀ."""
    padded = _padded(matrix, diagonal=1)
    size = len(padded)

    def one_panel(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rest, q = carry
        start = index * PANEL
        # Finished rows become zeros at the bottom, so that every panel has one shape.
        panel = lax.dynamic_slice_in_dim(rest, start, PANEL, axis=1)
        panel = jnp.roll(jnp.where(jnp.arange(size)[:, None] >= start, panel, 0), -start, axis=0)
        packed, taus = jnp.linalg.qr(panel, mode="raw")
        y = jnp.roll(jnp.tril(packed.T, -1) + jnp.eye(size, PANEL, dtype=panel.dtype), start, axis=0)
        coupling = taus[:, None] * jnp.triu(matmul(y.T, y), 1)
        t = lax.linalg.triangular_solve(coupling, jnp.diag(taus), left_side=True, unit_diagonal=True)
        return rest - matmul(y, matmul(t.T, matmul(y.T, rest))), q - matmul(matmul(matmul(q, y), t), y.T)

    _, q = lax.fori_loop(0, size // PANEL, one_panel, (padded, _identity_like(padded)))
    result: jax.Array = q[: len(matrix), : len(matrix)]
    return result


def _padded(matrix: jax.Array, diagonal: float) -> jax.Array:
    """To whole panels, with a multiple of the identity."""
    extra = -len(matrix) % PANEL
    return jnp.pad(matrix, (0, extra)) + jnp.diag(jnp.pad(jnp.full(extra, diagonal, matrix.dtype), (len(matrix), 0)))


def _identity_like(matrix: jax.Array) -> jax.Array:
    # The zeros carry the matrix's type under `shard_map`, which a loop's first value must have.
    return jnp.zeros_like(matrix) + jnp.eye(len(matrix), dtype=matrix.dtype)

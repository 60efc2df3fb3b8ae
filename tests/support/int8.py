"""Reads int8 moments with NumPy alone."""

import numpy as np
import optax

INT8 = {"state_dtype": "int8"}


def moment(state, name, path="w"):
    return optax.tree.get(state.learners["main"].optimizer, name)[path]


def value_of(stored):
    """The encoding of docs/memory.md, for a leaf that is no stack."""
    codes, scale = np.float64(stored.codes), np.float64(stored.scale)[..., None]
    return scale * (np.sign(codes) * (codes / 127) ** 4 if stored.codes.dtype == np.int8 else (codes / 255) ** 8)

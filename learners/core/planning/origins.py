"""Finds the arrays of state that start as one repeated number or as a copy of their leaf. Nearly all do."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from learners.core.parts.optimizer import reads_inputs
from learners.core.plan import Key, Plan
from learners.core.planning import blueprint


class Origin(NamedTuple):
    leaf: Key | None
    """The leaf that it copies, or None."""
    number: bytes
    """The number that fills it, in the first of `dtypes`. As bytes, which tell -0.0 from 0.0."""
    dtypes: tuple[np.dtype, ...]
    """Those that the value passes through."""

    @property
    def is_zero(self) -> bool:
        return self.leaf is None and not any(self.number)

    def value(self) -> np.ndarray:
        """The number, in the last of `dtypes`."""
        array = np.frombuffer(self.number, self.dtypes[0])
        return functools.reduce(np.astype, self.dtypes, array).reshape(())


@functools.lru_cache(maxsize=32)
def of(plan: Plan) -> list[Origin | None]:
    """For each entry of the blueprint. None if its first value takes more than that."""
    shapes = blueprint.moving_shapes(plan)
    jaxpr = blueprint.first_state.trace(plan, shapes).jaxpr.jaxpr
    known = {var: Origin(key, b"", ()) for var, key in zip(jaxpr.invars, sorted(shapes), strict=True)}

    def origin(atom: core.Var | core.Literal) -> Origin | None:
        if not isinstance(atom, core.Literal):
            return known.get(atom)
        value = np.asarray(atom.val, jax.typeof(atom.val).dtype)
        return None if value.ndim else Origin(None, value.tobytes(), (value.dtype,))

    for equation in jaxpr.eqns:
        source = origin(equation.invars[0]) if len(equation.invars) == 1 else None
        if source and equation.primitive is core.primitives.convert_element_type_p:
            known[equation.outvars[0]] = source._replace(dtypes=(*source.dtypes, equation.params["new_dtype"]))
        elif source and equation.primitive is core.primitives.broadcast_in_dim_p and source.leaf is None:
            known[equation.outvars[0]] = source
        elif source and source.is_zero and equation.params.get("name") == "encode_constant":
            # Zeros as an int8 moment: both its codes and its scales are zeros.
            known |= {var: source._replace(dtypes=(*source.dtypes, var.aval.dtype)) for var in equation.outvars}
    return list(map(origin, jaxpr.outvars))


@functools.lru_cache(maxsize=32)
def depends_on_weights(plan: Plan) -> list[bool]:
    """For each entry of the blueprint, whether its first value does."""
    return reads_inputs(blueprint.first_state.trace(plan, blueprint.moving_shapes(plan)).jaxpr.jaxpr)

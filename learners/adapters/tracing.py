"""Tells a value that a function has computed from one that it has only passed on, as NNX's transforms do."""

from collections.abc import Callable

import jax
from jax.extend import core

from learners.plan import Flat, Key

_MOVES = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "copy", "device_put", "stop_gradient", "name"),
    *("sharding_constraint", "reshard", "mesh_cast", "pvary"),
}


def computed(function: Callable[[], Flat]) -> list[Key]:
    """The keys of its results that come out of an operation other than a move."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    producers = _producers(traced.jaxpr)
    return [key for key, var in zip(sorted(shapes), traced.jaxpr.outvars, strict=True) if not _source(producers, var)]


def _producers(jaxpr: core.Jaxpr) -> dict[core.Var, core.JaxprEqn]:
    return {var: equation for equation in jaxpr.eqns for var in equation.outvars}


def _source(producers: dict[core.Var, core.JaxprEqn], atom: core.Var | core.Literal) -> core.Var | None:
    """The input that a value is a moved copy of."""
    while not isinstance(atom, core.Literal):
        equation = producers.get(atom)
        if equation is None:
            return atom
        position = 0 if equation.primitive.name in _MOVES else _passed_on(equation, equation.outvars.index(atom))
        if position is None:
            return None
        atom = equation.invars[position]
    return None


def _passed_on(equation: core.JaxprEqn, result: int) -> int | None:
    """The operand that a call, a loop or a branch gives back as this result, counted from the end."""
    found: set[int | None] = set()
    for name, value in equation.params.items():
        for body in value if isinstance(value, tuple) else [value]:
            jaxpr = getattr(body, "jaxpr", body)
            if isinstance(jaxpr, core.Jaxpr) and name != "cond_jaxpr" and len(jaxpr.outvars) == len(equation.outvars):
                source = _source(_producers(jaxpr), jaxpr.outvars[result])
                found.add(jaxpr.invars.index(source) - len(jaxpr.invars) if source in jaxpr.invars else None)
    return found.pop() if len(found) == 1 else None

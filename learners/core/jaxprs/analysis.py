"""Traces a function, and answers a question about it from its jaxpr."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from learners.core.arrays.numerics import has_short_range
from learners.core.plan import PyTree, Shape

# These change where a value lies or how it is laid out, but none of its numbers.
_MOVES = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "copy", "device_put", "stop_gradient", "name"),
    *("sharding_constraint", "reshard", "mesh_cast", "pvary"),
}
_CUSTOM_BACKWARD_RULES = ("custom_vjp", "call_hi_primitive")
_GRADIENTS_OF_SLICES = {"pad", "dynamic_update_slice", "scatter-add"}


class Converted(NamedTuple):
    """A function that takes the arrays which it had closed over as an argument."""

    function: Callable[..., PyTree]
    """`function(closure, *arguments)` gives what the original gave for the arguments."""
    closure: list[jax.Array]
    has_effects: bool


def convert_closure(function: Callable[..., PyTree], *arguments: PyTree) -> Converted:
    """Traces a function once, and makes an argument of every array that it closes over.

    `jax.closure_convert` does that only for the arrays that are being differentiated.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    closure = list(traced.consts)
    # Traced again with its closure as arguments, the program holds no array of this trace, which it outlives.
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    program = jaxpr_as_fun(jax.make_jaxpr(evaluate)(closure, *jax.tree.leaves(arguments)))
    structure = jax.tree.structure(shapes)

    def converted(closure: list[jax.Array], *arguments: PyTree) -> PyTree:
        results = program(*closure, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, results)

    return Converted(converted, closure, bool(traced.effects))


def hoist_constants(build: Callable[[], PyTree]) -> tuple[Callable[[list[Any]], list[Any]], list[Any], PyTree]:
    """Splits a function without arguments into the arrays that it has loaded or closed over, and the rest.

    Returns a function from those arrays to the flat results, the arrays, and the shapes of the results. Unlike with
    `convert_closure`, the arrays may be passed with other shardings than they had.
    """
    traced, shapes = jax.make_jaxpr(build, return_shape=True)()
    return functools.partial(jax.core.eval_jaxpr, traced.jaxpr), list(traced.consts), shapes


def has_effects(function: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Returns whether the function has a side effect, such as a callback."""
    return bool(jax.make_jaxpr(function)(*arguments).effects)


def depends_on_arguments(function: Callable[..., PyTree], *arguments: PyTree) -> list[bool]:
    """Returns, for each array that the function returns, whether it is computed from any of the arguments."""
    return _depends_on_inputs(jax.make_jaxpr(function)(*arguments).jaxpr)


def traced_depends_on_arguments(traced: jax.stages.Traced) -> list[bool]:
    """Does what `depends_on_arguments` does, for a jitted function whose trace is at hand."""
    return _depends_on_inputs(traced.jaxpr.jaxpr)


def _depends_on_inputs(jaxpr: Jaxpr) -> list[bool]:
    dependent = {id(variable) for variable in jaxpr.invars}
    for equation in jaxpr.eqns:
        if any(id(operand) in dependent for operand in equation.invars):
            dependent.update(id(result) for result in equation.outvars)
    return [id(result) in dependent for result in jaxpr.outvars]


def only_passes_on(function: Callable[[], PyTree]) -> PyTree:
    """Returns, in the structure of the function's results, whether each is merely an array that it closed over.

    A result may have been transposed, reshaped, resharded or carried through a loop on its way.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    producers = _producers(traced.jaxpr)
    is_passed_on = [_origin(producers, result) is not None for result in traced.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), is_passed_on)


def _producers(jaxpr: Jaxpr) -> dict[Var, JaxprEqn]:
    return {result: equation for equation in jaxpr.eqns for result in equation.outvars}


def _origin(producers: dict[Var, JaxprEqn], value: Var | Literal) -> Var | None:
    """Returns the input of the jaxpr of which this value is a moved copy, or None if it was computed."""
    while not isinstance(value, Literal):
        equation = producers.get(value)
        if equation is None:
            return value
        if equation.primitive.name in _MOVES:
            position: int | None = 0
        else:
            position = _operand_returned(equation, equation.outvars.index(value))
        if position is None:
            return None
        value = equation.invars[position]
    return None


def _operand_returned(equation: JaxprEqn, result_index: int) -> int | None:
    """Returns the operand that a call, a loop or a branch gives back as this result, or None if there is none.

    The position counts from the end, since the first operands of a loop or a branch are not passed to its body.
    """
    params = {name: value for name, value in equation.params.items() if name != "cond_jaxpr"}
    positions: set[int | None] = set()
    for body in jaxprs_in_params(params):
        if len(body.outvars) != len(equation.outvars):
            continue
        origin = _origin(_producers(body), body.outvars[result_index])
        if origin in body.invars:
            positions.add(body.invars.index(origin) - len(body.invars))
        else:
            positions.add(None)
    return positions.pop() if len(positions) == 1 else None


def has_linear_backward_pass(function: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Returns whether a larger cotangent is sure to give gradients that are larger by just as much.

    A custom rule may clip or quantize them, and a type of short range may overflow.
    """
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    for equation in _all_equations(jaxpr):
        if equation.primitive.name.startswith(_CUSTOM_BACKWARD_RULES):
            return False
        dtypes = [getattr(result.aval, "dtype", bool) for result in equation.outvars]
        if any(has_short_range(dtype) for dtype in dtypes):
            return False
    return True


def _all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from _all_equations(body)


def can_add_to_refs(pullback: Callable[[jax.Array], PyTree], cotangent: jax.Array) -> list[bool]:
    """Returns, for each gradient of a pullback, whether a `scan` makes it and could add it to a ref instead.

    The gradient of a slice or a gather does not count: adding it to a ref fails, or wraps an index that was clamped.
    """
    jaxpr = jax.make_jaxpr(pullback)(cotangent).jaxpr
    if jaxpr.effects:  # they may be collectives, whose axis a custom rule for `vmap` could not name
        return [False] * len(jaxpr.outvars)
    return ["scan" in names and names.isdisjoint(_GRADIENTS_OF_SLICES) for names in _last_primitives(jaxpr)]


def _last_primitives(jaxpr: Jaxpr) -> list[set[str]]:
    """Returns, for each result, the names of the primitives that it has passed through since it got its shape."""
    history: dict[int, set[str]] = defaultdict(set)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        bodies = [body for body in jaxprs_in_params(equation.params) if len(body.outvars) == len(equation.outvars)]
        body_histories = [_last_primitives(body) for body in bodies]
        for index, result in enumerate(equation.outvars):
            if bodies:
                earlier = [body_history[index] for body_history in body_histories]
            elif name == "dot_general":
                earlier = []  # a product is a new array, even where it has the shape of a factor
            else:
                earlier = [history[id(operand)] for operand in equation.invars if _shape(operand) == _shape(result)]
            history[id(result)] = {name}.union(*earlier)
    return [history[id(result)] for result in jaxpr.outvars]


def _shape(value: Any) -> Shape | None:
    return getattr(value.aval, "shape", None)

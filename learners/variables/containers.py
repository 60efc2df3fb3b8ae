"""Reads any container of variables as flat leaves, and puts new leaves back into the same container."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata
from jax.experimental.sparse import JAXSparse

from learners.core.arrays import codec
from learners.core.arrays.trees import names
from learners.core.plan import PARAMS, RNGS, Flat, LeafKey, LeafSpec, Plan, PyTree, Shape, label, type_name
from learners.errors import ConfigError, bullets, listing
from learners.variables.learner_state import LearnerState

_PLAIN_ARRAYS = "arrays"
"""The collection of what an `nnx.State` holds outside any variable."""
Box = nnx.Variable | AxisMetadata
Value = Any
"""A leaf as users pass it: an array of JAX or NumPy, a Python scalar, or a `ShapeDtypeStruct` that stands for one."""


EQUINOX_FIX = (
    "For an Equinox model, take `params, static = eqx.partition(model, eqx.is_array)`, pass {'params': params}, "
    "and call `eqx.combine(variables['params'], static)` in the loss."
)


def is_equinox(node: object) -> bool:
    """Whether it is an Equinox module, told without importing Equinox."""
    return any(base.__module__.startswith("equinox.") for base in type(node).__mro__)


def _is_box(node: object) -> bool:
    return isinstance(node, Box) and not isinstance(node, LearnerState)


def collection_of(kind: type) -> str:
    """Linen's name for the collection of an NNX variable type."""
    if not issubclass(kind, nnx.Variable):
        return _PLAIN_ARRAYS
    for base, name in ((nnx.RngState, RNGS), (nnx.Param, PARAMS)):
        if issubclass(kind, base):
            return name
    for parent in kind.__mro__[: kind.__mro__.index(nnx.Variable)]:
        try:
            return nnx.variable_name_from_type(parent)
        except ValueError:
            continue
    return kind.__name__


def _walk(tree: PyTree) -> Iterator[tuple[tuple[str, ...], Value, Box | None]]:
    """Each leaf in pytree order, with its keys (less any box's own) and its outermost box."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        if not _is_box(node):
            yield names(path), node, None
            continue
        for content in jax.tree.leaves(node, is_leaf=lambda child, box=node: child is not box):  # type: ignore[misc]
            for keys, value, _ in _walk(content):
                yield names(path) + keys, value, node


class Variables:
    """A flat view of `{collection: tree}`, or of an `nnx.State`, whose variable types stand for collections."""

    def __init__(self, tree: PyTree, what: str = "variables") -> None:
        tree = nnx.state(tree, graph=True) if isinstance(tree, nnx.Module) else tree
        if not isinstance(tree, Mapping):
            raise ConfigError(
                f"{what} must map collections to pytrees, as in {{'params': ...}}; got {type(tree).__name__}."
                + (f" {EQUINOX_FIX}" if is_equinox(tree) else "")
                + (" Pass its `variables` or `eval_variables()`." if hasattr(tree, "collections") else "")
            )
        self.structure = jax.tree.structure(tree)
        self.leaves: dict[LeafKey, Value] = {}
        self.keys: dict[LeafKey, tuple[str, ...]] = {}
        self.boxes: dict[LeafKey, Box | None] = {}
        typed = isinstance(tree, nnx.State)
        for keys, value, box in _walk(tree):
            if typed:
                collection = collection_of(type(box))
            else:
                collection, keys = RNGS if isinstance(box, nnx.RngState) else keys[0], keys[1:] or ("",)
            key = collection, "/".join(keys)
            if key in self.leaves:
                raise ConfigError(f"Two leaves of the {what} have the path '{label(key)}'. Rename one.")
            self.leaves[key], self.keys[key], self.boxes[key] = value, keys, box

    def rebuild(self, leaves: Mapping[LeafKey, Value]) -> PyTree:
        """The same containers and boxes around these leaves, and around the old ones where there is no new one."""
        return jax.tree.unflatten(self.structure, [leaves.get(key, old) for key, old in self.leaves.items()])

    def _types(self) -> dict[LeafKey, tuple[Shape, np.dtype]]:
        planned = {key: value for key, value in self.leaves.items() if key[0] != RNGS}
        others = [key for key, x in planned.items() if not hasattr(x, "dtype") and not isinstance(x, Number)]
        if others:
            found = listing(f"{label(key)} is a {type(self.leaves[key]).__name__}" for key in others)
            raise ConfigError(f"Every variable must be an array, but {found}. Leave these out. {EQUINOX_FIX}")
        return {key: type_of(value) for key, value in planned.items()}

    def shapes(self) -> list[LeafSpec]:
        """Everything that a plan covers."""
        return [LeafSpec(key[0], self.keys[key], *shape_and_type) for key, shape_and_type in self._types().items()]

    def require_params(self) -> None:
        collections = sorted({collection for collection, _ in self.leaves})
        if collections == [_PLAIN_ARRAYS]:
            raise ConfigError(
                "This `nnx.State` holds bare arrays, so nothing tells which are parameters. In place of "
                "`nnx.Optimizer`, use learners.Optimizer(model, learner); or give it `learner.as_optax()`."
            )
        if PARAMS not in collections:
            raise ConfigError(
                f"The variables have no collection 'params', only: {listing(collections) or 'nothing'}. "
                "Pass {'params': params}, the result of Linen's `init`, or `nnx.state(model)`. "
                "`learner.as_optax()` takes a bare tree of parameters."
            )

    def check(self, plan: Plan) -> None:
        if self._types() != plan.types:
            self.require_params()
            mine = {leaf.key: type_name(leaf.shape, leaf.dtype) for leaf in self.shapes()}
            planned = {key: type_name(*each) for key, each in plan.types.items()}
            differences = [
                f"{label(key)}: {mine.get(key, 'missing')}, but `init` saw {planned.get(key, 'no such leaf')}"
                for key in sorted(mine.keys() | planned.keys())
                if mine.get(key) != planned.get(key)
            ]
            raise ConfigError(
                f"The variables differ from those that the state was made for:{bullets(differences)}\n"
                + _how_to_fit(self._types(), plan.types)
            )


def _how_to_fit(
    given: Mapping[LeafKey, tuple[Shape, np.dtype]], planned: Mapping[LeafKey, tuple[Shape, np.dtype]]
) -> str:
    if given.keys() == planned.keys() and all(len(given[key][0]) > len(planned[key][0]) for key in planned):
        return (
            "They have the further axis of `pmap` or `vmap`. Make this call inside that transform, or take one "
            "member first, as `flax.jax_utils.unreplicate` does."
        )
    unknown = {collection for collection, _ in given} - {collection for collection, _ in planned}
    if unknown:
        return f"Leave out {listing(sorted(unknown))}, or call `init` with all collections."
    return "Call `init` again, or restore a checkpoint with `migrate=True`."


def type_of(value: Value) -> tuple[Shape, np.dtype]:
    if not hasattr(value, "dtype"):
        return (), jnp.result_type(value)
    dtype: Any = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)  # that of a PRNG key too
    return tuple(value.shape), dtype


def read_grads(plan: Plan, grads: PyTree, only: tuple[str, ...]) -> Flat:
    """The gradients of the included learners' variables. Those of others may be absent, and are ignored."""
    _refuse_sparse(grads)
    given = Variables({PARAMS: grads}, "gradients").leaves
    wanted = dict.fromkeys(leaf.variable.key for name in only for leaf in plan.owned[name])
    problems = [f"{label(key)}: no such parameter" for key in given if key not in plan.variables]
    problems += [f"{label(key)}: missing" for key in wanted if key not in given]
    problems += _shape_problems({key: given[key] for key in wanted if key in given}, plan.variables)
    if problems:
        raise ConfigError(f"The gradients must be shaped like variables['params'], and differ:{bullets(problems)}")
    return {key: given[key] for key in wanted}


def _refuse_sparse(grads: PyTree) -> None:
    for path, node in jax.tree.leaves_with_path(grads, is_leaf=lambda node: isinstance(node, JAXSparse)):
        if isinstance(node, JAXSparse):
            name = label((PARAMS, "/".join(names(path))))
            raise ConfigError(f"The gradient of {name} is a sparse {type(node).__name__} array. Pass its `todense()`.")


def read_state_updates(plan: Plan, leaves: Flat, state_updates: PyTree) -> Flat:
    """The state updates that the rules let through, by leaf."""
    given = {} if state_updates is None else Variables(state_updates, "state updates").leaves
    problems = [f"{label(key)}: no such variable" for key in given if key not in leaves]
    problems += _shape_problems({key: value for key, value in given.items() if key in leaves}, leaves)
    if problems:
        form = "" if {x for x, _ in given} & {x for x, _ in leaves} else ", as in {'batch_stats': ...}"
        raise ConfigError(f"The state updates must be a part of the variables{form}, and differ:{bullets(problems)}")
    allowed = [leaf.key for key in given if key[0] != RNGS for leaf in plan.within[key] if leaf.takes_state_updates]
    taken = codec.take(plan, given, [*allowed, *(key for key in given if key[0] == RNGS)])
    if all(given[key] is leaves[key] for key in given if key[0] == PARAMS):  # handed back, with no need to compare
        taken = {key: value for key, value in taken.items() if key[0] != PARAMS}
    return {key: as_array(value) for key, value in taken.items()}


def as_array(value: Value) -> jax.Array:
    """Unlike `jnp.asarray`, this keeps a tracer's identity, by which the adapters tell what a model has written."""
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def _shape_problems(given: Flat, expected: Mapping[LeafKey, Value]) -> list[str]:
    shapes = {key: (type_of(value)[0], type_of(expected[key])[0]) for key, value in given.items()}
    return [f"{label(key)}: shape {a}, but the variable has {b}" for key, (a, b) in shapes.items() if a != b]

"""Reads any container of variables as flat leaves, and puts new leaves back into the same container.

The core knows variables only as a dict from a `LeafKey`, such as `("params", "dense/kernel")`, to an array. Users hold
nested dicts, or an `nnx.State`, and an array may lie in a *box* that carries its metadata: an `nnx.Variable`, or one of
Linen's, such as `nn.Partitioned`. A box adds nothing to a leaf's path.
"""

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

Box = nnx.Variable | AxisMetadata
Value = Any
"""A leaf as users pass it: an array of JAX or NumPy, a Python scalar, or a `ShapeDtypeStruct` that stands for one."""
_LeafTypes = Mapping[LeafKey, tuple[Shape, np.dtype]]

_PLAIN_ARRAYS = "arrays"
"""The collection of the arrays that an `nnx.State` holds outside any variable."""

EQUINOX_FIX = (
    "For an Equinox model, take `params, static = eqx.partition(model, eqx.is_array)`, pass {'params': params}, "
    "and call `eqx.combine(variables['params'], static)` in the loss."
)


class Variables:
    """A flat view of `{collection: tree}`, or of an `nnx.State`, whose variable types stand for collections.

    Args:
        tree: the container. An NNX module stands for its state.
        what: how error messages name the container, such as "gradients".

    Attributes:
        structure: the container's pytree structure.
        leaves: the value of each leaf, in pytree order.
        keys: the parts of each leaf's path.
        boxes: the outermost box around each leaf, or None.
    """

    def __init__(self, tree: PyTree, what: str = "variables") -> None:
        if isinstance(tree, nnx.Module):
            tree = nnx.state(tree, graph=True)
        _require_mapping(tree, what)
        self.structure = jax.tree.structure(tree)
        self.leaves: dict[LeafKey, Value] = {}
        self.keys: dict[LeafKey, tuple[str, ...]] = {}
        self.boxes: dict[LeafKey, Box | None] = {}

        is_nnx_state = isinstance(tree, nnx.State)
        for path_parts, value, box in _walk(tree):
            if is_nnx_state:
                collection = _collection_of(type(box))
            else:
                collection = RNGS if isinstance(box, nnx.RngState) else path_parts[0]
                path_parts = path_parts[1:] or ("",)  # a collection may be a single array
            key = (collection, "/".join(path_parts))
            if key in self.leaves:
                raise ConfigError(f"Two leaves of the {what} have the path '{label(key)}'. Rename one.")
            self.leaves[key] = value
            self.keys[key] = path_parts
            self.boxes[key] = box

    def rebuild(self, leaves: Mapping[LeafKey, Value]) -> PyTree:
        """Returns the same containers and boxes around new leaves. A leaf that `leaves` lacks keeps its value."""
        values = [leaves.get(key, old_value) for key, old_value in self.leaves.items()]
        return jax.tree.unflatten(self.structure, values)

    def shapes(self) -> list[LeafSpec]:
        """Returns a `LeafSpec` for each leaf that a plan covers, which is all but the RNG state."""
        return [LeafSpec(key[0], self.keys[key], shape, dtype) for key, (shape, dtype) in self._types().items()]

    def require_params(self) -> None:
        """Checks that there is a collection `params`."""
        collections = sorted(_collections(self.leaves))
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
        """Checks that the variables have the paths, shapes and dtypes for which the plan was made."""
        types = self._types()
        if types == plan.types:
            return
        self.require_params()
        raise ConfigError(
            f"The variables differ from those that the state was made for:{bullets(_differences(types, plan.types))}\n"
            + _how_to_fit(types, plan.types)
        )

    def _types(self) -> dict[LeafKey, tuple[Shape, np.dtype]]:
        """Returns the shape and dtype of each leaf that a plan covers."""
        leaves = {key: value for key, value in self.leaves.items() if key[0] != RNGS}
        non_arrays = [
            f"{label(key)} is a {type(value).__name__}"
            for key, value in leaves.items()
            if not hasattr(value, "dtype") and not isinstance(value, Number)
        ]
        if non_arrays:
            raise ConfigError(
                f"Every variable must be an array, but {listing(non_arrays)}. Leave these out. {EQUINOX_FIX}"
            )
        return {key: type_of(value) for key, value in leaves.items()}


def is_equinox(node: object) -> bool:
    """Returns whether the node is an Equinox module, without importing Equinox."""
    return any(base.__module__.startswith("equinox.") for base in type(node).__mro__)


def type_of(value: Value) -> tuple[Shape, np.dtype]:
    """Returns the shape and dtype that the value has as a JAX array."""
    if not hasattr(value, "dtype"):
        return (), jnp.result_type(value)
    dtype: Any = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)  # a PRNG key has such a dtype
    return tuple(value.shape), dtype


def as_array(value: Value) -> jax.Array:
    """Converts a value to a JAX array.

    Unlike `jnp.asarray`, this returns the very same tracer. Identity is how we tell what a model has written.
    """
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def _require_mapping(tree: PyTree, what: str) -> None:
    if isinstance(tree, Mapping):
        return
    message = f"{what} must map collections to pytrees, as in {{'params': ...}}; got {type(tree).__name__}."
    if is_equinox(tree):
        message += f" {EQUINOX_FIX}"
    if hasattr(tree, "collections"):  # a TrainState
        message += " Pass its `variables` or `eval_variables()`."
    raise ConfigError(message)


def _walk(tree: PyTree) -> Iterator[tuple[tuple[str, ...], Value, Box | None]]:
    """Yields, for each leaf in pytree order, the parts of its path, its value and its outermost box."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        if not _is_box(node):
            yield names(path), node, None
            continue
        # Stepping over the box leaves its own key, such as `value`, out of the path.
        for content in _children(node):
            for inner_parts, value, _ in _walk(content):
                yield names(path) + inner_parts, value, node


def _is_box(node: object) -> bool:
    return isinstance(node, Box) and not isinstance(node, LearnerState)


def _children(box: Box) -> list[PyTree]:
    return jax.tree.leaves(box, is_leaf=lambda node: node is not box)


def _collection_of(variable_type: type) -> str:
    """Returns Linen's name for the collection of an NNX variable type."""
    if not issubclass(variable_type, nnx.Variable):
        return _PLAIN_ARRAYS
    if issubclass(variable_type, nnx.RngState):
        return RNGS
    if issubclass(variable_type, nnx.Param):
        return PARAMS
    bases = variable_type.__mro__
    for base in bases[: bases.index(nnx.Variable)]:
        try:
            return nnx.variable_name_from_type(base)
        except ValueError:  # Flax has no name for this type
            continue
    return variable_type.__name__


def _collections(leaves: Mapping[LeafKey, object]) -> set[str]:
    return {collection for collection, _ in leaves}


def _differences(given: _LeafTypes, planned: _LeafTypes) -> list[str]:
    """Returns a line for each leaf that is missing, is new, or has another shape or dtype."""
    given_names = {key: type_name(shape, dtype) for key, (shape, dtype) in given.items()}
    planned_names = {key: type_name(shape, dtype) for key, (shape, dtype) in planned.items()}
    lines = []
    for key in sorted(given.keys() | planned.keys()):
        given_name = given_names.get(key, "missing")
        planned_name = planned_names.get(key, "no such leaf")
        if given_name != planned_name:
            lines.append(f"{label(key)}: {given_name}, but `init` saw {planned_name}")
    return lines


def _how_to_fit(given: _LeafTypes, planned: _LeafTypes) -> str:
    """Returns the advice for variables that differ from the planned ones."""
    given_ranks = {key: len(shape) for key, (shape, _) in given.items()}
    planned_ranks = {key: len(shape) for key, (shape, _) in planned.items()}
    if given.keys() == planned.keys() and all(given_ranks[key] > planned_ranks[key] for key in planned):
        return (
            "They have the further axis of `pmap` or `vmap`. Make this call inside that transform, or take one "
            "member first, as `flax.jax_utils.unreplicate` does."
        )
    unknown_collections = _collections(given) - _collections(planned)
    if unknown_collections:
        return f"Leave out {listing(sorted(unknown_collections))}, or call `init` with all collections."
    return "Call `init` again, or restore a checkpoint with `migrate=True`."


def read_grads(plan: Plan, grads: PyTree, only: tuple[str, ...]) -> Flat:
    """Returns the gradients of the variables that the learners in `only` train. Others are ignored, if present."""
    _refuse_sparse(grads)
    given = Variables({PARAMS: grads}, "gradients").leaves
    # A dict, since several leaves may lie in one stacked variable, and their order counts.
    trained_keys = dict.fromkeys(leaf.variable.key for name in only for leaf in plan.owned[name])
    trained_grads = {key: given[key] for key in trained_keys if key in given}

    problems = [f"{label(key)}: no such parameter" for key in given if key not in plan.variables]
    problems += [f"{label(key)}: missing" for key in trained_keys if key not in given]
    problems += _shape_problems(trained_grads, plan.variables)
    if problems:
        raise ConfigError(f"The gradients must be shaped like variables['params'], and differ:{bullets(problems)}")
    return trained_grads


def _refuse_sparse(grads: PyTree) -> None:
    for path, node in jax.tree.leaves_with_path(grads, is_leaf=lambda node: isinstance(node, JAXSparse)):
        if isinstance(node, JAXSparse):
            name = label((PARAMS, "/".join(names(path))))
            raise ConfigError(f"The gradient of {name} is a sparse {type(node).__name__} array. Pass its `todense()`.")


def read_state_updates(plan: Plan, leaves: Flat, state_updates: PyTree) -> Flat:
    """Returns the state updates that the rules let through, by leaf. `leaves` are the variables that they update."""
    given = {} if state_updates is None else Variables(state_updates, "state updates").leaves
    _check_state_updates(given, leaves)

    allowed_keys = []
    rng_keys = []
    for key in given:
        if key[0] == RNGS:  # RNG state lies outside the plan, so no rule holds it back
            rng_keys.append(key)
        else:
            allowed_keys += [leaf.key for leaf in plan.leaves_by_variable[key] if leaf.takes_state_updates]
    allowed = codec.take(plan, given, allowed_keys + rng_keys)

    # Parameters that were all merely handed back are no updates, and their values need not be compared.
    are_params_handed_back = all(given[key] is leaves[key] for key in given if key[0] == PARAMS)
    if are_params_handed_back:
        allowed = {key: value for key, value in allowed.items() if key[0] != PARAMS}
    return {key: as_array(value) for key, value in allowed.items()}


def _check_state_updates(state_updates: Flat, leaves: Flat) -> None:
    """Checks that each state update has the path and the shape of a variable."""
    known = {key: value for key, value in state_updates.items() if key in leaves}
    problems = [f"{label(key)}: no such variable" for key in state_updates if key not in leaves]
    problems += _shape_problems(known, leaves)
    if problems:
        names_a_collection = bool(_collections(state_updates) & _collections(leaves))
        example = "" if names_a_collection else ", as in {'batch_stats': ...}"
        raise ConfigError(f"The state updates must be a part of the variables{example}, and differ:{bullets(problems)}")


def _shape_problems(given: Flat, expected: Mapping[LeafKey, Value]) -> list[str]:
    problems = []
    for key, value in given.items():
        shape, _ = type_of(value)
        expected_shape, _ = type_of(expected[key])
        if shape != expected_shape:
            problems.append(f"{label(key)}: shape {shape}, but the variable has {expected_shape}")
    return problems

"""What a loss function returns, and how its metrics and `aux` are combined over microbatches and replicas."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from learners.core.arrays.numerics import Condition, upcast
from learners.core.plan import PyTree
from learners.errors import ConfigError, suggest

Reduction = Literal["mean", "row_mean", "sum", "max", "min", "rows"]


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a loss function returns when a bare scalar is not enough.

    Attributes:
        value: the mean loss of this batch or microbatch.
        weight: how much that mean covers, such as its number of tokens. Microbatches are averaged by it,
            and one of weight 0 contributes nothing.
        state_updates: new values for some variables, such as the `mutated` collections of Linen's `apply`.
        metrics: scalars to report.
        aux: arrays of any shape. They come back as `metrics["aux"]`, and go to `after_update`.
        reduce: for the name of a metric or of an entry of `aux`, how it is combined over microbatches and replicas:
            "mean" (by weight), "row_mean" (by rows), "sum", "max", "min", or "rows" (the rows of the whole batch in
            order, or its flattened tokens). A scalar is averaged by default, and an array must name its reduction.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> def loss_fn(variables, batch, key):
        ...     errors = (variables["params"]["w"] - batch) ** 2
        ...     return learners.Loss(errors.mean(), metrics={"worst": errors.max()}, reduce={"worst": "max"})
        >>> variables = {"params": {"w": jnp.zeros(())}}
        >>> _, _, metrics = learner.step(loss_fn, variables, learner.init(variables), jnp.array([1.0, 3.0]))
        >>> float(metrics["loss"]), float(metrics["worst"])
        (5.0, 9.0)
    """

    value: ArrayLike
    weight: ArrayLike = 1.0
    state_updates: PyTree = None
    metrics: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    aux: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    reduce: Mapping[str, Reduction] = dataclasses.field(default_factory=dict)


_ARRAY_FIELDS = ("value", "weight", "state_updates", "metrics", "aux")
jax.tree_util.register_pytree_with_keys(
    Loss,
    lambda loss: ([(GetAttrKey(name), getattr(loss, name)) for name in _ARRAY_FIELDS], tuple(loss.reduce.items())),
    lambda reduce, children: Loss(*children, reduce=dict(reduce)),  # type: ignore[misc]
)


def as_loss(result: Loss | ArrayLike) -> Loss:
    if isinstance(result, tuple | list | dict) or result is None:
        raise ConfigError(
            f"A loss function returns a scalar or a `learners.Loss`, not a {type(result).__name__}. "
            "Pass anything else by name: Loss(value, state_updates=mutated, metrics={'accuracy': scalar}, "
            "aux={'logits': array}, reduce={'logits': 'rows'})."
        )
    loss = result if isinstance(result, Loss) else Loss(result)
    if isinstance(loss.weight, Mapping):
        raise ConfigError("A Loss's second field is its `weight`. Name the others: Loss(value, state_updates=...).")
    for name in loss.metrics.keys() & {"loss", "aux"}:
        raise ConfigError(f"The learner already reports {name}. Rename your own metric.")
    for name, value in {"value": loss.value, "weight": loss.weight, **loss.metrics}.items():
        if isinstance(value, Mapping) or jnp.shape(value) != ():
            raise ConfigError(f"The loss's `{name}` must be a scalar. Take its mean or its sum, or pass it in `aux`.")
    _check_aux(loss)
    return loss


def _check_aux(loss: Loss) -> None:
    for field in ("aux", "reduce"):
        if not isinstance(getattr(loss, field), Mapping):
            raise ConfigError(
                f"The loss's `{field}` must be a dict by name, not {type(getattr(loss, field)).__name__}."
            )
    if "loss" in loss.reduce:
        raise ConfigError("reduce: `loss` is always the mean by weight. Report a copy of it under another name.")
    for name, mode in loss.reduce.items():
        if name not in loss.aux and name not in loss.metrics:
            known = [*loss.metrics, *loss.aux]
            raise ConfigError(
                f"reduce: the loss has no metric or entry of `aux` named '{name}'. {suggest(name, known)}"
            )
        if mode not in get_args(Reduction):
            raise ConfigError(f"reduce: there is no reduction {mode!r}. {suggest(mode, get_args(Reduction))}")
        if mode == "rows" and (name in loss.metrics or not all(map(jnp.ndim, jax.tree.leaves(loss.aux[name])))):
            raise ConfigError(f"reduce: '{name}' is a scalar, so it has no rows. Pass an array in `aux`.")


def require_reductions(loss: Loss) -> None:
    """Refuses an array without a `reduce`. Its shape cannot tell whether a mean would mix different examples."""
    for name, tree in loss.aux.items():
        if name not in loss.reduce and any(map(jnp.ndim, jax.tree.leaves(tree))):
            raise ConfigError(
                f"aux: '{name}' is no scalar, so say how microbatches and replicas combine it. Pass "
                f"reduce={{'{name}': 'rows'}} for the rows of all examples, or else 'mean', 'sum', 'max' or 'min'."
            )


Combine = Callable[[Reduction, jax.Array], jax.Array]


@jax.tree_util.register_static
class Modes(tuple[tuple[str, Reduction], ...]):
    """`Loss.reduce`, in a form that passes through JAX's transforms."""


class Reported(NamedTuple):
    metrics: dict[str, jax.Array]
    """`loss` is among them."""
    aux: dict[str, PyTree]
    modes: Modes

    @classmethod
    def of(cls, loss: Loss, dtype: DTypeLike) -> "Reported":
        """Each value has the type that it would have after any number of microbatches."""

        def typed(mode: Reduction, value: jax.Array) -> jax.Array:
            if mode in ("mean", "row_mean"):
                return value.astype(jnp.result_type(upcast(value), float))
            return jnp.sum(value[None], axis=0) if mode == "sum" else value  # a sum widens small integers

        metrics = {name: jnp.asarray(x, dtype) for name, x in {**loss.metrics, "loss": loss.value}.items()}
        return cls(metrics, dict(loss.aux), Modes(loss.reduce.items())).map(typed)

    def map(self, combine: Combine) -> "Reported":
        def each(values: Mapping[str, PyTree]) -> dict[str, PyTree]:
            return {name: one(name, tree) for name, tree in values.items()}

        def one(name: str, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: combine(dict(self.modes).get(name, "mean"), jnp.asarray(x)), tree)

        return Reported(each(self.metrics), each(self.aux), self.modes)


def over_microbatches(reported: Reported, weights: jax.Array, group_count: int) -> Reported:
    """Each array has one more axis in front, for the microbatches. Each of those has so many groups of rows."""

    def combine(mode: Reduction, values: jax.Array) -> jax.Array:
        if mode == "rows":  # microbatch i took the groups i, i + count, ...
            count, rows, *rest = values.shape
            groups = values.reshape(count, group_count, rows // group_count, *rest)
            return groups.swapaxes(0, 1).reshape(count * rows, *rest)
        weight = jnp.expand_dims(weights, range(1, values.ndim))
        if mode == "mean":
            return jnp.sum(masked(weight != 0, mode, weight * values), axis=0) / jnp.sum(weights)
        if mode == "row_mean":
            return jnp.mean(values, axis=0, where=(weight != 0) | jnp.isfinite(values))
        reduce: Callable[..., jax.Array] = getattr(jnp, mode)
        return reduce(masked(weight != 0, mode, values), axis=0)

    return reported.map(combine)


def over_replicas(reported: Reported, axes: tuple[str, ...], share: jax.Array | float, counts: Condition) -> Reported:
    """`share` is this replica's weight, relative to that of the average replica."""

    def combine(mode: Reduction, value: jax.Array) -> jax.Array:
        if mode == "mean":
            return weighted_mean(value, axes, share, counts)
        if mode == "row_mean":
            usable = jnp.logical_or(counts, jnp.isfinite(value)).astype(value.dtype)
            return jnp.asarray(lax.psum(masked(counts, "sum", value), axes) / lax.psum(usable, axes))
        number = lax.stop_gradient(value.astype(jnp.int32) if value.dtype == bool else value)
        if mode == "rows":
            # Unlike that of `all_gather`, the result of a sum is known to be the same everywhere.
            whole = jnp.zeros_like(number, shape=(lax.axis_size(axes) * len(number), *number.shape[1:]))
            placed = lax.dynamic_update_slice_in_dim(whole, number, lax.axis_index(axes) * len(number), 0)
            return jnp.astype(lax.psum(placed, axes), value.dtype)
        collective = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}[mode]
        return jnp.astype(collective(masked(counts, mode, number), axes), value.dtype)

    return reported.map(combine)


def weighted_mean(value: jax.Array, axes: tuple[str, ...], share: jax.Array | float, counts: Condition) -> jax.Array:
    """The mean over replicas, each with its `share`. One that does not count may hold a NaN."""
    return jnp.asarray(lax.pmean(masked(counts, "mean", share * value), axes))


def masked(counts: Condition, mode: Reduction, value: jax.Array) -> jax.Array:
    """What has weight 0 is often 0 / 0. It gives way to the value that changes no result."""
    if counts is True:
        return value
    if mode == "sum":  # the rows count, whatever the loss makes of them
        return jnp.where(counts | jnp.isfinite(value), value, jnp.zeros_like(value))
    neutral: float = 0
    if mode in ("max", "min") and value.dtype == bool:
        neutral = mode == "min"
    elif mode in ("max", "min") and jnp.issubdtype(value.dtype, jnp.integer):
        neutral = jnp.iinfo(value.dtype).min if mode == "max" else jnp.iinfo(value.dtype).max
    elif mode in ("max", "min"):
        neutral = -jnp.inf if mode == "max" else jnp.inf
    return jnp.where(counts, value, jnp.asarray(neutral, value.dtype))


def is_known_to_count(weight: ArrayLike) -> bool:
    return isinstance(weight, int | float) and weight != 0

"""What a loss function returns, and how its metrics and `aux` are combined over microbatches and replicas."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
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


def _flatten(loss: Loss) -> tuple[list[tuple[GetAttrKey, PyTree]], tuple[tuple[str, Reduction], ...]]:
    children = [(GetAttrKey(name), getattr(loss, name)) for name in _ARRAY_FIELDS]
    return children, tuple(loss.reduce.items())


def _unflatten(reduce: tuple[tuple[str, Reduction], ...], children: Iterable[PyTree]) -> Loss:
    return Loss(**dict(zip(_ARRAY_FIELDS, children, strict=True)), reduce=dict(reduce))


jax.tree_util.register_pytree_with_keys(Loss, _flatten, _unflatten)


def as_loss(result: Loss | ArrayLike) -> Loss:
    """Returns what a loss function has returned as a `Loss`, and checks its fields."""
    if isinstance(result, tuple | list | dict) or result is None:
        raise ConfigError(
            f"A loss function returns a scalar or a `learners.Loss`, not a {type(result).__name__}. "
            "Pass anything else by name: Loss(value, state_updates=mutated, metrics={'accuracy': scalar}, "
            "aux={'logits': array}, reduce={'logits': 'rows'})."
        )
    loss = result if isinstance(result, Loss) else Loss(result)
    if isinstance(loss.weight, Mapping):
        raise ConfigError("A Loss's second field is its `weight`. Name the others: Loss(value, state_updates=...).")
    for name in ("loss", "aux"):
        if name in loss.metrics:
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
        if mode == "rows" and (name in loss.metrics or 0 in _ranks(loss.aux[name])):
            raise ConfigError(f"reduce: '{name}' is a scalar, so it has no rows. Pass an array in `aux`.")


def _ranks(tree: PyTree) -> list[int]:
    return [jnp.ndim(array) for array in jax.tree.leaves(tree)]


def require_reductions(loss: Loss) -> None:
    """Refuses an array without a `reduce`. Its shape cannot tell whether a mean would mix different examples."""
    for name, tree in loss.aux.items():
        if name not in loss.reduce and any(rank > 0 for rank in _ranks(tree)):
            raise ConfigError(
                f"aux: '{name}' is no scalar, so say how microbatches and replicas combine it. Pass "
                f"reduce={{'{name}': 'rows'}} for the rows of all examples, or else 'mean', 'sum', 'max' or 'min'."
            )


Combine = Callable[[Reduction, jax.Array], jax.Array]


@jax.tree_util.register_static
class Modes(tuple[tuple[str, Reduction], ...]):
    """`Loss.reduce`, in a form that passes through JAX's transforms."""


class Reported(NamedTuple):
    """What a loss function reports beside its gradients, with the way in which each value is to be combined."""

    metrics: dict[str, jax.Array]
    """`loss` is among them."""
    aux: dict[str, PyTree]
    modes: Modes

    @classmethod
    def of(cls, loss: Loss, dtype: DTypeLike) -> "Reported":
        """Takes the values out of a `Loss`. Each gets the type that it would have after any number of microbatches."""

        def with_final_dtype(mode: Reduction, value: jax.Array) -> jax.Array:
            if mode in ("mean", "row_mean"):
                return value.astype(jnp.result_type(upcast(value), float))
            if mode == "sum":
                return jnp.sum(value[None], axis=0)  # a sum widens small integers
            return value

        scalars = {**loss.metrics, "loss": loss.value}
        metrics = {name: jnp.asarray(scalar, dtype) for name, scalar in scalars.items()}
        return cls(metrics, dict(loss.aux), Modes(loss.reduce.items())).map(with_final_dtype)

    def map(self, function: Combine) -> "Reported":
        """Calls `function(mode, array)` on every metric, and on every array of `aux`."""
        modes = dict(self.modes)

        def map_entry(name: str, tree: PyTree) -> PyTree:
            mode = modes.get(name, "mean")
            return jax.tree.map(lambda value: function(mode, jnp.asarray(value)), tree)

        metrics = {name: map_entry(name, value) for name, value in self.metrics.items()}
        aux = {name: map_entry(name, tree) for name, tree in self.aux.items()}
        return Reported(metrics, aux, self.modes)


def over_microbatches(reported: Reported, sample_weights: jax.Array, group_count: int) -> Reported:
    """Combines values that have the microbatches on their first axis. Each has `group_count` groups of rows."""

    def combine(mode: Reduction, values: jax.Array) -> jax.Array:
        if mode == "rows":  # microbatch i took the groups i, i + count, and so on
            count, rows, *row_shape = values.shape
            groups = values.reshape(count, group_count, rows // group_count, *row_shape)
            return groups.swapaxes(0, 1).reshape(count * rows, *row_shape)
        weights = jnp.expand_dims(sample_weights, range(1, values.ndim))
        has_weight = weights != 0
        if mode == "mean":
            weighted_sum = jnp.sum(masked(has_weight, mode, weights * values), axis=0)
            return weighted_sum / jnp.sum(sample_weights)
        if mode == "row_mean":
            return jnp.mean(values, axis=0, where=has_weight | jnp.isfinite(values))
        reduce: Callable[..., jax.Array] = getattr(jnp, mode)
        return reduce(masked(has_weight, mode, values), axis=0)

    return reported.map(combine)


def over_replicas(
    reported: Reported, axes: tuple[str, ...], share: jax.Array | float, has_weight: Condition
) -> Reported:
    """Combines the values of all replicas. `share` is this replica's weight, divided by their mean weight."""

    def combine(mode: Reduction, value: jax.Array) -> jax.Array:
        if mode == "mean":
            return weighted_mean(value, axes, share, has_weight)
        if mode == "row_mean":
            is_usable = jnp.logical_or(has_weight, jnp.isfinite(value)).astype(value.dtype)
            total = lax.psum(masked(has_weight, "sum", value), axes)
            return jnp.asarray(total / lax.psum(is_usable, axes))
        number = lax.stop_gradient(value.astype(jnp.int32) if value.dtype == bool else value)
        if mode == "rows":
            return jnp.astype(_gather_rows(number, axes), value.dtype)
        collective = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}[mode]
        return jnp.astype(collective(masked(has_weight, mode, number), axes), value.dtype)

    return reported.map(combine)


def _gather_rows(rows: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Joins all replicas' rows by a sum, whose result is typed as the same everywhere. That of `all_gather` is not."""
    zeros = jnp.zeros_like(rows, shape=(lax.axis_size(axes) * len(rows), *rows.shape[1:]))
    placed = lax.dynamic_update_slice_in_dim(zeros, rows, lax.axis_index(axes) * len(rows), 0)
    gathered: jax.Array = lax.psum(placed, axes)
    return gathered


def weighted_mean(
    value: jax.Array, axes: tuple[str, ...], share: jax.Array | float, has_weight: Condition
) -> jax.Array:
    """Returns the mean over the replicas, each times its `share`. A replica without weight may hold a NaN."""
    return jnp.asarray(lax.pmean(masked(has_weight, "mean", share * value), axes))


def masked(has_weight: Condition, mode: Reduction, value: jax.Array) -> jax.Array:
    """Where the weight is 0, replaces the value by one that does not change the reduction. It is often 0 / 0."""
    if has_weight is True:
        return value
    if mode == "sum":  # the rows count, whatever the loss makes of them
        return jnp.where(has_weight | jnp.isfinite(value), value, jnp.zeros_like(value))
    return jnp.where(has_weight, value, jnp.asarray(_neutral(mode, value.dtype), value.dtype))


def _neutral(mode: Reduction, dtype: DTypeLike) -> float:
    if mode not in ("max", "min"):
        return 0
    if jnp.issubdtype(dtype, jnp.bool):
        return mode == "min"
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if mode == "max" else jnp.iinfo(dtype).max
    return -jnp.inf if mode == "max" else jnp.inf


def is_statically_nonzero(sample_weight: ArrayLike) -> bool:
    """Returns whether a weight is a Python number other than 0, and so needs no check in the compiled step."""
    return isinstance(sample_weight, int | float) and sample_weight != 0

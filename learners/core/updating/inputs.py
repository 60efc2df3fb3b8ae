"""What an update is made from: the result of a loss function, and the gradients that follow from it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from learners.core.plan import Flat, PyTree
from learners.core.updating.reductions import Reduction
from learners.errors import ConfigError, suggest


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
            "mean" (by weight, the default), "sum", "max", "min", or "rows" (one for each row of the batch, in order).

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
            "aux={'logits': array})."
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


Statistics = dict[str, dict[str, PyTree]]
"""What parts have observed in the backward pass, by learner and by part."""


class UpdateInputs(NamedTuple):
    grads: Flat
    """By leaf, or by variable."""
    state_updates: Flat
    """By leaf."""
    statistics: Statistics
    hyperparameters: dict[str, jax.Array]
    """The value of each of the config's `inputs`."""
    aux: dict[str, PyTree]
    loss_scale: jax.Array | None = None
    """The one that the gradients were taken under. They are unscaled already."""
    always_finite: jax.Array | None = None
    """False if an earlier microbatch wrote a NaN that a later one covered up."""
    has_weight: jax.Array | None = None
    """False if the whole batch has weight 0."""

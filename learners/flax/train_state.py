"""Defines a subclass of Flax's `TrainState` that a `CompositeLearner` updates, and that holds the step's metrics.

Flax's examples keep batch statistics in a field that a subclass adds, such as `batch_stats: dict`. That works here too,
in one of two ways. If the variables have a collection with that name and those leaves, the field is its *mirror*, and
the two are kept equal. If they have no such collection, only the field holds the statistics, and the learner knows
nothing of them. A field `batch_stats` of that kind is still added to `variables`, and held back on a skipped step.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
from flax import struct
from flax.training import train_state
from jax.typing import ArrayLike

from learners import errors
from learners.core.arrays import trees
from learners.core.arrays.numerics import finite_where_changed
from learners.core.gradients import replicas
from learners.core.gradients.replicas import AxisName
from learners.core.plan import FP8, PARAMS, PyTree
from learners.errors import ConfigError
from learners.flax.packed_metrics import PackedMetrics
from learners.learner import CompositeLearner, LossFunction, Names
from learners.variables.learner_state import LearnerState

_CREATE_FIX = (
    "Call create(apply_fn=..., variables=model.init(...), learner=learners.CompositeLearner(config)). "
    "Or keep Flax's own TrainState, with tx=learner.as_optax()."
)


class TrainState(train_state.TrainState):
    """Flax's TrainState with all of a model's collections, and the last step's metrics. Make one with `create`.

    Subclasses can add fields as usual. A field that has the name of a collection, such as `batch_stats`, is kept equal
    to that collection.

    Attributes:
        step: the number of calls so far, as in Flax. Schedules read the learner's clocks instead.
        apply_fn: the function that was passed to `create`.
        params: the collection `params`.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> variables = {"params": {"w": jnp.zeros(())}}
        >>> ts = learners.TrainState.create(apply_fn=None, variables=variables, learner=learner)
        >>> def loss_fn(variables, batch, key):
        ...     return (variables["params"]["w"] - batch) ** 2
        >>> ts = jax.jit(lambda ts, batch: ts.train_step(loss_fn, batch))(ts, 2.0)
        >>> float(ts.params["w"]), float(ts.metrics["loss"])
        (1.0, 4.0)
    """

    tx: CompositeLearner = struct.field(pytree_node=False)  # type: ignore[assignment]
    """The learner."""
    opt_state: LearnerState  # type: ignore[assignment]
    """The learner's state."""
    collections: PyTree
    """The variables other than `params`."""
    packed_metrics: PackedMetrics
    """The last step's metrics in arrays of fixed size. Read them through `metrics`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            is_field = name not in vars(cls) and "ClassVar" not in str(annotation)
            if is_field and isinstance(getattr(cls, name, None), property):
                raise TypeError(f"A TrainState already has `{name}`. Give the field of {cls.__name__} another name.")
        super().__init_subclass__(**kwargs)
        # Flax gives each subclass a `replace` of its own, so an inherited method would be overwritten.
        cls.replace = _replace_with_mirrors  # type: ignore[assignment, method-assign]

    @classmethod
    @errors.refusing({"params", "tx"}, _CREATE_FIX)
    def create(  # type: ignore[override]
        cls,
        *,
        apply_fn: Callable[..., Any],
        variables: Mapping[str, Any],
        learner: CompositeLearner,
        shardings: PyTree = None,
        **fields: Any,
    ) -> Self:
        """Makes a TrainState at step 0.

        Args:
            apply_fn: usually `model.apply`. It is only kept for your own code.
            variables: all collections, as `model.init` returns them.
            learner: the `CompositeLearner` whose config says how each variable is updated.
            shardings: the variables' shardings, for a traced call on an Auto mesh, which cannot see them.
            **fields: the values of the fields that a subclass adds. A field without a default that is named like a
                collection may be left out, and then starts as that collection.

        Example:
            >>> import jax, jax.numpy as jnp, learners
            >>> from flax import linen as nn
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> model = nn.BatchNorm(use_running_average=False)
            >>> variables = model.init(jax.random.key(0), jnp.ones((2, 1)))
            >>> ts = learners.TrainState.create(apply_fn=model.apply, variables=variables, learner=learner)
            >>> int(ts.step), sorted(ts.variables)
            (0, ['batch_stats', 'params'])
        """
        errors.check_learner(learner)
        state = learner.init(variables, shardings=shardings)
        from_collections = {name: variables[name] for name in _required_subclass_fields(cls) if name in variables}
        fields = from_collections | fields
        ts = cls(
            step=jnp.copy(state.step),  # one buffer cannot be donated twice
            apply_fn=apply_fn,
            tx=learner,
            packed_metrics=PackedMetrics.blank(state),
            **_as_fields(variables, state),
            **fields,
        )
        mirrors = {name: _copy_leaves(fields[name], like=fields[name]) for name in _mirror_names(ts) if name in fields}
        return dataclasses.replace(ts, **mirrors)

    @property
    def learner(self) -> CompositeLearner:
        """Another name for `tx`."""
        return self.tx

    @property
    def variables(self) -> PyTree:
        """All collections, ready for `apply_fn`."""
        return self._with_field_statistics(learner_variables(self))

    @property
    def metrics(self) -> dict[str, Any]:
        """The last step's metrics, as floats. Outside `jit`, reading them waits for that step.

        They are NaN until a step has measured them. If the state is batched, and its members are split between hosts,
        these are the metrics of this host's members.
        """
        metrics = self.packed_metrics.unpack(self.opt_state)
        step = self.opt_state.step
        is_concrete = isinstance(step, jax.Array) and not isinstance(step, jax.core.Tracer)
        if is_concrete and jnp.ndim(step) and step.is_fully_addressable:
            # Flax's `get_metrics` expects the metrics of replicas on their devices, as `pmap` returns them.
            return dict(jax.device_put(metrics, step.sharding))
        return metrics

    @overload
    def train_step(
        self, loss_fn: LossFunction, batch: PyTree = None, *, return_aux: Literal[True], **kwargs: Any
    ) -> tuple[Self, dict[str, PyTree]]: ...
    @overload
    def train_step(self, loss_fn: LossFunction, batch: PyTree = None, **kwargs: Any) -> Self: ...
    def train_step(
        self,
        loss_fn: LossFunction,
        batch: PyTree = None,
        *,
        key: jax.Array | None = None,
        only: Names | None = None,
        axis_name: AxisName = None,
        return_aux: bool = False,
        **kwargs: Any,
    ) -> Self | tuple[Self, dict[str, PyTree]]:
        """Differentiates the loss by the parameters that train, and makes one update.

        Args:
            loss_fn: `loss_fn(variables, batch, key)` returns a scalar or a `Loss`.
            batch: any pytree. With `microbatches`, the first axis of each array is split.
            key: a PRNG key. The loss gets a different one for each call, microbatch and replica, so the same `key` can
                serve a whole run. Without it, the loss gets None. An optimizer that reads `key=` gets one too.
            only: the learner, or learners, to include. The others stand still, and so do their clocks.
            axis_name: the axis, or axes, of `pmap`, `shard_map` or `vmap` along which replicas share a batch. They
                all make the update of their mean. `()` says that there is nothing to average.
            return_aux: whether to return `Loss.aux` too, for which a TrainState has no room.
            **kwargs: new values for fields, or any of the keywords below. Others go to the optimizers that read them.

                - `inputs`: values for the config's `inputs`, which may be traced. One that is left out has its default.
                - `constants`: any pytree or NNX module. The loss gets it as the keyword `constants`, whole in every
                  microbatch, and with no gradient.
                - `after_update`: `after_update(variables, aux)` gets the variables after an accepted update, ahead of
                  the averages, and the loss's `aux`. It returns state updates. If it takes the keywords `step` or
                  `inputs`, it gets the count of earlier updates, or the inputs.
                - `flush`: under `accumulate`, ends the group with this call. It may be traced.

        Returns:
            The new TrainState, whose `metrics` are this step's. With `return_aux=True`, `(train_state, aux)`.

        Example:
            >>> import jax, jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> variables = {"params": {"w": jnp.zeros(())}}
            >>> ts = learners.TrainState.create(apply_fn=None, variables=variables, learner=learner)
            >>> def loss_fn(variables, batch, key):
            ...     errors = variables["params"]["w"] - batch
            ...     return learners.Loss(jnp.mean(errors**2), metrics={"worst": jnp.abs(errors).max()})
            >>> train_step = jax.jit(lambda ts, batch: ts.train_step(loss_fn, batch))
            >>> ts = train_step(ts, jnp.array([1.0, 3.0]))
            >>> float(ts.params["w"]), float(ts.metrics["loss"]), float(ts.metrics["worst"])
            (1.0, 5.0, 3.0)
        """
        fields, extra_args = self._split_keywords(kwargs)
        variables, state, metrics = self.tx.step(
            loss_fn,
            learner_variables(self),
            self.opt_state,
            batch,
            key=key,
            only=only,
            axis_name=axis_name,
            **extra_args,
        )
        aux = metrics.pop("aux", {})
        ts = self._after_step(variables, state, metrics, fields, unchanged_mirrors={})
        return (ts, aux) if return_aux else ts

    def apply_gradients(  # type: ignore[override]
        self,
        *,
        grads: PyTree,
        state_updates: PyTree = None,
        only: Names | None = None,
        axis_name: AxisName = None,
        **kwargs: Any,
    ) -> Self:
        """Makes one update from your own gradients.

        Args:
            grads: shaped like `params`. Leaves that do not train in this call may be None or absent. For Flax's fp8
                layers, pass a dict with the gradients of `params` and of `_overwrite_with_gradient`, as in Flax.
            state_updates: new values for a part of the variables, such as `{"batch_stats": ...}`.
            only: the learner, or learners, to include. The others stand still, and so do their clocks.
            axis_name: the axis, or axes, of `pmap`, `shard_map` or `vmap` along which replicas share a batch. They
                all make the update of their mean. `()` says that there is nothing to average.
            **kwargs: state updates under the name of their collection, such as `batch_stats=`; new values for fields;
                or any of the keywords below. Others go to the optimizers that read them.

                - `value`: the loss. It becomes `metrics["loss"]`, and goes to an optimizer that needs it.
                - `inputs`: values for the config's `inputs`, which may be traced. One that is left out has its default.
                - `after_update`: `after_update(variables, aux)` gets the variables after an accepted update, ahead of
                  the averages, and an empty `aux`. It returns state updates. If it takes the keywords `step` or
                  `inputs`, it gets the count of earlier updates, or the inputs.
                - `weight`: how much data the gradients stand for. Accumulated calls and replicas are averaged by it.
                - `flush`: under `accumulate`, ends the group with this call. It may be traced.

        Returns:
            The new TrainState, whose `metrics` are this step's.

        Example:
            >>> import jax, jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> variables = {"params": {"w": jnp.zeros(())}}
            >>> ts = learners.TrainState.create(apply_fn=None, variables=variables, learner=learner)
            >>> loss, grads = jax.value_and_grad(lambda params: (params["w"] - 2) ** 2)(ts.params)
            >>> ts = ts.apply_gradients(grads=grads, value=loss)
            >>> float(ts.params["w"]), float(ts.metrics["loss"])
            (1.0, 4.0)
        """
        collection_updates = {name: kwargs.pop(name) for name in self.collections if name in kwargs}
        if collection_updates:
            self._check_fields_are_mirrors(collection_updates)
            state_updates = {**(state_updates or {}), **collection_updates}
        if isinstance(grads, Mapping) and FP8 in grads:  # Flax's convention for fp8 models
            state_updates = {**(state_updates or {}), FP8: grads[FP8]}
            grads = grads[PARAMS]
        fields, extra_args = self._split_keywords(kwargs)

        variables, state, metrics = self.tx.update(
            learner_variables(self),
            self.opt_state,
            grads,
            state_updates=state_updates,
            only=only,
            axis_name=axis_name,
            **extra_args,
        )
        if extra_args.get("value") is not None:
            sample_weight = extra_args.get("weight", 1)
            axes = replicas.read(axis_name)
            metrics["loss"] = replicas.mean_loss(extra_args["value"], sample_weight, axes, state.plan.real)

        has_hook = extra_args.get("after_update")  # which may have written any collection
        written = self.collections if has_hook else (state_updates or {})
        unchanged_mirrors = {name: getattr(self, name) for name in _mirror_names(self) if name not in written}
        return self._after_step(variables, state, metrics, fields, unchanged_mirrors)

    def eval_variables(self, *, average: str | None = None) -> PyTree:
        """Returns all collections with the weights to evaluate, ready for `apply_fn`.

        Leaves that have no such version are the live ones. All keep their dtypes and shardings.

        Args:
            average: the name of one of the config's `averages`. Without it, the weights are those that lookahead,
                schedule-free or SAM keep for evaluation, or else the live ones.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> config = {"rules": [{"learner": "a"}], "learners": {"a": sgd}, "averages": {"ema": {"decay": 0.5}}}
            >>> learner = learners.CompositeLearner(config)
            >>> variables = {"params": {"w": jnp.zeros(())}}
            >>> ts = learners.TrainState.create(apply_fn=None, variables=variables, learner=learner)
            >>> ts = ts.apply_gradients(grads={"w": -4.0})
            >>> float(ts.params["w"]), float(ts.eval_variables(average="ema")["params"]["w"])
            (1.0, 0.5)
        """
        variables = self.tx.eval_variables(learner_variables(self), self.opt_state, average=average)
        return self._with_field_statistics(variables)

    def with_state(self, variables: PyTree, state: LearnerState, **fields: Any) -> Self:
        """Returns this TrainState with other variables and another learner state, such as from `reset` or `adopt`.

        `step` stays, unless the new state has counted steps of its own, as one from `adopt` has. Metrics that only a
        step can measure, such as the loss, are NaN until the next one.

        Args:
            variables: all collections.
            state: the learner's state for these variables.
            **fields: new values for other fields, such as `step`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> config = {"rules": [{"learner": "a"}], "learners": {"a": sgd}, "averages": {"ema": {"decay": 0.5}}}
            >>> learner = learners.CompositeLearner(config)
            >>> variables = {"params": {"w": jnp.zeros(())}}
            >>> ts = learners.TrainState.create(apply_fn=None, variables=variables, learner=learner)
            >>> ts = ts.apply_gradients(grads={"w": -4.0})
            >>> variables, state = learner.reset(ts.variables, ts.opt_state, "a", weights_from="ema")
            >>> ts = ts.with_state(variables, state)  # go on from the average
            >>> int(ts.step), float(ts.params["w"])
            (1, 0.5)
        """
        planned_collections = {collection for collection, _ in state.plan.variables}
        has_unplanned_statistics = "batch_stats" in variables.keys() - planned_collections
        if has_unplanned_statistics and "batch_stats" not in self.collections:  # they belong in the field
            fields.setdefault("batch_stats", variables["batch_stats"])
            variables = _without_collection(variables, "batch_stats")
        if "step" not in fields:
            fields["step"] = self._step_for(state)
        changes = _as_fields(variables, state) | {"packed_metrics": PackedMetrics.blank(state)} | fields
        return self.replace(**changes)

    def _step_for(self, state: LearnerState) -> jax.Array:
        """Returns the `step` that goes with another learner state."""
        old_count = self.opt_state.step
        if isinstance(old_count, jax.ShapeDtypeStruct) or _is_donated(old_count):
            return jnp.copy(state.step)
        keeps_step = (state.step == 0) | (state.step == old_count)
        return jnp.where(keeps_step, self.step, state.step)

    def _with_field_statistics(self, variables: PyTree) -> PyTree:
        """Adds the `batch_stats` that only a field holds. The learner does not know them, but the model needs them."""
        statistics = getattr(self, "batch_stats", None)
        if "batch_stats" in variables or not jax.tree.leaves(statistics):
            return variables
        return _with_collection(variables, "batch_stats", statistics)

    def _check_fields_are_mirrors(self, collection_names: Iterable[str]) -> None:
        """Checks that a field with the name of one of these collections would follow an update of it."""
        mirror_names = _mirror_names(self)
        for name in collection_names:
            if name in self.__dataclass_fields__ and name not in mirror_names:
                raise ConfigError(
                    f"The field `{name}` is not shaped like the collection of that name, so it would not be updated. "
                    f"Create the TrainState with {name}=variables['{name}'], or rename the field."
                )

    def _split_keywords(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the keywords that name a field, and the others, which are for the learner."""
        fields = {name: value for name, value in kwargs.items() if name in self.__dataclass_fields__}
        extra_args = {name: value for name, value in kwargs.items() if name not in fields}
        return fields, extra_args

    def _after_step(
        self,
        variables: PyTree,
        state: LearnerState,
        metrics: Mapping[str, ArrayLike],
        fields: dict[str, Any],
        unchanged_mirrors: Mapping[str, PyTree],
    ) -> Self:
        """Returns the TrainState with the results of a step, and with the `fields` that the caller replaces.

        `unchanged_mirrors` mirror collections that the step did not write. They keep the values that they have.
        """
        packed_metrics = PackedMetrics.pack(state, metrics)
        ts = self.with_state(variables, state, step=self.step + 1, packed_metrics=packed_metrics, **unchanged_mirrors)
        if "batch_stats" in fields and "batch_stats" not in self.collections:
            old_statistics = self.batch_stats  # type: ignore[attr-defined]
            fields["batch_stats"] = _accept_statistics(fields["batch_stats"], old_statistics, metrics)
        return ts.replace(**fields)


def learner_variables(ts: TrainState) -> PyTree:
    """Returns the collections that the learner works on, without any statistics that only a field holds."""
    return _with_collection(ts.collections, PARAMS, ts.params)


def _with_collection(variables: PyTree, name: str, collection: PyTree) -> PyTree:
    return type(variables)({**variables, name: collection})  # a FrozenDict stays one


def _without_collection(variables: PyTree, name: str) -> PyTree:
    return type(variables)({other: collection for other, collection in variables.items() if other != name})


def _as_fields(variables: PyTree, state: LearnerState) -> dict[str, Any]:
    """Returns the fields in which a TrainState holds these variables and this learner state."""
    return {"params": variables[PARAMS], "collections": _without_collection(variables, PARAMS), "opt_state": state}


def _required_subclass_fields(cls: type[TrainState]) -> list[str]:
    """Returns the names of the fields that a subclass adds without a default."""
    names = []
    for field in dataclasses.fields(cls):
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        if field.name not in TrainState.__dataclass_fields__ and not has_default:
            names.append(field.name)
    return names


def _is_donated(value: ArrayLike) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.is_deleted()


def _accept_statistics(new: PyTree, old: PyTree, metrics: Mapping[str, ArrayLike]) -> PyTree:
    """Returns the new statistics for a field, or the old ones if the step was skipped or the new ones are not finite.

    The learner does not guard statistics that only a field holds, and a NaN would stay in them for good.
    """
    if _leaf_paths(new) != _leaf_paths(old):
        return new
    old_arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(old)]
    old = jax.tree.unflatten(jax.tree.structure(new), old_arrays)  # only one of the two may be a FrozenDict
    is_accepted = jnp.logical_and(metrics["skipped"] == 0, finite_where_changed(new, old))
    return jax.tree.map(lambda new_leaf, old_leaf: jnp.where(is_accepted, new_leaf, old_leaf), new, old)


def _mirror_names(ts: TrainState) -> list[str]:
    """Returns the fields of a subclass that have the name and the leaves of a collection."""
    if not isinstance(ts.collections, Mapping):
        return []
    subclass_fields = ts.__dataclass_fields__.keys() - TrainState.__dataclass_fields__.keys()
    names = sorted(subclass_fields & ts.collections.keys())
    return [name for name in names if _leaf_paths(getattr(ts, name)) == _leaf_paths(ts.collections[name])]


def _leaf_paths(tree: PyTree) -> list[tuple[str, ...]]:
    return [trees.names(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _copy_leaves(source: PyTree, like: PyTree) -> PyTree:
    """Returns copies of the leaves of `source`, in the containers of `like`.

    A mirror cannot share its collection's arrays, because one buffer cannot be donated twice.
    """
    leaves = [jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in jax.tree.leaves(source)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _replace_with_mirrors(self: TrainState, **changes: Any) -> TrainState:
    """Returns a copy with some fields replaced, in which a collection and its mirror follow each other.

    Given both, as by a restore, it keeps both. The first release let them drift apart, and either may be the true one.
    """
    ts = dataclasses.replace(self, **changes)
    for name in _mirror_names(ts):
        mirror = getattr(ts, name)
        collection = ts.collections[name]
        if "collections" in changes and name not in changes:
            ts = dataclasses.replace(ts, **{name: _copy_leaves(collection, like=mirror)})
        elif name in changes and "collections" not in changes:
            collections = _with_collection(ts.collections, name, _copy_leaves(mirror, like=collection))
            ts = dataclasses.replace(ts, collections=collections)
    return ts

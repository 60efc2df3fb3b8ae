"""A Flax `TrainState` that is driven by a `CompositeLearner`, and holds its metrics."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.training import train_state
from jax.typing import ArrayLike

from learners import errors
from learners.core.arrays import trees
from learners.core.arrays.numerics import finite_where_changed
from learners.core.gradients import replicas
from learners.core.gradients.accumulation import groups_of
from learners.core.gradients.replicas import AxisName
from learners.core.plan import FP8, PARAMS, PyTree
from learners.core.update import metrics as core_metrics
from learners.errors import ConfigError
from learners.learner import CompositeLearner, LossFunction, Names
from learners.variables.learner_state import LearnerState

_OWN_METRICS = 64
_NAME_BYTES = 2048
_NO_LOSS = b"\xff"
"""The last byte of the names, after an update that was given no loss. UTF-8 has no such byte."""


@dataclasses.dataclass(frozen=True)
class _Hint:
    """The names, for traced code, which cannot read their array. All hints are equal, so the structure stays."""

    names: bytes = dataclasses.field(default=bytes(_NAME_BYTES), compare=False, repr=False)


class PackedMetrics(struct.PyTreeNode):
    """Metrics in two arrays of fixed size.

    A dict would gain the loss function's own metrics in the first step. That change of structure would cost a
    second compilation, and break `scan`, `out_shardings` and restoring into a new TrainState.
    """

    values: jax.Array
    """The learner's metrics in the plan's order, then the loss function's. `skipped` holds the reason."""
    names: jax.Array | np.ndarray
    """The names of those that follow the plan's, in UTF-8, each ended by a zero."""
    hint: _Hint = struct.field(pytree_node=False, default=_Hint())

    @classmethod
    def of(cls, state: LearnerState, metrics: Mapping[str, ArrayLike]) -> Self:
        fixed, further = _fixed_names(state), core_metrics.further_names(state.plan)
        own = sorted(metrics.keys() - {*fixed, *further, "skip_reason", "total_skips", "updated"})
        text = "".join(f"{name}\0" for name in own).encode()
        if len(own) > _OWN_METRICS or len(text) > _NAME_BYTES:
            raise ConfigError(
                f"A TrainState holds up to {_OWN_METRICS} metrics of your own, named in {_NAME_BYTES} bytes. "
                "`learner.step` returns any number."
            )
        for name in further:
            if len(own) < _OWN_METRICS and len(text) + len(name.encode()) + 1 < _NAME_BYTES:
                own, text = [*own, name], text + f"{name}\0".encode()
        text = text.ljust(_NAME_BYTES, b"\0") if "loss" in metrics else text.ljust(_NAME_BYTES - 1, b"\0") + _NO_LOSS
        metrics = {"loss": 0, **metrics, "skipped": metrics["skip_reason"]}
        values = jnp.array([metrics[name] for name in (*fixed, *own)], state.plan.real)
        return cls(jnp.pad(values, (0, _OWN_METRICS - len(own))), np.frombuffer(text, np.uint8), _Hint(text))

    @classmethod
    def blank(cls, state: LearnerState) -> Self:
        """Zeros, derived from the step so as to lie on the same devices."""
        zero = jnp.expand_dims(state.step * 0, -1)  # the step has axes if the state is batched
        values = jnp.repeat(zero.astype(state.plan.real), len(_fixed_names(state)) + _OWN_METRICS, axis=-1)
        return cls(values, jnp.repeat(zero.astype(jnp.uint8), _NAME_BYTES, axis=-1))

    def unpack(self, state: LearnerState) -> dict[str, Any]:
        values, names = _as_read(self.values), _as_read(self.names).reshape(-1, _NAME_BYTES)[0]
        text = self.hint.names if isinstance(names, jax.core.Tracer) else names.tobytes()
        own = [name for name in text.removesuffix(_NO_LOSS).decode().split("\0") if name]
        stored = {name: values[..., index][()] for index, name in enumerate((*_fixed_names(state), *own))}
        if isinstance(names, jax.core.Tracer):  # a compiled function may since have been given another loss's
            is_current = jnp.all(names == np.frombuffer(text, np.uint8))
            stored |= {name: jnp.where(is_current, stored[name], jnp.nan) for name in own}
            stored["loss"] = jnp.where(names[-1] == 0, stored["loss"], jnp.nan)
        elif text.endswith(_NO_LOSS):
            del stored["loss"]
        reason, step = stored["skipped"], _as_read(state.step)
        waited = sum(_as_read(group.waited) for group in groups_of(state.learners))
        counts = {
            "skipped": reason != 0,
            "skip_reason": reason,
            "consecutive_skips": _as_read(state.consecutive_skips),
            "total_skips": step - _as_read(state.applied) - waited,
        }
        # After `create`, a restore or `with_state` nothing has been measured, and a loss of 0 would pass for the best.
        is_blank = ~(values.any(axis=-1) | names.any())
        where = jnp.where if isinstance(is_blank, jax.core.Tracer) else np.where
        measured = {name: where(is_blank, np.nan, x)[()] for name, x in stored.items() if name != "updated"}
        metrics = {"updated": (reason == 0) & (step > 0)} | stored | measured | counts
        return {name: x.astype(values.dtype) for name, x in metrics.items()}


def _as_read(array: ArrayLike) -> jax.Array | np.ndarray:
    """On the host, unless it is traced. Of members that are split between hosts, it gives this host's."""
    if isinstance(array, jax.core.Tracer):
        return array
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    values, is_here = np.zeros(array.shape, array.dtype), np.zeros(array.shape, bool)
    for shard in array.addressable_shards:
        values[shard.index] = shard.data
        is_here[shard.index] = True
    return values[np.ix_(*map(np.unique, is_here.nonzero()))]


def _fixed_names(state: LearnerState) -> list[str]:
    return ["loss", *core_metrics.names(state.plan)]


_CREATE = (
    "Call create(apply_fn=..., variables=model.init(...), learner=learners.CompositeLearner(config)). "
    "Or keep Flax's own TrainState, with tx=learner.as_optax()."
)


class TrainState(train_state.TrainState):
    """Flax's TrainState with all of a model's collections, and the last step's metrics.

    `tx` is the learner, and `opt_state` its state. Subclasses can add fields as usual. A field that has the name of a
    collection, such as `batch_stats`, is kept equal to it.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> ts = learners.TrainState.create(apply_fn=None, variables={"params": {"w": jnp.zeros(())}}, learner=learner)
        >>> def loss_fn(variables, batch, key):
        ...     return (variables["params"]["w"] - batch) ** 2
        >>> ts = jax.jit(lambda ts, batch: ts.train_step(loss_fn, batch))(ts, 2.0)
        >>> float(ts.params["w"]), float(ts.metrics["loss"])
        (1.0, 4.0)
    """

    tx: CompositeLearner = struct.field(pytree_node=False)  # type: ignore[assignment]
    opt_state: LearnerState  # type: ignore[assignment]
    collections: PyTree
    """The variables other than `params`."""
    packed_metrics: PackedMetrics

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            is_field = name not in vars(cls) and "ClassVar" not in str(annotation)
            if is_field and isinstance(getattr(cls, name, None), property):
                raise TypeError(f"A TrainState already has `{name}`. Give the field of {cls.__name__} another name.")
        super().__init_subclass__(**kwargs)
        # Flax gives each subclass a `replace` of its own.
        cls.replace = _replace_with_mirrors  # type: ignore[assignment, method-assign]

    @classmethod
    @errors.refusing({"params", "tx"}, _CREATE)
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
            shardings: is passed on to `learner.init`.
            **fields: those that a subclass adds. A required one that is named like a collection starts as that.
        """
        errors.check_learner(learner)
        state = learner.init(variables, shardings=shardings)
        own = (x for x in dataclasses.fields(cls) if x.name not in TrainState.__dataclass_fields__)
        required = (x.name for x in own if x.default is x.default_factory is dataclasses.MISSING)
        fields = {name: variables[name] for name in required if name in variables} | fields
        made = cls(
            step=jnp.copy(state.step),  # one buffer cannot be donated twice
            apply_fn=apply_fn,
            tx=learner,
            packed_metrics=PackedMetrics.blank(state),
            **_fields(variables, state),
            **fields,
        )
        copies = {name: _copied_into(fields[name], fields[name]) for name in _mirrors(made) if name in fields}
        return dataclasses.replace(made, **copies)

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

        They are NaN until a step has measured them. Of members that are split between hosts, they are this host's.
        """
        metrics, count = self.packed_metrics.unpack(self.opt_state), self.opt_state.step
        is_concrete = isinstance(count, jax.Array) and not isinstance(count, jax.core.Tracer)
        if is_concrete and jnp.ndim(count) and count.is_fully_addressable:
            return dict(jax.device_put(metrics, count.sharding))  # as `pmap` returns them, for Flax's `get_metrics`
        return metrics

    def apply_gradients(  # type: ignore[override]
        self,
        *,
        grads: PyTree,
        state_updates: PyTree = None,
        only: Names | None = None,
        axis_name: AxisName = None,
        **kwargs: Any,
    ) -> Self:
        """`learner.update`. Keywords may name a collection to update or a field to replace; the rest go to it."""
        named = {name: kwargs.pop(name) for name in self.collections if name in kwargs}
        for name in named.keys() & self.__dataclass_fields__.keys() - {*_mirrors(self)}:
            raise ConfigError(
                f"The field `{name}` is not shaped like the collection of that name, so it would not be updated. "
                f"Create the TrainState with {name}=variables['{name}'], or rename the field."
            )
        if named:
            state_updates = {**(state_updates or {}), **named}
        if isinstance(grads, Mapping) and FP8 in grads:  # Flax's convention for fp8 models
            grads, state_updates = grads[PARAMS], {**(state_updates or {}), FP8: grads[FP8]}
        fields, extra = self._sort(kwargs)
        given = learner_variables(self)
        variables, state, metrics = self.tx.update(
            given, self.opt_state, grads, state_updates=state_updates, only=only, axis_name=axis_name, **extra
        )
        if extra.get("value") is not None:
            weight, axes = extra.get("weight", 1), replicas.read(axis_name)
            metrics["loss"] = replicas.mean_loss(extra["value"], weight, axes, state.plan.real)
        written = self.collections if extra.get("after_update") else state_updates or {}
        untouched = {name: getattr(self, name) for name in _mirrors(self) if name not in written}
        return self._after(variables, state, metrics, fields, untouched)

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
        """`learner.step`, with `loss_fn(variables, batch, key)`.

        Keywords replace fields, or else go to `step`, as `inputs` and `after_update` do. A TrainState has no room for
        `Loss.aux`: with `return_aux=True`, this returns `(train_state, aux)`.
        """
        fields, extra = self._sort(kwargs)
        variables, state, metrics = self.tx.step(
            loss_fn, learner_variables(self), self.opt_state, batch, key=key, only=only, axis_name=axis_name, **extra
        )
        aux = metrics.pop("aux", {})
        stepped = self._after(variables, state, metrics, fields, untouched={})
        return (stepped, aux) if return_aux else stepped

    def eval_variables(self, *, average: str | None = None) -> PyTree:
        """All collections, with the weights to evaluate. See `CompositeLearner.eval_variables`."""
        variables = self.tx.eval_variables(learner_variables(self), self.opt_state, average=average)
        return self._with_field_statistics(variables)

    def _with_field_statistics(self, variables: PyTree) -> PyTree:
        """The learner knows nothing of `batch_stats` that only a field holds, but the model needs them."""
        if "batch_stats" in variables or not jax.tree.leaves(getattr(self, "batch_stats", None)):
            return variables
        return type(variables)({**variables, "batch_stats": self.batch_stats})  # type: ignore[attr-defined]

    def with_state(self, variables: PyTree, state: LearnerState, **fields: Any) -> Self:
        """This TrainState around other variables and another learner state, such as from `reset` or `adopt`.

        `step` stays, unless the new state has counted steps of its own, as one from `adopt` has.
        """
        planned = {collection for collection, _ in state.plan.variables}
        if "batch_stats" in variables.keys() - planned and "batch_stats" not in self.collections:  # those of a field
            fields = {"batch_stats": variables["batch_stats"]} | fields
            variables = type(variables)({name: tree for name, tree in variables.items() if name != "batch_stats"})
        if "step" not in fields:
            own = self.opt_state.step
            if isinstance(own, jax.ShapeDtypeStruct) or _is_donated(own):
                fields["step"] = jnp.copy(state.step)
            else:
                fields["step"] = jnp.where((state.step == 0) | (state.step == own), self.step, state.step)
        return self.replace(**_fields(variables, state) | {"packed_metrics": PackedMetrics.blank(state)} | fields)

    def _sort(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        fields = {name: value for name, value in kwargs.items() if name in self.__dataclass_fields__}
        return fields, {name: value for name, value in kwargs.items() if name not in fields}

    def _after(
        self,
        variables: PyTree,
        state: LearnerState,
        metrics: Mapping[str, ArrayLike],
        fields: dict[str, Any],
        untouched: Mapping[str, PyTree],
    ) -> Self:
        """`untouched` are mirrors of collections that the step did not write."""
        packed = PackedMetrics.of(state, metrics)
        stepped = self.with_state(variables, state, step=self.step + 1, packed_metrics=packed, **untouched)
        if "batch_stats" in fields and "batch_stats" not in self.collections:
            fields["batch_stats"] = _unless_skipped(fields["batch_stats"], self.batch_stats, metrics)  # type: ignore[attr-defined]
        return stepped.replace(**fields)


def learner_variables(ts: TrainState) -> PyTree:
    """The collections that its learner was made for."""
    return type(ts.collections)({**ts.collections, PARAMS: ts.params})


def _is_donated(value: ArrayLike) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.is_deleted()


def _unless_skipped(new: PyTree, old: PyTree, metrics: Mapping[str, ArrayLike]) -> PyTree:
    """For statistics that the learner does not hold. A NaN would stay in them for good."""
    if _leaf_paths(new) != _leaf_paths(old):
        return new
    old = jax.tree.unflatten(jax.tree.structure(new), map(jnp.asarray, jax.tree.leaves(old)))  # may be a FrozenDict
    accepted = jnp.logical_and(metrics["skipped"] == 0, finite_where_changed(new, old))
    return jax.tree.map(lambda after, before: jnp.where(accepted, after, before), new, old)


def _fields(variables: PyTree, state: LearnerState) -> dict[str, Any]:
    others = type(variables)({name: tree for name, tree in variables.items() if name != PARAMS})
    return {"params": variables[PARAMS], "collections": others, "opt_state": state}


def _mirrors(ts: TrainState) -> list[str]:
    """The fields of a subclass that have the name and the leaves of a collection."""
    own_fields = ts.__dataclass_fields__.keys() - TrainState.__dataclass_fields__.keys()
    named = own_fields & ts.collections.keys() if isinstance(ts.collections, Mapping) else set()
    return [name for name in sorted(named) if _leaf_paths(getattr(ts, name)) == _leaf_paths(ts.collections[name])]


def _leaf_paths(tree: PyTree) -> list[tuple[str, ...]]:
    return [trees.names(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _copied_into(container: PyTree, source: PyTree) -> PyTree:
    """Copies, because one buffer cannot be donated twice."""
    leaves = [jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in jax.tree.leaves(source)]
    return jax.tree.unflatten(jax.tree.structure(container), leaves)


def _replace_with_mirrors(self: TrainState, **changes: Any) -> TrainState:
    """`replace`, where a collection and the field that mirrors it follow each other.

    Given both, as by a restore, it keeps both. The first release let them drift apart, and either may be the true one.
    """
    new = dataclasses.replace(self, **changes)
    for name in _mirrors(new):
        field, collection = getattr(new, name), new.collections[name]
        if "collections" in changes and name not in changes:
            new = dataclasses.replace(new, **{name: _copied_into(field, collection)})
        elif name in changes and "collections" not in changes:
            collections = type(new.collections)({**new.collections, name: _copied_into(collection, field)})
            new = dataclasses.replace(new, collections=collections)
    return new

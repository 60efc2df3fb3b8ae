"""Defines `Optimizer`, which trains an NNX model in place.

An NNX forward pass overwrites variables such as batch statistics before the step is known to be good. `train_step` runs
it on a copy of the model, but `update` comes too late for that. So the Optimizer keeps the *accepted statistics*: those
variables as the last accepted step left them. `update` starts from these, and treats the model's as state updates.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from learners import errors
from learners.config.selector import Selection
from learners.core.gradients import replicas
from learners.core.gradients.replicas import AxisName
from learners.core.plan import FP8, PARAMS, Flat, LeafKey, Plan, PyTree, by_collection
from learners.core.planning import state_spec
from learners.core.state import Slot
from learners.core.update import extra_args
from learners.core.update.metrics import Metrics
from learners.errors import ConfigError
from learners.flax import late_loads
from learners.flax.nnx_variables import ModelLoss, ModelView
from learners.learner import CompositeLearner, Names
from learners.variables.constants import NNX_RNGS_FIX, with_constants
from learners.variables.containers import EQUINOX_FIX, Value, Variables, is_equinox
from learners.variables.learner_state import (
    LearnerState,
    arrays_of,
    assemble,
    is_variable,
    nnx_annotation,
    partition_specs,
)
from learners.variables.modules import find_ties, join_path

M = TypeVar("M", bound=nnx.Module)

_eval_models = weakref.WeakValueDictionary[int, nnx.Module]()


def is_eval_model(model: nnx.Module) -> bool:
    """Returns whether `eval_model` made the model, whose statistics are then not those of the model that trains."""
    return id(model) in _eval_models


class WithStatistics(NamedTuple):
    """The `opt_state` for a model with statistics. Trainers save nothing else, and a resumed `update` needs both."""

    inner_state: LearnerState
    statistics: dict[str, dict[str, nnx.OptState]]
    """The accepted statistics, by collection and then by path."""

    @property
    def hyperparams(self) -> Mapping[str, jax.Array]:
        return self.inner_state.hyperparams


@jax.tree_util.register_pytree_node_class
class _Replaced:
    """The value of a variable that its Optimizer no longer uses. It raises an error when a transform flattens it.

    `nnx.cached_partial` remembers the old variables, and would otherwise go on training with them.
    """

    def tree_flatten(self) -> NoReturn:
        raise ConfigError(
            "This optimizer's state has changed its structure, as in a first `reset(select=)`, and is now in new "
            "variables. Call `nnx.cached_partial`, or `nnx.state`, on the optimizer again."
        )

    @classmethod
    def tree_unflatten(cls, metadata: None, children: tuple[()]) -> Self:
        return cls()


class Optimizer(nnx.Pytree):
    """An optimizer for NNX models that replaces `nnx.Optimizer`. The config's rules take the place of `wrt`.

    Use it under `nnx.jit`; or under `jax.jit`, where the function must return the model and the optimizer.

    Args:
        model: the model to train. It is not kept: pass it to each method, which changes it in place.
        learner: the `CompositeLearner` whose config says how each variable is updated.
        shardings: the shardings of the model's variables, for a traced call on an Auto mesh, which cannot see them.

    Attributes:
        learner: the `CompositeLearner`.
        step: the number of calls so far, in a variable as in `nnx.Optimizer`.
        opt_state: the learner's state, with each array in a variable. With `step`, it is all that a trainer must save.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> from flax import nnx
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> optimizer = learners.Optimizer(model, learner)
        >>> metrics = optimizer.train_step(model, lambda model, x: model(x).sum(), jnp.ones((1, 1)))
        >>> float(metrics["loss"]), model.kernel[...].tolist()
        (1.0, [[0.75]])
    """

    @errors.refusing({"wrt"}, "The config's rules say what trains: freeze the rest with `update: none`.")
    def __init__(self, model: nnx.Module, learner: CompositeLearner, *, shardings: PyTree = None) -> None:
        errors.check_learner(learner)
        if is_equinox(model):
            raise TypeError(f"An Optimizer is for NNX models. Call the learner's own `init` and `step`. {EQUINOX_FIX}")
        self.learner = nnx.static(learner)
        self._ties = nnx.static(find_ties(model))
        state = learner.init(ModelView(model).described(), shardings=shardings)
        statistics = _copy_statistics(ModelView(model, self._ties, state.plan), state.plan)
        self.step = nnx.OptState(_step_as_uint32(state))
        self.opt_state: Any = nnx.data(_make_opt_state(state, statistics))
        self._watch = nnx.static(late_loads.Watch(model, self))

    @property
    def state(self) -> LearnerState:
        """The learner's state, with plain arrays, as the methods of `CompositeLearner` take it."""
        boxed_state = self._boxed_state
        return LearnerState(*arrays_of(boxed_state), boxed_state.plan)

    def train_step(
        self,
        model: nnx.Module,
        loss_fn: ModelLoss,
        batch: PyTree = None,
        *,
        only: Names | None = None,
        axis_name: AxisName = None,
        **extra: Any,
    ) -> Metrics:
        """Differentiates the loss by the parameters that train, and makes one update of the model, in place.

        Unlike `update`, this sees what the forward pass writes. Batch statistics are kept only if the step is accepted,
        and a change to a trained parameter is an error, or ignored under `update: optimizer`. The model's RNG state
        always advances.

        Args:
            model: the model for which this optimizer was made.
            loss_fn: `loss_fn(model, batch)` returns a scalar or a `Loss`. For dropout, the model holds its `nnx.Rngs`.
            batch: any pytree. With `microbatches`, the first axis of each array is split.
            only: the learner, or learners, to include. The others stand still, and so do their clocks.
            axis_name: the axis, or axes, of `pmap`, `shard_map` or `vmap` along which replicas share a batch. They
                all make the update of their mean. `()` says that there is nothing to average.
            **extra: any of the keywords below. Others go to the optimizers that read them.

                - `inputs`: values for the config's `inputs`, which may be traced. One that is left out has its default.
                - `constants`: any pytree or NNX module. The loss gets it as the keyword `constants`, whole in every
                  microbatch, and with no gradient.
                - `after_update`: `after_update(variables, aux)` gets the model's `nnx.State` after an accepted update,
                  ahead of the averages, and the loss's `aux`. It changes the state in place, or returns state updates.
                  If it takes the keywords `step` or `inputs`, it gets the count of earlier updates, or the inputs.
                - `flush`: under `accumulate`, ends the group with this call. It may be traced.
                - `key`: a PRNG key, only for an optimizer that reads one. The loss does not get it.

        Returns:
            A dict of metrics, which includes `loss`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> def loss_fn(model, batch):
            ...     return model(batch).sum()
            >>> @nnx.jit
            ... def train_step(model, optimizer, batch):
            ...     return optimizer.train_step(model, loss_fn, batch)
            >>> metrics = train_step(model, optimizer, jnp.ones((1, 1)))
            >>> float(metrics["loss"]), model.kernel[...].tolist()
            (1.0, [[0.75]])
        """
        if not callable(loss_fn):
            raise TypeError("The model comes first: call train_step(model, loss_fn, batch).")
        _refuse_unread_rngs(self._plan, extra)
        view = self.view(model)
        loss_fn = with_constants(loss_fn, extra.pop("constants", None))
        pure_loss = view.functional(loss_fn, self._plan)
        variables, state, metrics = self.learner.step(
            pure_loss, view.variables, self.state, batch, only=only, axis_name=axis_name, **extra
        )
        self._commit(model, view, variables, state)
        self.step[...] += 1
        return metrics

    def update(
        self, model: nnx.Module, grads: PyTree, *, only: Names | None = None, axis_name: AxisName = None, **extra: Any
    ) -> Metrics:
        """Makes one update of the model from your own gradients, in place.

        The forward pass has already overwritten the model's batch statistics. If they are frozen, or the step is
        skipped, this puts the earlier ones back. So after you have set statistics yourself, call `sync` first.

        Args:
            model: the model for which this optimizer was made.
            grads: the gradients, as `nnx.grad` gives them. Those of parameters that do not train in this call may be
                absent.
            only: the learner, or learners, to include. The others stand still, and so do their clocks.
            axis_name: the axis, or axes, of `pmap`, `shard_map` or `vmap` along which replicas share a batch. They
                all make the update of their mean. `()` says that there is nothing to average.
            **extra: any of the keywords below. Others go to the optimizers that read them, such as `value=loss`.

                - `state_updates`: new values for a part of the variables, beside those that the forward pass wrote.
                - `inputs`: values for the config's `inputs`, which may be traced. One that is left out has its default.
                - `after_update`: `after_update(variables, aux)` gets the model's `nnx.State` after an accepted update,
                  ahead of the averages, and an empty `aux`. It changes the state in place, or returns state updates.
                  If it takes the keywords `step` or `inputs`, it gets the count of earlier updates, or the inputs.
                - `weight`: how much data the gradients stand for. Accumulated calls and replicas are averaged by it.
                - `flush`: under `accumulate`, ends the group with this call. It may be traced.

        Returns:
            A dict of metrics.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> grads = nnx.grad(lambda model: model(jnp.ones((1, 1))).sum())(model)
            >>> metrics = optimizer.update(model, grads)
            >>> bool(metrics["skipped"]), model.kernel[...].tolist()
            (False, [[0.75]])
        """
        if isinstance(model, nnx.State) and isinstance(grads, nnx.Module):
            raise TypeError("The model comes first: call update(model, grads).")
        view = self.view(model)
        if view.split_ties:
            raise ConfigError(
                f"`jax.jit` has split the shared variable {view.split_ties[0]} into copies, which the forward pass "
                "may have written apart. Use `nnx.jit`, or `train_step`."
            )
        current = Variables(view.variables)

        # A frozen statistic is put back in any step, so a late load of one is refused at once.
        loaded_keys = self._watch.loaded_keys(model, self)
        late_loads.refuse([key for key in loaded_keys if key in self._plan.frozen])
        old_statistics = self._statistics_to_put_back(model, current.leaves, replicas.read(axis_name))

        flat_grads = self._sum_tied_grads(grads)
        state_updates = {key: current.leaves[key] for key in old_statistics}
        state_updates |= {key: grad for key, grad in flat_grads.items() if key[0] == FP8}
        state_updates |= Variables(extra.pop("state_updates", None) or {}, "state updates").leaves
        variables, state, metrics = self.learner.update(
            current.rebuild(old_statistics),
            self.state,
            by_collection(flat_grads).get(PARAMS, {}),
            state_updates=by_collection(state_updates),
            only=only,
            axis_name=axis_name,
            **extra,
        )

        # The others are put back only by a skip, which a traced step cannot rule out.
        if loaded_keys and (isinstance(metrics["skipped"], jax.core.Tracer) or metrics["skipped"]):
            late_loads.refuse(loaded_keys)
        self._commit(model, view, variables, state)
        self.step[...] += 1
        return metrics

    def eval_model(self, model: M, *, average: str | None = None) -> M:
        """Returns a new model with the weights to evaluate, in the same training or evaluation mode as `model`.

        Args:
            model: the model that trains. It is not changed, and gives the variables that have no other version.
            average: the name of one of the config's `averages`. Without it, the weights are those that lookahead,
                schedule-free or SAM keep for evaluation, or else the live ones.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> config = {"rules": [{"learner": "a"}], "learners": {"a": sgd}, "averages": {"ema": {"decay": 0.5}}}
            >>> learner = learners.CompositeLearner(config)
            >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> _ = optimizer.train_step(model, lambda model, x: model(x).sum(), jnp.ones((1, 1)))
            >>> model.kernel[...].tolist(), optimizer.eval_model(model, average="ema").kernel[...].tolist()
            ([[0.75]], [[0.875]])
        """
        view = self.view(model)
        variables = self.learner.eval_variables(view.variables, self.state, average=average)
        new_model: M = view.merge(variables)
        _eval_models[id(new_model)] = new_model
        return new_model

    def reset(
        self, model: nnx.Module, learner: Names, *, select: Selection = None, weights_from: str | None = None
    ) -> None:
        """Starts the state of learners or averages afresh, in place. Clocks, and so schedules, run on.

        Args:
            model: the model whose weights the new state starts from. Only `weights_from` changes it.
            learner: the name of a learner or of an average, or several names, or `()`.
            select: a regex, or a selector's keys, for the leaves to reset. Under an optimizer that counts steps they
                get a count of their own, which changes the state's structure the first time.
            weights_from: the name of an average, which is first copied into the model.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> config = {"rules": [{"learner": "a"}], "learners": {"a": sgd}, "averages": {"ema": {"decay": 0.5}}}
            >>> learner = learners.CompositeLearner(config)
            >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> _ = optimizer.train_step(model, lambda model, x: model(x).sum(), jnp.ones((1, 1)))
            >>> optimizer.reset(model, "a", weights_from="ema")  # go on from the average
            >>> model.kernel[...].tolist()
            [[0.875]]
        """
        view = self.view(model)
        if weights_from is None:
            state = self.learner.reset(view.variables, self.state, learner, select=select)
            self._store_state(state)
        else:
            variables, state = self.learner.reset(
                view.variables, self.state, learner, select=select, weights_from=weights_from
            )
            self._commit(model, view, variables, state)

    def sync(self, model: nnx.Module) -> None:
        """Accepts the model's present statistics as those that `update` puts back if it skips a step.

        Call it after you have loaded or set statistics yourself, and before the next forward pass. `train_step` does
        not need it.

        Args:
            model: the model for which this optimizer was made.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> model.mean[...] = jnp.array([5.0])  # as a load would
            >>> optimizer.sync(model)
            >>> grads = nnx.grad(lambda model: model(jnp.full((2, 1), jnp.nan)).sum())(model)
            >>> bool(optimizer.update(model, grads)["skipped"]), model.mean[...].tolist()
            (True, [5.0])
        """
        if isinstance(self.opt_state, WithStatistics):
            statistics = _copy_statistics(self.view(model), self._plan)
            _set_values(self.opt_state.statistics, by_collection(statistics))
        self._watch.end()

    def set_state(self, state: LearnerState) -> None:
        """Replaces the learner's state, and sets `step` to that state's count of calls.

        Args:
            state: another state for the same model, such as one from `learner.adopt`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> first_state = optimizer.state
            >>> _ = optimizer.train_step(model, lambda model, x: model(x).sum(), jnp.ones((1, 1)))
            >>> optimizer.set_state(first_state)
            >>> int(optimizer.step[...])
            0
        """
        self._store_state(state)
        self.step.set_value(_step_as_uint32(state))

    def view(self, model: nnx.Module) -> ModelView:
        """Returns the model as the learner sees it.

        The view's `variables` are an `nnx.State` that goes with `state` into the methods of `CompositeLearner`. It has
        each tied variable once, and no sown values.

        Args:
            model: the model for which this optimizer was made.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> from flax import nnx
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            >>> optimizer = learners.Optimizer(model, learner)
            >>> sorted(optimizer.view(model).variables)
            ['bias', 'kernel']
        """
        return ModelView(model, self._ties, self._plan)

    @property
    def _boxed_state(self) -> LearnerState:
        """The learner's state, with each array in its variable."""
        return self.opt_state.inner_state if isinstance(self.opt_state, WithStatistics) else self.opt_state

    @property
    def _plan(self) -> Plan:
        return self._boxed_state.plan

    @property
    def _accepted_statistics(self) -> Flat:
        return Variables(self.opt_state.statistics).leaves if isinstance(self.opt_state, WithStatistics) else {}

    def _commit(self, model: nnx.Module, view: ModelView, variables: nnx.State, state: LearnerState) -> None:
        """Writes the learner's results into the model and into this optimizer."""
        view.write(variables)
        self._store_state(state)
        self.sync(model)

    def _store_state(self, state: LearnerState) -> None:
        """Stores a state in the present variables if it fits them, since NNX's transforms track them by identity."""
        old_plan = self._plan
        state_variables = jax.tree.leaves(self._boxed_state, is_leaf=is_variable)
        if state.plan == old_plan:
            _set_values(state_variables, state)
        elif _slots(state.plan) == _slots(old_plan):
            _set_values(state_variables, state)
            self._set_boxed_state(assemble(state.plan, state_variables))
        else:
            self._set_boxed_state(_box_state(state))
            if not isinstance(state.step, jax.core.Tracer):
                state_variables[0].set_raw_value(_Replaced())

    def _set_boxed_state(self, boxed_state: LearnerState) -> None:
        if isinstance(self.opt_state, WithStatistics):
            self.opt_state = nnx.data(self.opt_state._replace(inner_state=boxed_state))
        else:
            self.opt_state = nnx.data(boxed_state)

    def _sum_tied_grads(self, grads: PyTree) -> Flat:
        """Returns the gradients as flat leaves. Those of the copies of a tied parameter are added up."""
        main_paths = dict(self._ties)
        sums: Flat = {}
        for (collection, path), grad in Variables(grads, "gradients").leaves.items():
            key = (collection, main_paths.get(path, path))
            sums[key] = sums[key] + grad if key in sums else grad
        return sums

    def _statistics_to_put_back(self, model: nnx.Module, current: Flat, axes: replicas.Axes) -> Flat:
        """Returns the statistics that the model had before the forward pass, as far as they can be known.

        These are the accepted statistics, unless others were loaded between `__init__` and the first step.
        """
        accepted = self._accepted_statistics
        is_first_step = self._boxed_state.step[...] == 0
        statistics = dict(accepted)

        # Where the forward pass writes nothing, the model still has the loaded value.
        for key in _read_only_keys(model, self._plan, accepted):
            statistics[key] = jnp.where(is_first_step, current[key], accepted[key])

        # A compiled step cannot refuse a late load, so frozen statistics then stay as the forward pass left them.
        frozen = {key: value for key, value in accepted.items() if key in self._plan.frozen}
        for key, is_loaded in late_loads.detect(model, frozen).items():
            replica_mean = replicas.mean(current[key], axes).astype(accepted[key].dtype)
            keeps_current = is_first_step & jax.lax.pmax(is_loaded, axes)
            statistics[key] = jnp.where(keeps_current, replica_mean, accepted[key])
        return statistics


def _refuse_unread_rngs(plan: Plan, extra: Mapping[str, Any]) -> None:
    """Checks that `key=` and `rngs=` are passed only for an optimizer that may read them. The loss never gets them."""
    for name in ("key", "rngs"):
        value = extra.get(name)
        if value is not None and extra_args.is_read(plan, name, {name: value}) is False:  # None means unknown
            raise TypeError(f"Unexpected keyword '{name}'. {NNX_RNGS_FIX}")


def _read_only_keys(model: nnx.Module, plan: Plan, statistics: Flat) -> list[LeafKey]:
    """Returns the statistics that no forward pass should write: frozen buffers, and BatchNorm's in evaluation mode."""
    modules_in_eval_mode = {
        join_path(parts)
        for parts, module in nnx.iter_modules(model, graph=True)
        if getattr(module, "use_running_average", False)
    }

    def is_read_only(key: LeafKey) -> bool:
        collection, path = key
        if collection == "batch_stats":
            module_path = path.rpartition("/")[0]
            return module_path in modules_in_eval_mode
        return key in plan.frozen

    return [key for key in statistics if is_read_only(key)]


def _copy_statistics(view: ModelView, plan: Plan) -> Flat:
    """Returns copies of the variables that no optimizer trains, which a forward pass may write in place."""
    leaves = Variables(view.variables).leaves
    statistics = {}
    for key, leaf_specs in plan.leaves_by_variable.items():
        is_trained = any(leaf.learner for leaf in leaf_specs)
        is_frozen_param = key[0] == PARAMS and key in plan.frozen  # these are too large to keep twice
        if is_trained or is_frozen_param:
            continue
        value = leaves[key]
        statistics[key] = jnp.copy(value) if isinstance(value, jax.Array) else value
    return statistics


def _step_as_uint32(state: LearnerState) -> Value:
    """Returns the state's step in the dtype of `nnx.Optimizer`'s, on the same devices."""
    step: Value = state.step
    if isinstance(step, jax.ShapeDtypeStruct):
        return step.update(dtype=jnp.uint32)
    return step.astype(jnp.uint32)


def _slots(plan: Plan) -> list[Slot]:
    return [entry.slot for entry in state_spec.of(plan).entries]


def _make_opt_state(state: LearnerState, statistics: Flat) -> LearnerState | WithStatistics:
    boxed_state = _box_state(state)
    if not statistics:
        return boxed_state
    specs = {key: annotation.variable for key, annotation in state.plan.annotations}
    boxed_statistics = {key: _box(value, specs.get(key)) for key, value in statistics.items()}
    return WithStatistics(boxed_state, by_collection(boxed_statistics))


def _box_state(state: LearnerState) -> LearnerState:
    """Returns the state with each array in a new variable."""
    arrays = jax.tree.leaves(state)
    specs = partition_specs(state.plan)
    return assemble(state.plan, map(_box, arrays, specs))


def _box(array: Value, spec: PartitionSpec | None) -> nnx.OptState:
    """Puts an array into a variable, with the annotation that NNX's sharding helpers look for."""
    return nnx.OptState(array, **nnx_annotation(spec))


def _set_values(variables: PyTree, arrays: PyTree) -> None:
    for variable, array in zip(jax.tree.leaves(variables, is_leaf=is_variable), jax.tree.leaves(arrays), strict=True):
        variable.set_value(array)

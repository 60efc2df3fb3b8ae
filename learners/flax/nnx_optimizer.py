"""An optimizer for NNX models, which changes them in place."""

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
from learners.variables.constants import OWN_RNGS, given_to
from learners.variables.containers import EQUINOX_FIX, Value, Variables, is_equinox
from learners.variables.learner_state import (
    LearnerState,
    arrays_of,
    assemble,
    is_variable,
    nnx_annotation,
    partition_specs,
)
from learners.variables.modules import find_ties, joined

M = TypeVar("M", bound=nnx.Module)

_eval_models = weakref.WeakValueDictionary[int, nnx.Module]()


def is_eval_model(model: nnx.Module) -> bool:
    """Whether `eval_model` has made it. Its statistics are then not those of the model that trains."""
    return id(model) in _eval_models


class WithStatistics(NamedTuple):
    """The `opt_state` for a model with statistics. Trainers save only that, and a resumed `update` needs both."""

    inner_state: LearnerState
    statistics: dict[str, dict[str, nnx.OptState]]
    """As the last accepted step left them."""

    @property
    def hyperparams(self) -> Mapping[str, jax.Array]:
        return self.inner_state.hyperparams


@jax.tree_util.register_pytree_node_class
class _Replaced:
    """The value of a variable that its optimizer has given up. `nnx.cached_partial` would go on training with it."""

    def tree_flatten(self) -> NoReturn:
        raise ConfigError(
            "This optimizer's state has changed its structure, as in a first `reset(select=)`, and is now in new "
            "variables. Call `nnx.cached_partial`, or `nnx.state`, on the optimizer again."
        )

    @classmethod
    def tree_unflatten(cls, metadata: None, children: tuple[()]) -> Self:
        return cls()


class Optimizer(nnx.Pytree):
    """Goes where `nnx.Optimizer` went, and the config's rules take the place of `wrt`.

    Use it under `nnx.jit`; or under `jax.jit`, where the function must return the model and the optimizer.

    Args:
        model: it is not kept. Pass it to each method, which changes it in place.
        shardings: is passed on to `learner.init`.

    Attributes:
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
        statistics = _statistics(ModelView(model, self._ties, state.plan), state.plan)
        self.step = nnx.OptState(_count(state))
        self.opt_state: Any = nnx.data(_with_statistics(_in_variables(state), statistics))
        self._watch = nnx.static(late_loads.Watch(model, self))

    @property
    def state(self) -> LearnerState:
        """The learner's state."""
        boxed = self._boxed_state
        return LearnerState(*arrays_of(boxed), boxed.plan)

    def set_state(self, state: LearnerState) -> None:
        """Takes another state for the same model, such as one from `learner.adopt`, and its `step`."""
        self._store(state)
        self.step.set_value(_count(state))

    def view(self, model: nnx.Module) -> ModelView:
        return ModelView(model, self._ties, self._plan)

    def update(
        self, model: nnx.Module, grads: PyTree, *, only: Names | None = None, axis_name: AxisName = None, **extra: Any
    ) -> Metrics:
        """Applies gradients from `nnx.grad`. Statistics that its forward pass wrote are kept only if accepted."""
        if isinstance(model, nnx.State) and isinstance(grads, nnx.Module):
            raise TypeError("The model comes first: call update(model, grads).")
        view = self.view(model)
        if view.split_state:
            raise ConfigError(
                f"`jax.jit` has split the shared variable {view.split_state[0]} into copies, which the forward pass "
                "may have written apart. Use `nnx.jit`, or `train_step`."
            )
        current = Variables(view.variables)
        accepted = self._accepted
        loaded = self._watch.loaded(model, self)
        late_loads.refuse([key for key in loaded if key in self._plan.frozen])
        accepted |= self._with_late_loads(model, accepted, current.leaves, replicas.read(axis_name))
        writes = {key: current.leaves[key] for key in accepted}
        summed: Flat = {}
        for (collection, path), grad in Variables(grads, "gradients").leaves.items():
            key = collection, dict(self._ties).get(path, path)
            summed[key] = summed[key] + grad if key in summed else grad
        writes |= {key: grad for key, grad in summed.items() if key[0] == FP8}
        writes |= Variables(extra.pop("state_updates", None) or {}, "state updates").leaves
        grads, writes = by_collection(summed).get(PARAMS, {}), by_collection(writes)  # type: ignore[assignment]
        variables, state, metrics = self.learner.update(
            current.rebuild(accepted), self.state, grads, state_updates=writes, only=only, axis_name=axis_name, **extra
        )
        if loaded and (isinstance(metrics["skipped"], jax.core.Tracer) or metrics["skipped"]):
            late_loads.refuse(loaded)
        self._commit(model, view, variables, state)
        self.step[...] += 1
        return metrics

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
        """Differentiates `loss_fn(model, batch)` by the parameters that train, and makes one update.

        Further keywords, such as `constants`, are those of `learner.step`. `after_update` gets the model's
        `nnx.State`, and may change it in place.
        """
        if not callable(loss_fn):
            raise TypeError("The model comes first: call train_step(model, loss_fn, batch).")
        for name in ("key", "rngs"):
            if extra.get(name) is not None and extra_args.is_read(self._plan, name, {name: extra[name]}) is False:
                raise TypeError(f"Unexpected keyword '{name}'. {OWN_RNGS}")
        view = self.view(model)
        loss = view.functional(given_to(loss_fn, extra.pop("constants", None)), self._plan)
        variables, state, metrics = self.learner.step(
            loss, view.variables, self.state, batch, only=only, axis_name=axis_name, **extra
        )
        self._commit(model, view, variables, state)
        self.step[...] += 1
        return metrics

    def eval_model(self, model: M, *, average: str | None = None) -> M:
        """A new model with `learner.eval_variables`' weights, in the same mode as this one."""
        view = self.view(model)
        result: M = view.merge(self.learner.eval_variables(view.variables, self.state, average=average))
        _eval_models[id(result)] = result
        return result

    def reset(
        self, model: nnx.Module, learner: Names, *, select: Selection = None, weights_from: str | None = None
    ) -> None:
        """`learner.reset`, in place."""
        view = self.view(model)
        if weights_from is None:
            self._store(self.learner.reset(view.variables, self.state, learner, select=select))
            return
        result = self.learner.reset(view.variables, self.state, learner, select=select, weights_from=weights_from)
        self._commit(model, view, *result)

    def sync(self, model: nnx.Module) -> None:
        """Accepts the model's present statistics. Call it after setting them yourself, and before `update`."""
        if isinstance(self.opt_state, WithStatistics):
            statistics = _statistics(self.view(model), self._plan)
            _set_values(self.opt_state.statistics, by_collection(statistics))
        self._watch.end()

    @property
    def _boxed_state(self) -> LearnerState:
        return self.opt_state.inner_state if isinstance(self.opt_state, WithStatistics) else self.opt_state

    @property
    def _plan(self) -> Plan:
        return self._boxed_state.plan

    @property
    def _accepted(self) -> Flat:
        """The statistics as the last accepted step left them."""
        return Variables(self.opt_state.statistics).leaves if isinstance(self.opt_state, WithStatistics) else {}

    def _store(self, state: LearnerState) -> None:
        """Keeps the variables if it can, since NNX's transforms carry changes out by their identity."""
        old = self._boxed_state
        variables = jax.tree.leaves(old, is_leaf=is_variable)
        if state.plan == old.plan:
            _set_values(variables, state)
        elif _slots(state.plan) == _slots(old.plan):
            _set_values(variables, state)
            self._set_boxed_state(assemble(state.plan, variables))
        else:
            self._set_boxed_state(_in_variables(state))
            if not isinstance(state.step, jax.core.Tracer):
                variables[0].set_raw_value(_Replaced())

    def _set_boxed_state(self, boxed: LearnerState) -> None:
        has_statistics = isinstance(self.opt_state, WithStatistics)
        self.opt_state = nnx.data(self.opt_state._replace(inner_state=boxed) if has_statistics else boxed)

    def _with_late_loads(self, model: nnx.Module, accepted: Flat, current: Flat, axes: replicas.Axes) -> Flat:
        """The statistics to put back in the first step. They may have been loaded since the optimizer was made."""
        is_first = self._boxed_state.step[...] == 0
        kept = {key: jnp.where(is_first, current[key], accepted[key]) for key in self._only_read(model, accepted)}
        frozen = {key: x for key, x in accepted.items() if key in self._plan.frozen}
        for key, is_loaded in late_loads.find(model, frozen).items():  # in a compiled step, no error can say so
            common = replicas.mean(current[key], axes).astype(accepted[key].dtype)
            kept[key] = jnp.where(is_first & jax.lax.pmax(is_loaded, axes), common, accepted[key])
        return kept

    def _only_read(self, model: nnx.Module, statistics: Flat) -> list[LeafKey]:
        """Those that a forward pass is not expected to write: frozen buffers, and BatchNorm's in evaluation mode."""
        modules = nnx.iter_modules(model, graph=True)
        idle = {joined(path) for path, module in modules if getattr(module, "use_running_average", False)}
        frozen = self._plan.frozen
        return [
            key
            for key in statistics
            if (key[1].rpartition("/")[0] in idle if key[0] == "batch_stats" else key in frozen)
        ]

    def _commit(self, model: nnx.Module, view: ModelView, variables: nnx.State, state: LearnerState) -> None:
        view.write(variables)
        self._store(state)
        self.sync(model)


def _statistics(view: ModelView, plan: Plan) -> Flat:
    """Copies of what a forward pass may write in place. Frozen parameters are too large to keep twice."""
    leaves = Variables(view.variables).leaves
    untrained = (key for key, within in plan.within.items() if not any(leaf.learner for leaf in within))
    kept = (key for key in untrained if key[0] != PARAMS or key not in plan.frozen)
    return {key: jnp.copy(leaves[key]) if isinstance(leaves[key], jax.Array) else leaves[key] for key in kept}


def _count(state: LearnerState) -> Value:
    """The state's step in the type of `nnx.Optimizer`'s, on the same devices."""
    step: Value = state.step
    return step.update(dtype=jnp.uint32) if isinstance(step, jax.ShapeDtypeStruct) else step.astype(jnp.uint32)


def _slots(plan: Plan) -> list[Slot]:
    return [entry.slot for entry in state_spec.of(plan).entries]


def _in_variables(state: LearnerState) -> LearnerState:
    """Puts each array into a variable, with the annotation that NNX's sharding helpers look for."""
    return assemble(state.plan, map(_variable, jax.tree.leaves(state), partition_specs(state.plan)))


def _with_statistics(boxed: LearnerState, statistics: Flat) -> LearnerState | WithStatistics:
    if not statistics:
        return boxed
    specs = {key: annotation.variable for key, annotation in boxed.plan.annotations}
    return WithStatistics(boxed, by_collection({key: _variable(x, specs.get(key)) for key, x in statistics.items()}))


def _variable(array: Value, spec: PartitionSpec | None) -> nnx.OptState:
    return nnx.OptState(array, **nnx_annotation(spec))


def _set_values(variables: PyTree, arrays: PyTree) -> None:
    for variable, array in zip(jax.tree.leaves(variables, is_leaf=is_variable), jax.tree.leaves(arrays), strict=True):
        variable.set_value(array)

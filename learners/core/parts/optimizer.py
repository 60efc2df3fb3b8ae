"""The optax chain as a part: it turns gradients into updates.

The chain is built anew in each trace, with its hyperparameters read at the learner's clock, which keeps them out of the
state.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, SequenceKey

from learners.config import registry
from learners.config.calls import Chain, Clock, TransformSpec, default_clock, value_at
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.arrays import trees
from learners.core.arrays.numerics import upcast_dtype
from learners.core.jaxprs import analysis
from learners.core.parts import line_search, matrices, matrix_axes
from learners.core.parts.base import Formula, Metric, Part, Update
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree, why_nothing_matches
from learners.core.state import Slot
from learners.errors import ConfigError
from learners.optimizers import corrected, state_dtypes, traits
from learners.optimizers.traits import Role

ChainState = tuple[optax.OptState, ...]
"""One state for each transform of the chain, with `optax.MaskedNode` at the leaves of other learners."""
SearchArgsFn = Callable[[Plan, PyTree], Mapping[str, Any]]
"""Gives a line search its `value`, `grad` and `value_fn`, from the plan whose trees it sees, and from its `params`."""
_UpdateFn = Callable[..., tuple[PyTree, PyTree]]


class Optimizer(Part):
    """Runs one learner's optax chain, and names the arrays of its state."""

    name = "optimizer"
    stays_finite = True  # as far as the part goes: the verdict judges each transform by its traits and arguments

    def __init__(self, plan: Plan, learner: str) -> None:
        super().__init__(plan, learner)
        transforms = list(self.options.optimizer.walk())
        has_codes = state_dtypes.has_codes(self.options.state_dtype)
        self.leaf_by_leaf = all(transform.leaf_by_leaf for transform in transforms)
        self.elementwise = all(transform.traits.elementwise for transform in transforms) and not has_codes
        self.fuses_selects = all(transform.traits.fuses_selects for transform in transforms)
        self.starts_at_zero = not any(
            transform.is_registered or transform.traits.seeds_moments for transform in transforms
        )

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return True

    def problems(self) -> Iterator[str]:
        where = f"learners.{self.learner}.optimizer"
        for transform in self.options.optimizer.walk():
            yield from self._selector_problems(where, transform)
            if transform.traits.wants_matrices and transform.is_built_in:
                for problem in matrix_axes.split_problems(self.plan, transform, self.leaves):
                    yield f"{where}.{problem}"
        yield from self._vector_problems(where)
        yield from self._complex_problems()
        yield from self._tracking_problems(where)

    def _selector_problems(self, where: str, transform: TransformSpec) -> Iterator[str]:
        for selector in transform.selectors():
            if not selector.optional and self.plan.masks[selector].isdisjoint(leaf.path for leaf in self.leaves):
                cause = why_nothing_matches(selector, self.leaves, "leaf of this learner")
                yield f"{where}: a selector of {transform.name}: {cause}"

    def _vector_problems(self, where: str) -> Iterator[str]:
        """Yields a problem for each registered transform that wants matrices, if the learner has a vector or scalar.

        A built-in transform refuses those as it reads its leaves. A nested one may get only some of the leaves.
        """
        vector = next((leaf for leaf in self.leaves if len(leaf.layer_shape) < 2), None)
        if vector is None:
            return
        for transform in self.options.optimizer.transforms:
            if transform.traits.wants_matrices and not transform.is_built_in:
                yield f"{where}: {transform.name} cannot read {vector.path} as matrices. {matrix_axes.VECTOR_FIX}"

    def _complex_problems(self) -> Iterator[str]:
        leaf = next((leaf for leaf in self.leaves if leaf.is_complex), None)
        if leaf is None:
            return
        obstacles = list(_real_only_transforms(self.options.optimizer.transforms))
        for key in ("state_dtype", "kfac"):
            if getattr(self.options, key):
                obstacles.append((f"`{key}`", "Give it a learner without that key."))
        name = leaf.path or "the parameter"
        for what, fix in obstacles:
            yield f"learners.{self.learner}: {what} cannot take complex numbers, and {name} is {leaf.dtype}. {fix}"

    def _tracking_problems(self, where: str) -> Iterator[str]:
        """Yields a problem if a transform may steer by its own copy of the weights, while other parts move them too."""
        transforms = self.options.optimizer.walk()
        undeclared = [transform.name for transform in transforms if transform.traits.tracks_weights is None]
        if undeclared and self._other_parts_move_params() and any(self._starts_from_params):
            yield (
                f"{where}: {undeclared[0]} keeps a copy of the weights. If it steers by that, "
                "`lookahead`, `lr_scales`, `independent_decay` and `constraints` break it. Say whether it does: "
                "`register(..., tracks_weights=...)`."
            )

    def _other_parts_move_params(self) -> bool:
        selectors = [constraint.selector for constraint in self.plan.config.constraints]
        is_constrained = any(leaf.fits(selector) for selector in selectors for leaf in self.leaves)
        is_scaled = any(leaf.scales for leaf in self.leaves)
        return bool(self.options.lookahead or self.options.independent_decay or is_constrained or is_scaled)

    def selectors(self) -> list[Selector]:
        return self.options.optimizer.selectors()

    @functools.cached_property
    def _starts_from_params(self) -> list[bool]:
        """For each array of the state, whether its first value depends on the parameters."""
        return analysis.depends_on_arguments(self.init, abstract_params(self.plan, self.learner))

    @functools.cached_property
    def reads_weights(self) -> bool:  # type: ignore[override]
        def update_from_zeros(params: Flat) -> PyTree:
            clock = default_clock(self.plan.config.inputs)
            tx = build_chain(self.plan, self.learner, clock, {"value": jnp.ones(())})
            zeros = trees.masked(self.plan, {key: jnp.zeros(param.shape, param.dtype) for key, param in params.items()})
            return tx.update(zeros, tx.init(zeros), trees.masked(self.plan, params))

        try:
            is_dependent = analysis.depends_on_arguments(update_from_zeros, abstract_params(self.plan, self.learner))
        except TypeError:  # a registered optimizer needs an extra argument of its own, so there is no telling
            return True
        return any(is_dependent) or any(self._starts_from_params)

    def init(self, weights: Flat) -> PyTree:
        tx = build_chain(self.plan, self.learner, default_clock(self.plan.config.inputs), {})
        follows_from_shapes = all(
            transform.is_built_in and transform.traits.elementwise and transform.traits.stays_finite
            for transform in self.options.optimizer.walk()
        )
        if self.plan.cohorts or not follows_from_shapes:
            return tx.init(trees.masked(self.plan, weights))

        # Tracing `init` for thousands of leaves would take seconds, so leaves of one kind share one first state.
        masks = [self.plan.masks[selector] for selector in self.selectors()]
        kinds: dict[LeafKey, Hashable] = {}
        for leaf in self.leaves:
            is_in_mask = tuple(leaf.path in mask for mask in masks)
            kinds[leaf.key] = (jax.typeof(weights[leaf.key]), leaf.layer_axis, is_in_mask)
        return trees.init_by_kind(self.plan, tx, weights, kinds)

    def describe(self, state: ChainState) -> Iterator[tuple[Slot, Role | None]]:
        for index, (slot, role) in enumerate(self._describe_chain(state)):
            if role is None and slot.leaf and self._starts_from_params[index]:
                role = "other"  # what starts from the parameters is no moment, whatever else it is
            yield slot, role

    def _describe_chain(self, state: ChainState) -> Iterator[tuple[Slot, Role | None]]:
        chain = self.options.optimizer
        cohorts = _cohorts_by_transform(self.plan, self.learner)
        for index, (transform, algorithm) in enumerate(zip(chain.transforms, algorithms(chain), strict=True)):
            transform_state: Any = state[index]
            state_by_cohort = transform_state.inner_states if index in cohorts else {"0": transform_state}
            for cohort, cohort_state in sorted(state_by_cohort.items()):
                for name, leaf, role in self._describe_transform(transform, cohort_state):
                    key = leaf.key if leaf else None
                    yield Slot(self.name, self.learner, name, key, algorithm, int(cohort)), role

    def _describe_transform(
        self, transform: TransformSpec, state: optax.OptState
    ) -> Iterator[tuple[str, LeafSpec | None, Role | None]]:
        """Yields the name, the leaf and the role of each array of one transform's state."""
        declared_roles = {field: role for inner in transform.walk() for field, role in inner.traits.roles}
        field_names = FieldNames()
        paths = [path for path, _ in jax.tree.leaves_with_path(state)]
        for path, role in zip(paths, traits.of_optax_state(state), strict=True):
            above_leaf, leaf, below_leaf = trees.locate(self.plan, path)
            # Positions in a chain and the wrappers of masks are optax's layout, and change with hyperparameters.
            outer_fields = trees.names(tuple(key for key in above_leaf if not isinstance(key, SequenceKey)))
            lasting_fields = [field for field in outer_fields if field != "inner_state"]
            inner_fields = trees.names(below_leaf)
            for field in (*outer_fields, *inner_fields):  # the innermost field with a declared role decides
                role = declared_roles.get(field, role)
            yield field_names.name(above_leaf, lasting_fields, inner_fields), leaf, role

    def what_is_not_elementwise(self) -> str:
        for transform in self.options.optimizer.walk():
            if not transform.traits.elementwise:
                return transform.name
        return f"`state_dtype: {self.options.state_dtype}`"

    def restrict(self, state: ChainState, keys: Collection[LeafKey]) -> PyTree:
        return trees.restrict(self.plan, state, keys)

    def apply(self, state: ChainState, update: Update) -> tuple[PyTree, Update]:
        self._refuse_coarse_moments()
        plan = self.plan
        step = update.step

        # Leaves without elements are kept from optax, where a mean over them is NaN and a maximum an error.
        params = {key: param for key, param in update.params.items() if param.size}
        if not params:
            return state, update
        has_empty_leaves = len(params) < len(update.params)
        opt_state = self.restrict(state, params) if has_empty_leaves else state

        search_args_fn = functools.partial(line_search.extra_args, plan, self.learner, step)
        tx = build_chain(plan, self.learner, update.clock, step.extra_args, search_args_fn)
        grads = trees.masked(plan, {key: update.updates[key] for key in params})
        update_tree, opt_state = tx.update(grads, opt_state, trees.masked(plan, params))

        updates = trees.unmasked(update_tree, (plan.by_key[key] for key in params))
        # One of optax's optimizers gives a scalar an update of shape (1,).
        updates = {key: jnp.reshape(array, params[key].shape) for key, array in updates.items()}
        if has_empty_leaves:
            opt_state = trees.merge(state, [opt_state])
        return opt_state, update.with_updates(updates)

    def _refuse_coarse_moments(self) -> None:
        """Raises if `state_dtype` is too coarse for a transform.

        `init` does not check that, since a state that was stored under this config must still open.
        """
        state_dtype = self.options.state_dtype
        for transform in self.options.optimizer.walk():
            if state_dtype in transform.traits.unbounded_in:
                raise ConfigError(
                    f"{self.plan.config.source}: learners.{self.learner}.state_dtype: with moments in {state_dtype}, "
                    f"{transform.name} takes steps of many times its rate. "
                    "Use bfloat16, and resume with `migrate=True`."
                )

    def metrics(self) -> dict[str, Metric]:
        rate = self.options.optimizer.rate
        if rate is None:
            return {}

        def is_plateau_state(node: object) -> bool:
            return isinstance(node, optax.contrib.ReduceLROnPlateauState)

        def learning_rate(state: ChainState, clock: Clock) -> jax.Array:
            nodes = jax.tree.leaves(state, is_leaf=is_plateau_state)
            plateau_scales = [node.scale for node in nodes if is_plateau_state(node)]
            return jnp.asarray(value_at(rate, clock) * math.prod(plateau_scales), self.plan.real)

        return {"learning_rate": learning_rate}

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
        all_slots = set(slots)
        declared_fields = set()
        for algorithm in {slot.algorithm for slot in slots}:
            for algorithm_traits in registry.traits_of_algorithm(algorithm):
                declared_fields.add((algorithm, algorithm_traits.evaluation_weights))

        # It goes by the names of fields and not of optimizers, so that a registered wrapper is seen through.
        formulas = {}
        for slot in slots:
            if slot.leaf is None:
                continue
            numbered_field = slot.name.rpartition(".")[2]
            field = numbered_field.partition("#")[0]
            b1_slot = _scalar_beside(slot, field, "b1")
            sync_slot = _scalar_beside(slot, field, "steps_since_sync")
            if field == "z" and b1_slot in all_slots:
                formulas[slot.leaf] = Formula((slot, b1_slot), _schedule_free_weights)
            elif field == "cache" and sync_slot in all_slots:
                formulas[slot.leaf] = Formula((slot, sync_slot), _sam_iterate, is_iterate=True)
            elif (slot.algorithm, field) in declared_fields:
                formulas[slot.leaf] = Formula((slot,))
        return formulas


def _real_only_transforms(transforms: Iterable[TransformSpec]) -> Iterator[tuple[str, str]]:
    """Yields each transform that cannot take complex numbers, in words, with the fix."""
    or_split = "or put the optimizer inside `split_real_and_imaginary`."
    for transform in transforms:
        if transform.traits.is_real:
            yield transform.name, f"Give it another learner, such as `adam`, {or_split}"
        elif transform.names_a_state_type():
            yield f"{transform.name}, with a type for its state,", f"Leave the type out, {or_split}"
        elif transform.name != "split_real_and_imaginary":
            yield from _real_only_transforms(transform.nested())


def abstract_params(plan: Plan, learner: str) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """Returns the shapes and dtypes in which a learner's chain gets its parameters."""
    return {leaf.key: jax.ShapeDtypeStruct(leaf.shape, upcast_dtype(leaf.dtype)) for leaf in plan.owned[learner]}


class FieldNames:
    """Names the arrays of one transform's state, as checkpoints know them. A field that occurs again is numbered."""

    def __init__(self) -> None:
        self._places: dict[str, list[object]] = defaultdict(list)

    def name(self, place: object, fields: Sequence[str], after: Sequence[str]) -> str:
        """Returns the name of one array, such as `mu`, or `count#2` for the second field that is called `count`.

        Args:
            place: Where the field lies in the state, which tells two fields of one name apart.
            fields: The names of the fields that lead to the array, without its leaf's path.
            after: Any keys below the leaf's path.
        """
        name = ".".join(fields) or "state"
        places = self._places[name]
        if place not in places:
            places.append(place)
        occurrence = places.index(place) + 1
        return ".".join((_numbered(name, occurrence), *after))


def algorithms(optimizer: Chain) -> list[str]:
    """Returns the name by which a checkpoint knows each transform of a chain. A repeated name is numbered."""
    occurrences: Counter[str] = Counter()
    names = []
    for transform in optimizer.transforms:
        occurrences[transform.algorithm] += 1
        names.append(_numbered(transform.algorithm, occurrences[transform.algorithm]))
    return names


def _numbered(name: str, occurrence: int) -> str:
    return name if occurrence == 1 else f"{name}#{occurrence}"


def _scalar_beside(slot: Slot, field: str, scalar_field: str) -> Slot:
    """Returns the slot that a scalar would have in the same state tuple as the slot's own `field`."""
    outer_fields, _, number_suffix = slot.name.rpartition(field)
    return slot._replace(name=outer_fields + scalar_field + number_suffix, leaf=None)


def _schedule_free_weights(live: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
    """Returns the weights to evaluate, x, from those at which gradients are taken: live = b1 x + (1 - b1) z."""
    return (live - (1 - b1) * z) / b1


def _sam_iterate(live: jax.Array, cache: jax.Array, steps_since_sync: jax.Array) -> jax.Array:
    """Returns SAM's true weights. Between two syncs they are in its cache, and the live ones are perturbed."""
    return jnp.where(steps_since_sync == 0, live, cache)


def build_chain(
    plan: Plan, learner: str, clock: Clock, extra_args: Mapping[str, Any], search_args_fn: SearchArgsFn | None = None
) -> optax.GradientTransformation:
    """Returns a learner's optax chain, which works on masked trees.

    Args:
        plan: The plan.
        learner: The name of the learner.
        clock: The clock at which to read the hyperparameters.
        extra_args: The caller's further keyword arguments, such as `value`. The chain passes them on by itself.
        search_args_fn: Gives the arguments of a line search. Without it, `update` leaves the search out.
    """
    options = plan.config.learners[learner]

    def build_transform(transform: TransformSpec, plan_or_twin: Plan) -> optax.GradientTransformation:
        model_args = functools.partial(_model_args, plan_or_twin)

        def model_args_in_float32(inner: TransformSpec) -> dict[str, Any]:
            # With a narrow `mu_dtype` or the like, optax would round to the nearest before the codec sees the result.
            return model_args(inner) | dict.fromkeys(inner.narrowing_arguments(), jnp.float32)

        def init(params: PyTree) -> optax.OptState:
            return transform.build(clock, model_args).init(params)

        tx = transform.build(clock, model_args_in_float32)
        if transform.searches:
            update = _with_search_args(tx, plan_or_twin, search_args_fn)
        else:
            update = _with_extra_args(tx, transform, extra_args)
        if state_dtypes.is_coarse(options.state_dtype):
            update = _bounded(update, transform, clock)
        return optax.GradientTransformation(init, update)

    cohorts = _cohorts_by_transform(plan, learner)
    chain = []
    for index, transform in enumerate(options.optimizer.transforms):
        tx = trees.layerwise(plan, learner, transform, functools.partial(build_transform, transform))
        if index in cohorts:
            tx = _with_state_per_cohort(plan, tx, cohorts[index])
        chain.append(tx)
    return optax.chain(*chain)


def _model_args(plan: Plan, transform: TransformSpec) -> dict[str, Any]:
    """Returns those arguments of a transform's factory that depend on the model: its masks, and its matrix views."""
    args: dict[str, Any] = {name: _mask_fn(plan, plan.masks[selector]) for name, selector in transform.masks().items()}
    if transform.traits.wants_matrices and transform.is_built_in:
        args["_view"] = functools.partial(matrices.view_at, plan, transform)
    return args


def _mask_fn(plan: Plan, selected_paths: frozenset[str]) -> Callable[[PyTree], PyTree]:
    def is_selected(path: KeyPath, _: jax.Array) -> bool:
        return trees.leaf_at(plan, path).path in selected_paths

    return lambda tree: jax.tree.map_with_path(is_selected, tree)


def _with_extra_args(
    tx: optax.GradientTransformation, transform: TransformSpec, extra_args: Mapping[str, Any]
) -> _UpdateFn:
    """Returns `tx.update`, with the extra arguments that it can take already bound."""
    rng = extra_args.get("key")
    if transform.is_built_in:  # some of optax's transforms reject arguments that they have no use for
        needs_loss = any(inner.traits.needs_loss for inner in transform.walk())
        extra_args = {"value": extra_args["value"]} if needs_loss and "value" in extra_args else {}
    extra_args_tx = optax.with_extra_args_support(tx)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        if rng is not None:
            state = corrected.with_noise_from(rng, state)
        updates, state = extra_args_tx.update(grads, state, params, **extra_args)
        is_schedule_free = transform.is_built_in and isinstance(state, optax.contrib.ScheduleFreeState)
        if is_schedule_free and transform.argument("b1") is not None:
            # optax stores b1 once, but a resumed run may have another.
            state = state._replace(b1=jnp.full_like(state.b1, transform.argument("b1")))
        return updates, state

    return update


def _with_search_args(tx: Any, plan: Plan, search_args_fn: SearchArgsFn | None) -> _UpdateFn:
    """Returns `tx.update` for a transform that searches along its update, with the loss already bound."""

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        if search_args_fn is None:  # the chain is only being traced, to learn what its other transforms read
            return grads, state
        updates, state = tx.update(grads, state, params, **search_args_fn(plan, params))
        return updates, line_search.with_finite_info(state)

    return update


def _bounded(update: corrected.Update, transform: TransformSpec, clock: Clock) -> corrected.Update:
    """Keeps the rounding errors of coarse moments from making huge steps, where the optimizer has a bound."""
    if transform.traits.has_adam_moments:
        b1, b2 = transform.argument("betas") or (transform.argument("b1"), transform.argument("b2"))
        return corrected.within_adam_bound(update, value_at(b1, clock), value_at(b2, clock))
    if transform.traits.family == "adamax":
        return corrected.within_adamax_bound(update, value_at(transform.argument("b1"), clock))
    return update


def _cohorts_by_transform(plan: Plan, learner: str) -> dict[int, tuple[tuple[str, ...], ...]]:
    """Returns the paths in each cohort, by the index of each of the learner's transforms that has cohorts."""
    return {cohorts.transform_index: cohorts.groups for cohorts in plan.cohorts if cohorts.learner == learner}


def _with_state_per_cohort(
    plan: Plan, tx: optax.GradientTransformation, groups: tuple[tuple[str, ...], ...]
) -> optax.GradientTransformation:
    cohort_by_path = {path: str(index) for index, group in enumerate(groups) for path in group}

    def cohort_of(path: KeyPath, _: jax.Array) -> str:
        return cohort_by_path[trees.leaf_at(plan, path).first_layer.path]

    tx_by_cohort: dict[Hashable, optax.GradientTransformation] = {str(index): tx for index in range(len(groups))}
    return optax.partition(tx_by_cohort, lambda tree: jax.tree.map_with_path(cohort_of, tree))

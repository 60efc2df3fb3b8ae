"""Saving and restoring a run."""

import dataclasses
import json
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from learners.adapters.linen import TrainState
from learners.adapters.nnx import ModelView, Optimizer
from learners.checkpoint.migration import FIELDS, Migration, variable_slot
from learners.checkpoint.report import MigrationReport
from learners.checkpoint.store import Directory, Store
from learners.checkpoint.stored import Renames
from learners.core.plan import Flat, PyTree, label
from learners.core.planning import blueprint
from learners.errors import CheckpointError, listing
from learners.learner import CompositeLearner
from learners.variables import replication
from learners.variables.binding import Binding, bind
from learners.variables.containers import Variables, as_array, type_of
from learners.variables.state import LearnerState, assemble


@dataclasses.dataclass(frozen=True)
class Restored:
    """What `Checkpointer.restore` returns."""

    variables: PyTree
    state: LearnerState
    extra: Any
    """The JSON data that was saved with the step."""
    report: MigrationReport
    train_state: TrainState | None = None
    """If a TrainState was given: that one with everything restored."""


class Checkpointer:
    """Keeps the last `keep` steps of a run in a directory, or all of them if `keep` is None.

    Use it in a `with` block, or call `close`: that waits for the last save, and raises if it failed.
    With several hosts, all make the same calls.
    """

    def __init__(self, directory: Directory, learner: CompositeLearner, *, keep: int | None = 3) -> None:
        if keep is not None and keep < 1:
            raise CheckpointError(f"`keep` must be at least 1, or None to keep every step; got {keep}.")
        self._store, self._learner, self._keep = Store(directory), learner, keep

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def steps(self) -> list[int]:
        """The complete steps, oldest first. Waits for a save that is under way."""
        self.wait()
        return self._store.steps()

    @property
    def latest_step(self) -> int | None:
        return max(self.steps, default=None)

    def wait(self) -> None:
        """Waits until the last save is on disk, and raises CheckpointError if it failed."""
        self._store.wait()

    def close(self) -> None:
        self._store.close()

    def save(self, variables: PyTree, state: LearnerState | Optimizer | None = None, *, extra: Any = None) -> None:
        """Saves `(variables, state)`, a TrainState, or `(model, optimizer)`, under the state's step.

        It returns once the arrays are copied to the host, so they may be donated at once, and writes in the
        background. `extra` is any JSON data, such as the position in a data set.
        """
        fields: Flat = {}
        if isinstance(variables, TrainState):
            variables, state, fields = variables.variables, variables.opt_state, _fields_of(variables).leaves
        elif isinstance(state, Optimizer):
            variables, state = state.view(variables).variables, state.state
        if not isinstance(state, LearnerState):
            raise TypeError("Call save(variables, state), save(train_state) or save(model, optimizer).")
        view = Variables(variables)
        view.check(state.plan)
        replication.check_arrays(state.plan, state, view.leaves)
        entries = blueprint.of(state.plan).entries
        arrays = {variable_slot(state.plan, key): as_array(value) for key, value in (view.leaves | fields).items()}
        arrays |= {e.slot: as_array(x) for e, x in zip(entries, jax.tree.leaves(state), strict=True)}
        if state.step.shape:
            raise CheckpointError("This state is batched, as by `vmap`. Save each member into a directory of its own.")
        self._store.write(int(state.step), self._learner.config.to_dict(), _as_json(extra), arrays, self._keep)

    def restore(
        self,
        variables_like: PyTree,
        step: int | None = None,
        migrate: bool = False,
        *,
        rename: Renames | None = None,
        optimizer: Optimizer | None = None,
    ) -> Restored:
        """Restores a step, by default the newest sound one.

        Args:
            variables_like: gives the structure and the shardings, and may be abstract. It is variables, a TrainState
                (see `Restored.train_state`), or an NNX model, which with its `optimizer` is restored in place.
            migrate: accepts a changed model or config, keeping all state that still has a meaning. New leaves take
                their values from `variables_like`. `Restored.report` says what happened.
            rename: maps regexes for stored paths to new paths, or to None to discard them. Needs `migrate`.
        """
        if step is not None and not isinstance(step, int | np.integer | jax.Array):
            raise TypeError("`step` must be a number. Restore an NNX model with restore(model, optimizer=optimizer).")
        if rename and not migrate:
            raise CheckpointError("`rename` changes the checkpoint's meaning, and needs `migrate=True`.")
        self.wait()
        train_state = variables_like if isinstance(variables_like, TrainState) else None
        like, model = train_state.variables if train_state else variables_like, None
        if isinstance(variables_like, nnx.Module):
            model = optimizer.view(variables_like) if optimizer else ModelView(variables_like)
            like = model.variables
        binding, fields = bind(self._learner.config, like), _fields_of(train_state)

        def load(step: int) -> tuple[Flat, LearnerState, Any, MigrationReport]:
            manifest = self._store.manifest(step)
            migration = Migration(
                manifest.records, binding.plan, binding.variables.leaves | fields.leaves, rename or {}
            )
            if migration.report.changed and not migrate:
                raise CheckpointError(
                    f"{self._store.path(step)} does not fit this model and config. Restoring it with `migrate=True` "
                    f"(`--migrate` in `learners train`) would do this:\n{migration.report}"
                )
            leaves, state = self._load(
                step, migration, dataclasses.replace(binding, plan=migration.plan), fields.leaves
            )
            return leaves, state, manifest.extra, migration.report

        leaves, state, extra, report = self._store.newest_sound(
            step if step is None else int(step), load, set_aside=True
        )
        variables = binding.variables.rebuild(leaves)
        if model:
            model.write(variables)
        if optimizer:
            optimizer.set_state(state)
            optimizer.sync(variables_like)
        if train_state:
            train_state = train_state.with_state(variables, state, **fields.rebuild(leaves)[FIELDS])
        return Restored(variables, state, extra, report, train_state)

    def _load(self, step: int, migration: Migration, binding: Binding, fields: Flat) -> tuple[Flat, LearnerState]:
        like, entries = binding.variables.leaves | fields, blueprint.of(binding.plan).entries
        shardings = binding.variable_shardings() | {key: binding.sharding_for(x) for key, x in fields.items()}
        slots = {key: variable_slot(binding.plan, key) for key in like}
        targets = {slots[key]: (type_of(value)[1], shardings[key]) for key, value in like.items()}
        targets |= {e.slot: (e.dtype, e.sharding(binding.replicated)) for e in entries}

        new = {key: value for key, value in like.items() if slots[key] not in migration.sources}
        abstract = [label(key) for key, value in new.items() if isinstance(value, jax.ShapeDtypeStruct)]
        if abstract:
            raise CheckpointError(f"The checkpoint lacks {listing(abstract)}. Give real values in `variables_like`.")
        requests = [(record, *targets[slot]) for slot, record in migration.sources.items()]
        arrays = dict(zip(migration.sources, self._store.read(step, requests), strict=True))
        leaves = {key: jax.device_put(new[key], shardings[key]) if key in new else arrays[slots[key]] for key in like}

        missing = tuple(index for index, entry in enumerate(entries) if entry.slot not in arrays)
        if missing:
            fresh = _copying(binding).first_values(missing, leaves)
            arrays |= zip((entries[index].slot for index in missing), fresh, strict=True)
        return leaves, assemble(binding.plan, (arrays[entry.slot] for entry in entries))


def _copying(binding: Binding) -> Binding:
    """Makes averages start as copies. Zeros would count as data in an average that is already under way."""
    config = binding.plan.config
    averages = {name: average.model_copy(update={"init": "copy"}) for name, average in config.averages.items()}
    plan = dataclasses.replace(binding.plan, config=config.model_copy(update={"averages": averages}))
    return dataclasses.replace(binding, plan=plan)


def _fields_of(train_state: TrainState | None) -> Variables:
    """The array fields that a subclass of TrainState adds."""
    fields = dataclasses.fields(train_state) if train_state else ()
    own = [
        f.name for f in fields if f.name not in TrainState.__dataclass_fields__ and f.metadata.get("pytree_node", True)
    ]
    return Variables({FIELDS: {name: getattr(train_state, name) for name in own}}, "TrainState")


def _as_json(extra: Any) -> Any:
    def scalar(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
            return value.item()
        raise TypeError(f"it holds a {type(value).__name__}")

    def check_keys(node: Any) -> None:
        if isinstance(node, dict):
            for key in node:
                if not isinstance(key, str):
                    raise TypeError(f"the key {key!r} would come back as text")
            node = list(node.values())
        for child in node if isinstance(node, list | tuple) else ():
            check_keys(child)

    try:
        check_keys(extra)
        return json.loads(json.dumps(extra, default=scalar))
    except TypeError as error:
        raise CheckpointError(f"`extra` must be JSON data, but {error}. Put arrays into the variables.") from None

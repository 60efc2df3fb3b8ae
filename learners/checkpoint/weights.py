"""Reading weights out of a checkpoint, without its config and without its optimizer state."""

from collections import defaultdict
from typing import Any

import jax
from flax import nnx

from learners.adapters.nnx import ModelView
from learners.checkpoint.manifest import Manifest, Record
from learners.checkpoint.migration import FIELDS, conflict
from learners.checkpoint.store import Directory, Store
from learners.config import registry
from learners.config.load import load_config
from learners.core.chain import schedule_free_weights
from learners.core.numerics import widen
from learners.core.plan import RNGS, Flat, Key, label
from learners.errors import CheckpointError, bullets, suggest
from learners.variables.binding import bind
from learners.variables.containers import type_of


def load_variables(
    directory: Directory,
    variables_like: Any,
    *,
    average: str | None = None,
    slow: bool = False,
    step: int | None = None,
) -> Any:
    """Reads the live weights of a step, by default the newest sound one.

    Args:
        variables_like: gives the structure, dtypes and shardings. It may be abstract, and may be a part of what
            was saved. An NNX model gives a new model.
        average: reads this average instead, and the live weights of leaves that it does not cover.
        slow: reads lookahead's slow weights and schedule-free's evaluation weights instead.
    """
    if average is not None and slow:
        raise CheckpointError("Ask for either an average or the slow weights.")
    store = Store(directory)
    model = ModelView(variables_like) if isinstance(variables_like, nnx.Module) else None
    binding = bind(load_config({"rules": [{"update": "none"}]}), model.variables if model else variables_like)
    like, shardings = binding.variables.leaves, binding.variable_shardings()

    def load(step: int) -> Flat:
        sources = _sources(store.manifest(step), like, average, slow)
        wishes = [(record, key) for key, records in sources.items() for record in records]
        arrays: dict[Key, list[jax.Array]] = defaultdict(list)
        targets = [
            (
                r,
                type_of(like[key])[1] if len(sources[key]) == 1 else r.dtype,
                shardings[key] if r.slot.leaf else binding.home,
            )
            for r, key in wishes
        ]
        for (_, key), array in zip(wishes, store.read(step, targets), strict=True):
            arrays[key].append(array)
        return {
            key: parts[0] if len(parts) == 1 else schedule_free_weights(*map(widen, parts)).astype(like[key].dtype)
            for key, parts in arrays.items()
        }

    variables = binding.variables.rebuild(store.newest_sound(step, load, set_aside=False))
    return model.merge(variables) if model else variables


def _sources(manifest: Manifest, like: Flat, average: str | None, slow: bool) -> dict[Key, list[Record]]:
    """For each leaf one record, or for schedule-free weights the three that they are computed from."""
    by_slot = {record.slot: record for record in manifest.records}
    live = {slot.leaf: record for slot, record in by_slot.items() if slot.kind == "variable"}
    problems = []
    for key, value in like.items():
        shape, dtype = type_of(value)
        if key not in live:
            problems += [] if key[0] == RNGS else [f"{label(key)}: not in the checkpoint"]
        elif mismatch := conflict(live[key], shape, dtype):
            problems.append(f"{label(key)}: {mismatch}")
        elif live[key].dtype != str(dtype):
            problems.append(f"{label(key)}: stored as {live[key].dtype}, not {dtype}. Cast it after loading.")
    if problems:
        raise CheckpointError(f"These variables do not fit the checkpoint:{bullets(problems)}")
    names = {slot.owner for slot in by_slot if slot.kind == "average"}
    if average is not None and average not in names:
        raise CheckpointError(f"The checkpoint has no average '{average}'. {suggest(average, sorted(names))}")

    sources = {key: [live[key]] for key in like if key in live}
    masters = {slot.leaf: record for slot, record in by_slot.items() if slot.kind == "master"}
    for slot, record in by_slot.items():
        if slot.leaf is None or slot.leaf not in sources:
            continue
        if (slot.kind == "average" and slot.owner == average) or (slow and slot.kind == "slow"):
            sources[slot.leaf] = [record]
        elif (
            slow and slot.name.split(".")[-1] == "z" and any(name in slot.algorithm for name in registry.SCHEDULE_FREE)
        ):
            b1 = by_slot[slot._replace(name=slot.name[:-1] + "b1", leaf=None)]
            sources[slot.leaf] = [masters.get(slot.leaf, live[slot.leaf]), record, b1]
    return sources


def stored_shapes(directory: Directory) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """The newest step's variables, as shapes."""
    store = Store(directory)
    shapes: dict[str, dict[str, jax.ShapeDtypeStruct]] = defaultdict(dict)
    for record in store.newest_sound(None, store.manifest, set_aside=False).records:
        if record.slot.kind == "variable" and record.slot.leaf and record.slot.leaf[0] not in (RNGS, FIELDS):
            shapes[record.slot.leaf[0]][record.slot.leaf[1]] = jax.ShapeDtypeStruct(record.shape, record.type)
    return dict(shapes)

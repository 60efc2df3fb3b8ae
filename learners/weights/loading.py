"""Stored weights into a model's variables. In other formats, collections and stacks are found from the names."""

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh

from learners.adapters.views import ModelView
from learners.checkpoint import arguments, assembly
from learners.checkpoint.assembly import Wanted
from learners.checkpoint.manifest import Request
from learners.checkpoint.storage.files import Directory
from learners.checkpoint.stored import Rename, Stored, conflict
from learners.config.selector import fullmatch
from learners.errors import CheckpointError, bullets, listing
from learners.plan import PARAMS, RNGS, Flat, Key, Leaf, Plan, PyTree, Shape, label, type_name, with_axis, without_axis
from learners.variables import unseeded
from learners.variables.binding import Binding, bind
from learners.variables.containers import type_of
from learners.weights import sources
from learners.weights.conversion import (
    Source,
    Stacks,
    Transform,
    Transpose,
    frozen_config,
    regexes,
)
from learners.weights.converted import Converted, as_layer
from learners.weights.ours import Choice

_log = logging.getLogger("learners")
Allowed = bool | str | Sequence[str]
"""All, none, or the paths that these regexes match."""


class Conversion(NamedTuple):
    """`load_variables`' arguments of these names."""

    rename: Rename | None = None
    transform: Transform | Transpose | None = None
    allow_missing: Allowed = False
    allow_unused: Allowed = False


def load_variables(
    directory: Directory,
    variables_like: PyTree,
    *,
    average: str | None = None,
    slow: bool = False,
    step: int | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    stacks: Stacks | None = None,
    allow_missing: Allowed = False,
    allow_unused: Allowed | None = None,
) -> PyTree:
    """Reads weights straight into their shards. With several hosts, all call it.

    Args:
        directory: a Checkpointer's directory, a plain Orbax checkpoint, or safetensors (a file, a folder or an index).
        variables_like: gives the structure, dtypes and shardings, and may be abstract. An NNX model gives a new model.
        average: reads this average instead, and the live weights of leaves that it does not cover.
        slow: reads lookahead's slow weights and schedule-free's evaluation weights instead.
        step: by default the newest sound one.
        rename: maps regexes for stored paths to the model's paths, or to None to discard them. Or a function of a path.
        transform: `transform(path, array)` may transpose or reshape each stored NumPy array. It gets the new path.
        stacks: as in a config. Numbered layers fill a stack without it, if their shapes show along which axis.
        allow_missing: True, or regexes for the leaves that may be missing or have another shape. They stay as given.
        allow_unused: True, or regexes for the stored weights that may be left over. By default, only a Checkpointer's.

    Returns:
        Variables like `variables_like`, or a new NNX model.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learners.export_variables("old.safetensors", {"params": {"weight": jnp.ones(2)}})
        >>> like = {"params": {"kernel": jnp.zeros(2)}}
        >>> learners.load_variables("old.safetensors", like, rename={"weight": "kernel"})["params"]["kernel"].tolist()
        [1.0, 1.0]
    """
    step, choice = arguments.count("step", step, least=0), Choice(average, slow)
    model = ModelView(variables_like) if isinstance(variables_like, nnx.Module) else None
    binding = bind(frozen_config(stacks), model.variables if model else variables_like)
    if isinstance(binding.mesh, AbstractMesh):  # as in traced code, which places the results itself
        binding = dataclasses.replace(binding, mesh=None)
    view, is_ours = binding.variables, sources.checkpoints_in(directory) is not None
    conversion = Conversion(rename, transform, allow_missing, is_ours if allow_unused is None else allow_unused)
    is_as_saved = is_ours and allow_unused in (None, True) and not (rename or transform or stacks or allow_missing)

    def load(source: Source) -> Flat:
        given = functools.partial(assembly.first_values, view.leaves, binding.variable_shardings())
        leaves, notes = convert(source, binding, conversion, given)
        if notes:
            _log.info("Loaded %s, but for:%s", directory, bullets(notes))
        return leaves | (_rng_state(source, binding) if is_as_saved else {})

    with jax.ensure_compile_time_eval():  # a task's `init` runs under `jit`
        leaves = sources.using(directory, step, choice, load)
        for key, like in view.leaves.items():
            if key not in leaves and isinstance(like, jax.ShapeDtypeStruct):
                leaves[key] = unseeded.value(like, view.boxes[key])
    result = model.merge(view.rebuild(leaves)) if model else view.rebuild(leaves)
    with jax.ensure_compile_time_eval():
        unseeded.mark(result)
    return result


def _rng_state(source: Source, binding: Binding) -> Flat:
    """A model that a Checkpointer saved comes back with it."""
    like, shardings = binding.variables.leaves, binding.variable_shardings()
    stored = [x for x in source.records if x.key[0] == RNGS and x.key in like]
    fitting = [x for x in stored if not conflict(x, *type_of(like[x.key]))]
    arrays = source.read([Request(x, x.type, shardings[x.key]) for x in fitting]) if fitting else []
    return {record.key: array for record, array in zip(fitting, arrays, strict=True)}


def convert(
    source: Source, binding: Binding, conversion: Conversion, first_values: Callable[[Collection[Key]], Flat]
) -> tuple[Flat, list[str]]:
    """All variables but RNG state, and notes on what was allowed not to match."""
    plan, shardings = binding.plan, binding.variable_shardings()
    converted = Converted(source, binding.variables.leaves, conversion.rename, conversion.transform)
    records, wanted, missing = converted.records, {}, []
    # A stack of another depth is a variable of another shape, and not some layers too few or too many.
    misfits = {x.key: x for x in records if x.key in plan.variables and x.size != plan.variables[x.key].size}
    stored = Stored([record for record in records if record.key not in misfits], plan)
    may_miss, may_stay = (_predicate(name, getattr(conversion, name)) for name in ("allow_missing", "allow_unused"))
    # A source may also hold collections that this model does not have, such as the fields of a TrainState.
    counted = {PARAMS, *(collection for collection, _ in plan.variables)}
    unused = {slot.leaf: x for slot, x in stored.by_slot.items() if slot.leaf and slot.leaf[0] in counted} | misfits
    for key, (members, axis) in (_members(stored, plan) | {key: ([key], None) for key in misfits}).items():
        variable, spans = plan.variables[key], []
        shape = variable.shape if axis is None else without_axis(variable.shape, axis)
        for member in members:
            record, why = unused.pop(member, None), f"missing, {type_name(shape, variable.dtype)}"
            problem = conflict(record, shape, variable.dtype, (jnp.floating, jnp.integer)) if record else why
            spans.append(None if problem else stored.span(record))
            missing += [(f"{label(member)}: {problem}", may_miss(member, key))] if problem else []
        wanted[key] = Wanted(jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=shardings[key]), spans, axis)
    left = []
    for key, record in unused.items():
        whole = stored.origins[record].record if record in stored.origins else record
        left.append((f"{label(key)}: left over, {type_name(record.shape, record.dtype)}", may_stay(key, whole.key)))

    # Some of each kind, since a wrong name shows as one that is missing and one that is left over.
    problems = [[text for text, is_allowed in kind if not is_allowed] for kind in (missing, left)]
    if any(problems):
        raise CheckpointError(
            f"The stored weights do not fit the variables:{''.join(bullets(kind, 12) for kind in problems if kind)}\n"
            "Map names with `rename` and layouts with `transform`. `allow_missing` lets a new head or an adapter keep "
            "its first values, and `allow_unused` passes over stored weights. `learners train` has them as --rename, "
            "--transpose, --allow-missing and --allow-unused."
        )
    if not any(any(each.members) for each in wanted.values()):
        raise CheckpointError(
            f"None of the stored weights fits a variable. Stored: {listing(record.key[1] for record in records)}. "
            f"Wanted: {listing(map(label, plan.variables))}. Map the names with `rename`."
        )
    fresh = first_values(assembly.lacking(wanted))
    return fresh | assembly.assemble(converted.read, wanted, fresh), [text for text, _ in missing + left]


def _predicate(name: str, allowed: Allowed) -> Callable[[Key, Key], bool]:
    """It takes a leaf and the variable that holds it, since a regex may name a layer or its whole stack."""
    own = [] if isinstance(allowed, bool) else regexes(name, allowed)
    return lambda *keys: allowed is True or any(fullmatch(regex, path) for regex in own for _, path in keys)


def _members(stored: Stored, plan: Plan) -> dict[Key, tuple[list[Key], int | None]]:
    """For each variable the names under which to look for it or for its layers, and the axis of those."""
    numbered: dict[Key, dict[str, tuple[int, Shape]]] = defaultdict(dict)
    for slot, record in stored.by_slot.items():
        assert slot.leaf is not None
        for stack, prefix, place in as_layer(slot.leaf[1]):
            numbered[slot.leaf[0], stack].setdefault(prefix, (place, record.shape))

    found: dict[Key, tuple[list[Key], int | None]] = {}
    undeclared: dict[tuple[str, str, int], dict[Key, set[int]]] = defaultdict(dict)
    for key, variable in plan.variables.items():
        leaves, options = plan.within[key], numbered[key]
        found[key] = [member.key for leaf in leaves for member in leaf.members], leaves[0].layer_axis
        if stored.variable(key) or not options:
            found[key] = [key], None
        elif leaves[0].layer_axis is None and variable.shape:
            if len(options) > 1:
                raise CheckpointError(
                    f"The layers of {label(key)} may be numbered after any of {listing(map(repr, options))}. "
                    "Say which is the stack, with `stacks`."
                )
            ((prefix, (place, shape)),) = options.items()
            axes = {axis for axis in range(len(variable.shape)) if without_axis(variable.shape, axis) == shape}
            undeclared[key[0], prefix, place][key] = axes

    for (collection, prefix, place), fitting in undeclared.items():
        for key, axes in fitting.items():
            axis, keys = _axis(plan.variables[key], prefix, axes, fitting.values()), key[1].split("/")
            paths = ("/".join(with_axis(tuple(keys), place, str(n))) for n in range(plan.variables[key].shape[axis]))
            found[key] = [(collection, path) for path in paths], axis
    return found


def _axis(variable: Leaf, prefix: str, axes: set[int], of_others: Iterable[set[int]]) -> int:
    """The one that suits the shapes of all variables under this prefix."""
    for others in of_others if len(axes) > 1 else ():
        axes = (axes & others) or axes
    if len(axes) > 1:
        raise CheckpointError(
            f"The layers of {label(variable.key)}, of shape {list(variable.shape)}, may lie along any of the axes "
            f"{sorted(axes)}. Say which, with stacks=[{{'match': '{prefix}', 'axis': {min(axes)}}}]."
        )
    return min(axes, default=0)

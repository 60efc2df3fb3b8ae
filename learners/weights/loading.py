"""Stored weights into a model's variables. In other formats, collections and stacks are found from the names."""

import dataclasses
import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh

from learners.checkpoint import validation
from learners.checkpoint.manifest import Request
from learners.checkpoint.migration import assembly, growth
from learners.checkpoint.migration.assembly import Wanted
from learners.checkpoint.migration.record_index import Stored, conflict
from learners.checkpoint.migration.renaming import Rename
from learners.checkpoint.storage.filesystems import Directory
from learners.checkpoint.validation import regexes
from learners.config.selector import fullmatch
from learners.core.plan import (
    PARAMS,
    RNGS,
    Flat,
    LeafKey,
    LeafSpec,
    Plan,
    PyTree,
    Shape,
    label,
    type_name,
    with_axis,
    without_axis,
)
from learners.errors import CheckpointError, bullets, listing
from learners.flax.nnx_variables import ModelView
from learners.variables import deferred, unseeded
from learners.variables.binding import Binding
from learners.variables.containers import Variables, type_of
from learners.weights import formats
from learners.weights.conversion import Source, Transform, Transpose
from learners.weights.converted import Converted
from learners.weights.experts import Gathered, Inner, Stacks, bind_stacks
from learners.weights.names import without_numbers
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
    grow: str | Sequence[str] = ()
    inner: Mapping[LeafKey, Inner] = {}
    """What `stacks` says beyond the layers."""


def load_variables(
    directory: Directory,
    variables_like: PyTree | Callable[[], PyTree],
    *,
    average: str | None = None,
    slow: bool | None = None,
    ema_width: float | None = None,
    step: int | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    stacks: Stacks | None = None,
    allow_missing: Allowed = False,
    allow_unused: Allowed = False,
    grow: str | Sequence[str] = (),
) -> PyTree:
    """Reads weights straight into their shards. With several hosts, all call it.

    Args:
        directory: a Checkpointer's directory, a plain Orbax checkpoint, or safetensors (a file, a folder or an index).
        variables_like: gives the structure, dtypes and shardings, and may be abstract. An NNX model gives a new model.
            Or a function that builds them. Then only what is not stored is ever computed.
        average: reads this average instead, and the live weights of leaves that it does not cover.
        slow: by default a Checkpointer's step gives what `eval_variables` gives, such as lookahead's slow weights or
            schedule-free's average. False asks for the live weights. With True, any other format is an error.
        ema_width: rebuilds a power EMA of this width instead, from those in all stored steps up to `step`.
        step: by default the newest sound one.
        rename: maps regexes for stored paths to the model's paths, or to None to discard them. Or a function of a path.
            A list of paths splits or copies a tensor, and a tuple of regexes joins several.
        transform: `transform(path, array)` may transpose or reshape each stored NumPy array. It gets the new path.
        stacks: as in a config. Numbered layers fill a stack without it, if their shapes show along which axis.
        allow_missing: True, or regexes for the leaves that may be missing or have another shape. They stay as given.
        allow_unused: True, or regexes for the stored weights that may be left over.
        grow: regexes for the leaves that may be larger than stored. Their new part stays as given.

    Returns:
        Variables like `variables_like`, or a new NNX model.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learners.export_variables("old.safetensors", {"params": {"weight": jnp.ones(2)}})
        >>> like = {"params": {"kernel": jnp.zeros(2)}}
        >>> learners.load_variables("old.safetensors", like, rename={"weight": "kernel"})["params"]["kernel"].tolist()
        [1.0, 1.0]
    """
    step, choice = validation.count("step", step, least=0), Choice(average, slow, ema_width)
    is_function = inspect.isroutine(variables_like) or isinstance(variables_like, functools.partial)
    like: PyTree = variables_like
    if is_function:  # only a jitted function's own method tells its `out_shardings`
        like = like.eval_shape() if hasattr(like, "eval_shape") else nnx.eval_shape(like, graph=True)
    model = ModelView(like) if isinstance(like, nnx.Module) else None
    binding, inner = bind_stacks(stacks, model.described() if model else like)
    if isinstance(binding.mesh, AbstractMesh):  # as in traced code, which places the results itself
        binding = dataclasses.replace(binding, mesh=None)
    view, shardings = Variables(model.variables if model else like), binding.variable_shardings()

    def first_values(keys: Collection[LeafKey]) -> Flat:
        if is_function:
            return deferred.values(variables_like, keys, shardings if binding.mesh else {})
        traced = {key: view.leaves[key] for key in keys if isinstance(view.leaves[key], jax.core.Tracer)}
        return traced | assembly.first_values(view.leaves, shardings, [key for key in keys if key not in traced])

    def load(source: Source) -> Flat:
        conversion = Conversion(rename, transform, allow_missing, allow_unused, grow, inner)
        leaves, notes = convert(source, binding, conversion, first_values)
        if notes:
            _log.info("Loaded %s, but for:%s", directory, bullets(notes))
        is_as_saved = source.is_ours and not (rename or transform or stacks or allow_missing)
        return leaves | (_rng_state(source, binding) if is_as_saved else {})

    with jax.ensure_compile_time_eval():  # a task's `init` runs under `jit`
        leaves = formats.using(directory, step, choice, load)
        abstract = {key: x for key, x in view.leaves.items() if isinstance(x, jax.ShapeDtypeStruct) and not is_function}
        for key, value in abstract.items():
            if key[0] == RNGS and key not in leaves:
                leaves[key] = unseeded.value(value, view.boxes[key])
    lacking = [key for key in view.leaves if key not in leaves and key not in abstract]
    leaves |= first_values([key for key in lacking if is_function or key[0] != RNGS])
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
    source: Source, binding: Binding, conversion: Conversion, first_values: Callable[[Collection[LeafKey]], Flat]
) -> tuple[Flat, list[str]]:
    """The variables that are stored, and notes on what was allowed not to match.

    `first_values` fills the gaps in a stack of which only some layers are.
    """
    plan, shardings = binding.plan, binding.variable_shardings()
    rngs = {path for collection, path in binding.variables.leaves if collection == RNGS}
    converted = Converted(source, plan, rngs, conversion.rename, conversion.transform)
    gathered = Gathered(converted, conversion.inner)
    records, wanted, missing = gathered.records, {}, []
    # A stack of another depth is a variable of another shape, and not some layers too few or too many.
    misfits = {x.key: x for x in records if x.key in plan.variables and x.size != plan.variables[x.key].size}
    patterns = regexes("grow", conversion.grow)
    grown = {key: x.shape for key, x in misfits.items() if growth.has_grown(patterns, plan.variables[key], x)}
    stored = Stored([record for record in records if record.key not in misfits], plan)
    may_miss, may_stay = (_predicate(name, getattr(conversion, name)) for name in ("allow_missing", "allow_unused"))
    # A source may also hold collections that this model does not have, such as the fields of a TrainState.
    counted = {PARAMS, *(collection for collection, _ in plan.variables)}
    unused = {slot.leaf: x for slot, x in stored.by_slot.items() if slot.leaf and slot.leaf[0] in counted} | misfits
    for key, (members, axis) in (_members(stored, plan) | {key: ([key], None) for key in misfits}).items():
        variable, spans = plan.variables[key], []
        like = growth.as_stored(variable, grown.get(key, variable.shape), shardings[key])
        shape = like.shape if axis is None else without_axis(like.shape, axis)
        for member in members:
            record, why = unused.pop(member, None), f"missing, {type_name(shape, variable.dtype)}"
            problem = conflict(record, shape, variable.dtype, [jnp.integer]) if record else why
            spans.append(None if problem else stored.span(record))
            missing += (
                [(f"{label(member)}: {problem}", may_miss(member[1], key[1], *variable.metadata.aliases))]
                if problem
                else []
            )
        wanted[key] = Wanted(like, spans, axis)
    left = []
    for key, record in unused.items():
        whole = stored.origins[record].record if record in stored.origins else record
        is_allowed = may_stay(key[1], whole.key[1]) or all(may_stay(path) for _, path in gathered.members(key))
        left.append((f"{label(key)}: left over, {type_name(record.shape, record.dtype)}", is_allowed))

    used = {key: {span.record.key for span in each.members if span} for key, each in wanted.items()}
    taken = {key: [x for whole in keys for x in gathered.members(whole)] for key, keys in used.items()}
    as_numbers = (x for key, keys in taken.items() if plan.variables[key].floating for x in keys)
    converted.check_scales([x for keys in taken.values() for x in keys], as_numbers)

    # Some of each kind, since a wrong name shows as one that is missing and one that is left over.
    problems = [[text for text, is_allowed in kind if not is_allowed] for kind in (missing, left)]
    if any(problems):
        raise CheckpointError(
            f"The stored weights do not fit the variables:{''.join(bullets(kind, 12) for kind in problems if kind)}\n"
            "Map names with `rename` and layouts with `transform`. `allow_missing` lets a new head or an adapter keep "
            "its first values, `allow_unused` passes over stored weights, and `grow` lets a leaf be larger. "
            "`learners train` has them as --rename, --transpose, --allow-missing, --allow-unused and --grow."
        )
    if not any(used.values()):
        raise CheckpointError(
            f"None of the stored weights fits a variable. Stored: {listing(record.key[1] for record in records)}. "
            f"Wanted: {listing(map(label, plan.variables))}. Map the names with `rename`."
        )
    wanted = {key: each for key, each in wanted.items() if used[key]}
    leaves = assembly.assemble(gathered.read, wanted, first_values(assembly.lacking(wanted)))
    for key, given in first_values(grown.keys() & wanted.keys()).items():
        leaves[key] = growth.filled_up(leaves[key], given, shardings[key])
    return leaves, [text for text, _ in missing + left]


def _predicate(name: str, allowed: Allowed) -> Callable[..., bool]:
    """It takes all paths of a leaf, since a regex may name a layer, its whole stack, or either end of a tie."""
    own = [] if isinstance(allowed, bool) else regexes(name, allowed)
    return lambda *paths: allowed is True or any(fullmatch(regex, path) for regex in own for path in paths)


def _members(stored: Stored, plan: Plan) -> dict[LeafKey, tuple[list[LeafKey], int | None]]:
    """For each variable the names under which to look for it or for its layers, and the axis of those."""
    numbered: dict[LeafKey, dict[str, tuple[int, Shape]]] = defaultdict(dict)
    for slot, record in stored.by_slot.items():
        assert slot.leaf is not None
        for stack, places in without_numbers(slot.leaf[1], most=1):
            for place in places:
                prefix = "/".join(stack.split("/")[:place])
                numbered[slot.leaf[0], stack].setdefault(prefix, (place, record.shape))

    found: dict[LeafKey, tuple[list[LeafKey], int | None]] = {}
    undeclared: dict[tuple[str, str, int], dict[LeafKey, set[int]]] = defaultdict(dict)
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


def _axis(variable: LeafSpec, prefix: str, axes: set[int], of_others: Iterable[set[int]]) -> int:
    """The one that suits the shapes of all variables under this prefix."""
    for others in of_others if len(axes) > 1 else ():
        axes = (axes & others) or axes
    if len(axes) > 1:
        raise CheckpointError(
            f"The layers of {label(variable.key)}, of shape {list(variable.shape)}, may lie along any of the axes "
            f"{sorted(axes)}. Say which, with stacks=[{{'match': '{prefix}', 'axis': {min(axes)}}}]."
        )
    return min(axes, default=0)

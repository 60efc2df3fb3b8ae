"""Loads stored weights into a model's variables.

The weights pass through these steps, and no array is read before the last:

1. `formats` opens them as a `Source`.
2. `ConvertedSource` gives them the model's names and shapes.
3. `GatheredSource` stacks the experts of each layer.
4. `WeightMatching` finds the records of each variable, and all that is missing or left over.
5. `assembly` reads the arrays into their shards.
"""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
from flax import nnx
from jax.sharding import AbstractMesh

from learners.checkpoint import validation
from learners.checkpoint.manifest import Request
from learners.checkpoint.migration import assembly, growth
from learners.checkpoint.migration.record_index import type_mismatch
from learners.checkpoint.migration.renaming import Rename
from learners.checkpoint.storage.filesystems import Directory
from learners.core.plan import RNGS, Flat, LeafKey, PyTree
from learners.errors import bullets
from learners.flax.nnx_variables import ModelView
from learners.variables import deferred, unseeded
from learners.variables.binding import Binding
from learners.variables.containers import Variables, type_of
from learners.weights import formats
from learners.weights.conversion import Source, Transform, Transpose
from learners.weights.converted import ConvertedSource
from learners.weights.experts import GatheredSource, InnerStack, Stacks, bind_stacks
from learners.weights.ours import WeightChoice
from learners.weights.weight_matching import Allowed, WeightMatching

_log = logging.getLogger("learners")


class Conversion(NamedTuple):
    """How stored weights are fitted to a model, as `load_variables` documents it."""

    rename: Rename | None = None
    transform: Transform | Transpose | None = None
    allow_missing: Allowed = False
    allow_unused: Allowed = False
    grow: str | Sequence[str] = ()
    inner: Mapping[LeafKey, InnerStack] = {}
    """The inner stacks that `stacks` names, by their variables."""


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
    """Reads stored weights straight into the shards of a model's variables.

    It needs no config, and restores no optimizer state. With several hosts, all of them must call it.

    Args:
        directory: a Checkpointer's directory, a plain Orbax checkpoint, or safetensors (a file, a folder or an index).
        variables_like: variables or an NNX model, which give the structure, dtypes and shardings, and may be abstract.
            It may also be a function that builds them. Then only the leaves that are not stored are ever computed.
        average: the name of an average to read instead. Leaves that it does not cover get their live weights.
        slow: whether to read slow weights, such as lookahead's, or schedule-free's average. By default, a checkpoint
            with a learner's state gives what `eval_variables` gives. False asks for the live weights. With True, a
            source without a learner's state is an error.
        ema_width: the width of a power EMA to rebuild instead, from the power EMAs in all stored steps up to `step`.
        step: the step to read. By default, the newest one that is not damaged.
        rename: maps regexes for stored paths to the model's paths, or to None to discard those tensors. A list of paths
            splits or copies a tensor, and a tuple of regexes joins several. It may also be a function of a path.
        transform: `transform(path, array)` may transpose or reshape each stored NumPy array. It gets the new path.
        stacks: the model's stacks, named as in a config. Numbered layers also fill a stack that is not named here, if
            their shapes show along which axis.
        allow_missing: True, or regexes for the leaves that may be missing or stored in another shape. Those keep their
            values from `variables_like`.
        allow_unused: True, or regexes for the stored weights that may be left over.
        grow: regexes for the leaves that may be larger than stored. Their new part keeps its values from
            `variables_like`.

    Returns:
        Variables like `variables_like`, or a new NNX model.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learners.export_variables("old.safetensors", {"params": {"weight": jnp.ones(2)}})
        >>> like = {"params": {"kernel": jnp.zeros(2)}}
        >>> learners.load_variables("old.safetensors", like, rename={"weight": "kernel"})["params"]["kernel"].tolist()
        [1.0, 1.0]
    """
    step = validation.count("step", step, least=0)
    template = _Template(variables_like, stacks)
    conversion = Conversion(rename, transform, allow_missing, allow_unused, grow, template.inner_stacks)

    def load(source: Source) -> Flat:
        leaves, notes = convert(source, template.binding, conversion, template.initial_values)
        if notes:
            _log.info("Loaded %s, but for:%s", directory, bullets(notes))
        # A model that a Checkpointer saved comes back with its RNG state, unless it is adapted on the way.
        if source.is_ours and not (rename or transform or stacks or allow_missing):
            return leaves | _read_rng_state(source, template.binding)
        return leaves

    # A task's `init` may call this under `jit`, and the weights must be real arrays there too.
    with jax.ensure_compile_time_eval():
        leaves = formats.with_source(directory, step, WeightChoice(average, slow, ema_width), load)
        leaves |= template.unseeded_rng_state(leaves)
    result = template.rebuild(leaves)
    with jax.ensure_compile_time_eval():
        unseeded.mark(result)
    return result


class _Template:
    """The `variables_like` of `load_variables`, which may be variables, an NNX model, or a function that builds either.

    Attributes:
        binding: the variables, bound to a config that names only their stacks.
        inner_stacks: the inner stacks, by their variables.
    """

    def __init__(self, variables_like: PyTree | Callable[[], PyTree], stacks: Stacks | None) -> None:
        self._variables_like = variables_like
        self._is_function = inspect.isroutine(variables_like) or isinstance(variables_like, functools.partial)
        like = _abstract_result(variables_like) if self._is_function else variables_like
        self._model = ModelView(like) if isinstance(like, nnx.Module) else None

        self.binding, self.inner_stacks = bind_stacks(stacks, self._model.described() if self._model else like)
        # Traced code has an abstract mesh, and places the results itself.
        if isinstance(self.binding.mesh, AbstractMesh):
            self.binding = dataclasses.replace(self.binding, mesh=None)
        self._variables = Variables(self._model.variables if self._model else like)
        self._shardings = self.binding.variable_shardings()

    def initial_values(self, keys: Collection[LeafKey]) -> Flat:
        """Returns the values that these leaves have without loading."""
        if self._is_function:
            shardings = self._shardings if self.binding.mesh else {}
            return deferred.values(self._variables_like, keys, shardings)
        leaves = self._variables.leaves
        traced = {key: leaves[key] for key in keys if isinstance(leaves[key], jax.core.Tracer)}
        untraced_keys = [key for key in keys if key not in traced]
        return traced | assembly.first_values(leaves, self._shardings, untraced_keys)

    def unseeded_rng_state(self, loaded: Flat) -> Flat:
        """Returns stand-ins for the abstract RNG state that was not loaded. A function computes its own instead."""
        if self._is_function:
            return {}
        stand_ins = {}
        for key, value in self._variables.leaves.items():
            if key[0] == RNGS and key not in loaded and isinstance(value, jax.ShapeDtypeStruct):
                stand_ins[key] = unseeded.value(value, self._variables.boxes[key])
        return stand_ins

    def rebuild(self, loaded: Flat) -> PyTree:
        """Returns the variables or a new model, with the loaded leaves, and initial values for the others."""
        unloaded_keys = []
        for key, value in self._variables.leaves.items():
            if key in loaded:
                continue
            stays_as_given = key[0] == RNGS or isinstance(value, jax.ShapeDtypeStruct)
            if self._is_function or not stays_as_given:
                unloaded_keys.append(key)
        variables = self._variables.rebuild(loaded | self.initial_values(unloaded_keys))
        return self._model.merge(variables) if self._model else variables


def _abstract_result(build: Callable[[], PyTree]) -> PyTree:
    # Only a jitted function's own method tells its `out_shardings`.
    if hasattr(build, "eval_shape"):
        return build.eval_shape()
    return nnx.eval_shape(build, graph=True)


def _read_rng_state(source: Source, binding: Binding) -> Flat:
    """Reads the stored RNG state that the model has too, in the same shape and type."""
    leaves = binding.variables.leaves
    shardings = binding.variable_shardings()
    requests = []
    for record in source.records:
        if record.key[0] != RNGS or record.key not in leaves:
            continue
        shape, dtype = type_of(leaves[record.key])
        if not type_mismatch(record, shape, dtype):
            requests.append(Request(record, record.type, shardings[record.key]))
    if not requests:
        return {}
    arrays = source.read(requests)
    return {request.record.key: array for request, array in zip(requests, arrays, strict=True)}


def convert(
    source: Source, binding: Binding, conversion: Conversion, first_values: Callable[[Collection[LeafKey]], Flat]
) -> tuple[Flat, list[str]]:
    """Reads the variables that the source has, and returns them with notes on what was allowed not to match.

    `first_values` gives the initial values of variables. They fill the layers of a stack that are not stored, and the
    new part of a leaf that has grown.
    """
    plan = binding.plan
    shardings = binding.variable_shardings()
    rng_paths = {path for collection, path in binding.variables.leaves if collection == RNGS}
    converted = ConvertedSource(source, plan, rng_paths, conversion.rename, conversion.transform)
    gathered = GatheredSource(converted, conversion.inner)
    matching = WeightMatching(
        gathered, plan, shardings, conversion.allow_missing, conversion.allow_unused, conversion.grow
    )

    used_keys = []
    float_keys = []
    for key in matching.wanted:
        converted_keys = matching.converted_keys(key)
        used_keys += converted_keys
        if plan.variables[key].floating:
            float_keys += converted_keys
    converted.check_scales(used_keys, float_keys)
    matching.check()

    gap_values = first_values(assembly.lacking(matching.wanted))
    leaves = assembly.assemble(gathered.read, matching.wanted, gap_values)
    grown_keys = matching.grown_from.keys() & matching.wanted.keys()
    for key, initial_value in first_values(grown_keys).items():
        leaves[key] = growth.grow_variable(leaves[key], initial_value, shardings[key])
    return leaves, matching.notes()

"""The plan: everything about a config and a model that is fixed before the first step.

A *variable* is an array as the model stores it. A *leaf* is what gets updated as one array. The two differ only for a
*stack*, a variable that holds the same parameter of many scanned layers.

Selectors see a model with stacks as its *unrolled twin*, in which each layer is a variable with a path of its own.
Neighbouring layers that the config treats alike are then joined into one leaf, a *span*. For example, if the first of
four layers in `layers/kernel` is frozen, that variable holds the spans `layers/{0..0}/kernel` and
`layers/{1..3}/kernel`. The *members* of a span are its layers, and any other leaf is its own only member.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import regex
from jax.sharding import AbstractMesh, PartitionSpec

from learners.config.schema import Average, Config, UpdateType
from learners.config.selector import Selector, fullmatch
from learners.errors import ConfigError, listing, nearest, printable

PARAMS = "params"
RNGS = "rngs"
"""The collection of NNX's RNG state, which lies outside every plan."""
FP8 = "_overwrite_with_gradient"
"""The collection whose gradients are its next values (Flax's fp8 scales)."""

LeafKey = tuple[str, str]
"""A leaf's collection and path."""
Flat = dict[LeafKey, jax.Array]
Shape = tuple[int, ...]
PyTree = Any
T = TypeVar("T")


def with_axis(axes: tuple[T, ...], axis: int, new: T) -> tuple[T, ...]:
    """Returns a shape, or any tuple with an item for each axis, with `new` inserted at `axis`."""
    return *axes[:axis], new, *axes[axis:]


def without_axis(axes: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return axes[:axis] + axes[axis + 1 :]


class Position(NamedTuple):
    """Where a layer lies in a stacked variable."""

    stack: "LeafSpec"
    prefix: str
    """The part of the path that the layer's number follows."""
    axis: int
    number: int


class Matrix(NamedTuple):
    """The axes of one layer's kernel along which its inputs (rows) and its outputs (columns) run."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def inputs_first(cls, inputs: int, outputs: int) -> "Matrix":
        """Returns the axes of a kernel that has so many input axes, followed by so many output axes."""
        return cls(rows=tuple(range(inputs)), columns=tuple(range(inputs, inputs + outputs)))


class LeafMetadata(NamedTuple):
    """What a model's modules know about a variable, beyond its path and shape."""

    matrix: Matrix | None = None
    aliases: tuple[str, ...] = ()
    """The other paths of a tied weight."""


class LeafSpec(NamedTuple):
    """What is updated as one array: a variable, or a span of neighbouring layers in a stacked variable."""

    collection: str
    keys: tuple[str, ...]
    shape: Shape
    dtype: np.dtype
    rule: int | None = None
    """The index of the first rule that fits the leaf."""
    update: UpdateType = "state"
    learner: str | None = None
    """The learner that optimizes the leaf, or None if no optimizer touches it."""
    scales: tuple[tuple[int, int], ...] = ()
    """For each entry of `lr_scales` that fits: the entry's index, and the leaf's distance from the last layer."""
    position: Position | None = None
    """Where a layer lies in its stack. A span has the position of its first layer."""
    layers: tuple["LeafSpec", ...] = ()
    """A span's layers, as leaves of the unrolled twin. Empty for any other leaf."""
    metadata: LeafMetadata = LeafMetadata()

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def name(self) -> str:
        """The last part of the path, such as `kernel`."""
        return self.keys[-1].rpartition("/")[2]

    @property
    def key(self) -> LeafKey:
        return self.collection, self.path

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        """Whether the dtype is a floating-point one, real or complex."""
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))

    @property
    def is_complex(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.complexfloating))

    @property
    def takes_state_updates(self) -> bool:
        return self.update in ("all", "state")

    @property
    def frozen(self) -> bool:
        return self.learner is None and not self.takes_state_updates

    @property
    def prefixes(self) -> list[str]:
        """The prefixes of the path, shortest first: `a`, `a/b` and `a/b/c`."""
        return list(itertools.accumulate(self.path.split("/"), lambda prefix, key: f"{prefix}/{key}"))

    @property
    def members(self) -> tuple["LeafSpec", ...]:
        """The leaves of the unrolled twin that this leaf stands for."""
        return self.layers or (self,)

    @property
    def first_layer(self) -> "LeafSpec":
        """The first member. A selector need test no other, since a span ends wherever one tells its layers apart."""
        return self.members[0]

    @property
    def layer_shape(self) -> Shape:
        return self.first_layer.shape

    @property
    def variable(self) -> "LeafSpec":
        """The variable that holds the leaf: the stack for a span, and otherwise the leaf itself."""
        return self.position.stack if self.position and self.layers else self

    @property
    def is_partial(self) -> bool:
        """Whether the leaf is a span that leaves out some layers of its stack."""
        return self.keys != self.variable.keys

    @property
    def axis(self) -> int:
        """The axis along which the layers lie in the leaf's stack."""
        assert self.position is not None
        return self.position.axis

    @property
    def layer_axis(self) -> int | None:
        """The axis along which a span's layers lie, or None if the leaf is no span."""
        return self.axis if self.layers else None

    @property
    def start(self) -> int:
        """The number of the leaf's first layer in its stack."""
        assert self.position is not None
        return self.position.number

    def axis_in(self, shape: Shape) -> int:
        """Returns the axis of the layers in an array of a span's state: the span's axis if the shapes agree, else 0."""
        return self.axis if shape == self.shape else 0

    def axis_for(self, layer_shape: Shape) -> int:
        """Returns the same axis as `axis_in`, given the shape that the array of state has for one layer."""
        return self.axis if layer_shape == self.layer_shape else 0

    def span_axis(self, axis: int) -> int:
        """Returns the position that an axis of one layer has in the span, which also has the axis of the layers."""
        return axis + 1 if axis >= self.axis else axis

    def vmap_members(self, function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        """Turns a function of one member into a function of the whole leaf."""
        if not self.layers:
            return function
        return jax.vmap(function, in_axes=self.axis, out_axes=self.axis)

    def map_members(self, function: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
        """Returns the function's result for each member of the array, along a new first axis."""
        if not self.layers:
            return function(array)[None]
        return jax.vmap(function, in_axes=self.axis)(array)

    def broadcast_members(self, values: Sequence[int], shape: Shape | None = None) -> np.ndarray:
        """Shapes one value for each member to broadcast against the leaf, or against its state of the given shape."""
        if not self.layers:
            return np.reshape(values, ())
        if shape is None:
            shape = self.shape
        ones = (1,) * (len(shape) - 1)
        return np.reshape(values, with_axis(ones, self.axis_in(shape), -1))

    @property
    def paths(self) -> tuple[str, ...]:
        """All paths of the leaf. Only a tied weight has several."""
        return self.path, *self.metadata.aliases

    def fits(self, selector: Selector) -> bool:
        return selector.fits(self.collection, self.first_layer.paths, len(self.layer_shape))


def by_collection(leaves: Mapping[LeafKey, T]) -> dict[str, dict[str, T]]:
    """Returns flat leaves as `{collection: {path: value}}`. That serves as variables, where a path may be one key."""
    tree: dict[str, dict[str, T]] = {}
    for (collection, path), value in leaves.items():
        tree.setdefault(collection, {})[path] = value
    return tree


def label(key: LeafKey) -> str:
    """Returns the name of a leaf in messages."""
    collection, path = key
    return printable(path if collection == PARAMS else f"{collection}:{path}")


def type_name(shape: Shape, dtype: np.dtype | str) -> str:
    return f"{dtype}{list(shape)}"


class Layout(NamedTuple):
    """How the variables are sharded, in the order of `Plan.variables`."""

    mesh: AbstractMesh
    specs: tuple[PartitionSpec | None, ...]
    """None where traced code could not see the variable's sharding."""
    state_specs: tuple[PartitionSpec | None, ...]
    """None unless the variable's metadata asks to shard its state otherwise, as NNX's `optimizer_sharding` does."""


class Annotation(NamedTuple):
    """The specs in a leaf's Flax metadata, as they are written: their axis names may be logical ones."""

    variable: PartitionSpec | None
    state: PartitionSpec | None


class TransformCohorts(NamedTuple):
    """The groups of leaves that each have an optax state of their own in one transform of a learner's chain."""

    learner: str
    transform_index: int
    """The index of the transform in the chain."""
    groups: tuple[tuple[str, ...], ...]
    """The paths in each group. The layers of a stack are listed one by one."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A config applied to a model. It compares by value, so it can be a static argument of `jit`."""

    config: Config
    leaves: tuple[LeafSpec, ...] = dataclasses.field(repr=False)
    layout: Layout | None = dataclasses.field(default=None, repr=False)
    cohorts: tuple[TransformCohorts, ...] = ()
    annotations: tuple[tuple[LeafKey, Annotation], ...] = dataclasses.field(default=(), repr=False)

    def __hash__(self) -> int:
        return hash((self.config, len(self.leaves)))

    def __repr__(self) -> str:
        mesh = dict(self.layout.mesh.shape) if self.layout else None
        return f"Plan({self.config.source}, {len(self.leaves)} leaves, mesh={mesh})"

    @functools.cached_property
    def by_key(self) -> dict[LeafKey, LeafSpec]:
        return {leaf.key: leaf for leaf in self.leaves}

    @functools.cached_property
    def variables(self) -> dict[LeafKey, LeafSpec]:
        """The variables as the model stores them, sorted by key. Only their paths, shapes and dtypes count."""
        variables = {leaf.variable.key: leaf.variable for leaf in self.leaves}
        return dict(sorted(variables.items()))

    @functools.cached_property
    def leaves_by_variable(self) -> dict[LeafKey, list[LeafSpec]]:
        """The leaves in each variable, lowest layers first."""
        by_variable: dict[LeafKey, list[LeafSpec]] = {key: [] for key in self.variables}
        for leaf in sorted(self.leaves, key=lambda leaf: leaf.start if leaf.layers else 0):
            by_variable[leaf.variable.key].append(leaf)
        return by_variable

    @functools.cached_property
    def unrolled(self) -> "Plan":
        """The plan of the unrolled twin, in which each layer is a variable."""
        if not any(leaf.layers for leaf in self.leaves):
            return self
        members = [member for leaf in self.leaves for member in leaf.members]
        members.sort(key=lambda member: member.key)
        return Plan(self.config, tuple(members), cohorts=self.cohorts)

    @functools.cached_property
    def types(self) -> dict[LeafKey, tuple[Shape, np.dtype]]:
        """The shape and the dtype of each variable."""
        return {key: (variable.shape, variable.dtype) for key, variable in self.variables.items()}

    @functools.cached_property
    def specs(self) -> dict[LeafKey, PartitionSpec | None]:
        """The partition spec of each variable."""
        if self.layout is None:
            return dict.fromkeys(self.variables)
        return dict(zip(self.variables, self.layout.specs, strict=True))

    @functools.cached_property
    def state_specs(self) -> dict[LeafKey, PartitionSpec | None]:
        """The partition spec of state that has the shape of each variable, before `state_axes` split it further."""
        specs = dict(self.specs)
        if self.layout:
            for key, override in zip(self.variables, self.layout.state_specs, strict=True):
                if override is not None:
                    specs[key] = override
        return specs

    @functools.cached_property
    def annotated(self) -> dict[LeafKey, Annotation]:
        return dict(self.annotations)

    @functools.cached_property
    def owned(self) -> dict[str, tuple[LeafSpec, ...]]:
        """The leaves of each learner that has any."""
        by_learner = {}
        for name in sorted(self.config.learners):
            leaves = tuple(leaf for leaf in self.leaves if leaf.learner == name)
            if leaves:
                by_learner[name] = leaves
        return by_learner

    @functools.cached_property
    def real(self) -> np.dtype:
        """The dtype of a step's scalars: float32, unless a leaf that trains has double precision."""
        is_double = any(jnp.finfo(leaf.dtype).bits == 64 for leaf in self.leaves if leaf.learner)
        return np.dtype("float64" if is_double else "float32")

    @functools.cached_property
    def averaged(self) -> dict[str, tuple[LeafSpec, ...]]:
        """The leaves of which each average keeps a copy."""
        by_average = {}
        for name, average in sorted(self.config.averages.items()):
            by_average[name] = tuple(leaf for leaf in self.leaves if _keeps_copy(average, leaf))
        return by_average

    @functools.cached_property
    def masks(self) -> dict[Selector, frozenset[str]]:
        """The paths that each selector among the optimizers' arguments picks."""
        selectors: set[Selector] = set()
        for learner in self.config.learners.values():
            selectors.update(learner.optimizer.selectors())
        trainable = [leaf for leaf in self.leaves if leaf.learner]
        return {selector: frozenset(leaf.path for leaf in trainable if leaf.fits(selector)) for selector in selectors}

    @functools.cached_property
    def skeleton(self) -> dict[str, Any]:
        """The `LeafSpec`s of `params` in nested dicts with string keys, whatever containers the arrays came in."""
        root: dict[str, Any] = {}
        for leaf in self.leaves:
            if leaf.collection != PARAMS:
                continue
            parent = root
            for key in leaf.keys[:-1]:
                parent = parent.setdefault(key, {})
            parent[leaf.keys[-1]] = leaf
        return root

    @functools.cached_property
    def frozen(self) -> frozenset[LeafKey]:
        """The variables of which no layer can change."""
        return frozenset(key for key, leaves in self.leaves_by_variable.items() if all(leaf.frozen for leaf in leaves))

    def trained(self, learners: Iterable[str]) -> list[LeafKey]:
        """Returns the keys of the leaves that these learners own."""
        return [leaf.key for name in learners for leaf in self.owned[name]]

    def takes_state_updates(self, variable: LeafKey) -> bool:
        """Returns whether any layer of the variable takes state updates."""
        return any(leaf.takes_state_updates for leaf in self.leaves_by_variable[variable])

    def mutable(self, variables: Mapping[LeafKey, T]) -> dict[LeafKey, T]:
        """Returns the variables that an update can change.

        The others must stay out of `jit` and `cond`, which may copy them.
        """
        return {key: variables[key] for key in self.variables if key not in self.frozen}


def _keeps_copy(average: Average, leaf: LeafSpec) -> bool:
    stays_live = leaf.collection != PARAMS and average.collections == "live"
    return not leaf.frozen and not stays_live and leaf.fits(average)


def why_nothing_matches(selector: Selector, leaves: Sequence[LeafSpec], noun: str = "leaf") -> str:
    """Returns a message which says that a selector picks none of the leaves, and guesses why."""
    pattern = selector.match
    paths = [leaf.path for leaf in leaves]
    collections = sorted({leaf.collection for leaf in leaves})

    hint = "Add `optional: true` if that is intended."
    if selector.collection not in (None, *collections):
        hint = f"The collections: {listing(collections)}. {hint}"

    if _matches_any(pattern, paths):
        filters = [f"`{key}`" for key in ("exclude", "ndim", "collection") if getattr(selector, key) is not None]
        return f"'{pattern}' matches no {noun} that also passes {listing(filters) or 'its other keys'}. {hint}"

    first_key, _, rest = pattern.partition("/")
    if rest and first_key in (PARAMS, *collections):
        hint = f"Paths do not start with '{first_key}/': they leave out the collection. Did you mean '{rest}'?"
    elif any(fullmatch(pattern, leaf.position.stack.path) for leaf in leaves if leaf.position):
        hint = r"Under `stacks`, a path holds its layer's number. Put '/\d+' after the stack's prefix."
    elif _matches_any(pattern, _paths_of_first_layers(leaves)):
        hint = "If the model is scanned, declare its `stacks`, which gives each layer a path with its number."
    elif wider := _wider_pattern(pattern, paths):
        hint = f"It fits only part of a path, and patterns match the whole path. Did you mean '{wider}'?"
        paths = [path for path in paths if fullmatch(wider, path)]

    message = f"'{pattern}' matches no {noun}.\n{hint}"
    nearest_path = nearest(pattern.replace(".*", ""), paths)
    if nearest_path:
        message += f" Nearest path: {nearest_path}"
    return message


def _paths_of_first_layers(leaves: Sequence[LeafSpec]) -> list[str]:
    """Returns the paths that layer 0 would have if any module that holds these leaves were declared a stack."""
    paths = []
    for leaf in leaves:
        keys = leaf.path.split("/")
        has_number = any(key.isdecimal() for key in keys)
        if leaf.shape and not has_number:
            paths += ["/".join([*keys[:depth], "0", *keys[depth:]]) for depth in range(1, len(keys))]
    return paths


def _wider_pattern(pattern: str, paths: Sequence[str]) -> str | None:
    """Returns a pattern that matches a whole path of which the given pattern matches only a part, if there is one."""
    guesses = (
        pattern.replace("/*", "/.*"),  # a glob
        f".*/{pattern}",
        f"{pattern}/.*",
        f".*/{pattern}/.*",
        f".*(?:{pattern}).*",
        ".*" + pattern.replace("/", "/(.*/)?"),
    )
    return next((guess for guess in guesses if _matches_any(guess, paths)), None)


def _matches_any(pattern: str, paths: Sequence[str]) -> bool:
    try:
        return any(fullmatch(pattern, path) for path in paths)
    except (regex.error, ConfigError):  # a guess may be no regex, or a slow one
        return False

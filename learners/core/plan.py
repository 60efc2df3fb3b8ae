"""The plan: everything about a config and a model that is fixed before the first step."""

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

from learners.config.schema import Config, UpdateType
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
    """The axes of one layer's weight that its inputs and its outputs run along."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def inputs_first(cls, inputs: int, outputs: int) -> "Matrix":
        return cls(tuple(range(inputs)), tuple(range(inputs, inputs + outputs)))


class LeafMetadata(NamedTuple):
    """What a model's modules know about a variable, and its path and shape do not show."""

    matrix: Matrix | None = None
    aliases: tuple[str, ...] = ()
    """The further paths of a tied weight."""


class LeafSpec(NamedTuple):
    """What is updated as one array: a variable, or a span of neighbouring layers in a stacked one."""

    collection: str
    keys: tuple[str, ...]
    shape: Shape
    dtype: np.dtype
    rule: int | None = None
    update: UpdateType = "state"
    learner: str | None = None
    """Its optimizer's owner; None if no optimizer touches it."""
    scales: tuple[tuple[int, int], ...] = ()
    """For each entry of `lr_scales` that fits: its index, and the leaf's distance from the last layer."""
    position: Position | None = None
    """Of a layer in a stack, or of the first in a span."""
    layers: tuple["LeafSpec", ...] = ()
    """Those of a span, as leaves of the unrolled twin."""
    metadata: LeafMetadata = LeafMetadata()

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def name(self) -> str:
        return self.keys[-1].rpartition("/")[2]

    @property
    def key(self) -> LeafKey:
        return self.collection, self.path

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        """Real or complex."""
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
        """Of its path, shortest first."""
        return list(itertools.accumulate(self.path.split("/"), lambda prefix, key: f"{prefix}/{key}"))

    @property
    def members(self) -> tuple["LeafSpec", ...]:
        """The leaves of the unrolled twin that it stands for."""
        return self.layers or (self,)

    @property
    def first_layer(self) -> "LeafSpec":
        """It stands for a span before selectors, since a span ends wherever one tells its layers apart."""
        return self.members[0]

    @property
    def layer_shape(self) -> Shape:
        return self.first_layer.shape

    @property
    def variable(self) -> "LeafSpec":
        """The array that holds it."""
        return self.position.stack if self.position and self.layers else self

    @property
    def is_partial(self) -> bool:
        """Whether it is a span that leaves out some layers of its stack."""
        return self.keys != self.variable.keys

    @property
    def axis(self) -> int:
        """That along which a span's layers lie."""
        assert self.position is not None
        return self.position.axis

    @property
    def layer_axis(self) -> int | None:
        """`axis` if it is a span."""
        return self.axis if self.layers else None

    @property
    def start(self) -> int:
        assert self.position is not None
        return self.position.number

    def axis_in(self, shape: Shape) -> int:
        """The axis of the layers in an array of a span's state: the span's own if the shapes agree, or else 0."""
        return self.axis if shape == self.shape else 0

    def axis_for(self, layer_shape: Shape) -> int:
        """`axis_in`, from the shape that the array has for one layer."""
        return self.axis if layer_shape == self.layer_shape else 0

    def each_member(self, function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        """A function of the leaf, from one of a member."""
        return jax.vmap(function, self.axis, self.axis) if self.layers else function

    def of_members(self, function: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
        """A function's result for each member, along a new first axis."""
        return jax.vmap(function, self.axis)(array) if self.layers else function(array)[None]

    def by_member(self, values: Sequence[int], shape: Shape | None = None) -> np.ndarray:
        """One value for each member, shaped to broadcast against the leaf, or against its state of this shape."""
        shape = self.shape if shape is None else shape
        ones = (1,) * (len(shape) - 1)
        return np.reshape(values, with_axis(ones, self.axis_in(shape), -1) if self.layers else ())

    @property
    def paths(self) -> tuple[str, ...]:
        """Only a tied weight has several."""
        return self.path, *self.metadata.aliases

    def fits(self, selector: Selector) -> bool:
        return selector.fits(self.collection, self.first_layer.paths, len(self.layer_shape))


def by_collection(leaves: Mapping[LeafKey, T]) -> dict[str, dict[str, T]]:
    """Flat leaves as variables: a path may serve as a single key."""
    tree: dict[str, dict[str, T]] = {}
    for (collection, path), value in leaves.items():
        tree.setdefault(collection, {})[path] = value
    return tree


def label(key: LeafKey) -> str:
    """How a message names a leaf."""
    return printable(key[1] if key[0] == PARAMS else f"{key[0]}:{key[1]}")


def type_name(shape: Shape, dtype: np.dtype | str) -> str:
    return f"{dtype}{list(shape)}"


class Layout(NamedTuple):
    """Where the variables lie. A spec is None where traced code could not see it."""

    mesh: AbstractMesh
    specs: tuple[PartitionSpec | None, ...]
    state_specs: tuple[PartitionSpec | None, ...]
    """For the leaves whose metadata asks for their state to lie otherwise, as NNX's `optimizer_sharding` does."""


class Annotation(NamedTuple):
    """The specs in a leaf's Flax metadata, as they are written: their axis names may be logical ones."""

    variable: PartitionSpec | None
    state: PartitionSpec | None


class Cohorts(NamedTuple):
    """The groups of paths that have an optax state of their own in one link of a learner's chain.

    The layers of a stack are listed one by one.
    """

    learner: str
    link: int
    groups: tuple[tuple[str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    leaves: tuple[LeafSpec, ...] = dataclasses.field(repr=False)
    layout: Layout | None = dataclasses.field(default=None, repr=False)
    cohorts: tuple[Cohorts, ...] = ()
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
        """As they are stored. Only their paths, shapes and dtypes count."""
        return dict(sorted({leaf.variable.key: leaf.variable for leaf in self.leaves}.items()))

    @functools.cached_property
    def within(self) -> dict[LeafKey, list[LeafSpec]]:
        """The leaves in each variable, lowest layers first."""
        found: dict[LeafKey, list[LeafSpec]] = {key: [] for key in self.variables}
        for leaf in sorted(self.leaves, key=lambda leaf: leaf.start if leaf.layers else 0):
            found[leaf.variable.key].append(leaf)
        return found

    @functools.cached_property
    def unrolled(self) -> "Plan":
        """The plan of the unrolled twin, in which each layer is a variable."""
        if not any(leaf.layers for leaf in self.leaves):
            return self
        layers = (layer for leaf in self.leaves for layer in leaf.members)
        return Plan(self.config, tuple(sorted(layers, key=lambda leaf: leaf.key)), cohorts=self.cohorts)

    @functools.cached_property
    def types(self) -> dict[LeafKey, tuple[Shape, np.dtype]]:
        return {key: (variable.shape, variable.dtype) for key, variable in self.variables.items()}

    @functools.cached_property
    def specs(self) -> dict[LeafKey, PartitionSpec | None]:
        """Of the variables."""
        specs = self.layout.specs if self.layout else [None] * len(self.variables)
        return dict(zip(self.variables, specs, strict=True))

    @functools.cached_property
    def state_specs(self) -> dict[LeafKey, PartitionSpec | None]:
        """How state with the shape of each variable is split, before `state_axes`."""
        own = zip(self.variables, self.layout.state_specs, strict=True) if self.layout else ()
        return self.specs | {key: spec for key, spec in own if spec is not None}

    @functools.cached_property
    def annotated(self) -> dict[LeafKey, Annotation]:
        return dict(self.annotations)

    @functools.cached_property
    def owned(self) -> dict[str, tuple[LeafSpec, ...]]:
        """The leaves of each learner that has any."""
        owned = {name: tuple(x for x in self.leaves if x.learner == name) for name in sorted(self.config.learners)}
        return {name: leaves for name, leaves in owned.items() if leaves}

    @functools.cached_property
    def real(self) -> np.dtype:
        """The type of a step's scalars: float32, unless a leaf that trains has more digits."""
        is_double = any(leaf.learner and jnp.finfo(leaf.dtype).bits == 64 for leaf in self.leaves)
        return np.dtype("float64" if is_double else "float32")

    @functools.cached_property
    def averaged(self) -> dict[str, tuple[LeafSpec, ...]]:
        """The leaves of which each average keeps a copy."""
        return {
            name: tuple(
                leaf
                for leaf in self.leaves
                if not leaf.frozen
                and (leaf.collection == PARAMS or average.collections != "live")
                and leaf.fits(average)
            )
            for name, average in sorted(self.config.averages.items())
        }

    @functools.cached_property
    def masks(self) -> dict[Selector, frozenset[str]]:
        """The paths that each selector among the optimizers' arguments picks."""
        chains = (learner.optimizer for learner in self.config.learners.values())
        selectors = {selector for chain in chains for selector in chain.selectors()}
        return {s: frozenset(leaf.path for leaf in self.leaves if leaf.learner and leaf.fits(s)) for s in selectors}

    @functools.cached_property
    def skeleton(self) -> dict[str, Any]:
        """`params` as nested dicts with string keys, whatever containers they came in. Each leaf is its `LeafSpec`."""
        root: dict[str, Any] = {}
        for leaf in self.leaves:
            if leaf.collection == PARAMS:
                parent = functools.reduce(lambda node, key: node.setdefault(key, {}), leaf.keys[:-1], root)
                parent[leaf.keys[-1]] = leaf
        return root

    @functools.cached_property
    def frozen(self) -> frozenset[LeafKey]:
        """The variables of which no layer can change."""
        return frozenset(key for key, leaves in self.within.items() if all(leaf.frozen for leaf in leaves))

    def trained(self, learners: Iterable[str]) -> list[LeafKey]:
        return [leaf.key for name in learners for leaf in self.owned[name]]

    def takes_state_updates(self, variable: LeafKey) -> bool:
        """Whether it does in any of its layers."""
        return any(leaf.takes_state_updates for leaf in self.within[variable])

    def mutable(self, variables: Mapping[LeafKey, T]) -> dict[LeafKey, T]:
        """Those that an update can change. The rest must stay out of `jit` and `cond`, which may copy them."""
        return {key: variables[key] for key in self.variables if key not in self.frozen}


def misses(selector: Selector, leaves: Sequence[LeafSpec], noun: str = "leaf") -> str:
    """Says that a selector picks nothing, and guesses why."""
    pattern, paths = selector.match, [leaf.path for leaf in leaves]

    def fits(candidate: str) -> bool:
        try:
            return any(fullmatch(candidate, path) for path in paths)
        except (regex.error, ConfigError):  # a guess may be no regex, or a slow one
            return False

    hint = "Add `optional: true` if that is intended."
    collections = sorted({leaf.collection for leaf in leaves})
    if selector.collection not in (None, *collections):
        hint = f"The collections: {listing(collections)}. {hint}"
    if fits(pattern):
        others = [f"`{key}`" for key in ("exclude", "ndim", "collection") if getattr(selector, key) is not None]
        return f"'{pattern}' matches no {noun} that also passes {listing(others) or 'its other keys'}. {hint}"
    collection, _, rest = pattern.partition("/")
    wider = (f".*/{pattern}", f"{pattern}/.*", f".*/{pattern}/.*", f".*(?:{pattern}).*")
    candidate = next(filter(fits, (*wider, ".*" + pattern.replace("/", "/(.*/)?"))), None)
    if rest and collection in {PARAMS, *(leaf.collection for leaf in leaves)}:
        hint = f"Paths do not start with '{collection}/': they leave out the collection. Did you mean '{rest}'?"
    elif any(leaf.position and fullmatch(pattern, leaf.position.stack.path) for leaf in leaves):
        hint = r"Under `stacks`, a path holds its layer's number. Put '/\d+' after the stack's prefix."
    elif candidate:
        hint = f"It fits only part of a path, and patterns match the whole path. Did you mean '{candidate}'?"
        paths = [path for path in paths if fullmatch(candidate, path)]
    near = nearest(pattern.replace(".*", ""), paths)
    return f"'{pattern}' matches no {noun}.\n{hint}" + (f" Nearest path: {near}" if near else "")

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import learners

SGD = {"name": "sgd", "learning_rate": 1.0}
ADAM = {"name": "adam", "learning_rate": 0.1}


def sweep(names, cases, quick=None, **kwargs):
    """Parametrizes a test. The cases in `quick`, or else the first, run by default, and the others are slow."""
    cases = list(cases)
    chosen = [0] if quick is None else list(map(cases.index, quick))
    rows = [(case,) for case in cases] if isinstance(names, str) else cases
    marked = [pytest.param(*row, marks=() if n in chosen else pytest.mark.slow) for n, row in enumerate(rows)]
    return pytest.mark.parametrize(names, marked, **kwargs)


both_meshes = sweep("kind", [AxisType.Auto, AxisType.Explicit], quick=[AxisType.Explicit], ids=["auto", "explicit"])


def single(optimizer=SGD, own=None, **config):
    """A learner named `main` for all leaves, unless `rules` says otherwise."""
    base = {"rules": [{"learner": "main"}], "learners": {"main": {"optimizer": optimizer, **(own or {})}}}
    return learners.CompositeLearner(base | config)


def params(**values):
    return {"params": {name: jnp.asarray(value, jnp.float32) for name, value in values.items()}}


def random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), tree)


def random_tree(seed=0, **shapes):
    return random_like({name: np.zeros(shape, np.float32) for name, shape in shapes.items()}, seed)


def run(learner, variables, steps, state=None, first=0, **kwargs):
    """Updates with seeded random gradients."""
    state = learner.init(variables) if state is None else state
    for step in range(first, first + steps):
        variables, state, _ = learner.update(variables, state, random_like(variables["params"], step + 1), **kwargs)
    return variables, state


def run_optax(tx, tree, steps, state=None, first=0, **kwargs):
    """The same as `run`, in plain optax."""

    @jax.jit
    def update(tree, state, grads):
        updates, state = tx.update(grads, state, tree, **kwargs)
        return optax.apply_updates(tree, updates), state

    state = tx.init(tree) if state is None else state
    for step in range(first, first + steps):
        tree, state = update(tree, state, random_like(tree, step + 1))
    return tree, state


def plain(tree):
    """The leaves as NumPy arrays, by their paths."""

    def one(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return {jax.tree_util.keystr(path): one(x) for path, x in jax.tree.leaves_with_path(tree)}


def pairs(actual, expected):
    """The leaves of two trees, which must have the same paths and shapes. Static metadata may differ."""
    actual, expected = plain(actual), plain(expected)
    assert expected, "there is nothing to compare"
    shapes, expected_shapes = ({path: x.shape for path, x in tree.items()} for tree in (actual, expected))
    assert shapes == expected_shapes, f"{shapes} != {expected_shapes}"
    return [(path, actual[path], expected[path]) for path in expected]


def assert_close(actual, expected, tolerance=1e-5):
    for path, a, b in pairs(actual, expected):
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance, equal_nan=False, err_msg=path)


def assert_identical(actual, expected):
    for path, a, b in pairs(actual, expected):
        assert (a.dtype, a.tobytes()) == (b.dtype, b.tobytes()), f"{path}: {a!r} is not {b!r}"


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def put(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def is_split_as(array, spec):
    return array.sharding.is_equivalent_to(array.sharding.update(spec=spec), array.ndim)


def of_a_good_step(compiled):
    """Its text, less the search for the culprits of a skip."""
    return "\n".join(line for line in compiled.as_text().splitlines() if "/skip_source/" not in line)


def collectives(compiled):
    return re.findall(
        r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", of_a_good_step(compiled)
    )


@contextlib.contextmanager
def compilations():
    """Collects one item for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            seen.append(kwargs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

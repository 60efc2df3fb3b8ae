"""The optimizers that a config can name, and arguments that each of them takes."""

import inspect

import jax
import optax

import learners
from learners.config import registry
from tests.support.helpers import (
    single,
)

NEED_FUNCTIONS = {"stateless", "stateless_with_tree_map", "conditionally_mask", "conditionally_transform"}
NEED_FUNCTIONS |= {"measure_with_ema", "snapshot"}
ELSEWHERE = {"normuon", "soap", "zero_nans", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"}
NAMES = sorted(registry.OPTIMIZERS.keys() - registry.REFUSED.keys() - NEED_FUNCTIONS - ELSEWHERE)
QUICK = ["adam", "lamb", "noisy_sgd", "schedule_free_adamw"]


def picked(tree):
    return jax.tree.map_with_path(
        lambda path, _: path[0].key == "a" or path[-2:-1] == (jax.tree_util.DictKey("2"),), tree
    )


def arguments(name):
    """The arguments for a config, and the same for optax."""
    ours, theirs = {}, {}
    for p in inspect.signature(registry.OPTIMIZERS[name]).parameters.values():
        if p.name in ("key", "linesearch"):
            ours[p.name] = theirs[p.name] = 0 if p.name == "key" else None
        elif p.default is not p.empty and p.name != "learning_rate":
            continue
        elif "GradientTransformation" in str(p.annotation):
            ours[p.name], theirs[p.name] = {"name": "sgd", "learning_rate": 0.1, "momentum": 0.5}, optax.sgd(0.1, 0.5)
        elif p.name == "mask":
            ours[p.name], theirs[p.name] = {"match": "a|layers/2/.*"}, picked
        else:
            ours[p.name], theirs[p.name] = 0.05, optax.constant_schedule(0.05) if p.name == "step_size_fn" else 0.05
    return ours, theirs


def descending(optimizer, **config):
    """As a chain, with a transformation that turns the sign if it would be refused without."""
    try:
        single(optimizer, **config)
    except learners.ConfigError as error:
        if "the loss would rise" in str(error):
            return [optimizer, {"name": "scale", "step_size": -1}]
    return [optimizer]

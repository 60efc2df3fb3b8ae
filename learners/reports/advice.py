"""Finds likely mistakes in a config that is valid."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from learners.config.calls import Scalar, TransformSpec
from learners.config.selector import Selector
from learners.core.plan import PARAMS, LeafSpec, Plan
from learners.errors import listing
from learners.reports import render

_EMBEDDING_PATH = re.compile(r"(?i)embed|(^|/)(wte|wpe|lm_head)(/|$)")
_STACK_PREFIX = re.compile(r"(?i)(layers|blocks|stack|scan[a-z]*_\d+)$")
_NORM_OR_BIAS_PATH = re.compile(r"(?i)(^|/)(bias|scale)$|norm[^/]*/[^/]*$")


def weight_decay(plan: Plan, leaf: LeafSpec) -> Scalar | None:
    """Returns the weight decay that reaches a leaf, optax's defaults included.

    That is the first decay in its optimizer's chain, or else its learner's `independent_decay`.
    """
    if leaf.learner is None:
        return None
    options = plan.config.learners[leaf.learner]
    chain_decay = _first_decay(plan, leaf, options.optimizer.transforms)
    if chain_decay is not None:
        return chain_decay
    independent_decay = options.independent_decay
    if independent_decay and leaf.fits(independent_decay):
        return independent_decay.rate
    return None


def _first_decay(plan: Plan, leaf: LeafSpec, transforms: Sequence[TransformSpec]) -> Scalar | None:
    """Returns the first weight decay, in these transforms or in nested ones, that no mask keeps from the leaf."""
    for transform in transforms:
        if not _passes_mask(plan, leaf, transform, "mask"):
            continue
        if transform.weight_decay and _passes_mask(plan, leaf, transform, "weight_decay_mask"):
            return transform.weight_decay
        nested_decay = _first_decay(plan, leaf, list(transform.nested()))
        if nested_decay is not None:
            return nested_decay
    return None


def _passes_mask(plan: Plan, leaf: LeafSpec, transform: TransformSpec, argument: str) -> bool:
    mask = transform.argument(argument)
    if isinstance(mask, Selector):
        return leaf.path in plan.masks[mask]
    return mask is not False


def likely_mistakes(plan: Plan) -> Iterator[str]:
    """Yields a warning for each likely mistake. The plan must be unrolled, so that each layer is a leaf."""
    for prefix, axis, depth in _undeclared_stacks(plan):
        entry = f"{{match: '{prefix}', axis: {axis}}}" if axis else f"{{match: '{prefix}'}}"
        yield (
            f"the leaves under {prefix} look like a stack of {depth} layers, which rules, `ndim` and optimizers take "
            f"for one array. To reach each layer, add `stacks: [{entry}]`."
        )
    for name in plan.owned:
        for mistake in _learner_mistakes(plan, name):
            yield f"{name}: {mistake}"


def _undeclared_stacks(plan: Plan) -> Iterator[tuple[str, int, int]]:
    """Yields the shortest prefixes whose parameters all have one axis more than usual, with that axis and its size."""
    params_by_prefix: dict[str, list[LeafSpec]] = defaultdict(list)
    for leaf in plan.leaves:
        if leaf.collection == PARAMS:
            for prefix in leaf.prefixes[:-1]:
                params_by_prefix[prefix].append(leaf)

    reported_prefixes: list[str] = []
    for prefix, leaves in sorted(params_by_prefix.items()):
        is_declared = any(leaf.position for leaf in leaves)
        if is_declared or any(prefix.startswith(f"{reported}/") for reported in reported_prefixes):
            continue
        axis = _likely_layer_axis(prefix, leaves)
        if axis is not None:
            reported_prefixes.append(prefix)
            yield prefix, axis, leaves[0].shape[axis]


def _likely_layer_axis(prefix: str, leaves: list[LeafSpec]) -> int | None:
    """Returns the axis along which these parameters seem to be stacked, or None if they look like one layer's."""
    for leaf in leaves:
        min_stacked_ndim = 3 if leaf.name == "kernel" else 2
        if len(leaf.shape) < min_stacked_ndim:
            return None

    # Attention's kernels have three axes and their biases two, but such a bias has the kernel's last axes.
    kernel_endings = {leaf.shape[-2:] for leaf in leaves if leaf.name == "kernel"}
    has_stacked_bias = any(leaf.name == "bias" and leaf.shape not in kernel_endings for leaf in leaves)
    has_stacked_scale = any(leaf.name == "scale" for leaf in leaves)
    is_named_like_a_stack = _STACK_PREFIX.search(prefix) and any(len(leaf.shape) == 3 for leaf in leaves)
    if not (has_stacked_bias or has_stacked_scale or is_named_like_a_stack):
        return None

    shape = leaves[0].shape
    shared_axes = []
    for axis in (0, 1):
        if shape[axis] > 1 and all(leaf.shape[axis] == shape[axis] for leaf in leaves):
            shared_axes.append(axis)
    # Models are wider than they are deep.
    return min(shared_axes, key=lambda axis: shape[axis], default=None)


def _learner_mistakes(plan: Plan, name: str) -> Iterator[str]:
    options = plan.config.learners[name]
    leaves = plan.owned[name]

    decayed = [leaf for leaf in leaves if _is_norm_or_bias(leaf) and weight_decay(plan, leaf)]
    if decayed:
        yield f"weight decay reaches norm scales or biases ({_list_a_few(decayed)}). A mask can exclude them."

    matrix_optimizer = options.optimizer.first_with("wants_matrices")
    embeddings = [leaf for leaf in leaves if _EMBEDDING_PATH.search(leaf.path)]
    if matrix_optimizer and embeddings:
        yield (
            f"{matrix_optimizer.capitalize()} gets an embedding or output layer ({_list_a_few(embeddings)}). "
            "Adam suits these."
        )

    if not options.workers and any(other.workers for other in plan.config.learners.values()):
        yield "has no `lookahead.axis_name`, so a step beside DiLoCo's other learners is refused."
    if plan.config.total_steps and options.start_step >= plan.config.total_steps:
        yield f"starts at step {options.start_step}, which is not before `total_steps`."


def _is_norm_or_bias(leaf: LeafSpec) -> bool:
    return len(leaf.shape) < 2 or _NORM_OR_BIAS_PATH.search(leaf.path) is not None


def _list_a_few(leaves: list[LeafSpec]) -> str:
    distinct_patterns = dict.fromkeys(render.mask_numbers(leaf.path) for leaf in leaves)
    return listing(distinct_patterns, limit=3)

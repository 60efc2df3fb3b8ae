"""Likely mistakes in a config that is valid."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from learners.config.calls import Scalar, TransformSpec
from learners.config.selector import Selector
from learners.core.plan import PARAMS, LeafSpec, Plan
from learners.errors import listing
from learners.reports import render

_EMBEDDING = re.compile(r"(?i)embed|(^|/)(wte|wpe|lm_head)(/|$)")
_STACK = re.compile(r"(?i)(layers|blocks|stack|scan[a-z]*_\d+)$")
_NORM_OR_BIAS = re.compile(r"(?i)(^|/)(bias|scale)$|norm[^/]*/[^/]*$")


def weight_decay(plan: Plan, leaf: LeafSpec) -> Scalar | None:
    """The weight decay that reaches a leaf, optax's defaults included."""

    def passes(link: TransformSpec, argument: str) -> bool:
        mask = link.argument(argument)
        return leaf.path in plan.masks[mask] if isinstance(mask, Selector) else mask is not False

    def decays(links: Sequence[TransformSpec]) -> Iterator[Scalar]:
        for link in links:
            if passes(link, "mask"):
                if link.weight_decay and passes(link, "weight_decay_mask"):
                    yield link.weight_decay
                yield from decays(list(link.nested()))

    if leaf.learner is None:
        return None
    options = plan.config.learners[leaf.learner]
    independent = options.independent_decay
    return next(decays(options.optimizer.links), independent.rate if independent and leaf.fits(independent) else None)


def likely_mistakes(plan: Plan) -> Iterator[str]:
    """`plan` is that of the unrolled twin."""
    for prefix, axis, depth in _undeclared_stacks(plan):
        entry = f"{{match: '{prefix}'" + (f", axis: {axis}}}" if axis else "}")
        yield (
            f"the leaves under {prefix} look like a stack of {depth} layers, which rules, `ndim` and optimizers take "
            f"for one array. To reach each layer, add `stacks: [{entry}]`."
        )
    for name in plan.owned:
        yield from (f"{name}: {mistake}" for mistake in _of_learner(plan, name))


def _undeclared_stacks(plan: Plan) -> Iterator[tuple[str, int, int]]:
    """The shortest prefixes whose parameters all have one axis more than usual, each with that axis and its size."""
    below: dict[str, list[LeafSpec]] = defaultdict(list)
    for leaf in plan.leaves:
        for prefix in leaf.prefixes[:-1] if leaf.collection == PARAMS else ():
            below[prefix].append(leaf)
    found: list[str] = []
    for prefix, leaves in sorted(below.items()):
        if any(leaf.position for leaf in leaves) or any(prefix.startswith(f"{each}/") for each in found):
            continue
        axis = _shared_axis(prefix, leaves)
        if axis is not None:
            found.append(prefix)
            yield prefix, axis, leaves[0].shape[axis]


def _shared_axis(prefix: str, leaves: list[LeafSpec]) -> int | None:
    if any(len(leaf.shape) < (3 if leaf.name == "kernel" else 2) for leaf in leaves):
        return None
    # Attention's kernels have three axes and their biases two, but such a bias has the kernel's last axes.
    endings = {leaf.shape[-2:] for leaf in leaves if leaf.name == "kernel"}
    has_vectors = any(x.name == "scale" or (x.name == "bias" and x.shape not in endings) for x in leaves)
    if not has_vectors and not (_STACK.search(prefix) and any(len(leaf.shape) == 3 for leaf in leaves)):
        return None
    shared = [axis for axis in (0, 1) if len({leaf.shape[axis] for leaf in leaves}) == 1 and leaves[0].shape[axis] > 1]
    return min(shared, key=leaves[0].shape.__getitem__, default=None)  # models are wider than they are deep


def _of_learner(plan: Plan, name: str) -> Iterator[str]:
    learner, leaves = plan.config.learners[name], plan.owned[name]
    decayed = [x for x in leaves if (len(x.shape) < 2 or _NORM_OR_BIAS.search(x.path)) and weight_decay(plan, x)]
    if decayed:
        yield f"weight decay reaches norm scales or biases ({_some(decayed)}). A mask can exclude them."
    for_matrices = learner.optimizer.first_with("wants_matrices")
    embeddings = [leaf for leaf in leaves if _EMBEDDING.search(leaf.path)]
    if for_matrices and embeddings:
        yield f"{for_matrices.capitalize()} gets an embedding or output layer ({_some(embeddings)}). Adam suits these."
    if not learner.workers and any(other.workers for other in plan.config.learners.values()):
        yield "has no `lookahead.axis_name`, so a step beside DiLoCo's other learners is refused."
    if plan.config.total_steps and learner.start_step >= plan.config.total_steps:
        yield f"starts at step {learner.start_step}, which is not before `total_steps`."


def _some(leaves: list[LeafSpec]) -> str:
    return listing(dict.fromkeys(render.pattern(leaf.path) for leaf in leaves), limit=3)

"""Likely mistakes in a config that is valid."""

import re
from collections.abc import Iterator, Sequence

from learners.config.calls import Scalar, Schedule, Stage
from learners.config.selector import Selector
from learners.core.plan import Leaf, Plan
from learners.errors import listing
from learners.reports import folding

_EMBEDDING = re.compile(r"(?i)embed|(^|/)(wte|wpe|lm_head)(/|$)")
_NORM_OR_BIAS = re.compile(r"(?i)(^|/)(bias|scale)$|norm[^/]*/[^/]*$")


def weight_decay(plan: Plan, leaf: Leaf) -> Scalar | None:
    """The weight decay that reaches a leaf, optax's defaults included."""

    def passes(stage: Stage, argument: str) -> bool:
        mask = stage.argument(argument)
        return leaf.path in plan.masks[mask] if isinstance(mask, Selector) else mask is not False

    def decays(stages: Sequence[Stage]) -> Iterator[Scalar]:
        for stage in stages:
            if passes(stage, "mask"):
                if stage.weight_decay and passes(stage, "weight_decay_mask"):
                    yield stage.weight_decay
                yield from decays(list(stage.nested()))

    return next(decays(plan.config.learners[leaf.learner].optimizer.stages), None) if leaf.learner else None


def likely_mistakes(plan: Plan) -> Iterator[str]:
    for name in plan.owned:
        yield from (f"{name}: {mistake}" for mistake in _of_learner(plan, name))
    for name, average in plan.config.averages.items():
        if average.dtype in ("bfloat16", "float16") and (isinstance(average.decay, Schedule) or average.decay > 0.99):
            yield f"{name}: at this decay most steps of a {average.dtype} average round away. Leave `dtype` out."


def _of_learner(plan: Plan, name: str) -> Iterator[str]:
    learner, leaves = plan.config.learners[name], plan.owned[name]
    decayed = [x for x in leaves if (len(x.shape) < 2 or _NORM_OR_BIAS.search(x.path)) and weight_decay(plan, x)]
    if decayed:
        yield f"weight decay reaches norm scales or biases ({_some(decayed)}). A mask can exclude them."
    for_matrices = learner.optimizer.first_with("wants_matrices")
    embeddings = [leaf for leaf in leaves if _EMBEDDING.search(leaf.path)]
    if for_matrices and embeddings:
        yield f"{for_matrices.capitalize()} gets an embedding or output layer ({_some(embeddings)}). Adam suits these."
    halves = [leaf for leaf in leaves if leaf.dtype.itemsize < 4]
    if halves and not learner.master_weights:
        yield f"small updates round away in half-precision leaves ({_some(halves)}). Set `master_weights`."
    if learner.state_dtype == "float16":
        yield "in float16, moments below 6e-5 lose their digits, and small gradients vanish. Use bfloat16."
    stages = [stage.name for stage in learner.optimizer.walk()]
    descends = {"scale", "scale_by_learning_rate", "scale_by_schedule"}.intersection(stages)
    if not descends and all(stage.startswith(("scale_by_", "clip", "add_", "trace")) for stage in stages):
        yield "nothing flips the gradient's sign, so the loss would rise. Add `scale_by_learning_rate`."
    if plan.config.total_steps and learner.start_step >= plan.config.total_steps:
        yield f"starts at step {learner.start_step}, which is not before `total_steps`."


def _some(leaves: list[Leaf]) -> str:
    return listing(dict.fromkeys(folding.pattern(leaf.path) for leaf in leaves), limit=3)

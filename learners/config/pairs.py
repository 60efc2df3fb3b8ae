"""Top-level keys that are valid alone, but would give a wrong update together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from learners.config.schema import Config, Learner

Conflicts = Iterator[tuple[str, str]]
"""Keys, each with the cause and the fix."""


def conflicts(config: "Config") -> Conflicts:
    if "live" in config.averages:
        yield "averages", "`live` is the name of the model's own weights. Give the average another."
    if config.steps_per_epoch and config.updates_per_epoch:
        yield "updates_per_epoch", "takes the place of `steps_per_epoch`. Set that to null."
    if config.accumulate != 1:
        yield from _with_accumulation(config)
    for name, learner in config.learners.items():
        if config.sam and learner.optimizer.searches:
            cause = f"the line search of learner '{name}' needs the gradient of the loss itself"
            yield "sam", f"{cause}. Leave one of the two out."
        yield from _with_curvature(config, name, learner)
        yield from _with_zero_nans(config, name, learner)
        yield from _with_reuse(config, name, learner)


def _with_accumulation(config: "Config") -> Conflicts:
    learners = config.learners.items()
    needy = [f"the line search of learner '{name}'" for name, learner in learners if learner.optimizer.searches]
    needy += [f"the K-FAC of learner '{name}'" for name, learner in learners if learner.kfac]
    needy += ["`sam`"] if config.sam else []
    for what in needy:
        yield "accumulate", f"{what} needs all rows of an update in one call. Use `microbatches`."
    if any(learner.workers for _, learner in learners):
        cause = "a worker that drops a call would update later than the others, and miss their `lookahead`"
        yield "accumulate", f"{cause}. Use `microbatches`."
    if config.steps_per_epoch:
        cause = "beside `accumulate` it may count batches, but durations count updates"
        fix = "Write `updates_per_epoch`, an epoch's batches divided by `accumulate`, and set this key to null."
        yield "steps_per_epoch", f"{cause}. {fix}"


def _with_curvature(config: "Config", name: str, learner: "Learner") -> Conflicts:
    """L-BFGS needs the true gradients, and must take its whole step."""
    links = learner.optimizer.links
    index = next((i for i, link in enumerate(links) if link.traits.estimates_curvature), None)
    if index is None:
        return
    clips = [link.name for link in links[:index] if "clip" in link.name]
    if config.clip_global_norm is not None or learner.clip_global_norm is not None:
        clips.append("clip_global_norm")
    for clip in clips:
        cause = f"{links[index].name} estimates the curvature from the gradients, and stalls if `{clip}` changes them"
        yield "learners", f"{name}: {cause}. Take the clip out."
    if bound := learner.optimizer.first_with("bounds_weights"):
        cause = f"{links[index].name} knows nothing of the bound that `{bound}` sets, and would miss the minimum"
        yield "learners", f"{name}: {cause}. Use a first-order optimizer, or build the bound into the model."


def _with_zero_nans(config: "Config", name: str, learner: "Learner") -> Conflicts:
    """The gradient's norm is taken before the chain runs, so it holds the NaNs that the chain would remove."""
    if not any(link.name == "zero_nans" for link in learner.optimizer.walk()):
        return
    if config.skip.nonfinite or config.skip.spike or config.skip.max_norm is not None or config.loss_scale:
        fix = "Take `zero_nans` out; or write `skip: {nonfinite: false}`, with no other skip and no `loss_scale`."
        yield "skip", f"a NaN skips the whole step before the `zero_nans` of learner '{name}' sees it. {fix}"
    elif config.clip_global_norm is not None or learner.clip_global_norm is not None:
        cause = "`clip_global_norm` would measure a NaN before `zero_nans` removes it, and not clip"
        yield "learners", f"{name}: {cause}. Put a link `clip_by_global_norm` after `zero_nans` instead."


def _with_reuse(config: "Config", name: str, learner: "Learner") -> Conflicts:
    """The gradient of the last search holds only if the weights stay where that search has left them."""
    if not learner.reuse_gradient:
        return
    if not learner.optimizer.searches:
        yield "learners", f"{name}: `reuse_gradient` has no effect without a line search."
    obstacles = {
        "another learner": len(config.learners) > 1,
        "`lr_scales`": config.lr_scales,
        "`loss_scale`": config.loss_scale,
        "`independent_decay`": learner.independent_decay,
        "`lookahead`": learner.lookahead,
        "`kfac`": learner.kfac,
    }
    for obstacle in (what for what, is_present in obstacles.items() if is_present):
        yield "learners", f"{name}: beside {obstacle}, each step needs a new gradient. Take `reuse_gradient` out."

"""Errors for calls that are right for Flax's own TrainState and Optimizer, and that ours take differently."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def refusing(keywords: set[str], fix: str) -> Callable[[F], F]:
    """Python's own message for such a keyword would not say what to write instead."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if keywords & kwargs.keys():
                raise TypeError(f"Unexpected keyword '{min(keywords & kwargs.keys())}'. {fix}")
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate


def check_learner(learner: object) -> None:
    """An optax transformation, or a bare config, would fail further down."""
    if not hasattr(learner, "step"):
        raise TypeError(
            f"`learner` must be a CompositeLearner, not a {type(learner).__name__}. "
            "Name the optimizer in a config, and pass learners.CompositeLearner(config)."
        )

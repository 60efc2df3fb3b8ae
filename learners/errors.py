"""The library's exceptions, and the phrases that their messages share."""

import contextlib
import difflib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Spells out the characters that a terminal would obey. A name may come from a file that others wrote."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


class _Printable(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(_Printable, ValueError):
    """A config is invalid, or does not fit the variables it was given.

    Example:
        >>> import learners
        >>> try:
        ...     learners.load_config({"extends": "default", "clip_norm": 1})
        ... except learners.ConfigError as error:
        ...     print(error)
        config: clip_norm: unknown key. Did you mean 'clip_global_norm'?
    """


class CheckpointError(_Printable):
    """A checkpoint cannot be written, or cannot be restored as asked.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> try:
        ...     learners.Checkpointer("empty", learner).restore(variables)
        ... except learners.CheckpointError as error:
        ...     print(error)
        There is no checkpoint in .../empty.
    """


class DivergenceError(_Printable):
    """A run of `train` cannot go on, because its steps keep being skipped or its weights are not finite.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> task = learners.Task(
        ...     init=lambda key: {"params": {"w": jnp.ones(())}},
        ...     loss=lambda variables, x, key: jnp.mean(variables["params"]["w"] * x),
        ...     batch_size=4,
        ...     batch=lambda step, rows: np.full(4, np.nan, np.float32)[rows],
        ... )
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> try:
        ...     learners.train(task, learner, "broken", steps=20, max_skips=10)
        ... except learners.DivergenceError as error:
        ...     print(error)
        config: ...
        Stopped at step 10: the last 10 steps were skipped (reason: gradient; ...
    """


def nearest(word: object, candidates: Iterable[str], cutoff: float = 0.0) -> str | None:
    matches = difflib.get_close_matches(str(word), list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(word: object, candidates: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them when none is near."""
    names = list(candidates)
    match = nearest(word, names, cutoff=0.55)
    if match:
        return f"Did you mean '{match}'?"
    return f"Valid names: {listing(names, limit=16)}." if names else "There are none."


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    texts = list(map(printable, items))
    rest = [f"and {len(texts) - limit} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + rest)


def bullets(items: Iterable[object], limit: int = 20) -> str:
    return "\n  " + listing(items, limit, separator="\n  ")


class MissingExtra(ImportError):
    """A feature needs an optional dependency."""


def missing_extra(feature: str, extra: str) -> MissingExtra:
    # Never the bare name, which pip might look up in an index and find someone else's package under.
    return MissingExtra(
        f"{feature} needs the `{extra}` extra. In the project's folder, run: pip install '.[{extra}]'. "
        f"Or from its git URL or wheel: pip install 'composite-learners[{extra}] @ URL'"
    )


class Damaged(CheckpointError):
    """A step's files are not what was written."""


class Unreachable(CheckpointError):
    """The files gave no answer, which says nothing about them."""


@contextlib.contextmanager
def failing_as(what: str, kind: type[CheckpointError] = CheckpointError) -> Iterator[None]:
    """Puts what was being done before the message of an OSError."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error}") from error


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

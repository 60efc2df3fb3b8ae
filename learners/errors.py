"""The library's exceptions, and the phrases that their messages share."""

import contextlib
import difflib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Replaces the characters that a terminal would obey by their escapes, since a name may come from anyone's file."""

    def escape(character: re.Match[str]) -> str:
        return ascii(character[0])[1:-1]  # without the quotes

    return _UNPRINTABLE.sub(escape, str(text))


class _Printable(Exception):
    """An exception whose message is safe to show in a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(_Printable, ValueError):
    """Raised when a config is invalid, or does not fit the variables it was given.

    Example:
        >>> import learners
        >>> try:
        ...     learners.load_config({"extends": "default", "clip_norm": 1})
        ... except learners.ConfigError as error:
        ...     print(error)
        config: clip_norm: unknown key. Did you mean 'clip_global_norm'?
    """


class CheckpointError(_Printable):
    """Raised when a checkpoint cannot be written, or cannot be restored as asked.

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
    """Raised when `train` cannot go on, because its steps keep being skipped or its weights are not finite.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> task = learners.Task(
        ...     init=lambda rng: {"params": {"w": jnp.ones(())}},
        ...     loss=lambda variables, batch, rng: jnp.mean(variables["params"]["w"] * batch),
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
    """Returns the candidate most like the word, or None if no similarity (from 0 to 1) reaches `cutoff`."""
    matches = difflib.get_close_matches(str(word), list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(word: object, candidates: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest valid name, or lists the names when none is near."""
    names = list(candidates)
    match = nearest(word, names, cutoff=0.55)
    if match:
        return f"Did you mean '{match}'?"
    if not names:
        return "There are none."
    return f"Valid names: {listing(names, limit=16)}."


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """Joins the first `limit` items, and says how many more there are."""
    texts = [printable(item) for item in items]
    shown = texts[:limit]
    if len(texts) > limit:
        shown.append(f"and {len(texts) - limit} more")
    return separator.join(shown)


def bullets(items: Iterable[object], limit: int = 20) -> str:
    """Returns a `listing` in which each item starts a new, indented line."""
    return "\n  " + listing(items, limit, separator="\n  ")


class MissingExtra(ImportError):
    """Raised when a feature needs an optional dependency that is not installed."""


def missing_extra(feature: str, extra: str) -> MissingExtra:
    """Returns an error that says how to install the extra that a feature needs."""
    # The message never gives the bare package name, under which an index might hold someone else's package.
    return MissingExtra(
        f"{feature} needs the `{extra}` extra. In the project's folder, run: pip install '.[{extra}]'. "
        f"Or from its git URL or wheel: pip install 'composite-learners[{extra}] @ URL'"
    )


class Damaged(CheckpointError):
    """Raised when the files of a saved step differ from what was written."""


class Unreachable(CheckpointError):
    """Raised when the files of a saved step cannot be read just now. They may well be intact."""


@contextlib.contextmanager
def failing_as(what: str, kind: type[CheckpointError] = CheckpointError) -> Iterator[None]:
    """Turns an OSError into an error of type `kind`, whose message starts with `what` was being done."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error}") from error


F = TypeVar("F", bound=Callable[..., Any])


def refusing(keywords: set[str], fix: str) -> Callable[[F], F]:
    """Returns a decorator that makes a function refuse these keywords, with `fix` in the message.

    Python's own message for an unexpected keyword would not say what to write instead.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            refused = keywords & kwargs.keys()
            if refused:
                raise TypeError(f"Unexpected keyword '{min(refused)}'. {fix}")
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate


def check_learner(learner: object) -> None:
    """Refuses an optax transformation or a bare config in place of a learner, which would otherwise fail later."""
    if not hasattr(learner, "step"):
        raise TypeError(
            f"`learner` must be a CompositeLearner, not a {type(learner).__name__}. "
            "Name the optimizer in a config, and pass learners.CompositeLearner(config)."
        )

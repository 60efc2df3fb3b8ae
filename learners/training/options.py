"""The keywords of `learners.train`, checked."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from learners.config import values
from learners.config.selector import read_regex
from learners.errors import ConfigError


def _path_to_text(path: object) -> object:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _to_list(regexes: object) -> object:
    if isinstance(regexes, str):
        return [regexes]
    return regexes or []


_Path = Annotated[str, BeforeValidator(_path_to_text)]
_Regex = Annotated[str, BeforeValidator(read_regex)]
_Regexes = Annotated[list[_Regex], BeforeValidator(_to_list)]


class Options(pydantic.BaseModel, frozen=True):
    """The checked keywords of `learners.train`, which documents them and has their defaults."""

    steps: PositiveInt | None
    seed: Annotated[int, Field(ge=0, lt=2**31)]
    data: _Path | None
    input: Mapping[str, Any] | None

    log_every: PositiveInt
    eval_every: PositiveInt | None
    tensorboard: bool
    profile: tuple[NonNegativeInt, NonNegativeInt] | None

    save_every: PositiveInt
    keep: PositiveInt | None
    keep_every: PositiveInt | None
    keep_best: str | None
    frozen: Literal["each_step", "once"]
    save_timeout: Annotated[float, Field(gt=0, le=10**6)]

    max_skips: PositiveInt
    recover: NonNegativeInt
    watch: str | None
    from_step: NonNegativeInt | None
    skip_batches: NonNegativeInt
    branch_from: _Path | None
    cooldown: PositiveInt | None
    restart_stream: bool

    init_from: _Path | None
    transpose: _Regexes
    allow_missing: _Regexes
    allow_unused: _Regexes
    grow: _Regexes
    migrate: bool
    rename: Mapping[Any, Any] | None

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Self:
        """Picks the options out of `arguments`. Raises a ConfigError that names every mistake."""
        try:
            options = cls.model_validate(arguments)
        except pydantic.ValidationError as error:
            mistakes = (f"{values.dotted(place)}: {message}" for place, message in values.located(error))
            raise ConfigError("\n".join(mistakes)) from None
        options._check_together()
        return options

    def _check_together(self) -> None:
        if self.skip_batches and self.from_step is None:
            raise ConfigError("--skip-batches needs --from-step, which may name the newest step.")
        if self.cooldown and (self.branch_from is None or self.steps):
            raise ConfigError("--cooldown needs --branch-from, and takes the place of --steps.")
        if self.init_from is None and (self.transpose or self.allow_missing or self.allow_unused):
            raise ConfigError("--transpose, --allow-missing and --allow-unused need --init-from.")
        if self.watch not in ("loss", None) and not self.recover:
            raise ConfigError("--watch names the metric that --recover goes by. Add --recover, or leave --watch out.")
        if self.profile and self.profile[0] >= self.profile[1]:
            raise ConfigError("--profile: the step to stop at must lie after the one to start at, as in 10:20.")

"""What `learners train` was asked to do, and how it answers."""

import dataclasses
from typing import Literal

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of these names. `learners train --help` explains them."""

    workdir: str
    steps: int
    seed: int
    task: str
    data: str | None
    log_every: int
    eval_every: int | None
    save_every: int
    keep: int
    keep_every: int | None
    keep_best: str | None
    frozen: Literal["each_step", "once"]
    save_timeout: int
    from_step: int | None
    max_skips: int
    migrate: bool
    rename: dict[str, str | None]
    tensorboard: bool
    inputs: dict[str, float]


def say(*lines: object) -> None:
    if jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)

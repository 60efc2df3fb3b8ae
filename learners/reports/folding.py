"""Folds paths that differ only in the numbers of their layers."""

import itertools
import re

_NUMBER = re.compile(r"(?<![^/_])(\d+)(?=[/:,]|$)")


def pattern(path: str) -> str:
    """`blocks/3/w` as `blocks/*/w`."""
    return _NUMBER.sub("*", path)


def shape_of(path: str) -> tuple[str, ...]:
    """The same for all paths, or lines that name paths, which can be folded together."""
    return tuple(_NUMBER.split(path)[::2])


def folded(paths: list[str]) -> str:
    """`blocks/0/w` and `blocks/1/w` as `blocks/{0..1}/w`."""
    columns = zip(*map(_NUMBER.split, paths), strict=True)
    return "".join(_span(sorted(map(int, set(column)))) if len(set(column)) > 1 else column[0] for column in columns)


def _span(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    shortest = 2 if len(runs) == 1 else 3
    parts = (f"{run[0]}..{run[-1]}" if len(run) >= shortest else ",".join(map(str, run)) for run in runs)
    return "{" + ",".join(parts) + "}"

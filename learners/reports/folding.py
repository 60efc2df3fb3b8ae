"""Folds paths that differ only in the numbers of their layers."""

import re

_NUMBER = re.compile(r"(?<![^/_])(\d+)(?=/|$)")


def pattern(path: str) -> str:
    """`blocks/3/w` as `blocks/*/w`."""
    return _NUMBER.sub("*", path)


def folded(paths: list[str]) -> str:
    """`blocks/0/w` and `blocks/1/w` as `blocks/{0..1}/w`."""
    columns = zip(*map(_NUMBER.split, paths), strict=True)
    return "".join(_span(sorted(map(int, set(column)))) if len(set(column)) > 1 else column[0] for column in columns)


def _span(numbers: list[int]) -> str:
    unbroken = numbers[-1] - numbers[0] == len(numbers) - 1
    return "{" + (f"{numbers[0]}..{numbers[-1]}" if unbroken else ",".join(map(str, numbers))) + "}"

"""Tables for the terminal and for notebooks. Cells are text, never markup."""

import abc
import dataclasses
import html
import io
import itertools
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from learners.errors import printable


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


Document = list[Table | str]


@dataclasses.dataclass(frozen=True, repr=False)
class Report(abc.ABC):
    """A dataclass that prints as tables, and shows as HTML in a notebook."""

    @abc.abstractmethod
    def _document(self) -> Document: ...

    def to_dict(self) -> dict[str, Any]:
        """Its fields as plain data."""
        private = {field.name: None for field in dataclasses.fields(self) if field.name.startswith("_")}
        plain = dataclasses.asdict(dataclasses.replace(self, **private))
        return {name: value for name, value in plain.items() if name not in private}

    def __repr__(self) -> str:
        return as_text(self._document())

    def _repr_html_(self) -> str:
        return as_html(self._document())


def mesh(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={count}" for axis, count in sizes.items())


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def as_text(document: Document) -> str:
    """As wide as the terminal; when piped, as wide as it takes."""
    out = io.StringIO()
    console = Console(
        file=out, width=shutil.get_terminal_size((240, 24)).columns, color_system=None, force_jupyter=False
    )
    for part in document:
        if isinstance(part, str):
            console.print(Text(printable(part)), soft_wrap=True)
            continue
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in part.header:
            table.add_column(Text(printable(name)), overflow="fold")
        for row in part.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(printable(f"\n{part.title}")), soft_wrap=True)
        console.print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().strip("\n").splitlines())


def as_html(document: Document) -> str:
    def escaped(text: object) -> str:
        return html.escape(printable(text))

    def cells(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escaped(x)}</{tag}>' for x in row) + "</tr>"

    def part_of(part: Table | str) -> str:
        if isinstance(part, str):
            return f"<p>{escaped(part)}</p>"
        body = "".join(cells("td", row) for row in part.rows)
        return f"<p><b>{escaped(part.title)}</b></p><table>{cells('th', part.header)}{body}</table>"

    # The classes keep MathJax away from a regex's dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(part_of, document))}</div>'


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
    stretches = [
        [number for _, number in stretch] for _, stretch in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])
    ]
    shortest = 2 if len(stretches) == 1 else 3
    parts = (
        f"{stretch[0]}..{stretch[-1]}" if len(stretch) >= shortest else ",".join(map(str, stretch))
        for stretch in stretches
    )
    return "{" + ",".join(parts) + "}"

"""Renders reports as tables, for the terminal and for notebooks. A cell is always shown as text, never as markup."""

import abc
import dataclasses
import html
import io
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from learners.errors import printable

_LAYER_NUMBER = re.compile(r"(?<![^/_])(\d+)(?=[/:,]|$)")
"""A number that ends a segment of a path, as in `blocks/3/w` or `Dense_3/kernel`. A line may go on with `:` or `,`."""


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


Document = list[Table | str]
"""Tables and paragraphs, in the order in which they are shown."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report(abc.ABC):
    """A dataclass that prints as tables, and shows as HTML in a notebook."""

    @abc.abstractmethod
    def _document(self) -> Document: ...

    def to_dict(self) -> dict[str, Any]:
        """Returns the report's fields as plain data, with exact numbers.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
            >>> report = learners.CompositeLearner("default").explain(variables)
            >>> report.to_dict()["learners"]["matrices"]["parameters"]
            16
        """
        # Private fields are cleared first, since `asdict` would copy them deeply.
        cleared = {field.name: None for field in dataclasses.fields(self) if field.name.startswith("_")}
        fields = dataclasses.asdict(dataclasses.replace(self, **cleared))
        return {name: value for name, value in fields.items() if name not in cleared}

    def __repr__(self) -> str:
        return as_text(self._document())

    def _repr_html_(self) -> str:
        return as_html(self._document())


def mesh(sizes: Mapping[str, int]) -> str:
    """Formats the sizes of a mesh's axes, as in `data=2, model=4`."""
    return ", ".join(f"{axis}={count}" for axis, count in sizes.items())


def size(count: float) -> str:
    """Formats a number of bytes, as in `1.5 MiB`."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if abs(count) < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


def as_text(document: Document) -> str:
    """Renders a document as wide as the terminal, or up to 240 columns wide if the output is piped."""
    buffer = io.StringIO()
    width = shutil.get_terminal_size(fallback=(240, 24)).columns
    console = Console(file=buffer, width=width, color_system=None, force_jupyter=False)
    for part in document:
        if isinstance(part, str):
            console.print(Text(printable(part)), soft_wrap=True)
        else:
            console.print(Text(printable(f"\n{part.title}")), soft_wrap=True)
            console.print(_rich_table(part))
    lines = buffer.getvalue().strip("\n").splitlines()
    return "\n".join(line.rstrip() for line in lines)


def _rich_table(table: Table) -> RichTable:
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.header:
        rich_table.add_column(Text(printable(name)), overflow="fold")
    for row in table.rows:
        cells = [Text(printable(cell)) for cell in row]
        rich_table.add_row(*cells)
    return rich_table


def as_html(document: Document) -> str:
    body = "".join(_html_part(part) for part in document)
    # The classes keep MathJax away from a regex's dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _html_part(part: Table | str) -> str:
    if isinstance(part, str):
        return f"<p>{_escape(part)}</p>"
    header = _html_row("th", part.header)
    rows = "".join(_html_row("td", row) for row in part.rows)
    return f"<p><b>{_escape(part.title)}</b></p><table>{header}{rows}</table>"


def _html_row(cell_tag: str, row: Sequence[object]) -> str:
    cells = "".join(f'<{cell_tag} style="text-align:left">{_escape(cell)}</{cell_tag}>' for cell in row)
    return f"<tr>{cells}</tr>"


def _escape(text: object) -> str:
    return html.escape(printable(text))


def mask_numbers(path: str) -> str:
    """Turns `blocks/3/w` into `blocks/*/w`."""
    return _LAYER_NUMBER.sub("*", path)


def text_around_numbers(path: str) -> tuple[str, ...]:
    """Returns the text around the layer numbers of a path, or of a line that names paths.

    Paths for which this is the same can be `fold_paths` into one.
    """
    # The split alternates between text and numbers.
    return tuple(_LAYER_NUMBER.split(path)[::2])


def fold_paths(paths: list[str]) -> str:
    """Folds paths that differ only in their numbers into one: `blocks/0/w` and `blocks/1/w` give `blocks/{0..1}/w`."""
    split_paths = [_LAYER_NUMBER.split(path) for path in paths]
    pieces = []
    for variants in zip(*split_paths, strict=True):
        distinct = set(variants)
        if len(distinct) == 1:
            pieces.append(variants[0])
        else:
            pieces.append(_format_numbers(sorted(int(number) for number in distinct)))
    return "".join(pieces)


def _format_numbers(numbers: list[int]) -> str:
    """Formats sorted numbers with ranges, as in `{0..3,5,6}`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])

    # Two neighbours are written as a range only if they are all there is.
    min_range_length = 2 if len(runs) == 1 else 3
    texts = []
    for run in runs:
        if len(run) >= min_range_length:
            texts.append(f"{run[0]}..{run[-1]}")
        else:
            texts += [str(number) for number in run]
    return "{" + ",".join(texts) + "}"

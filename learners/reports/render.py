"""Tables for the terminal and for notebooks. Cells are text, never markup."""

import html
import io
import shutil
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


Document = list[Table | str]


class Report:
    """Prints as tables, shows as HTML in a notebook, and gives exact numbers through `to_dict`."""

    def __init__(self, facts: dict[str, Any], document: Document) -> None:
        self._facts, self._document = facts, document

    def to_dict(self) -> dict[str, Any]:
        return self._facts

    def __repr__(self) -> str:
        return as_text(self._document)

    def _repr_html_(self) -> str:
        return as_html(self._document)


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
            console.print(Text(part), soft_wrap=True)
            continue
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in part.header:
            table.add_column(Text(name), overflow="fold")
        for row in part.rows:
            table.add_row(*(Text(str(cell)) for cell in row))
        console.print(Text(f"\n{part.title}"), soft_wrap=True)
        console.print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().strip("\n").splitlines())


def as_html(document: Document) -> str:
    def cells(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(str(x))}</{tag}>' for x in row) + "</tr>"

    def part_of(part: Table | str) -> str:
        if isinstance(part, str):
            return f"<p>{html.escape(part)}</p>"
        body = "".join(cells("td", row) for row in part.rows)
        return f"<p><b>{html.escape(part.title)}</b></p><table>{cells('th', part.header)}{body}</table>"

    # The classes keep MathJax away from a regex's dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(part_of, document))}</div>'


def brief(value: Any) -> str:
    """A hyperparameter, or a chain of optimizers, in a few characters."""
    if isinstance(value, list):
        return " > ".join(map(brief, value))
    if isinstance(value, dict):
        return str(value["name"])
    return "-" if value is None else f"{value:g}"


def explanation(facts: dict[str, Any]) -> Document:
    mesh = facts["mesh"] and " on " + ", ".join(f"{axis}={n}" for axis, n in facts["mesh"].items())
    document: Document = [
        f"{facts['config']}: {facts['parameters']:,} parameters, {facts['trainable_parameters']:,} of them trainable. "
        f"Per device{mesh or ''}: {size(facts['variable_bytes_per_device'])} of variables, "
        f"{size(facts['state_bytes_per_device'])} of state."
    ]
    header = ["leaves", "shape", "parameters", "decay", "rate scale", *["sharding"] * bool(mesh), "state/device"]
    for rule in facts["rules"]:
        selector = " ".join(f"{key}={value}" for key, value in rule["selector"].items()) or "match=.*"
        origin = "no rule" if rule["index"] is None else f"rules[{rule['index']}] {selector}"
        owner = f"learner {rule['learner']}, " if rule["learner"] else ""
        title = f"{origin} -> {owner}update {rule['update']}: {rule['parameters']:,} parameters"
        document.append(Table(title, header, [_group_row(group, bool(mesh)) for group in rule["groups"]]))

    def owner_row(name: str, what: str, owner: dict[str, Any]) -> list[object]:
        memory = (size(owner[key]) for key in ("state_bytes_per_device", "offloaded_bytes_per_device"))
        return [name, what, owner["leaves"], f"{owner['parameters']:,}", *memory]

    rows = [owner_row(name, brief(x["optimizer"]), x) for name, x in facts["learners"].items()]
    rows += [owner_row(name, f"average, decay {brief(x['decay'])}", x) for name, x in facts["averages"].items()]
    document.append(Table("State", ["owner", "kind", "leaves", "parameters", "per device", "offloaded"], rows))
    if replicated := facts["replicated"]:
        title = f"Replicated on every device: {size(sum(row['bytes'] for row in replicated))} of state, the most for"
        document.append(
            Table(
                title, ["owner", "leaves", "size"], [[r["owner"], r["path"], size(r["bytes"])] for r in replicated[:5]]
            )
        )
    return document + [f"\nWarning: {warning}" for warning in facts["warnings"]]


def _group_row(group: dict[str, Any], sharded: bool) -> list[object]:
    scale = group["rate_scale"]
    split = "unknown" if group["sharding"] is None else ", ".join("+".join(axes) or "-" for axes in group["sharding"])
    return [
        group["path"],
        f"{group['dtype']}{group['shape']}",
        f"{group['parameters']:,}",
        brief(group["weight_decay"]),
        " to ".join(dict.fromkeys(f"{x:.3g}" for x in scale)) if isinstance(scale, list) else scale or "-",
        *[split] * sharded,
        size(group["state_bytes_per_device"]),
    ]


def fit(facts: dict[str, Any]) -> Document:
    mesh = ", ".join(f"{axis}={n}" for axis, n in facts["mesh"].items())
    rows = [[name, size(count)] for name, count in facts["bytes"].items()]
    rows += [["offloaded to its host", size(facts["offloaded_bytes"])]] * bool(facts["offloaded_bytes"])
    document: Document = [
        f"{facts['config']}: the {facts['compiled']} for {facts['parameters']:,} parameters, "
        f"compiled for {facts['tpu']} ({mesh}). These are the compiler's figures; nothing was run.",
        Table("Memory per chip", ["what", "size"], rows),
    ]
    if facts["collectives"]:
        rows = [[name, x["count"], size(x["largest_bytes"])] for name, x in facts["collectives"].items()]
        document.append(Table("Collectives", ["kind", "count", "largest result"], rows))
    verdict = "It fits" if facts["fits"] else "It does not fit"
    document.append(f"\n{verdict}: {size(facts['total_bytes'])} of {size(facts['capacity_bytes'])}.")
    if facts["savings"]:
        rows = [[saving["change"], size(saving["bytes"])] for saving in facts["savings"]]
        document.append(Table("What saves most (estimates; run `fit` again to check)", ["change", "per chip"], rows))
    return document

"""Pictures of schedules and of runs. Importing this needs the `plot` extra."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from learners.config.calls import Clock, default_clock, find_varying
from learners.config.schema import Config
from learners.errors import ConfigError, missing_extra, printable

try:
    from matplotlib.figure import Figure
except ImportError:
    raise missing_extra("Plotting", "plot") from None

Curves = Mapping[str, tuple[ArrayLike, ArrayLike]]


def _draw(panels: Mapping[str, Curves], path: str | IO[bytes] | None, log: Sequence[str] = ()) -> Figure:
    figure = Figure(figsize=(7, 2.4 * len(panels)), layout="constrained")
    suffix = os.path.splitext(path)[1][1:].lower() if isinstance(path, str | os.PathLike) else ""
    if suffix and suffix not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"{path}: '.{suffix}' is no format for a picture. Use .png, .svg or .pdf.")
    for axes, (title, curves) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        lines = [axes.plot(xs, ys, "o" if np.size(xs) == 1 else "-", linewidth=1.3)[0] for xs, ys in curves.values()]
        axes.set_title(printable(title), loc="left", fontsize=10, parse_math=False)
        is_log = title in log and any(np.any(np.greater(ys, 0)) for _, ys in curves.values())
        axes.set(xlabel="step", yscale="log" if is_log else "linear")
        axes.grid(alpha=0.3)
        if list(curves) not in ([title], []):
            for text in axes.legend(lines, list(map(printable, curves)), fontsize=8).get_texts():
                text.set_parse_math(False)
    if path is not None:
        figure.savefig(path, dpi=120)
    return figure


def schedules(config: Config, path: str | None) -> Figure:
    found = dict(find_varying(config))
    if not found:
        raise ConfigError(f"{config.source}: there is no schedule to plot; every hyperparameter is a constant.")
    steps = np.unique(np.linspace(0, config.total_steps or 10_000, 1000).astype(np.int32))
    inputs = default_clock(config.inputs).inputs
    values = jax.vmap(lambda step: [each.at(Clock(step, inputs)) for each in found.values()])(steps)
    return _draw({name: {name: (steps, curve)} for name, curve in zip(found, values, strict=True)}, path)


def run(records: Sequence[Mapping[str, Any]], path: IO[bytes], rollbacks: Sequence[int] = ()) -> Figure:
    """The loss, and each learner's rate and gradient norm, from the lines of `metrics.jsonl`.

    A skipped step is a mark and no point of a curve, since one spike would flatten the rest.
    """

    def curves(suffix: str) -> Curves:
        names = sorted({name for record in taken for name in record if name.split("/")[-1] == suffix})
        points = {name: [(r["step"], r[name]) for r in taken if r.get(name) is not None] for name in names}
        return {name: ([x for x, _ in pairs], [y for _, y in pairs]) for name, pairs in points.items()}

    taken = [record for record in records if not record.get("skipped")] or records
    panels = {title: found for title in ("loss", "learning_rate", "grad_norm") if (found := curves(title))}
    figure = _draw(panels or {"loss": {}}, None, log=["grad_norm"])
    skips = [record["step"] for record in records if record.get("skipped")]
    rollbacks = [*rollbacks, *(record["step"] for record in records if "recovery" in record)]
    marks = {"skipped": (skips, 0.06, "tab:red", "solid"), "rolled back to here": (rollbacks, 1, "black", "dashed")}
    handles = {}
    for axes, (name, (steps, height, color, style)) in itertools.product(figure.axes, marks.items()):
        if steps:
            along = axes.get_xaxis_transform()
            handles[name] = axes.vlines(steps, 0, height, color, style, transform=along, linewidth=1)
    if handles:
        figure.legend(handles.values(), handles, loc="outside upper right", ncols=2, fontsize=8, frameon=False)
    figure.savefig(path, dpi=120)
    return figure

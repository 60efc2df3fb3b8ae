"""Draws schedules and the metrics of a run. Importing this module needs the `plot` extra."""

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
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise missing_extra("Plotting", "plot") from None

Curves = Mapping[str, tuple[ArrayLike, ArrayLike]]
"""The steps and the values of each curve in a panel, by the curve's name."""
_DPI = 120


def schedules(config: Config, path: str | None) -> Figure:
    """Draws a panel for each scheduled hyperparameter, and saves the figure if there is a path."""
    varying = dict(find_varying(config))
    if not varying:
        raise ConfigError(f"{config.source}: there is no schedule to plot; every hyperparameter is a constant.")
    last_step = config.total_steps or 10_000
    steps = np.unique(np.linspace(0, last_step, 1000).astype(np.int32))
    inputs = default_clock(config.inputs).inputs

    def values_at(step: Any) -> list[Any]:
        return [hyperparameter.at(Clock(step, inputs)) for hyperparameter in varying.values()]

    curves = jax.vmap(values_at)(steps)
    panels = {name: {name: (steps, values)} for name, values in zip(varying, curves, strict=True)}
    return _draw(panels, path)


def run(records: Sequence[Mapping[str, Any]], path: IO[bytes], rollbacks: Sequence[int] = ()) -> Figure:
    """Draws the loss, and each learner's rate and gradient norm, from the lines of `metrics.jsonl`.

    A skipped step is shown as a mark and not as a point of a curve, since one spike would flatten the rest.
    """
    unskipped_records = [record for record in records if not record.get("skipped")]
    panels = {}
    for metric in ("loss", "learning_rate", "grad_norm"):
        curves = _curves_of_metric(unskipped_records or records, metric)
        if curves:
            panels[metric] = curves
    figure = _draw(panels or {"loss": {}}, None, log_panels=["grad_norm"])

    skipped_steps = [record["step"] for record in records if record.get("skipped")]
    recovery_steps = [record["step"] for record in records if "recovery" in record]
    _mark_steps(figure, skipped_steps, [*rollbacks, *recovery_steps])
    figure.savefig(path, dpi=_DPI)
    return figure


def _curves_of_metric(records: Sequence[Mapping[str, Any]], metric: str) -> Curves:
    """Returns a curve for each name whose last part is this metric, such as `body/grad_norm`."""
    all_names = {name for record in records for name in record}
    curves = {}
    for name in sorted(all_names):
        if name.split("/")[-1] != metric:
            continue
        logged = [record for record in records if record.get(name) is not None]
        steps = [record["step"] for record in logged]
        values = [record[name] for record in logged]
        curves[name] = (steps, values)
    return curves


def _mark_steps(figure: Figure, skipped_steps: Sequence[int], rollback_steps: Sequence[int]) -> None:
    """Draws a short tick at each skipped step, and a dashed line at each rollback, in every panel."""
    handles = {}
    for axes in figure.axes:
        # With this transform, heights are fractions of the panel.
        style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "linewidth": 1}
        if skipped_steps:
            handles["skipped"] = axes.vlines(skipped_steps, 0, 0.06, "tab:red", "solid", **style)
        if rollback_steps:
            handles["rolled back to here"] = axes.vlines(rollback_steps, 0, 1, "black", "dashed", **style)
    if handles:
        figure.legend(handles.values(), handles, loc="outside upper right", ncols=2, fontsize=8, frameon=False)


def _draw(panels: Mapping[str, Curves], path: str | IO[bytes] | None, log_panels: Sequence[str] = ()) -> Figure:
    """Draws the panels one below the other, and saves the figure if there is a path."""
    figure = Figure(figsize=(7, 2.4 * len(panels)), layout="constrained")
    if isinstance(path, str | os.PathLike):
        suffix = os.path.splitext(path)[1].removeprefix(".").lower()
        if suffix and suffix not in figure.canvas.get_supported_filetypes():
            raise ConfigError(f"{path}: '.{suffix}' is no format for a picture. Use .png, .svg or .pdf.")

    column = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, curves) in zip(column, panels.items(), strict=True):
        _draw_panel(axes, title, curves, prefers_log_scale=title in log_panels)
    if path is not None:
        figure.savefig(path, dpi=_DPI)
    return figure


def _draw_panel(axes: Axes, title: str, curves: Curves, prefers_log_scale: bool) -> None:
    lines = []
    for steps, values in curves.values():
        style = "o" if np.size(steps) == 1 else "-"  # a line through one point would be invisible
        lines += axes.plot(steps, values, style, linewidth=1.3)[:1]

    # Names come from the user, so a dollar sign in one must not start a formula.
    axes.set_title(printable(title), loc="left", fontsize=10, parse_math=False)
    is_log = prefers_log_scale and any(np.any(np.greater(values, 0)) for _, values in curves.values())
    axes.set(xlabel="step", yscale="log" if is_log else "linear")
    axes.grid(alpha=0.3)

    needs_legend = any(name != title for name in curves)
    if needs_legend:
        legend = axes.legend(lines, [printable(name) for name in curves], fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)

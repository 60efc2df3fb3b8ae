"""Draws several optimizers' losses, by steps and by seconds."""

from matplotlib.figure import Figure


def draw(picture, curves, goal, goal_label, *, marker=None, xlabel="{}", ylabel, yscale="linear"):
    """`curves` maps each name to its steps, its losses by step and seed, and the seconds of one step."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, (steps, losses, seconds) in curves.items():
        for axes, x in ((by_step, steps), (by_time, steps * seconds)):
            axes.plot(x, losses.mean(1), marker=marker, label=name)
            axes.fill_between(x, losses.min(1), losses.max(1), alpha=0.2)
    for axes, unit in ((by_step, "steps"), (by_time, "seconds")):
        axes.axhline(goal, color="gray", linestyle=":", label=goal_label)
        axes.set(xlabel=xlabel.format(unit), yscale=yscale)
    by_step.set_ylabel(ylabel)
    by_step.legend()
    figure.savefig(picture, dpi=100)

"""The manual's plot: a resumed turn against the length of its conversation."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# By model and label: tokens and milliseconds.
Curves = dict[str, dict[str, list[tuple[int, float]]]]

LINES = {
    "default/disk": ("llama-server, default", "#c2410c", "-"),
    "unfused/disk": ("llama-server, flash attention off", "#c2410c", "--"),
    "snapserve/disk": ("snapserve, from disk, no RAM tier", "#1d4ed8", "-"),
    "snapserve/ram": ("snapserve, from RAM", "#1d4ed8", "--"),
    "snapserve/resident": ("snapserve, resident", "#1d4ed8", ":"),
}


def draw(curves: Curves, path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "snapserve"})
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    figure.suptitle("Restore, 32 new tokens and the first token of the reply")
    for index, (model, lines) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(1, len(curves), index)
        for label in filter(lines.__contains__, LINES):
            name, colour, style = LINES[label]
            tokens, times = zip(*lines[label], strict=True)
            axes.plot(tokens, times, style, color=colour, marker="o", markersize=3, label=name)
        axes.set(title=model, xlabel="Tokens in the conversation", ylabel="ms")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})

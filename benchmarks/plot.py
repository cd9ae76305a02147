"""The README's plot."""

from pathlib import Path
from typing import Any

SHAPE = "8192 x 4096"
BARS = {
    "RMSNorm": ("forward", "rms_norm"),
    "add + RMSNorm": ("forward", "fused_add_rms_norm"),
    "RMSNorm + FP8": ("fp8", "rms_norm, row,"),
    "add + RMSNorm\n+ FP8": ("fp8", "fused_add_rms_norm, row,"),
    "RMSNorm\nbackward": ("backward", "rms_norm backward"),
    "LayerNorm forward\nand backward": ("training", "layer_norm"),
}
COLOURS = {"jaxnorm": "#0072b2", "xla": "#e69f00", "quack": "#009e73", "pytorch": "#999999"}


def draw(results: dict[str, Any], path: Path) -> bool:
    """Whether the results held anything to draw."""
    rows = {
        label: row["microseconds"]
        for label, (suite, name) in BARS.items()
        if "microseconds" in (row := results["suites"].get(suite, {}).get(f"{name} {SHAPE}", {}))
    }
    if not rows:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, handles = figure.subplots(), {}
    for position, times in enumerate(rows.values()):
        names = [name for name in COLOURS if name in times]
        for index, name in enumerate(names):
            centre = position + 0.21 * (index - (len(names) - 1) / 2)
            handles[name] = axes.bar(centre, times[name], 0.2, color=COLOURS[name])
            axes.bar_label(handles[name], fmt="%.0f", fontsize=8)
        if "floor" in times:
            reach = 0.11 * len(names)
            handles["memory floor"] = axes.hlines(
                times["floor"], position - reach, position + reach, "k", lw=1
            )
    axes.set_xticks(range(len(rows)), rows, fontsize=9)
    axes.set(ylabel="microseconds", title=f"{SHAPE}, bfloat16, {results['environment']['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(handles.values(), handles, frameon=False, ncols=len(handles), fontsize=9, loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxnorm"}):  # small and repeatable
        figure.savefig(path, metadata={"Date": None})
    return True

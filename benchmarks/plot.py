"""The README's plot: a training step of whole models on plain JAX and on jaxnorm, and the limit."""

from pathlib import Path
from typing import Any

from benchmarks.fuse import WHOLE_MODELS

BARS = {
    "xla": ("plain JAX", "#e69f00"),
    "jaxnorm": ("jaxnorm.fuse", "#0072b2"),
    "limit": ("the limit: GEMMs and attention alone", "#bbbbbb"),
}


def draw(results: dict[str, Any], path: Path) -> bool:
    """Whether the results held anything to draw."""
    rows = results["suites"].get("models", {})
    times = {name: rows.get(f"{name}, whole, device", {}).get("microseconds", {}) for name in WHOLE_MODELS}
    times = {name: row for name, row in times.items() if row.keys() >= BARS.keys()}
    if not times:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.1 + 0.9 * len(times)), layout="constrained")
    axes = figure.subplots()
    for index, (contender, (label, colour)) in enumerate(BARS.items()):
        positions = [model + 0.27 * (index - 1) for model in range(len(times))]
        milliseconds = [row[contender] / 1e3 for row in times.values()]
        bars = axes.barh(positions, milliseconds, 0.25, color=colour, label=label)
        speedups = [f", {row['xla'] / row[contender]:.2f}x" * (contender != "xla") for row in times.values()]
        labels = [f"{time:.0f} ms{speedup}" for time, speedup in zip(milliseconds, speedups, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_yticks(range(len(times)), times)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(
        f"device milliseconds for the loss's gradient, bfloat16, {results['environment']['card']}"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=len(BARS), fontsize=9, loc="outside upper center")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxnorm"}):  # small and repeatable
        figure.savefig(path, metadata={"Date": None})
    return True

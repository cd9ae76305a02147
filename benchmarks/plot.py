"""The README's plot: a dense model, a mixture of experts and FP8, each beside plain JAX and the best peer."""

from pathlib import Path
from typing import Any, NamedTuple


class Panel(NamedTuple):
    title: str
    suite: str
    row: str
    ours: str = "jaxnorm.fuse"


class Bar(NamedTuple):
    label: str
    colour: str
    milliseconds: float


PANELS = (
    Panel("All of Qwen3-0.6B", "models", "Qwen3-0.6B, whole, device"),
    Panel("A layer of Mixtral's experts", "experts", "Mixtral, both passes"),
    Panel("Two layers of Llama-8B", "fp8_training", "Llama-8B, unrolled, device", "jaxnorm.fuse, FP8"),
)
PEERS = {"pytorch": "torch.compile", "tokamax": "Tokamax", "torchao": "torchao, FP8"}


def bars(results: dict[str, Any], panel: Panel) -> list[Bar]:
    """Plain JAX, the fastest peer and jaxnorm. Only the peer may be missing from the results."""
    times = results["suites"].get(panel.suite, {}).get(panel.row, {}).get("microseconds", {})
    if not times.keys() >= {"xla", "jaxnorm"}:
        return []
    best_peer = sorted(times.keys() & PEERS.keys(), key=times.get)[:1]
    return [
        Bar("plain JAX", "#e69f00", times["xla"] / 1e3),
        *(Bar(PEERS[name], "#999999", times[name] / 1e3) for name in best_peer),
        Bar(panel.ours, "#0072b2", times["jaxnorm"] / 1e3),
    ]


def draw(results: dict[str, Any], path: Path) -> bool:
    """Whether the results held anything to draw."""
    panels = {panel: own for panel in PANELS if (own := bars(results, panel))}
    if not panels:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.4 + 1.1 * len(panels)), layout="constrained")
    for axes, (panel, own) in zip(
        figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        labels, colours, times = zip(*own, strict=True)
        texts = [f"{times[0]:.1f} ms", *(f"{time:.1f} ms, {times[0] / time:.2f}x" for time in times[1:])]
        axes.bar_label(axes.barh(labels, times, color=colours), texts, padding=3)
        axes.set_title(panel.title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.2 * max(times)), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    card = results["environment"]["card"]
    figure.supxlabel(f"Device time of a gradient on an {card}, in bfloat16 unless marked FP8", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxnorm"}):  # small and repeatable
        figure.savefig(path, metadata={"Date": None})
    return True

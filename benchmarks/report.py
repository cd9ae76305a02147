"""Results as JSON and as Markdown tables."""

import collections
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks.timing import Kernel, busy_time


def environment() -> dict[str, str]:
    """The card, and the version of each library that the run has imported."""
    found = {"card": jax.devices()[0].device_kind, "python": platform.python_version()}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    for name in ("jaxnorm", "jax", "flax", "cutlass", "torch", "quack"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found


def save(results: dict[str, Any], path: Path) -> None:
    """With one line a case, which keeps the file small and its diffs readable."""

    def block(entries: dict[str, str], indent: str) -> str:
        lines = ",\n".join(f"{indent} {json.dumps(name)}: {text}" for name, text in entries.items())
        return f"{{\n{lines}\n{indent}}}"

    suites = {
        suite: block({name: json.dumps(row) for name, row in rows.items()}, "  ")
        for suite, rows in results["suites"].items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    text = block({"environment": json.dumps(results["environment"]), "suites": block(suites, " ")}, "")
    path.write_text(text + "\n")


def table(suite: str, rows: dict[str, Any]) -> str:
    """Microseconds for each contender, then each target beside its figure."""
    names = list(dict.fromkeys(name for row in rows.values() for name in row.get("microseconds", ())))
    lines, notes = (
        [
            [f"{suite}, microseconds" if names else suite, *names, "figure (target)"],
            ["---"] * (len(names) + 2),
        ],
        [],
    )
    for case, row in rows.items():
        lines.append(
            [case, *(_cell(row, name) for name in names), "; ".join(map(_verdict, row.get("targets", ())))]
        )
        notes += [f"\n{name} failed on {case}: {error}" for name, error in row.get("errors", {}).items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [[*map(str.ljust, line[:-1], widths), line[-1]] for line in lines]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in padded), *notes, ""])


def tally(results: dict[str, Any]) -> str:
    rows = [row for suite in results["suites"].values() for row in suite.values()]
    counts = collections.Counter(met for row in rows for *_, met in row.get("targets", ()))
    return f"Targets: {counts[True]} met, {counts[False]} missed, {counts[None]} not measured."


def kernel_summary(kernels: list[Kernel]) -> str:
    """The kernels that take the most time."""
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel.name.rstrip("_0123456789")[:60]].append(kernel)
    ranked = sorted(groups.items(), key=lambda item: -busy_time(item[1]))[:25]
    return ", ".join(f"{len(group)} x {name} {busy_time(group):.1f}" for name, group in ranked)


def _cell(row: dict[str, Any], name: str) -> str:
    if name not in row.get("microseconds", ()):
        return "failed" if name in row.get("errors", ()) else ""
    scratch = row.get("scratch_mib", {}).get(name)
    return f"{row['microseconds'][name]:.1f}" + ("" if scratch is None else f", {scratch:.0f} MiB")


def _verdict(target: Any) -> str:
    words, figure, met = target
    return f"not measured ({words})" if figure is None else f"{figure:g} ({words}{'' if met else ': MISSED'})"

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

_BOUNDS = (
    "floor",
    "cublas",
    "bare",
    "limit",
)  # contenders that do only the part of the work that none can avoid
_RIVALS = ("xla", "flax", "quack", "pytorch", "torchao")


def environment() -> dict[str, str]:
    """The card, and the version of each library that the run has imported."""
    found = {"card": jax.devices()[0].device_kind, "python": platform.python_version()}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    for name in ("jaxnorm", "jax", "flax", "cutlass", "torch", "quack", "torchao"):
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
    """Microseconds for each contender and how jaxnorm compares, the probes' figures, and any failures."""
    timed = {case: row for case, row in rows.items() if "microseconds" in row}
    names = list(dict.fromkeys(name for row in timed.values() for name in row["microseconds"]))
    times = [[case, *(_cell(row, name) for name in names), _ratios(row)] for case, row in timed.items()]
    figures = [[name, f"{row['value']:g}"] for name, row in rows.items() if "value" in row]
    failures = [
        f"{name} failed on {case}: {error}\n"
        for case, row in rows.items()
        for name, error in row.get("errors", {}).items()
    ]
    tables = [([f"{suite}, microseconds", *names, "jaxnorm is"], times), ([suite, "measured"], figures)]
    return "\n".join([*(_markdown(header, lines) for header, lines in tables if lines), *failures])


def _markdown(header: list[str], body: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join(f"| {' | '.join([*map(str.ljust, line[:-1], widths), line[-1]])} |\n" for line in lines)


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


def _ratios(row: dict[str, Any]) -> str:
    times = row["microseconds"]
    if not (ours := times.get("jaxnorm")):
        return ""
    over = [f"{ours / times[name]:.3f}x over {name}" for name in _BOUNDS if times.get(name)]
    faster = [f"{times[name] / ours:.3f}x as fast as {name}" for name in _RIVALS if name in times]
    return "; ".join(over + faster)

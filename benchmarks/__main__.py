"""Times jaxnorm, XLA, QuACK, PyTorch and the memory floor in one run."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

# The GPU is shared with PyTorch, and with the processes that compile kernels.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# XLA's baseline for training is no faster with its Triton GEMMs, and tuning them takes most of a run.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")

import jax

from benchmarks import plot, report, run
from benchmarks.suites import SUITES


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all: {', '.join(SUITES)}")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases whose name matches")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="such as quack pytorch xla")
    parser.add_argument("--kernels", action="store_true", help="also list each contender's kernels")
    parser.add_argument(
        "--out", type=Path, help="the JSON file to update; by default benchmarks/results/<card>"
    )
    parser.add_argument("--patience", type=float, default=900, metavar="SECONDS", help="for all compiling")
    parser.add_argument("--compile-only", action="store_true", help="fill the caches, and time nothing")
    parser.add_argument("--report", type=Path, metavar="JSON", help="only print and plot earlier results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")

    if path := arguments.report:
        results = json.loads(path.read_text())
        for suite, rows in results["suites"].items():
            print(report.table(suite, rows))
    else:
        card = jax.devices()[0].device_kind
        path = arguments.out or Path(__file__).parent / "results" / f"{'-'.join(card.lower().split())}.json"
        results = (
            json.loads(path.read_text()) if path.exists() else {"environment": {"card": card}, "suites": {}}
        )
        if results["environment"]["card"] != card:
            parser.error(f"{path} holds results of {results['environment']['card']}, and this is {card}")
        suites = arguments.suites or list(SUITES)
        options = (arguments.without, arguments.kernels, arguments.patience, arguments.compile_only)
        for suite, rows in run.run(suites, arguments.match, *options):
            if rows:
                print(f"\n{report.table(suite, rows)}", flush=True)
                results["environment"] |= report.environment()
                results["suites"].setdefault(suite, {}).update(rows)
                report.save(results, path)
    print(path, results["environment"])
    if importlib.util.find_spec("matplotlib") and plot.draw(results, path.with_suffix(".svg")):
        print(path.with_suffix(".svg"))


if __name__ == "__main__":
    main()

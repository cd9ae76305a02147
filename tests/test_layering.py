"""Imports point down the table of docs/architecture.md, and form no cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import jaxnorm

ROOT = Path(jaxnorm.__file__).parent
# From the top. The parts of one layer may import one another.
LAYERS = [
    {"__init__", "__main__", "stored"},
    {"flax"},
    {"fold"},
    {"fusion"},
    {"epilogues"},
    {"ops"},
    {"core"},
    {"backends"},
    {"compiler"},
    {"spec", "sharding", "jax_internals", "errors"},
]


@pytest.fixture(scope="module")
def imports():
    """For each module, those that it imports anywhere: in a function, or for the type checker alone."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}

    def imported(node):
        """Of `from a import b`, that is `a.b` if it is a module, and otherwise `a`."""
        parent = getattr(node, "module", None)
        for alias in node.names:
            package, *parts = (f"{parent}.{alias.name}" if parent else alias.name).split(".")
            if package == "jaxnorm":
                names = ([*parts], [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"])
                yield next(name for name in map(".".join, names) if name in paths)

    def of_module(path):
        nodes = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Import | ast.ImportFrom)
        )
        return {module for node in nodes for module in imported(node)}

    return {name: of_module(path) for name, path in paths.items()}


def test_imports_point_down(imports):
    depths = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
    pairs = [(module, other) for module, others in imports.items() for other in others]
    assert ("core.op", "core.lowering") in pairs
    assert [(a, b) for a, b in pairs if depths[a.split(".")[0]] > depths[b.split(".")[0]]] == []


def test_no_import_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()  # raises with the cycle

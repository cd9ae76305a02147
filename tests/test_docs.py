"""Every Python block of the README and the docs runs. The blocks of a page share one namespace."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnorm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These examples are large enough for "auto" to take the kernels, and so too slow for a test on the CPU.
# For each page: the arguments of its first example's `step`, and the kernels that it must reach.
FULL_SIZE = {
    "README.md": (("weights", "x"), {"rms_norm", "flex_gemm"}),
    "docs/fuse.md": (("params", "x", "labels"), {"rms_norm", "flex_gemm", "linear_cross_entropy"}),
}


def program(page, blocks=None):
    """The page with all but its code blanked, so that a traceback has the page's line numbers."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    parts = parts[: 2 * blocks] if blocks else parts
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def run(name, blocks=None):
    """The variables that a page's code defines, and each explanation that it prints."""
    printed = []
    variables = {"print": printed.append}
    exec(compile(program(ROOT / name, blocks), name, "exec"), variables)
    return variables, printed


def kernels_in(calls):
    return {call.operation for call in calls if call.backend == "cuda"}


SMALL = [p for p in PAGES if program(p).strip() and p.relative_to(ROOT).as_posix() not in FULL_SIZE]


@pytest.mark.parametrize("page", SMALL, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    """In a process of its own, as a reader would run it."""
    script = tmp_path / f"{page.name}.py"
    script.write_text(program(page), encoding="utf-8")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_large_examples_reach_hoppers_kernels(name, emulated):
    """The page is only traced, so its arrays are never made."""
    reports = []
    jax.eval_shape(lambda: reports.extend(run(name)[1]))
    assert FULL_SIZE[name][1] <= kernels_in(reports[0])
    assert all("flex_gemm" in kernels_in(calls) for calls in reports)
    assert not [call for calls in reports for call in calls if call.operation.startswith("jaxnorm_")]


def test_the_example_of_fp8_training_is_large_enough_for_fp8(emulated):
    _, (calls,) = run("docs/fp8.md", blocks=1)
    gemms = [call for call in calls if "gemm" in call.operation or "dot" in call.operation]
    assert gemms and all(call.backend == "cuda" and "FP8" in call.sizes for call in gemms)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_first_examples_run_on_the_kernels(name):
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")
    (names, kernels), (variables, (calls,)) = FULL_SIZE[name], run(name, blocks=1)
    assert kernels <= kernels_in(calls)
    arguments = [variables[argument] for argument in names]
    lowered = variables["step"].lower(*arguments)
    assert "jaxnorm_cuda" in lowered.as_text()
    results = jax.tree.leaves(lowered.compile()(*arguments))
    assert all(np.isfinite(np.asarray(result, np.float32)).all() for result in results)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_code_names_only_pages_that_exist():
    sources = [path for folder in ("jaxnorm", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/\w+\.md", path.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_shows_every_public_name():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in jaxnorm.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []

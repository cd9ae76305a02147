"""Every Python block of the README and the docs runs. The blocks of a page share one namespace."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def program(page):
    """The page with all but its code blanked, so that a traceback has the page's line numbers."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


@pytest.mark.parametrize("page", [p for p in PAGES if program(p).strip()], ids=lambda page: page.name)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

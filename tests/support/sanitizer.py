"""Runs a test module's own checks under `compute-sanitizer`."""

import os
import shutil
import subprocess
import sys

import pytest

_VERDICTS = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "0 hazards displayed"}
_NEEDS_IT = pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")

each_tool = pytest.mark.parametrize("tool", [pytest.param(tool, marks=_NEEDS_IT) for tool in _VERDICTS])


def sanitized_output(tool, module, *arguments):
    """What the module prints, once the tool has found nothing wrong."""
    options = ["--tool", tool, "--kernel-name", "kns=jaxnorm", "--report-api-errors", "no"]
    # One allocation a buffer, or an overrun would land unnoticed in XLA's pool.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    command = ["compute-sanitizer", *options, sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and _VERDICTS[tool] in result.stdout, result.stdout + result.stderr
    return result.stdout

"""Every call that release 0.1.0 accepted still binds, to the same parameters and with the same defaults."""

import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import jaxnorm
from tests.released import programs

RELEASED = json.loads((Path(__file__).with_name("data") / "signatures.json").read_text())


def breaks(released, current):
    """The parameters whose change would break a caller. New ones with defaults may follow the old."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(current)}
    for position, (name, kind, default) in enumerate(released):
        new_position, new_kind, new_default = now.pop(name, (None, None, None))
        if kind == "KEYWORD_ONLY":
            still_binds = new_kind in (kind, "POSITIONAL_OR_KEYWORD")
        else:
            still_binds = new_kind == kind and (new_position == position or kind == "VAR_KEYWORD")
        if not still_binds or default not in (None, new_default):
            yield name
    yield from (name for name, (_, kind, default) in now.items() if default is None and "VAR" not in kind)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_signature_still_holds(name):
    assert list(breaks(RELEASED[name], programs.parameters(pkgutil.resolve_name(name)))) == []


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda x, weight=None, bias=None, *, out=None, eps=1, **more: None, []),
        (lambda x, bias=None, weight=None, *, eps=1: None, ["weight"]),
        (lambda x, *, weight=None, eps=1: None, ["weight"]),
        (lambda x, weight=None, *, eps=2: None, ["eps"]),
        (lambda x, weight=None, *, epsilon: None, ["eps", "epsilon"]),
    ],
)
def test_the_comparison_notices_each_kind_of_break(changed, broken):
    released = programs.parameters(lambda x, weight=None, *, eps=1: None)
    assert list(breaks(released, programs.parameters(changed))) == broken


def test_results_keep_their_fields():
    (call,) = jaxnorm.explain(jaxnorm.rms_norm, np.ones((2, 8), np.float32), platform="cpu")
    assert (call.operation, call.shape, call.dtype, call.backend) == (
        "rms_norm",
        (2, 8),
        "float32",
        "reference",
    )
    assert "cpu" in call.reason
    assert jaxnorm.cache_info()._fields == ("compiles", "memory_hits", "disk_hits", "compile_seconds")

"""Seeded random calls."""

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.conformance.harness import BF16, F16, F32, Case, check

NORMS = [
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "gemma_fused_add_rms_norm",
    "gemma_rms_norm",
    "layer_norm",
    "rms_norm",
]
DTYPES = st.sampled_from([BF16, F16, F32])
OPTIONS = {
    "eps": st.sampled_from([1e-5, 0.1]),
    "weight_offset": st.sampled_from([1.0, -0.3]),
    "x_scale": st.sampled_from([0.5, 1.3]),
    "out_scale": st.sampled_from([2.0, -0.7]),
    "out_dtype": DTYPES,
    "round_before_weight": st.just(True),
}
FUSED_ADD_OPTIONS = {"residual_dtype": DTYPES, "round_residual": st.just(True)}


@st.composite
def cases(draw):
    norm = draw(st.sampled_from(NORMS))
    lead = draw(st.lists(st.integers(1, 9), max_size=3))
    width = draw(st.integers(2, 700)) * draw(st.sampled_from([1, 2, 8, 32]))
    parameters = st.tuples(*(st.sampled_from([1, extent]) for extent in lead), st.just(width))
    arguments = {
        "weight": draw(parameters if "gemma" in norm else parameters | st.none()),
        "bias": draw(st.none() | parameters),
        "x2": draw(st.booleans()),
        "dtypes": {name: draw(DTYPES) for name in ("x", "x2", "residual", "weight", "bias")},
    }
    options = OPTIONS | FUSED_ADD_OPTIONS if "fused_add" in norm else OPTIONS
    arguments |= draw(st.fixed_dictionaries({}, optional=options))
    case = Case(norm, (*lead, width), **arguments)
    case.wrt = tuple(name for name in case.types if not draw(st.booleans()))
    return case


@pytest.mark.parametrize("seed", range(6))  # several short tests, which can run side by side
def test_random_calls(backend, seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 if backend == "cuda" else 8,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # each step of shrinking would compile kernels
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases())
    def conforms(case):
        check(case, backend)

    conforms()

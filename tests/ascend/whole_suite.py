"""Every conformance test whose call the Ascend kernels serve, and random calls of that kind.

It compiles too many kernels for each run, so pytest collects it only when given this file's name.
"""

import functools
import inspect
import random
import re

import pytest

import jaxnorm
from tests.conformance import (
    test_fp8,
    test_guarantees,
    test_known_faults,
    test_options,
    test_outliers,
    test_shapes,
)
from tests.conformance.harness import BF16, F32, Case, check

DECLINED = re.compile("is float16|bytes of the unified buffer|one weight and bias for all rows")


def skipping_declined(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        try:
            test(*arguments, **keywords)
        except jaxnorm.BackendError as error:
            if reason := DECLINED.search(str(error)):
                pytest.skip(f"not served: {reason[0]}")
            raise

    return run


for module in (test_fp8, test_guarantees, test_known_faults, test_options, test_outliers, test_shapes):
    for name, test in vars(module).items():
        if name.startswith("test_") and "backend" in inspect.signature(test).parameters:
            globals()[name] = skipping_declined(test)


def random_case(seed):
    draw = random.Random(seed)
    norm = draw.choice(["rms_norm", "layer_norm", "fused_add_rms_norm", "fused_add_layer_norm"])
    options = {
        "weight": None,
        "bias": True,
        "x2": True,
        "weight_offset": -0.3,
        "x_scale": 1.3,
        "out_scale": -0.7,
        "out_dtype": draw.choice([BF16, F32]),
        "round_before_weight": True,
    }
    if "fused_add" in norm:
        options |= {"residual_dtype": draw.choice([BF16, F32]), "round_residual": True}
    options = {name: value for name, value in options.items() if draw.random() < 0.4}
    width = draw.randint(2, 2 ** draw.randint(3, 12))
    if draw.random() < 0.4:
        options["quantize"] = test_fp8.kept(draw.choice([32, 128]), *draw.choice(test_fp8.ENCODINGS))
        width += -width % options["quantize"].group_size
    dtypes = {name: draw.choice([BF16, F32]) for name in ("x", "x2", "residual", "weight", "bias")}
    case = Case(norm, (draw.randint(1, 3), draw.randint(1, 150), width), dtypes=dtypes, **options)
    case.wrt = tuple(name for name in case.types if draw.random() < 0.6)
    return case


@pytest.mark.parametrize("case", [random_case(seed) for seed in range(24)], ids=repr)
def test_random_calls(backend, case):
    check(case, backend)

"""Every launch configuration is one that its GPU can run."""

import dataclasses
import functools
import itertools

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnorm
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.device import DEVICES
from jaxnorm.backends.cuda.norm import config
from jaxnorm.backends.cuda.rows import config as row_config
from jaxnorm.backends.cuda.rows.axes import Axes
from jaxnorm.backends.reference import forms
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.rows import translate_rows
from jaxnorm.spec.norm import Rows
from tests.conformance.harness import BF16, F32

each_gpu = pytest.mark.parametrize("gpu", DEVICES.values(), ids=lambda gpu: gpu.arch)
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
sizes = st.sampled_from([2, 4])


def widths(gpu, multiple=1):
    most = config.max_width(gpu)
    steps = st.sampled_from([step for step in (1, 2, 8, 128, 4096) if step % multiple == 0])
    return steps.flatmap(lambda step: st.integers(1, most // step).map(step.__mul__)) | st.just(most)


def assert_launchable(tiling, gpu, input_sizes, statistics):
    assert tiling.width % tiling.vector == 0
    assert tiling.block_threads % 32 == 0
    assert tiling.block_threads <= 1024
    assert tiling.threads % 32 == 0 or 32 % tiling.threads == 0
    assert tiling.cluster <= gpu.max_cluster
    assert tiling.block_threads * tiling.blocks <= 1536  # what sm_89 and sm_120 hold
    if not tiling.stages:
        assert (tiling.elements + 16) * tiling.block_threads * tiling.blocks <= 65536  # registers
    if tiling.stages:
        assert {tiling.vector * size for size in input_sizes} <= {4, 8, 16}
    ring = tiling.stages * tiling.block_threads * (tiling.elements * sum(input_sizes) + 4 * statistics)
    row_sums = 2 * 2 * 4 * tiling.cluster * tiling.block_threads // 32 + 16
    assert tiling.blocks * (ring + row_sums) + 1024 * (tiling.blocks - 1) <= gpu.shared_bytes


@each_gpu
@seeded
@given(data=st.data(), inputs=st.lists(sizes, min_size=1, max_size=3), outputs=st.lists(sizes, max_size=2))
def test_forward_tilings_fit(gpu, data, inputs, outputs):
    group = data.draw(st.sampled_from([1, 32, 128]))
    all_sizes = config.Sizes(inputs, outputs, data.draw(st.lists(sizes, max_size=2)))
    fp8 = jaxnorm.Fp8(group, data.draw(st.sampled_from(["float32", "ue8m0"]))) if group > 1 else None
    tiling = config.forward_tiling(data.draw(widths(gpu, group)), all_sizes, fp8, gpu)
    assert_launchable(tiling, gpu, inputs, statistics=0)
    assert tiling.threads * tiling.vector % group == 0  # a group lies in one chunk
    assert group <= 32 * tiling.vector  # and in one warp


@each_gpu
@seeded
@given(data=st.data(), inputs=st.lists(sizes, min_size=2, max_size=3), outputs=st.lists(sizes, max_size=2))
def test_backward_tilings_fit(gpu, data, inputs, outputs):
    tiling = config.backward_tiling(
        data.draw(widths(gpu)), config.Sizes(inputs, outputs), data.draw(st.booleans()), gpu
    )
    assert_launchable(tiling, gpu, inputs, statistics=2)
    blocks = config.resident_workers(tiling, gpu) * tiling.cluster
    assert 0 < blocks <= gpu.multiprocessors * tiling.blocks


@each_gpu
@pytest.mark.parametrize("size", [2, 4])
def test_a_block_that_adds_rows_together_holds_them_whole(gpu, size):
    for width in range(8, min(config.max_width(gpu), 40_000), 8):
        tiling = config.backward_tiling(width, config.Sizes([size, size], [size]), True, gpu)
        assert tiling.rows == 1 or tiling.cluster == 1, tiling


H100 = dataclasses.replace(DEVICES[90], bytes_in_flight=device._H100_MEMORY.bytes_in_flight)


def backward_blocks(width, inputs, center, gpu):
    """How many blocks are launched, and how many of them fit one multiprocessor."""
    tiling = config.backward_tiling(width, config.Sizes([2] * inputs, [2]), center, gpu)
    assert_launchable(tiling, gpu, [2] * inputs, statistics=2)
    return config.resident_workers(tiling, gpu) * tiling.cluster, tiling.blocks


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("inputs", [2, 3])
def test_on_an_h100_the_backward_runs_at_once_beside_a_collective(inputs, center):
    for width in [*range(8, 16385, 56), *range(128, 16385, 128)]:
        blocks, fitting = backward_blocks(width, inputs, center, H100)
        assert H100.multiprocessors * 0.4 < blocks <= (H100.multiprocessors - 16) * fitting, width


@pytest.mark.parametrize("multiprocessors", [2, 16, 78, 114])
def test_the_backward_fits_a_smaller_hopper(multiprocessors):
    gpu = dataclasses.replace(DEVICES[90], multiprocessors=multiprocessors)
    for width, inputs, center in itertools.product([8, 128, 1152, 4096, 12288], [2, 3], [False, True]):
        assert 0 < backward_blocks(width, inputs, center, gpu)[0] <= multiprocessors


def test_per_head_weights_keep_a_worker_for_each_multiprocessor():
    gpu, sizes = DEVICES[90], config.Sizes([2, 2], [2])
    workers = [
        config.resident_workers(config.backward_tiling(4096, sizes, False, gpu, grouped), gpu)
        for grouped in (False, True)
    ]
    assert workers[0] < workers[1] == gpu.multiprocessors


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_row_kernels_tilings_fit(capability, dtype):
    def sandwich(x, residual, weight):
        norm = functools.partial(forms.rms_norm, eps=1e-6, weight_offset=0)
        wide = (array.astype(F32) for array in (x, residual, weight, weight))
        return [result.astype(dtype) for result in forms.sandwich(norm, *wide)]

    def gradients(x, residual, weight, *cotangents):
        return jax.vjp(sandwich, x, residual, weight)[1](list(cotangents))

    gpu = DEVICES[capability]
    for width in (24, 77, 1152, 4096, 5376, 16384, 20480 * gpu.max_cluster):
        x, weight = (jax.ShapeDtypeStruct((rows, width), dtype) for rows in (9, 1))
        for graph in (Graph(sandwich, x, x, weight), Graph(gradients, x, x, weight, x, x)):
            program, _, operands, *_ = translate_rows(graph)
            varies = tuple((placed.shape(1)[0] > 1,) for placed in operands)
            tiling = row_config.choose(program, Axes(varies, Rows(), 0), gpu).tiling
            copied = tiling.vector * dtype.itemsize >= 4
            ring = copied * tiling.stages * tiling.block_threads * tiling.elements * dtype.itemsize * 4
            assert tiling.blocks * (ring + 2048) <= gpu.shared_bytes
            assert tiling.block_threads % 32 == 0
            assert tiling.block_threads * tiling.blocks <= 1536
            assert tiling.cluster <= gpu.max_cluster
            assert tiling.rows == 1 or tiling.cluster == 1

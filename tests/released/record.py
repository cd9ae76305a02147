"""Made the files in `data/`. A test that fails on them has found a break, so do not record them again.

    git worktree add ../released 59107c0
    PYTHONPATH=../released python tests/released/record.py

It needs no GPU, and writes only the files that are missing. It ran with JAX 0.10.2 and CuTeDSL 4.8.1, once
with each of the latter's CUDA toolkits. The `fuse`, `fp8` and `gated` exports are from 56ae72d,
with CUDA 12 alone.
"""

import json
import os
from pathlib import Path

import cutlass
import jax
import programs
from flax import nnx, serialization

import jaxnorm

DATA = Path(__file__).with_name("data")


def export(name, platform, backend, step=programs.step, inputs=programs.inputs):
    if (path := DATA / f"{name}.export").exists():
        return
    with jaxnorm.use_backend(backend):
        checks = jaxnorm.export_checks()
        exporter = jax.export.export(jax.jit(step), platforms=[platform], disabled_checks=checks)
        path.write_bytes(exporter(*inputs()).serialize())


def checkpoint():
    x = programs.inputs()[0][:4, :8]
    model, variables = programs.NnxModel(0), programs.LinenModel().init(jax.random.key(0), x)
    saved = {
        "x": x,
        "nnx": {"state": nnx.to_pure_dict(nnx.state(model)), "y": model(x)},
        "linen": {"state": variables, "y": programs.LinenModel().apply(variables, x)},
    }
    (DATA / "checkpoint.msgpack").write_bytes(serialization.to_bytes(saved))


def signatures():
    lines = [
        f" {json.dumps(name)}: {json.dumps(programs.parameters(function))}"
        for name, function in programs.public_functions()
    ]
    (DATA / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.environ["JAXNORM_CUDA_ARCH"] = "sm_90a"
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps file names out of the exports
    DATA.mkdir(exist_ok=True)
    export("cpu", "cpu", "auto")
    export(f"cuda{cutlass.CUDA_VERSION.major}", "cuda", "cuda")
    export("fuse-cuda12", "cuda", "cuda", programs.fused_step, programs.model_inputs)
    export("fp8-cpu", "cpu", "auto", programs.fp8_step, programs.fp8_inputs)
    export("fp8-cuda12", "cuda", "cuda", programs.fp8_step, programs.fp8_inputs)
    export("gated-cpu", "cpu", "auto", programs.gated_step, programs.gated_inputs)
    if not (DATA / "checkpoint.msgpack").exists():
        checkpoint()
        signatures()

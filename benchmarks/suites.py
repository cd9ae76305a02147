"""The suites by name."""

from benchmarks import costs, fold, fp8, gemm, norm, transformer

SUITES = {
    "forward": norm.forward,
    "backward": norm.backward,
    "training": norm.training,
    "small": norm.small,
    "fp8": fp8.suite,
    "gemm": gemm.suite,
    "scaling": norm.scaling,
    "chain": norm.chain,
    "transformer": transformer.suite,
    "fold": fold.suite,
    "costs": costs.suite,
}

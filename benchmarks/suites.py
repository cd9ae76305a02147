"""The suites by name."""

from benchmarks import (
    auto,
    collectives,
    costs,
    experts,
    fold,
    forms,
    fp8,
    fp8_gemm,
    fuse,
    gemm,
    loss,
    norm,
    trainers,
)

SUITES = {
    "forward": norm.forward,
    "backward": norm.backward,
    "widths": norm.widths,
    "training": norm.training,
    "small": norm.small,
    "forms": forms.suite,
    "fp8": fp8.suite,
    "gemm": gemm.suite,
    "auto": auto.suite,
    "fp8_gemm": fp8_gemm.suite,
    "loss": loss.suite,
    "scaling": norm.scaling,
    "chain": norm.chain,
    "fold": fold.suite,
    "models": fuse.suite,
    "trainers": trainers.suite,
    "experts": experts.suite,
    "collectives": collectives.suite,
    "costs": costs.suite,
}

"""The norms on their own, in bfloat16."""

import functools

import jax

import jaxnorm
from benchmarks import floor, peers, xla
from benchmarks.case import Case, Contender, Random

LARGE_SHAPES = [
    (524288, 128),
    (8192, 4096),
    (32768, 4096),
    (16384, 4100),
    (16384, 5120),
    (16384, 7168),
    (16384, 8192),
    (8192, 16384),
    (2048, 65536),
    (1024, 262144),
]
ODD_SHAPES = [(349525, 192), (87380, 768), (43690, 1536), (28672, 2304), (16384, 2880), (16384, 3584)]
ODD_SHAPES += [(14336, 4608), (16384, 6144), (8192, 10240), (8192, 12288)]
ODD_SHAPES += [(104448, 640), (36864, 1792), (17408, 3840), (12288, 5376), (8192, 9216)]
# No tiling was tuned on these widths. Keep it so.
UNTUNED_SHAPES = [(74752, 896), (26112, 2560), (10240, 6656)]
SMALL_SHAPES = [(1, 4096), (64, 4096)]
MEDIUM_SHAPES = [(1024, 4096), (8192, 1024)]
CHAIN_LENGTH = 128

SPELLINGS = {
    "rms_norm": [xla.rms_norm],
    "layer_norm": [xla.layer_norm, xla.one_pass_layer_norm],
    "fused_add_rms_norm": [xla.fused_add_rms_norm],
}


def inputs(name, shape):
    x, weight, bias = Random(shape), Random(shape[-1:], scale=0.1, mean=1.0), Random(shape[-1:], scale=0.1)
    return {"rms_norm": (x, weight), "layer_norm": (x, weight, bias), "fused_add_rms_norm": (x, x, weight)}[
        name
    ]


def label(name, shape):
    return f"{name} {shape[0]} x {shape[1]}"


def forward_case(name, shape):
    contenders = [
        *floor.copy(2 if "fused_add" in name else 1),
        Contender("jaxnorm", getattr(jaxnorm, name)),
        *(Contender("xla", spelling) for spelling in SPELLINGS[name]),
        *peers.FORWARD[name],
    ]
    return Case(label(name, shape), inputs(name, shape), contenders)


def _pullback(x, weight, dy):
    return jax.vjp(jaxnorm.rms_norm, x, weight)[1], dy


def _backward(shape):
    contenders = [
        *floor.add(),
        Contender("jaxnorm", lambda pullback, dy: pullback(dy), setup=_pullback),
        Contender("xla", xla.recomputing_backward),
        Contender("xla", xla.backward_from_rstd, setup=xla.save_rstd),
        *peers.BACKWARD,
    ]
    return Case(label("rms_norm backward", shape), (*inputs("rms_norm", shape), Random(shape)), contenders)


def _both_passes(norm, *arguments):
    y, pullback = jax.vjp(norm, *arguments[:-1])
    return y, pullback(arguments[-1])


def forward():
    return [forward_case(name, shape) for name in SPELLINGS for shape in LARGE_SHAPES]


def backward():
    return [_backward(shape) for shape in LARGE_SHAPES]


def gradients_case(name, shape):
    def pullback(*arguments):
        return jax.vjp(getattr(jaxnorm, name), *arguments[:-1])[1], arguments[-1]

    contenders = [*floor.add(), Contender("jaxnorm", lambda pullback, dy: pullback(dy), setup=pullback)]
    return Case(label(f"{name} backward", shape), (*inputs(name, shape), Random(shape)), contenders)


def widths():
    """The backward of both norms, with every gradient, at widths that are no power of two."""
    shapes = ODD_SHAPES + UNTUNED_SHAPES
    return [gradients_case(name, shape) for name in ("rms_norm", "layer_norm") for shape in shapes]


def training():
    """Forward and backward together."""
    shape = (8192, 4096)
    return [
        Case(
            label(name, shape),
            (*inputs(name, shape), Random(shape)),
            [
                *floor.copy_and_add(),
                Contender("jaxnorm", functools.partial(_both_passes, getattr(jaxnorm, name))),
                *(Contender("xla", functools.partial(_both_passes, norm)) for norm in SPELLINGS[name]),
                *peers.TRAINING[name],
            ],
        )
        for name in ("rms_norm", "layer_norm")
    ]


def small():
    return [
        case(shape)
        for case in (functools.partial(forward_case, "rms_norm"), _backward)
        for shape in SMALL_SHAPES + MEDIUM_SHAPES
    ]


def scaling():
    """Ten times the rows should take ten times as long, forward and backward."""
    step = functools.partial(_both_passes, jaxnorm.rms_norm)
    tenths = "jaxnorm, 10 calls on a tenth"

    def case(rows, width):
        sizes = tuple(
            (*inputs("rms_norm", shape), Random(shape)) for shape in ((rows, width), (rows // 10, width))
        )
        contenders = [
            Contender("jaxnorm", lambda whole, _: step(*whole)),
            Contender(tenths, lambda _, tenth: step(*tenth), factor=10),
        ]
        return Case(label("rms_norm", (rows, width)), sizes, contenders)

    return [case(327680, 4096), case(5242880, 128)]


def _chain(norm, x, weight):
    for _ in range(CHAIN_LENGTH):
        x = norm(x, weight)
    return x


def chain():
    """Microseconds a norm, by the wall clock, when each needs the result of the last."""

    def contender(name, norm):
        return Contender(name, functools.partial(_chain, norm), factor=1 / CHAIN_LENGTH)

    def case(shape):
        contenders = [
            contender("jaxnorm", jaxnorm.rms_norm),
            contender("xla", lambda x, weight: jax.lax.optimization_barrier(xla.rms_norm(x, weight))),
        ]
        if shape[0] == 1:  # XLA may also fuse neighbouring norms; on 64 rows that compile did not finish
            contenders.append(contender("xla", xla.rms_norm))
        return Case(label("rms_norm", shape), inputs("rms_norm", shape), contenders, clock="wall")

    return [case(shape) for shape in SMALL_SHAPES]

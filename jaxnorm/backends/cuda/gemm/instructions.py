"""About how many instructions an epilogue takes."""

import functools

from jaxnorm.backends.cuda.gemm.config import LANE_BITS, WARP_BITS, Config
from jaxnorm.backends.cuda.gemm.pairs import PAIR_BIT, with_pairs
from jaxnorm.spec.cast import TILE
from jaxnorm.spec.program import Bits, Program, Step

# Counted in the SASS for sm_90a. Any other step is one instruction.
_LENGTHS = {"acc": 0, "constant": 0, "neg": 0, "abs": 0, "bitcast_convert_type": 0, "join": 0, "pick": 0}
_LENGTHS |= {"exp": 2, "logistic": 4, "div": 5, "sqrt": 4, "rsqrt": 4, "sign": 3, "round_away": 3}
_LENGTHS |= {"tanh": 15, "sinh": 25, "cosh": 16, "asinh": 43, "acosh": 44, "atanh": 40, "cbrt": 16}
_LENGTHS |= {"expm1": 29, "log": 26, "log2": 28, "log1p": 31, "pow": 94, "erf": 28, "erfc": 48}
_LENGTHS |= {"sin": 137, "cos": 138, "tan": 135, "asin": 25, "acos": 26, "atan": 19, "atan2": 155}
_LENGTHS |= {"to_exponent": 6, "from_exponent": 5}
# To round one element to a narrow type, or to widen it.
_CONVERSIONS = {"float32": 0, "int32": 0, "uint32": 0, "bfloat16": 1, "float16": 1}
_OTHER_CONVERSION = 3
_SHUFFLE = 2  # with the instruction that combines its result
_EXCHANGE = 6  # between warps, through shared memory
_CAST = 290  # to FP8, for one orientation of a square of 128 x 128


def instructions(config: Config, exact_tanh: bool = False) -> int:
    """Those of one thread for one tile, all unrolled. `exact_tanh` counts `fast_tanh` as XLA runs it."""
    program = with_pairs(config.program)

    @functools.cache
    def elements(varies: Bits) -> int:
        return len(config.units(varies)) * (2 if varies & PAIR_BIT else 1)

    total = sum(len(config.units(matrix.varies)) * _conversion(matrix.dtype) for matrix in program.results)
    for cast in program.casts.values():
        total += _CAST * (bool(cast.plain) + bool(cast.transposed)) * config.tile_cols // TILE
    for step in _computed_steps(program):
        length = _LENGTHS["tanh"] if exact_tanh and step.op == "fast_tanh" else _length(step, program)
        total += elements(step.varies) * length
        if step.op == "reduce":
            total += elements(step.varies | step.detail[1])
    return total


def _computed_steps(program: Program) -> list[Step]:
    """A result's last rounding is part of storing it."""
    live = set()
    for number, matrix in zip(program.stored, program.results, strict=True):
        step = program.steps[number]
        is_stored_as_is = step.op in ("narrow", "saturate", "unpair") and step.detail == matrix.dtype
        live.add(step.args[0] if is_stored_as_is else number)
    for number in reversed(range(len(program.steps))):
        live.update(program.steps[number].args if number in live else ())
    return [program.steps[number] for number in live]


def _length(step: Step, program: Program) -> int:
    match step.op:
        case "load":
            return 0 if step.dtype.endswith("x2") else _conversion(program.operands[step.detail].dtype)
        case "narrow" | "saturate":
            return _conversion(step.detail)
        case "reduce":
            bits = step.detail[1]
            return _SHUFFLE * len(list((bits & LANE_BITS).singles())) + _EXCHANGE * bool(bits & WARP_BITS)
        case "pick" if step.detail[0] & LANE_BITS:
            return _SHUFFLE
        case "inline_ptx":
            return step.detail[0].count(";") - step.detail[0].count(".reg")
    return _LENGTHS.get(step.op, 1)


def _conversion(dtype: str) -> int:
    return _CONVERSIONS.get(dtype, _OTHER_CONVERSION)

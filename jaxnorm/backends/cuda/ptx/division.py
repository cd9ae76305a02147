"""The PTX of an exact float32 division. Importing it needs no CuTeDSL."""

# Correctly rounded for the operands that quantisation has, like div.rn but without its branch: a Newton
# step on the reciprocal, then one on the quotient. A huge divisor is scaled down first.
EXACT_DIVISION = """
    .reg .f32 s, a, b, r, e, q; .reg .pred p;
    setp.gt.f32 p, $2, 0f5F800000; selp.f32 s, 0f1F800000, 0f3F800000, p;
    mul.rn.f32 a, $1, s; mul.rn.f32 b, $2, s; rcp.approx.ftz.f32 r, b; mul.rn.f32 s, a, r; neg.f32 b, b;
    fma.rn.f32 e, b, r, 0f3F800000; fma.rn.f32 r, r, e, r;
    mul.rn.f32 q, a, r; fma.rn.f32 e, b, q, a; fma.rn.f32 q, e, r, q;
    testp.finite.f32 p, q; selp.f32 $0, q, s, p;
"""

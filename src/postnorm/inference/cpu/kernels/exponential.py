"""The exponential function on vectors, which the training kernels use too."""

from . import vectors as v
from .compiler import inline_kernel


@inline_kernel
def compute_exp(x: v.Narrow) -> v.Narrow:
    """exp(x) for x ≤ 80, with a relative error near 2e-7 around 0. Results below 2⁻¹⁰⁰ are rounded up to that."""
    power = v.maximum(x * 1.4426950409, -100.0)
    exponent = power + v.ROUNDING_OFFSET
    f = power - (exponent - v.ROUNDING_OFFSET)  # from -0.5 to 0.5. The polynomial approximates 2 ** f.
    polynomial = ((((f * 0.001326472 + 0.009671513) * f + 0.05550734) * f + 0.2402224) * f + 0.693147) * f + 1.0
    return v.scale_by_power_of_two(polynomial, exponent)

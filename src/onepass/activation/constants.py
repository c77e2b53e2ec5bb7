"""The activations, arranged so that nothing cancels.

GELU's tanh form. With a = |x|, z = a * (LINEAR + CUBIC * a²), e = exp(-z) and r = 1 / (1 + e):

    gelu(x)   = max(x, 0) - a * e * r
    gelu'(-a) = e * r² * (1 + e - a * dz/da), and gelu'(a) is one minus that

`1 + tanh` would lose the whole negative tail, and `exp(z)` would overflow where the result is still a normal number.
SiLU is the same with z = a.

GELU's erf form is max(x, 0) - a * Q(a), where the normal tail Q(a) = exp(-a² / 2) * t * P(t), t = 1 / (1 + ERF_P * a).
Its slope at -a is Q(a) - a * exp(-a² / 2) / √(2π). In float32 that would cancel around its zero, so the zero is taken
out as a factor: exp(-a² / 2) * (ERF_ZERO - a) * S(t).
"""

import math

LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715
# From here on the tails are zero even in float64; clamping a keeps inf * 0 away.
LIMITS = {"gelu_tanh": 32.0, "gelu": 40.0, "silu": 1024.0}

# A minimax fit of P, highest power first. Relative error: 2.5e-8 * (1 + a² / 4), and at most 1.1e-6 up to a = 15.
ERF_P = 0.23
ERF_POWERS = (
    -0.07525890747, 0.2744831734, -0.2444621494, 0.262033272,
    -0.004984375615, 0.1073010883, 0.08897090931, 0.09191697713,
)  # fmt: skip
# The same for S, to 1.6e-8 * (1 + a² / 4). The zero is given as a float32 and the rest.
ERF_SLOPE_POWERS = (
    -0.03418663838, 0.1519139089, -0.1597058866, 0.1813837388,
    -0.01809156568, 0.07851303614, 0.06612639871, 0.3991250138,
)  # fmt: skip
ERF_ZERO = (0.7517915368080139, -1.2114449443e-08)
# For float64, P in powers of 2t - 1: a Chebyshev fit, to 1e-17 up to a = 40.
ERF_POWERS_64 = (
    6.335447010169731e-10, -1.4044468911952988e-09, -4.545803880773809e-09, 1.4250987613207152e-08,
    1.7779141076392722e-08, -9.355740355675995e-08, -5.255981682742335e-08, 5.58909608128828e-07,
    1.8083290127730723e-07, -3.461632389894643e-06, -1.7725077567236683e-06, 2.287696771780915e-05,
    3.016824159655326e-05, -0.0001432121386774051, -0.00048812391777069194, 0.00021364245111407649,
    0.00569056406604817, 0.021937010289804586, 0.05369583689130515, 0.09880787362503694, 0.1451948228408539,
    0.1750431544844059,
)  # fmt: skip
# For results that become codes, log2 of Q itself, in powers of a. a * Q is within 4e-7, and within 0.06% up to a = 13.
TAIL_LOG_POWERS = (
    4.5208381e-08, -2.62588589e-06, 6.536651e-05, -0.000925447066, 0.00842472978, -0.0537497671, -0.458660728,
    -1.15118762, -0.999999766,
)  # fmt: skip
TAIL_LIMIT = 14.0  # where Q is below the least normal float32

PLAIN = ("gelu_tanh", "gelu", "silu")
GATED = {"geglu": "gelu_tanh", "swiglu": "silu"}  # the activation of the gate half
GATED_FORM = {plain: gated for gated, plain in GATED.items()}

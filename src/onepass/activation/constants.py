"""The activations, arranged so that nothing cancels.

GELU's tanh form. With a = |x|, z = a * (LINEAR + CUBIC * a²), e = exp(-z) and r = 1 / (1 + e):

    gelu(x)   = max(x, 0) - a * e * r
    gelu'(-a) = e * r² * (1 + e - a * dz/da), and gelu'(a) is one minus that

`1 + tanh` would lose the whole negative tail, and `exp(z)` would overflow where the result is still a normal number.
SiLU is the same with z = a.

GELU's erf form is max(x, 0) - a * Q(a), where the normal tail Q(a) = exp(-a² / 2) * t * P(t), t = 1 / (1 + ERF_P * a).
"""

import math

LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715
LIMIT = 32.0  # from here on e is zero even in float64; clamping a keeps inf * 0 away
SILU_LIMIT = 1024.0

# A minimax fit of P, highest power first. Relative error: 2.5e-8 * (1 + a² / 4), and at most 1.1e-6 up to a = 15.
ERF_P = 0.23
ERF_POWERS = (
    -0.07525890747, 0.2744831734, -0.2444621494, 0.262033272,
    -0.004984375615, 0.1073010883, 0.08897090931, 0.09191697713,
)  # fmt: skip

PLAIN = ("gelu_tanh", "gelu", "silu")
GATED = {"geglu": "gelu_tanh", "swiglu": "silu"}  # the activation of the gate half

"""Rotary position embedding of queries and keys, with their RMSNorm, in one pass. For inference."""

from onepass.runtime.operator import Operator

# q, k and the results are (B, T, heads, D); cos and sin are (B or 1, T, D). With no eps there is no norm. It is over
# each head, or over all of a token's if the weights are (heads, D). An element is paired with its neighbour if
# `interleaved`, and otherwise with the one half a head away. Nothing is checked, and the results must be dense but for
# their first dimension.
rotary_into = Operator(
    "rotary_into(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float? eps,"
    " bool interleaved, Tensor(a!) q_out, Tensor(b!) k_out) -> ()",
    "onepass.rotary",
    lambda *args: None,
)

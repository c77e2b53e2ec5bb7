"""Attention of one new token for each sequence over its cache of keys and values. For inference."""

from onepass.runtime.operator import Operator

# q is (B, heads, D), k and v are (B, key heads, L, D), and mask is (B, L): True for the keys that count. Consecutive
# heads share a key head. The result is like q, and zeros for a query whose keys are all hidden. Nothing is checked.
decode_attention = Operator(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor mask, float scale) -> Tensor",
    "onepass.attention",
    lambda q, *others: q.new_empty(q.shape),
)

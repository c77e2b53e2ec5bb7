"""What the backends of 8-bit attention must agree on.

**Queries and keys** are padded with zeros to 64 or 128 channels, and rotated by a Hadamard matrix with flipped signs,
which keeps their products and spreads a large channel over all. The keys first lose their mean, which softmax ignores.
Any vector would do there, so it is the mean of a sample, and the keys are read once.

A query has its own scale. Of each block of keys, those whose positions agree in bits 1 and 2 share one: they are what
one thread holds of a tensor core's accumulator. In an *irregular* group, where a key is hidden or stands out, each key
has its own.

**Values** are divided by each channel's mean magnitude in the sample, and then have one scale for each block. In
FP8 they are rounded twice: first to find each channel's mean error in the block, and then with that taken out.

**Weights** are scaled by the largest in their own block, not the largest so far, so that many tiny ones still add up.
In FP8, a regular block's codes are linear in the scores, which puts a weight within 4% of its exponential before it is
rounded. As integers they run from 0 to 255. Triton multiplies only signed bytes, so the kernels take 128 from each, and
start the accumulator at 128 times the sum of the values' codes.
"""

BLOCK = 128  # keys
GROUPS = 4  # of keys that share a scale, in a block
STANDS_OUT = 2.5  # times the mean of the largest magnitudes of a group's keys
SAMPLE = 256  # keys, evenly spaced from the first that the mask shows to the last
MOST_CHANNELS = 128
MOST_TOKENS = 2**30  # in all heads of a call, so that kernels count them in 32 bits

# No channel of the values counts as smaller than this share of the largest: the sample may have missed its entries.
LEAST_CHANNEL = 1 / 16
LEAST = 2.0**-100  # smaller magnitudes count as this, so that no scale is zero
TOP_FP8_WEIGHT, TOP_INT8_WEIGHT = 448, 255  # of a block
TOP_FP8_CODE = 126  # of 448, where a code's distance from 8 times log2 of its value is also the mean one
# Bit i says whether channel i of each half is negated before the rotation, for i modulo 31. That spreads a constant.
SIGNS = 0x2C6EA1F3

# A block's record, in words of 32 bits: a byte for each group that is 1 if it is irregular, log2 of the values' scale,
# and each key's scale, or -1 if it is hidden.
IRREGULAR, VALUE_SCALE, KEY_SCALES, RECORD = 0, 1, 16, 160


def padded_width(channels: int) -> int:
    return 64 if channels <= 64 else 128

"""The two search structures that the Triton and Numba backends both build.

**The grid** serves balls. Its cells are a little wider than the radius, so whatever the rounded predicate accepts lies
in the 27 cells around the query. Cell numbers are worked out in float64. They are `floor(x / width)` up to FAR, and
beyond it follow the bits of the float, so cells grow with the spacing of the coordinates: no extent overflows them, and
radius 0 still spreads the points out. No bounding box is needed, so an outlier costs nothing.

Each cloud has a table of 2**bits buckets, which says where each starts among the cloud's records of x, y, z and row. A
packed batch has one table for all its clouds, whose points are told apart, as padding is, by their rows. Cell (x, y, z)
goes to `top_bits(y * HASH_Y + z * HASH_Z + cloud * HASH_CLOUD) + x`, modulo the table. Three cells in a row along x are
therefore one run of the records. The first two multipliers are 2**64 over the plastic number and its square, whose
small multiples stay far apart: from MIN_BITS up, the nine runs around a query never overlap, so no point is visited
twice.

**The tree** serves searches that have no radius. Its records are four rows, x, y, z and the row in the batch, sorted by
cloud and then along a Hilbert curve, with padding last. Each FAN records have a box, each FAN boxes another, and so on:
seven rows, the low corner, the negated high corner and the lowest row inside. The levels follow one another. Rounding
never changes the order of two distances, so a box's distance, worked out as a point's is, bounds all inside it exactly.

The curve only decides speed. Half of its range covers the bulk of a sample of the cloud, and the other half squeezes in
all the rest, so an outlier costs nothing. Before that, vast gaps in the sample are closed along each axis, or sites far
apart, and padding at 1e10, would leave each site in one cell of the curve. A cloud's *frame* holds all this: the centre
of the bulk, half its longest side, the margin that is left on each side of a gap, and for each axis the number of gaps
and then the two ends of each.
"""

WIDTH_MARGIN = 1 + 2.0**-9  # covers the rounding of the predicate (2**-22) and of two cell numbers (2**-11)
FAR = 2.0**40
FAR_BITS = (1023 + 40) << 52
FAR_SHIFT = 12  # the ulp of FAR is 2**-12

HASH_Y = 0xC13FA9A902A6328F - 2**64
HASH_Z = 0x91E10DA5C79E7B1D - 2**64
HASH_CLOUD = 0x6A09E667F3BCC909  # 2**64 times the fraction of √2
MIN_BITS = 7

FAN, FAN_BITS = 32, 5
SAMPLE, TRIMMED = 64, 32  # one in TRIMMED of the sample is left out at each end of each axis
GOLDEN = 40503  # 2**16 over the golden ratio: its multiples spread the sample without falling into step with a scan
MARGIN = 128  # times the sample's spacing, which is the median distance from one of its points to the nearest other
VAST = 8  # margins across a gap that is closed to three
GAPS = 12  # that are closed on one axis, at most
FRAME_HALF, FRAME_MARGIN, FRAME_GAPS, AXIS_GAPS = 3, 4, 5, 1 + 2 * GAPS
FRAME = FRAME_GAPS + 3 * AXIS_GAPS

NOBODY = 2**31 - 1  # a row after all others
REDUCTIONS = ("max", "min", "mean", "sum")

MAX_POINTS = 2**30  # in one call, and as many queries; indices are 32-bit
MAX_NEIGHBOURS = 1024  # a query keeps them in registers
MAX_AXES = 2**16
MAX_CHANNELS = 2**22

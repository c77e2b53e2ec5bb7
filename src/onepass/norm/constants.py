"""What the backends agree on about the two numbers saved for each row.

They are the mean of `x - x[0]` and `1 / sqrt(var + eps)`, in the compute type. A row whose variance overflows is
multiplied by SHRINK first; both numbers then describe the shrunken row, and the second is negated to say so.
"""

# Brings the largest finite value down to where 2**29 squares still add up, and leaves any spread that overflowed far
# above the least normal number.
SHRINK_32 = 2.0**-80
SHRINK_64 = 2.0**-540

MAX_WIDTH = 2**29

"""The packed formats: INT4, NVFP4, MXFP4 and MXFP8, whose small groups of codes each have a narrow scale.

A value is `(code - zero point) * scale * global scale`. Two 4-bit codes share a byte, the first in its low half.
"""

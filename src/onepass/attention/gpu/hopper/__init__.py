"""The Gluon kernel of 8-bit attention, for Hopper."""

"""Mixtures of experts: each token goes through the few MLPs that a router chose for it, and their results add up.

A route is one token's choice of one expert. Routes are numbered as they lie in `indices`, which is (tokens, k).
"""

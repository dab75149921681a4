"""Differentiation: the tape, forward mode, custom rules, recomputation and checks."""

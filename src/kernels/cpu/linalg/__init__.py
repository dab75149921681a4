"""Cholesky, LU and triangular solves."""

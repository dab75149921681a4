"""Softmax, cross-entropy and the CTC loss."""

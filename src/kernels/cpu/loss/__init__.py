"""Softmax, cross-entropy, the negative log-likelihood and the CTC loss."""
